"""Freed blocks that wait to be used again, by exact size (Accelerate's Remote.Nursery).

It needs no lock: a block enters and leaves by a single deque operation, so no two threads can take the same
one. That is also why a size's queue stays once it is empty.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable

__all__ = ["Nursery"]


def _release_all(release: Callable[[int], object], blocks: dict[int, deque[int]]) -> None:
    for queue in blocks.values():
        while queue:
            release(queue.popleft())


class Nursery:
    """`release` gives a block back to the device. A nursery that is collected releases what it has."""

    def __init__(self, release: Callable[[int], object]) -> None:
        self._release = release
        self._blocks: defaultdict[int, deque[int]] = defaultdict(deque)
        self._finalizer = weakref.finalize(self, _release_all, release, self._blocks)
        self._finalizer.atexit = False

    def lookup(self, nbytes: int) -> int | None:
        """Take the oldest block of exactly `nbytes`, if there is one."""
        blocks = self._blocks.get(nbytes)
        try:
            return blocks.popleft() if blocks else None
        except IndexError:  # another thread was quicker
            return None

    def insert(self, nbytes: int, ptr: int) -> None:
        """Keep a block."""
        self._blocks[nbytes].append(ptr)

    def cleanup(self, keep: int = 0) -> None:
        """Release blocks, largest first, until at most `keep` bytes remain."""
        self._trim(keep, wanted=0)

    def _trim(self, keep: int, wanted: int) -> None:
        """`cleanup`, but blocks of the `wanted` size go last."""
        excess = self.size() - keep
        for nbytes in sorted(self._blocks.copy(), key=lambda nbytes: (nbytes == wanted, -nbytes)):
            while excess > 0 and (ptr := self.lookup(nbytes)) is not None:
                self._release(ptr)
                excess -= nbytes

    def size(self) -> int:
        """The bytes kept."""
        return sum(nbytes * len(blocks) for nbytes, blocks in self._blocks.copy().items())

    def _peek(self, nbytes: int) -> int | None:
        """What `lookup` would take."""
        blocks = self._blocks.get(nbytes)
        return blocks[0] if blocks else None

    def _contents(self) -> list[tuple[int, int]]:
        """The size and pointer of every block."""
        return [(nbytes, ptr) for nbytes, blocks in self._blocks.copy().items() for ptr in blocks.copy()]
