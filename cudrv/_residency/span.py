"""Spans, which are the bytes that one argument covers, and arithmetic on intervals of addresses."""

from typing import Any

from cudrv._host import Array, address_of, bounds_of, is_native
from cudrv._residency.buffer import Buffer

READ, WRITE = 1, 2

Interval = tuple[int, int]


class Span:
    """The bytes of one argument. `low` and `high` are offsets in `buffer` or, with no buffer, host addresses."""

    __slots__ = ("access", "alignment", "array", "buffer", "dense", "high", "low", "name", "nbytes")

    def __init__(
        self,
        buffer: Buffer | None,
        low: int,
        high: int,
        nbytes: int,
        dense: bool,
        array: Any,
        access: int = READ,
        alignment: int = 1,
        name: object = "the array",
    ) -> None:
        self.buffer = buffer
        self.low = low
        self.high = high
        self.nbytes = nbytes
        self.dense = dense  # it lies in memory exactly as a kernel wants it
        self.array = array  # keeps the memory alive
        self.access = access
        self.alignment = alignment
        self.name = name  # for messages

    def record(self) -> list[int]:
        """Return the span as a trace records it."""
        key = 0 if self.buffer is None else self.buffer.key
        return [key, self.low, self.high, self.nbytes, self.dense, self.access, self.alignment]


def host_span(array: Array, access: int = READ, alignment: int = 1, name: object = "the array") -> Span:
    nbytes = array.nbytes
    if not nbytes or (array.flags.c_contiguous and is_native(array.dtype)):
        low = address_of(array)
        return Span(None, low, low + nbytes, nbytes, True, array, access, alignment, name)
    return Span(None, *bounds_of(array), nbytes, False, array, access, alignment, name)


def whole_span(buffer: Buffer, access: int) -> Span:
    if buffer.holds:
        return Span(None, buffer.address, buffer.end, buffer.nbytes, True, None, access)
    return Span(buffer, 0, buffer.nbytes, buffer.nbytes, True, None, access)


def freed_error(name: object) -> ValueError:
    return ValueError(f"{name} was freed: a DeviceArray cannot be used after cudrv.free.")


def union(intervals: list[Interval]) -> list[Interval]:
    """Merge the intervals that overlap. Neighbours that only touch stay apart."""
    merged: list[Interval] = []
    for low, high in sorted(intervals):
        if merged and low < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def clip(intervals: list[Interval], low: int, high: int) -> list[Interval]:
    """Return the parts of the intervals that lie from `low` to `high`."""
    return [(max(start, low), min(end, high)) for start, end in intervals if start < high and low < end]


def without(intervals: list[Interval], holes: list[Interval]) -> list[Interval]:
    """Return the parts of the intervals that lie in no hole."""
    for low, high in holes:
        intervals = clip(intervals, 0, low) + clip(intervals, high, 1 << 64)
    return intervals
