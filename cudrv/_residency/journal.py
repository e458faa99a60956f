"""The `op/` events of one state, from which `cudrv trace replay` makes its operations again."""

import gc
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

from cudrv import _trace

T = TypeVar("T")

_journals: "WeakSet[Journal]" = WeakSet()


class Journal:
    def __init__(self, key: int, queue: deque[Any]) -> None:
        self.key = key
        self._queue = queue
        self._cyclic: set[int] = set()  # the ids of the queued items that the cycle collector put there
        self._queued_before_collection = 0
        _journals.add(self)

    def note(self, kind: str, **fields: Any) -> None:
        _trace.emit(f"op/{kind}", state=self.key, **fields)

    def attempt(self, action: Callable[[], T]) -> T:
        """Run `action`. If it fails, record that the operation which was noted last did not take effect."""
        try:
            return action()
        except BaseException as error:
            if _trace.on:
                self.note("failed", error=type(error).__name__)
            raise

    def note_drop(self, item: Any) -> None:
        self.note("drop", key=item.key, cyclic=id(item) in self._cyclic)
        self._cyclic.discard(id(item))

    def note_collection(self, phase: str) -> None:
        if phase == "start":
            self._queued_before_collection = len(self._queue)
        else:
            self._cyclic.update(map(id, list(self._queue)[self._queued_before_collection :]))


def _on_collection(phase: str, _info: object) -> None:
    if _trace.on:
        for journal in list(_journals):
            journal.note_collection(phase)


def watch_collector(wanted: bool) -> None:
    """Start or stop watching the cycle collector, so that a trace can tell which memory only that freed."""
    if wanted != (_on_collection in gc.callbacks):
        (gc.callbacks.append if wanted else gc.callbacks.remove)(_on_collection)
