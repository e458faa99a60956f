"""The test of `const`, `readonly` and `writeonly`. The caller holds the state's lock.

The check-host flag asks for it. So does a read-only array, where the kernel's code has a store through its pointer.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cudrv._call.placement import Placement
from cudrv._errors import Error
from cudrv._host import Array, address_of
from cudrv._residency.buffer import Buffer
from cudrv._residency.copies import Copies
from cudrv._residency.span import READ, WRITE, Span
from cudrv._streams.timeline import Timeline
from cudrv._transfer.staging import Piece


class _Promised(NamedTuple):
    span: Span
    promise: int
    buffer: Buffer
    offset: int
    before: Array


def _unwritten(span: Span, count: int, first: int) -> Error:
    return Error(
        f"check-host: {span.name} is writeonly, but the kernel left {count} element(s) unwritten, the first at flat "
        f"index {first}. Drop writeonly, or write every element."
    )


class PromiseCheck:
    """Made before the work, it notes the contents of each argument whose promise no overlap makes moot."""

    def __init__(
        self,
        promises: Mapping[Span, int],
        copies: Copies,
        placement: Placement,
        scratch: Buffer | None,
        timeline: Timeline,
    ) -> None:
        self._transfer, self._timeline = copies.transfer, timeline
        self._prefix = "check-host: " * copies.checking
        self._promised: list[_Promised] = []
        for span, promise in promises.items():
            holder, offset = placement.places[span]
            buffer = holder or scratch
            neighbours = [
                other
                for other, (other_holder, start) in placement.places.items()
                if other is not span and other_holder is holder and -other.nbytes < start - offset < span.nbytes
            ]
            if buffer is None or buffer.external or span.array is None:
                continue
            if promise == READ and not any(other.access & WRITE for other in neighbours):
                self._promised.append(_Promised(span, promise, buffer, offset, self._read(buffer, offset, span.nbytes)))
            elif promise == WRITE and not neighbours:
                pattern = np.random.default_rng(span.nbytes).integers(0, 256, span.nbytes, np.uint8)
                if span.access == READ:  # the code has no store at all
                    raise _unwritten(span, span.nbytes // span.array.dtype.itemsize, 0)
                if holder is not None:
                    copies.before_write(holder)
                self._transfer.upload(buffer, [Piece(offset, span.nbytes, address_of(pattern))], timeline)
                self._promised.append(_Promised(span, promise, buffer, offset, pattern))

    def _read(self, buffer: Buffer, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        self._transfer.download(buffer, [Piece(offset, nbytes, address_of(data))], self._timeline)
        return data

    def verify(self) -> None:
        """Raise if the work wrote a const or readonly argument, or left part of a writeonly one unwritten."""
        for span, promise, buffer, offset, before in self._promised:
            same = before == self._read(buffer, offset, span.nbytes)
            if promise == READ and not same.all():
                if span.access == READ:  # it may be resident, and nothing will bring the write to the host
                    self._transfer.upload(buffer, [Piece(offset, span.nbytes, address_of(before))], self._timeline)
                raise Error(
                    f"{self._prefix}{span.name} is const or readonly, but the kernel wrote it. If that is meant, "
                    "drop the const or the readonly, and pass a writeable array."
                )
            if promise == WRITE:
                itemsize = span.array.dtype.itemsize
                unchanged = np.flatnonzero(same.reshape(-1, itemsize).all(axis=1))
                by_chance = len(before) / itemsize * 0.5 ** (8 * min(itemsize, 16))
                if len(unchanged) > (0 if by_chance < 1e-4 else by_chance + 6 * math.sqrt(by_chance) + 2):
                    raise _unwritten(span, len(unchanged), unchanged[0])
