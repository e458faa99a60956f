"""How many rows a tile has, and how many tiles are on the device at once."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

from cudrv._errors import OutOfMemoryError
from cudrv._residency.residency import Residency
from cudrv._signals import reraise_if_signalled
from cudrv._tiles.stores import Store

_QUICKEST_BYTES = 128 << 20  # of a tile's largest array: enough to keep every lane busy
_LEAST_BYTES = 32 << 20  # the loop's own work for a tile takes as long as copying a good part of this
_LEAST_TILES = 16  # nothing overlaps the first upload or the last download, so they should be a small part
_MOST_BYTES = 1 << 30  # of a whole tile, when it grows to suit chunks or a halo
_ROWS_PER_HALO = 8  # the body computes the halos too, in vain
_AHEAD = 1


class Sizes(NamedTuple):
    rows: int
    ahead: int  # the tiles that go up before their turn; as many may still be coming down


def _follow_chunks(stores: list[Store], wanted: int, most: int) -> int:
    """Return about `wanted` rows and at most `most`, as a multiple of as many stores' chunks as fit.

    Written arrays come first, since part of a chunk costs them a read too.
    """
    unit = 1
    for store in sorted(stores, key=lambda store: (not store.writes, -store.chunk_rows)):
        if math.lcm(unit, store.chunk_rows) <= most:
            unit = math.lcm(unit, store.chunk_rows)
        elif unit == 1:  # each tile that touches such a chunk reads all of it, so they should be few and share none
            parts = -(-store.chunk_rows // most)
            even = (count for count in range(parts, 2 * parts + 1) if store.chunk_rows % count == 0)
            return store.chunk_rows // count if (count := next(even, 0)) else most
    return max(wanted // unit, 1) * unit


def choose(memory: Residency, stores: list[Store], halo: int, rows: int | None) -> Sizes:
    """Choose a loop's sizes from the memory that can be had. The caller holds the state's lock."""
    table, lru, length = memory.table, memory.lru, stores[0].shape[0]

    def tile_bytes(count: int, exact: bool = False) -> int:
        rounded = table.whole_chunks if exact else table.size_class
        return sum(rounded(min(count + 2 * halo, length) * store.row_bytes) for store in stores)

    def overlapped_bytes(count: int) -> int:
        """The body's tile, and for each array the blocks that are going up or coming down, and a halo to pass on."""
        total = 0
        for store in stores:
            block = table.size_class(min(count + 2 * halo, length) * store.row_bytes)
            total += (1 + _AHEAD * (store.reads + store.writes)) * block
            total += store.reads * table.size_class(min(2 * halo, length) * store.row_bytes)
        return total

    def most_rows(budget: int, cost: Callable[[int], int]) -> int:
        """Return the most rows whose `cost` leaves the body room for one more tile."""

        def too_many(count: int) -> bool:
            return cost(count) + tile_bytes(count) > budget or tile_bytes(count) > _MOST_BYTES

        return max(bisect.bisect_left(range(1, length + 1), True, key=too_many), 1)

    def room() -> int:
        """Return the bytes that could be had with everything spilled that can be."""
        return min(lru.room(), table.remote.available_memory() + table.held_bytes - lru.pinned_bytes)

    least = tile_bytes(rows or 1, exact=True)
    try:
        lru.require(lambda: least <= room(), least)
    except OutOfMemoryError as error:
        reraise_if_signalled(error)
        advice = "Pass fewer rows, or none" if (rows or 1) > 1 else "Reshape the arrays so that their rows are shorter"
        raise OutOfMemoryError(
            f"{str(error).splitlines()[0]}\nThat is one tile, with rows={rows or 1} and halo={halo}, and only "
            f"{room()} bytes can be had. {advice}{', or raise memory_limit' * lru.limited}."
        ) from None
    available = room()
    if rows is None:
        # The body probably uses what is on the device already, so that is spilled only if it leaves very little.
        budget = max(available - (table.live_bytes - lru.pinned_bytes), available // 4)
        most = most_rows(budget, overlapped_bytes)
        if most < max(2 * halo, *(store.chunk_rows for store in stores)):
            most = most_rows(budget, tile_bytes)  # overlap gains less than mostly halo, or parts of chunks, would lose
        widest = max(*(store.row_bytes for store in stores), 1)
        nbytes = min(max(length * widest // _LEAST_TILES, _LEAST_BYTES), _QUICKEST_BYTES)
        rows = _follow_chunks(stores, min(max(nbytes // widest, _ROWS_PER_HALO * halo, 1), most), most)
        available = budget - tile_bytes(rows)
    return Sizes(min(rows, length), _AHEAD if overlapped_bytes(rows) <= available else 0)
