"""Copies and fills, as they wait in a queue."""

import ctypes
from collections.abc import Sequence
from time import perf_counter

from cudrv._driver.abi import Status
from cudrv._sim import libc
from cudrv._sim.memory import Kind, Region
from cudrv._sim.status import Fault
from cudrv._sim.work import Action, Operation

_STAGED_BYTES_PER_SLOT = 256 * 1024


class Copy(Action):
    """Reads its source when it runs."""

    __slots__ = ("_destination", "_registered", "_size", "_source")

    def __init__(self, destination: int, source: int, size: int, regions: Sequence[Region]) -> None:
        super().__init__(regions)
        self._destination, self._source, self._size = destination, source, size
        self._registered = [region for region in regions if region.kind is Kind.REGISTERED]

    def run(self, operation: Operation, timeout: float) -> float:
        for region in self._registered:
            if not libc.is_mapped(region.start, region.size):
                raise Fault(Status.ILLEGAL_ADDRESS, f"use after free: {self} uses unmapped {region}")
        start = perf_counter()
        ctypes.memmove(self._destination, self._source, self._size)
        return perf_counter() - start

    def __str__(self) -> str:
        return "a copy"


class StagedUpload(Action):
    """An upload from pageable memory, whose data was taken at the call."""

    __slots__ = ("_data", "_destination", "weight")

    def __init__(self, destination: int, source: int, size: int, region: Region) -> None:
        super().__init__((region,))
        self._destination = destination
        self._data = libc.read(source, size)
        self.weight = 1 + size // _STAGED_BYTES_PER_SLOT

    def run(self, operation: Operation, timeout: float) -> float:
        start = perf_counter()
        ctypes.memmove(self._destination, self._data, len(self._data))
        return perf_counter() - start

    def __str__(self) -> str:
        return "an upload"


class Fill(Action):
    __slots__ = ("_destination", "_pattern", "_size")

    def __init__(self, destination: int, pattern: bytes, size: int, region: Region) -> None:
        super().__init__((region,))
        self._destination, self._pattern, self._size = destination, pattern, size

    def run(self, operation: Operation, timeout: float) -> float:
        start = perf_counter()
        if len(set(self._pattern)) == 1:
            ctypes.memset(self._destination, self._pattern[0], self._size)
        else:
            filled = len(self._pattern)
            ctypes.memmove(self._destination, self._pattern, filled)
            while filled < self._size:
                ctypes.memmove(self._destination + filled, self._destination, min(filled, self._size - filled))
                filled *= 2
        return perf_counter() - start

    def __str__(self) -> str:
        return "a fill"
