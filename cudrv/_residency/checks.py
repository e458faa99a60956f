"""The check-host flag: finds stray host writes, reads of stale host arrays, and broken promises."""

import math
import zlib

import numpy as np

from cudrv import _trace
from cudrv._errors import Error
from cudrv._host import Array, bytes_at
from cudrv._residency.model import Buffer, HostCopy


class StrayWriteError(Error):
    """Raised once for each write, so that the hold can still end."""


def checksums(extents: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    return {(low, high): zlib.crc32(bytes_at(low, high - low).data) for low, high in extents}


def verify(buffer: Buffer, host: HostCopy, extents: list[tuple[int, int]]) -> None:
    now = checksums([extent for extent in extents if extent in host.checksums])
    if any(host.checksums[extent] != checksum for extent, checksum in now.items()):
        host.checksums = now
        raise StrayWriteError(
            f"check-host: the array held at {_trace.show_site(buffer.site)} was written on the host while it was "
            "resident, probably through a view made before the hold. Write inside `with cudrv.modify(a) as view:`."
        )


def poison(host: HostCopy) -> None:
    """All ones: NaN in every floating type. Memory that is not NumPy's may be a file, so it is spared."""
    for hold in host.holds:
        if hold.owned and (_owner := hold()) is not None:
            bytes_at(hold.low, hold.high - hold.low).fill(0xFF)


def unwritten_pattern(nbytes: int) -> Array:
    """Bytes that a kernel will hardly produce, to put where it has promised to write."""
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)


def check_all_written(name: object, before: Array, after: Array, itemsize: int) -> None:
    unchanged = np.flatnonzero((before == after).reshape(-1, itemsize).all(axis=1))
    by_chance = len(before) / itemsize * 0.5 ** (8 * min(itemsize, 16))
    if len(unchanged) > (0 if by_chance < 1e-4 else by_chance + 6 * math.sqrt(by_chance) + 2):
        raise Error(
            f"check-host: {name} is writeonly, but the kernel left {len(unchanged)} element(s) unwritten, the first "
            f"at flat index {unchanged[0]}. Drop writeonly, or write every element."
        )


def check_unchanged(name: object, before: Array, after: Array) -> None:
    if not np.array_equal(before, after):
        raise Error(f"check-host: {name} is const or readonly, but the kernel wrote it.")
