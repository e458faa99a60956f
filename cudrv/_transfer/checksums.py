"""Checksums of what a resident range's host memory held when the device last saw it.

They find host writes that got past the freeze, before a download can overwrite them. The hash is XXH3: a plain sum
would miss a sort or a swap. The range is cut into cells, and the threads that copy each work on cells of their own.
A checksum is removed before its bytes change and recorded afterwards, so an interrupt cannot cause a false alarm.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from operator import itemgetter

from xxhash import xxh3_64

from cudrv._host import bytes_at

_FIRST_NEIGHBOUR = 16 << 10

_Checksum = tuple[int, int, int]


def _hash(low: int, high: int) -> int:
    hasher = xxh3_64()
    hasher.update(bytes_at(low, high - low).data)  # unlike the one-shot function, this always releases the GIL
    return hasher.intdigest()


def _beside(near: int, far: int) -> list[_Checksum]:
    """Hash the bytes from the edge of a hole out to `far`, in parts that double, so that a hole nearby costs little."""
    distances = [_FIRST_NEIGHBOUR << step for step in range((abs(far - near) // _FIRST_NEIGHBOUR).bit_length())]
    cuts = sorted({near, far, *(near + (distance if near < far else -distance) for distance in distances)})
    return [(low, high, _hash(low, high)) for low, high in pairwise(cuts)]


class Checksums:
    """The checksums of one range. `record`, `forget`, `remove` and `verify` take addresses that lie in one cell."""

    def __init__(self, start: int, cell_bytes: int) -> None:
        self._start, self.cell_bytes = start, cell_bytes
        self._cells: dict[int, list[_Checksum]] = {}  # each has sorted extents, with their hashes
        self.mismatch = False

    def cut(self, low: int, high: int) -> list[tuple[int, int]]:
        """Cut an extent into parts that each lie in one cell."""
        first = low + self.cell_bytes - (low - self._start) % self.cell_bytes
        cuts = [low, *range(first, high, self.cell_bytes), high]
        return list(pairwise(cuts))

    def by_cell(self, extents: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
        cells: dict[int, list[tuple[int, int]]] = {}
        for low, high in (part for extent in extents for part in self.cut(*extent)):
            cells.setdefault((low - self._start) // self.cell_bytes, []).append((low, high))
        return list(cells.values())

    def _meeting(self, low: int, high: int) -> tuple[list[_Checksum], slice]:
        entries = self._cells.setdefault((low - self._start) // self.cell_bytes, [])
        return entries, slice(bisect_right(entries, low, key=itemgetter(1)), bisect_left(entries, (high,)))

    def record(self, low: int, high: int) -> None:
        entries, met = self._meeting(low, high)
        entries[met] = [(low, high, _hash(low, high))]

    def forget(self, low: int, high: int) -> None:
        """Drop every checksum that covers any of these bytes, without reading them."""
        entries, met = self._meeting(low, high)
        del entries[met]

    def remove(self, low: int, high: int) -> None:
        """Verify and drop the checksums of bytes that are about to change. Their neighbours stay covered."""
        entries, met = self._meeting(low, high)
        if found := entries[met]:
            kept = [*_beside(low, min(found[0][0], low)), *_beside(high, max(found[-1][1], high))]
            if any(_hash(start, end) != recorded for start, end, recorded in found):
                self.mismatch = True
            entries[met] = kept

    def verify(self, low: int, high: int) -> None:
        self.remove(low, high)
        self.record(low, high)
