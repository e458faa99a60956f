"""The address space that simulated devices can reach.

An allocation has pages of its own and ends at a forbidden page. Freed pages stay forbidden for a while,
so a kernel that overruns a block, or follows a stale pointer kept inside data, faults.
"""

import ctypes
from bisect import bisect_left, insort
from collections import deque
from enum import Enum
from operator import attrgetter

from cudrv._driver.abi import Status
from cudrv._sim import libc
from cudrv._sim.context import Context
from cudrv._sim.devices import round_up
from cudrv._sim.status import Refusal
from cudrv._sim.work import Resource

GARBAGE = 0xCD
_ALIGNMENT = 256
_QUARANTINE = 512
_GUARDED_REGIONS = 8192  # each guard page splits a mapping, and Linux allows a process about 65,000
_start = attrgetter("start")


class Kind(Enum):
    DEVICE = "device memory"
    VARIABLE = "module variable"
    PINNED = "pinned memory"
    REGISTERED = "registered memory"


class Region(Resource):
    __slots__ = ("context", "kind", "on_device", "pages", "read_only", "size", "start")

    def __init__(self, kind: Kind, context: Context, start: int, size: int, read_only: bool = False) -> None:
        super().__init__()
        self.kind = kind
        self.context = context
        self.start = start
        self.size = size
        self.read_only = read_only
        self.on_device = kind in (Kind.DEVICE, Kind.VARIABLE)
        self.pages: tuple[int, int] | None = None  # address and length, where they are ours

    def __str__(self) -> str:
        return f"{self.kind.value} {self.start:#x} ({self.size} bytes)"


class AddressSpace:
    def __init__(self) -> None:
        self._regions: list[Region] = []  # by address; the quarantined ones too
        self._quarantine: deque[Region] = deque()
        self._changes = 0

    def find(self, address: int) -> Region | None:
        """The region, live or lately freed, that holds this address."""
        return self.overlapping(address, 1)

    def overlapping(self, address: int, size: int) -> Region | None:
        index = self._count_before(address + size)
        region = self._regions[index - 1] if index else None
        return region if region and address < region.start + region.size else None

    def live(self, kind: Kind | None = None) -> list[Region]:
        return [region for region in list(self._regions) if region.alive and kind in (None, region.kind)]

    def allocate(self, kind: Kind, context: Context, size: int) -> Region:
        padded = round_up(size, _ALIGNMENT)
        usable = round_up(size, libc.PAGE)
        length = usable + libc.PAGE
        base = libc.map_pages(length)
        if base is None:
            raise Refusal(Status.OUT_OF_MEMORY)
        if len(self._regions) < _GUARDED_REGIONS:
            libc.forbid_pages(base + usable, libc.PAGE)
        region = Region(kind, context, base + usable - padded, size)
        region.pages = base, length
        ctypes.memset(region.start, GARBAGE, padded)
        self.add(region)
        return region

    def add(self, region: Region) -> None:
        if region.kind is Kind.DEVICE:
            region.context.used_bytes += region.size
        self._changes += 1
        insort(self._regions, region, key=_start)

    def remove(self, region: Region) -> None:
        if region.kind is Kind.DEVICE:
            region.context.used_bytes -= region.size
        region.alive = False
        if region.pages is None:
            self._forget(region)
            return
        libc.forbid_pages(*region.pages)
        self._quarantine.append(region)
        if len(self._quarantine) > _QUARANTINE:
            self._forget(self._quarantine.popleft())

    def close(self) -> None:
        while self._regions:
            self._forget(self._regions[-1])

    def _count_before(self, address: int) -> int:
        while True:  # a finalizer may free memory just as the search returns
            changes = self._changes
            count = bisect_left(self._regions, address, key=_start)
            if changes == self._changes:
                return count

    def _forget(self, region: Region) -> None:
        index = self._count_before(region.start + 1) - 1
        while self._regions[index] is not region:  # empty module variables can share an address
            index -= 1
        self._changes += 1
        del self._regions[index]
        if region.pages:
            libc.unmap_pages(*region.pages)
