"""The frame around every operation on a state: its lock, what comes first, and recovery from failures.

One lock guards a whole state, and the freezer's lock comes after it. An operation cannot be re-entered. It holds the
lock from start to end, except where it calls `wait`. A signal handler or a finalizer that runs there may make whole
operations of its own, in the waiting thread.
"""

import threading
from collections.abc import Callable, Iterable

from cudrv import _locks
from cudrv._errors import Error
from cudrv._locks import Arguments, T
from cudrv._streams.events import poll
from cudrv._streams.timeline import Task


def reentered() -> Error:
    """Make the error for a call from a finalizer or signal handler that cannot wait for a lock."""
    return Error(
        "cudrv was called from a finalizer or signal handler that interrupted another cudrv call. "
        "Only cudrv.free may be called there."
    )


class StateLock:
    """A state's lock. `prepare` begins each operation, and `recover` is given any exception that ends one."""

    def __init__(self, prepare: Callable[[], None], recover: Callable[[BaseException], None]) -> None:
        self.prepare, self._recover = prepare, recover
        self.raw = _locks.new_lock()
        # Code that cannot afford the call to `run` writes it out with these.
        self.owned = _locks.ownership_test(self.raw)
        self.acquire: Callable[[bool], bool] = self.raw.acquire
        self.release: Callable[[], None] = self.raw.release
        self.waiting: set[int] = set()  # the threads that have let go of it in the middle of an operation

    def contend(self) -> None:
        """Take the lock, which another thread has."""
        if not _locks.may_wait():
            raise reentered()
        self.acquire(True)

    def run(self, action: Callable[[*Arguments], T], *args: *Arguments, prepare: bool = True) -> T:
        """Run `action` as one operation, under the lock."""
        if self.owned():
            raise reentered()
        try:
            if not self.acquire(False):
                self.contend()
            if prepare:
                self.prepare()
            result = action(*args)
            self.release()
        except BaseException as error:
            self.abort(error)
            raise
        return result

    def run_aside(self, action: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Run `action` under the lock, but run no finalizers first, as setting a kernel up requires.

        Their driver calls would spoil another library's capture.
        """
        return self.run(action, *args, prepare=False)

    def abort(self, error: BaseException) -> None:
        """Recover and release the lock, if the exception came while it was held."""
        if self.owned():
            try:
                self._recover(error)
            finally:
                _locks.let_go(self.raw)

    def wait(self, tasks: Iterable[Task]) -> None:
        """Wait for work inside an operation. Unless that is quick, release the lock so that others may run."""
        for timeline, tick in tasks:
            if timeline.spin(tick):
                continue
            if (event := timeline.event_for(tick)) is not None:
                thread = threading.get_ident()
                nested = thread in self.waiting
                try:
                    self.waiting.add(thread)
                    self.release()
                    # The event is used again only once `completed` has passed it, so either answer is safe.
                    poll(lambda: tick <= timeline.completed or timeline.driver.event_done(event))  # noqa: B023
                finally:
                    if not nested:
                        self.waiting.discard(thread)
                    if not self.owned():
                        self.acquire(True)
                timeline.driver.check_alive()
            timeline.wait(tick)
