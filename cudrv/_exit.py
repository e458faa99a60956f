"""What each state does when the process ends: write results back to files, flush printf, and finish its trace."""

import contextlib

from cudrv import _trace
from cudrv._errors import CudaError
from cudrv._residency.buffer import DIRTY, Buffer
from cudrv._residency.residency import Residency, open_states
from cudrv._signals import tolerating

_EXIT_PATIENCE = 2.0  # seconds to wait at exit for a daemon thread to leave its call
_EXIT_TIMING_PATIENCE = 5.0  # seconds to wait at exit for queued work, whose times a trace lacks


def finish_all() -> None:
    """Finish every state, at exit. They stay usable, since later exit hooks and other libraries may need them."""
    with contextlib.ExitStack() as steps:  # so that one state's failure does not stop the others
        for memory in open_states:
            steps.callback(_finish, memory)


def _ranges_that_outlast_us(memory: Residency) -> list[Buffer]:
    """Find the ranges over memory that NumPy does not own, such as a file whose `run` or export has never ended."""
    return [buffer for buffer in memory.buffers.ranges() if not all(hold.owned for hold in list(buffer.holds))]


def _acquire_at_exit(memory: Residency) -> bool:
    """Take the state's lock. Give up on another thread's long call, unless a file would then lack its results."""
    while not memory.lock.raw.acquire(timeout=_EXIT_PATIENCE):
        if not any(buffer.current is DIRTY for buffer in _ranges_that_outlast_us(memory)):
            return False
    return True


def _finish(memory: Residency) -> None:
    """Write back the results that a file is due, and flush printf output and device times.

    Queued work is waited for only if one of those needs it. The driver frees the rest.
    """

    def finish() -> None:
        if _trace.on:
            memory.journal.note("exit")
        memory.streams.set_gathering(False)
        for buffer in _ranges_that_outlast_us(memory):
            memory.copies.write_back(buffer)
        if memory.driver.prints:
            memory.synchronize()
        if not memory.streams.unfinished():
            memory.table.purge()

    if memory.driver.fault is None and _acquire_at_exit(memory):
        memory.lock.release()
        with tolerating(CudaError):  # nothing that anybody waits for is lost
            memory.lock.run(finish)
        memory.report_times(_EXIT_TIMING_PATIENCE)
