"""Where each argument of a call will be on the device. Deciding that moves nothing, so it can refuse freely.

An argument shares a resident buffer's block, or else is copied into the call's one scratch block. A buffer that some
argument touches but cannot share must be evicted, and then all the arguments in it are copied.
"""

from typing import NamedTuple

from cudrv._call.gaps import LEAST_BYTES, Gap
from cudrv._residency.buffer import BLOCK_ALIGNMENT, ON_HOST, Buffer
from cudrv._residency.buffers import Buffers
from cudrv._residency.holds import refuse_if_pinned
from cudrv._residency.span import READ, WRITE, Span, freed_error


class ScratchCopy(NamedTuple):
    offset: int  # in the scratch block
    nbytes: int
    start: int  # a host address or, if the span has a buffer, an offset in that buffer's storage
    span: Span


def _start(span: Span) -> tuple[int, int]:
    return (0 if span.buffer is None else span.buffer.key), span.low


def _written(group: list[Span]) -> list[Span]:
    return [span for span in group if span.access & WRITE]


class Placement:
    """The places of one call's spans, and the copies and evictions that they need.

    An `exact_fit` takes the least memory: it shares no block that is larger than the arguments in it. `with_gaps` puts
    a gap after each copied argument, and before each that is written.
    """

    def __init__(self, spans: list[Span], buffers: Buffers, exact_fit: bool = False, with_gaps: bool = False) -> None:
        self.places: dict[Span, tuple[Buffer | None, int]] = {}  # a buffer, or None for scratch; and an offset
        self.resident: dict[Buffer, int] = {}  # with the access; without READ, the old contents are not needed
        self.must_evict: dict[Buffer, None] = {}
        self.needs_upload = False  # some argument needs a block, and usually an upload into it
        self.scratch_bytes = 0
        self.uploads: list[ScratchCopy] = []
        self.downloads: list[ScratchCopy] = []
        self.unfilled: list[ScratchCopy] = []  # the writeonly arguments, which are not uploaded
        self.gaps: list[Gap] = []
        self._gap_bytes = LEAST_BYTES * with_gaps
        self._last_written: object = None  # the name of the argument that the scratch block ends with, if it is written
        copied = []
        for span in spans:
            if span.buffer is not None:
                if span.buffer.current is None:
                    raise freed_error(span.name)
                self._share(span, span.buffer, span.low)
            elif not ((touched := buffers.lookup(span.low, span.high)) and self._share_or_evict(span, touched)):
                copied.append(span)
        if self.needs_upload or self.must_evict or exact_fit:
            copied += self._choose_evictions(exact_fit)
        if copied:
            self._lay_out(copied)

    def pointers(self, spans: list[Span], scratch: Buffer | None) -> list[int]:
        """Return each span's device address, once the buffers have their blocks."""
        base = 0 if scratch is None else scratch.ptr
        return [(buffer.ptr if buffer else base) + offset for buffer, offset in map(self.places.__getitem__, spans)]

    def _share(self, span: Span, buffer: Buffer, offset: int) -> None:
        self.places[span] = (buffer, offset)
        if buffer in self.resident:  # it moves to the end, so that the LRU order follows the arguments'
            self.resident[buffer] = self.resident.pop(buffer) | span.access | READ
        else:
            self.resident[buffer] = span.access if span.nbytes == buffer.nbytes else span.access | READ
        if buffer.current is ON_HOST:
            self.needs_upload = True

    def _share_or_evict(self, span: Span, touched: list[Buffer]) -> bool:
        """Let a host span share the range that it lies in and return True, or else mark its ranges for eviction."""
        if span.dense and (offset := touched[0].offset_of(span.low, span.nbytes, span.alignment)) is not None:
            self._share(span, touched[0], offset)
            return True
        for buffer in touched:
            refuse_if_pinned(buffer, span.name)
            self.must_evict[buffer] = None
        return False

    def _choose_evictions(self, exact_fit: bool) -> list[Span]:
        """Choose the buffers that stay on the host while their slices are copied, and return the spans in them."""
        covered = {buffer for span, (buffer, _) in self.places.items() if buffer and span.nbytes == buffer.nbytes}
        for buffer in self.resident:
            host = buffer.host
            # A DeviceArray comes back whole once its slices have moved as much as that would.
            stays_out = host and host.evicted and (host.holds or host.bytes_moved_since_eviction < buffer.nbytes)
            if (exact_fit or stays_out) and buffer not in covered and buffer.managed and not buffer.pins:
                self.must_evict[buffer] = None
        for buffer in self.must_evict:
            self.resident.pop(buffer, None)
        return [span for span, (buffer, _) in self.places.items() if buffer in self.must_evict]

    def _lay_out(self, spans: list[Span]) -> None:
        """Give the copied spans their places in the scratch block.

        Dense spans that overlap form one group, and so share device memory as they share the host's. The groups that
        are written come last, so that they come down together.
        """
        self.needs_upload = True
        groups: list[tuple[list[Span], int]] = []  # each with its bytes
        group: list[Span] = []
        end = 0
        for span in sorted(dict.fromkeys(spans), key=_start):
            if not span.dense:
                groups.append(([span], span.nbytes))
            elif group and span.low < end and span.buffer is group[0].buffer:
                group.append(span)
                end = max(end, span.high)
            else:
                if group:
                    groups.append((group, end - group[0].low))
                group, end = [span], span.high
        if group:
            groups.append((group, end - group[0].low))
        for group, nbytes in sorted(groups, key=lambda each: _written(each[0]) != []):
            self._add(group, nbytes)
        if self._gap_bytes:
            self._add_gap(self._next_offset(), None)

    def _next_offset(self) -> int:
        return -(-(self.scratch_bytes + self._gap_bytes) // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT

    def _add_gap(self, end: int, precedes: object) -> None:
        start, self.scratch_bytes = self.scratch_bytes, end
        self.gaps.append(Gap(start, end - start, len(self.gaps), self._last_written, precedes))

    def _add(self, group: list[Span], nbytes: int) -> None:
        """Append a group of overlapping spans to the scratch block, with the copies that it needs."""
        first, written = group[0], _written(group)
        offset = self._next_offset() if self.scratch_bytes or written else 0
        if len(group) > 1:
            strictest = max(group, key=lambda span: span.alignment)
            offset += (first.low - strictest.low) % strictest.alignment
            misfit = next((span for span in group if (offset + span.low - first.low) % span.alignment), None)
            if misfit is not None:
                if written:
                    raise ValueError(
                        f"{misfit.name} overlaps another argument, one of them is written, and no one device copy "
                        "could align them both. Pass a copy of the one that is only read."
                    )
                for span in group:
                    self._add([span], span.nbytes)
                return
        if self._gap_bytes and offset:
            self._add_gap(offset, written[0].name if written else None)
            self._last_written = max(written, key=lambda span: span.high).name if written else None
        self.scratch_bytes = offset + nbytes
        if first.access & READ or len(group) > 1:
            self.uploads.append(ScratchCopy(offset, nbytes, first.low, first))
        else:
            self.unfilled.append(ScratchCopy(offset, nbytes, first.low, first))
        reached = 0  # so that no byte comes down twice
        for span in group:
            start = offset + span.low - first.low
            self.places[span] = (None, start)
            if span.access & WRITE and start + span.nbytes > reached:
                skip = max(reached - start, 0)
                self.downloads.append(ScratchCopy(start + skip, span.nbytes - skip, span.low + skip, span))
                reached = start + span.nbytes
