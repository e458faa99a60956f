"""Actions that must wait: for an object to die, for the device to finish some work, or for the next operation.

Callers hold the state's lock, except where a method says otherwise.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from cudrv._errors import Error
from cudrv._signals import reraise_if_signalled
from cudrv._streams.timeline import Task

# A call waits for earlier ones only if both are passed, since two large kernels in the queue keep the GPU busy.
_BORROWING_CALLS, _BORROWED_BYTES = 2, 256 << 20


class Finalizer(weakref.ref[Any]):
    """An idempotent action for the table's queue. Unlike `weakref.finalize`, it runs no Python when its object dies."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    action: Callable[[], object]


class Postponed:
    """A call that a finalizer made in the middle of an operation. It waits in the table's queue for the next."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._actions = [action]

    def run(self) -> None:
        """Make the call. A refusal becomes a warning, since the operation that runs it has done nothing wrong."""
        try:
            while self._actions:
                self._actions.pop()()
        except Error as error:
            reraise_if_signalled(error)
            if type(error) is not Error:
                raise
            warnings.warn(f"A finalizer's call was put off, and then refused: {error}", RuntimeWarning, stacklevel=1)


class Deferred:
    def __init__(self, enqueue: Callable[[Any], None]) -> None:
        self._enqueue = enqueue
        self._finalizers: set[Finalizer] = set()  # a weak reference that has itself died is never called back
        self.waiting: deque[tuple[list[Task], Callable[[], object], int | None]] = deque()
        self._borrowing_calls = self._borrowed_bytes = 0

    def when_dropped(self, holder: object, action: Callable[[], object]) -> Finalizer:
        """Run `action` in the first operation after `holder` dies. This needs no lock.

        To run the action early, put the result in the table's queue.
        """
        finalizer = Finalizer(holder, self._enqueue)
        finalizer.action = action
        self._finalizers.add(finalizer)
        return finalizer

    def finalise(self, finalizer: Finalizer) -> None:
        if finalizer in self._finalizers:
            finalizer.action()
            self._finalizers.discard(finalizer)

    def finalise_all(self) -> None:
        for finalizer in list(self._finalizers):
            self.finalise(finalizer)

    def after(self, tasks: list[Task], action: Callable[[], object], borrowed_bytes: int | None = None) -> None:
        """Run `action` in the first operation that finds the tasks finished."""
        if borrowed_bytes is not None:
            self._borrowing_calls += 1
            self._borrowed_bytes += borrowed_bytes
        self.waiting.append((tasks, action, borrowed_bytes))
        for timeline, _ in tasks:
            timeline.mark()  # or, on a stream that is never idle, they would never be seen to finish

    def keep(self, tasks: list[Task], borrowed: object, nbytes: int) -> None:
        """Keep another library's arrays alive until the tasks have finished."""
        self.after(tasks, lambda: borrowed, nbytes)

    def limit_borrowed(self) -> None:
        """Wait for earlier calls while they keep too much alive, or dropped arrays would pile up behind the GPU."""
        while self._borrowing_calls >= _BORROWING_CALLS and self._borrowed_bytes > _BORROWED_BYTES and self.waiting:
            self.run_oldest(wait=True)

    def run_oldest(self, wait: bool) -> bool:
        """Run the oldest waiting action. Without `wait`, return False instead if its tasks are unfinished."""
        tasks, action, nbytes = self.waiting[0]
        for timeline, tick in tasks:
            if wait:
                timeline.wait(tick)
            elif not timeline.done(tick):
                return False
        if nbytes is not None:
            self._borrowing_calls -= 1
            self._borrowed_bytes -= nbytes
        del self.waiting[0]
        action()
        return True
