"""Checksums of what a resident range's host memory held when the device last saw it.

They find host writes that got past the freeze, before a download can overwrite them. The hash is XXH3: a plain sum
would miss a sort or a swap. The range is cut into cells, and the threads that copy each work on cells of their own.
A checksum is removed before its bytes change and recorded afterwards, so an interrupt cannot cause a false alarm.
"""

from itertools import pairwise

from xxhash import xxh3_64

from cudrv._host import bytes_at


def _hash(address: int, nbytes: int) -> int:
    hasher = xxh3_64()
    hasher.update(bytes_at(address, nbytes).data)  # unlike the one-shot function, this always releases the GIL
    return hasher.intdigest()


class Checksums:
    """`record`, `forget`, `remove` and `verify` take addresses that lie in one cell."""

    def __init__(self, start: int, cell_bytes: int) -> None:
        self._start, self.cell_bytes = start, cell_bytes
        self._cells: dict[int, list[tuple[int, int, int]]] = {}  # each has disjoint extents, with their hashes
        self.mismatch = False
        self.renewing = True  # a download records what it brings; it need not if the device's copy is about to go

    def cut(self, low: int, high: int) -> list[tuple[int, int]]:
        """An extent, in parts that each lie in one cell."""
        first = low + self.cell_bytes - (low - self._start) % self.cell_bytes
        cuts = [low, *range(first, high, self.cell_bytes), high]
        return list(pairwise(cuts))

    def by_cell(self, extents: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
        cells: dict[int, list[tuple[int, int]]] = {}
        for low, high in (part for extent in extents for part in self.cut(*extent)):
            cells.setdefault((low - self._start) // self.cell_bytes, []).append((low, high))
        return list(cells.values())

    def record(self, low: int, high: int, copy: int = 0) -> None:
        """`copy` is the address of a copy of the bytes, which is read in their place."""
        self.forget(low, high)
        self._cells[(low - self._start) // self.cell_bytes].append((low, high, _hash(copy or low, high - low)))

    def forget(self, low: int, high: int) -> None:
        """Drop every checksum that covers any of these bytes, without reading them."""
        cell = (low - self._start) // self.cell_bytes
        self._cells[cell] = [entry for entry in self._cells.get(cell, ()) if entry[1] <= low or high <= entry[0]]

    def remove(self, low: int, high: int) -> None:
        """Verify these bytes, which are about to change. Their neighbours stay covered."""
        cell, kept = (low - self._start) // self.cell_bytes, []
        for start, end, recorded in self._cells.get(cell, ()):
            if end <= low or high <= start:
                kept.append((start, end, recorded))
                continue
            kept += [(a, b, _hash(a, b - a)) for a, b in ((start, low), (high, end)) if a < b]
            if _hash(start, end - start) != recorded:
                self.mismatch = True
        self._cells[cell] = kept

    def verify(self, low: int, high: int) -> None:
        self.remove(low, high)
        self.record(low, high)
