"""The check-host flag: finds stray host writes and reads of stale host arrays."""

import zlib

from cudrv import _trace
from cudrv._errors import Error
from cudrv._host import bytes_at
from cudrv._residency.buffer import Buffer, HostSide


class StrayWriteError(Error):
    """Raised once for each write, so that the hold can still end."""


def checksums(extents: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    return {(low, high): zlib.crc32(bytes_at(low, high - low).data) for low, high in extents}


def verify(buffer: Buffer, host: HostSide, extents: list[tuple[int, int]]) -> None:
    now = checksums([extent for extent in extents if extent in host.checksums])
    if any(host.checksums[extent] != checksum for extent, checksum in now.items()):
        host.checksums = now
        raise StrayWriteError(
            f"check-host: the array held at {_trace.show_site(buffer.site)} was written on the host while it was "
            "resident, probably through a view made before the hold. Write inside `with cudrv.modify(a) as view:`."
        )


def poison(host: HostSide) -> None:
    """All ones: NaN in every floating type. Memory that is not NumPy's may be a file, so it is spared."""
    for hold in host.holds:
        if hold.owned and (_owner := hold()) is not None:
            bytes_at(hold.low, hold.high - hold.low).fill(0xFF)
