"""Freed blocks that wait to be used again, by exact size (Accelerate's Remote.Nursery).

The nursery needs no lock: a block enters and leaves by a single deque operation, so no two threads can take the same
one. That is also why a size's queue stays once it is empty.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable

from cudrv._signals import reraise_if_signalled

__all__ = ["Nursery"]


class FreeLists:
    """The nursery's blocks. Whoever holds this decides how and when they are released."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, deque[int]] = defaultdict(deque)

    def lookup(self, nbytes: int) -> int | None:
        blocks = self._blocks.get(nbytes)
        try:
            return blocks.popleft() if blocks else None
        except IndexError as error:  # another thread was quicker
            reraise_if_signalled(error)
            return None

    def peek(self, nbytes: int) -> int | None:
        """What `lookup` would take."""
        blocks = self._blocks.get(nbytes)
        return blocks[0] if blocks else None

    def insert(self, nbytes: int, ptr: int) -> None:
        self._blocks[nbytes].append(ptr)

    def cleanup(self, release: Callable[[int], object], keep: int = 0, wanted: int = 0) -> None:
        """Release blocks until at most `keep` bytes remain: the largest first, and those of the `wanted` size last."""
        excess = self.size() - keep
        for nbytes in sorted(self._blocks.copy(), key=lambda nbytes: (nbytes == wanted, -nbytes)):
            while excess > 0 and (ptr := self.lookup(nbytes)) is not None:
                release(ptr)
                excess -= nbytes

    def size(self) -> int:
        return sum(nbytes * len(blocks) for nbytes, blocks in self._blocks.copy().items())

    def contents(self) -> list[tuple[int, int]]:
        """The size and pointer of every block."""
        return [(nbytes, ptr) for nbytes, blocks in self._blocks.copy().items() for ptr in blocks.copy()]


class Nursery:
    """Freed device blocks that wait to be used again, by exact size. Any thread may call it.

    `release(ptr)` is called to give a block back to the device. A nursery that is collected releases all that it has.
    """

    def __init__(self, release: Callable[[int], object]) -> None:
        self._release = release
        self._lists = FreeLists()
        weakref.finalize(self, self._lists.cleanup, release, -1).atexit = False

    def lookup(self, nbytes: int) -> int | None:
        """Remove the oldest block of exactly `nbytes` and return its pointer, or return None if there is none."""
        return self._lists.lookup(nbytes)

    def insert(self, nbytes: int, ptr: int) -> None:
        """Keep the block of `nbytes` at `ptr` for a later `lookup`."""
        self._lists.insert(nbytes, ptr)

    def cleanup(self, keep: int = 0) -> None:
        """Release blocks, largest first, until at most `keep` bytes remain."""
        self._lists.cleanup(self._release, keep)

    def size(self) -> int:
        """Return the total bytes of the blocks that are kept."""
        return self._lists.size()
