"""What a `State` is made of: a device, its driver, its memory and its kernels.

Arrays, streams and kernels that belong to a state keep its runtime alive. One that is dropped without being closed is
closed when the next is made, since a finalizer must not call the driver.
"""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable

from cudrv import _config, _device, _kernels, _process, _trace
from cudrv._call.work import CHECKED
from cudrv._compile import builds
from cudrv._driver import libcuda
from cudrv._driver.abi import Library
from cudrv._driver.api import Api
from cudrv._driver.driver import DriverMemory
from cudrv._errors import CudaError, OutOfMemoryError
from cudrv._messages import show_bytes
from cudrv._residency import journal, snapshot
from cudrv._residency.buffer import DIRTY, Buffer
from cudrv._residency.residency import Residency, open_states
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._trace import sinks

_EXIT_PATIENCE = 2.0  # seconds to wait at exit for a daemon thread to leave its call
_EXIT_TIMING_PATIENCE = 5.0  # seconds to wait at exit for queued work, whose times a trace lacks
_HEAP_ROUNDING = 2 << 20

runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
pending_closes: list[Callable[[], None]] = []  # each closes a runtime that was dropped


def load_library(simulated: bool) -> Library:
    if simulated:
        from cudrv import _sim

        return _sim.shared()
    return libcuda.load()


class Runtime:
    def __init__(self, choice: _config.DeviceChoice, library: Library | None) -> None:
        settings = _config.settings()
        self.simulated = choice.simulated or settings.device.simulated
        apply_to_sinks(settings)
        while pending_closes:
            pending_closes.pop()()
        api = Api(library := library or load_library(self.simulated))
        devices = _device.candidates(api, choice.ordinal)
        # The builds run while the context is made.
        _builds = _kernels.start_early(library.target(devices[0].compute_capability, api.version))
        self.device, self.driver = _device.open_first(api, devices)
        self.memory = memory = Residency(self.driver, DriverMemory(self.driver))
        self.kernels = _kernels.KernelTable(library.target(self.device.compute_capability, api.version), memory)
        self.close = functools.partial(_close, memory, self.kernels)
        open_states.append(memory)
        runtimes.add(self)
        weakref.finalize(self, pending_closes.append, self.close).atexit = False
        if _trace.on:
            memory.journal.note("state", total=memory.lru.total, chunk=memory.table.chunk)
        self._heap_size: _config.Limit | None = None
        self._former_heap_bytes = 0  # the context's own, before the setting replaced it
        self.apply(settings)
        _process.at_forked_exit(finish_all)
        self.kernels.start_waiting()

    def apply(self, settings: _config.Settings) -> None:
        memory, limit = self.memory, settings.memory_limit
        memory.lock.run(memory.set_limit, sys.maxsize if limit is None else limit.bytes_of(self.device.total_memory))
        memory.lock.run(self._set_heap_size, settings.heap_size)
        memory.lock.run(memory.set_checking, not settings.flags.isdisjoint(("check", "check-host")))
        self.checks = settings.flags & _config.KERNEL_CHECKS
        (memory.obstacles.add if self.checks else memory.obstacles.discard)(CHECKED)
        memory.lock.run(memory.streams.set_gathering, "eager" not in settings.flags and not _process.is_watched())

    def _set_heap_size(self, size: _config.Limit | None) -> None:
        """Resize the heap. It is the context's, so without the setting it stays as another library may have made it."""
        if size == self._heap_size:
            return
        present = self.driver.heap_size()
        if self._heap_size is None:
            self._former_heap_bytes = present
        wanted = self._former_heap_bytes if size is None else size.bytes_of(self.device.total_memory)
        # The driver rounds the size up, and refuses any change once a kernel has used the heap.
        if not 0 <= present - wanted < _HEAP_ROUNDING:
            try:
                self.memory.lru.retry(lambda: self.driver.set_heap_size(wanted))
            except (CudaError, OutOfMemoryError) as error:
                reraise_if_signalled(error)
                self.driver.check_alive()
                if size is not None and wanted > present:  # a heap that is too large does no harm
                    error.args = (
                        f"heap_size cannot change from {show_bytes(present)} to {size}: {error} Set it before "
                        "the first launch of a kernel that calls malloc or new, to a size that fits on the device.",
                    )
                    raise
        if size is not None and (given := self.driver.heap_size()) < wanted:  # the driver caps it, and says nothing
            self.driver.set_heap_size(present)
            raise OutOfMemoryError(
                f"heap_size is {size}, but this device allows a heap of at most {show_bytes(given)}. Set less."
            )
        self._heap_size = size

    def __repr__(self) -> str:
        return f"<State on device {self.device.ordinal}, {self.device.name}>"


def _close(memory: Residency, kernels: _kernels.KernelTable) -> None:
    if memory not in open_states:
        return
    if memory.driver.fault is None:
        memory.lock.run(memory.release_all)
    with memory.lock.raw:
        open_states.remove(memory)
        memory.obstacles.add("closed")
        kernels.close()
        memory.copies.transfer.close()
        memory.streams.close()
        memory.driver.close()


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
    """Queued work is waited for only if printf output, a file or a trace needs it. The driver frees the rest."""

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


def introduce(sink: _trace.Sink) -> None:
    """Attach a trace file, after telling it what exists."""
    compiles, cache_hits = builds.counters()
    if compiles or cache_hits:
        sink("had/builds", {"compiles": compiles, "cache_hits": cache_hits}, _trace.now(), None)
    journal.watch_collector(True)
    snapshot.introduce(sink)


def report_times(patience: float = math.inf) -> None:
    """Before a trace ends."""
    for memory in list(open_states):
        memory.report_times(patience)


def apply_to_sinks(settings: _config.Settings) -> None:
    if sinks.would_end_a_file(settings):
        report_times()
    sinks.apply(settings, introduce)
    journal.watch_collector(sinks.recording())
