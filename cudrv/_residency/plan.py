"""Where each argument of a call will be on the device. Planning moves nothing, so it can refuse freely.

An argument shares a resident buffer's block, or else travels in the call's one scratch block. A buffer that
some argument touches but cannot share is *loose*: it is evicted, and all the arguments in it travel.
"""

from cudrv._residency.holds import refuse_if_pinned
from cudrv._residency.model import BLOCK_ALIGNMENT, ON_HOST, READ, WRITE, Buffer, Span
from cudrv._residency.ranges import Ranges

Place = tuple[Buffer | None, int]  # a buffer, or None for the scratch block; and an offset
# Bytes to copy: an offset in the scratch block, their number, and where they are on the host. That is an
# address or, for a buffer's own storage, an offset in it; the span tells which.
Leg = tuple[int, int, int, Span]


def freed_error(name: object) -> ValueError:
    return ValueError(f"{name} was freed: a DeviceArray cannot be used after cudrv.free.")


def _start(span: Span) -> tuple[int, int]:
    return (0 if span.buffer is None else span.buffer.key), span.low


class Plan:
    """A `frugal` plan takes the least memory: it shares no block that is larger than the arguments in it."""

    __slots__ = (
        "contested",
        "downloads",
        "loose",
        "places",
        "scratch_bytes",
        "shared",
        "uploads",
        "visible",
        "wanting",
    )

    def __init__(self, spans: list[Span], ranges: Ranges, frugal: bool = False) -> None:
        self.places: dict[Span, Place] = {}
        self.shared: dict[Buffer, int] = {}  # with the access; without READ, the old contents are not needed
        self.loose: dict[Buffer, None] = {}
        self.wanting = False  # for blocks or contents
        self.visible = False  # found on submitting: another library can reach some buffer
        self.contested = False  # likewise: another stream has been using one
        self.scratch_bytes = 0
        self.uploads: list[Leg] = []
        self.downloads: list[Leg] = []
        travellers = []
        for span in spans:
            if span.buffer is not None:
                if span.buffer.current is None:
                    raise freed_error(span.name)
                self._share(span, span.buffer, span.low)
            elif not (ranges.buffers and self._meet(span, ranges.overlapping(span.low, span.high))):
                travellers.append(span)
        if self.wanting or self.loose or frugal:
            travellers += self._loosen(frugal)
        if travellers:
            self._lay_out(travellers)

    def pointers(self, spans: list[Span], scratch: Buffer | None) -> list[int]:
        """Once the buffers have their blocks."""
        base = 0 if scratch is None else scratch.ptr
        pointers = []
        for span in spans:
            holder, offset = self.places[span]
            pointers.append((base if holder is None else holder.ptr) + offset)
        return pointers

    def _share(self, span: Span, buffer: Buffer, offset: int) -> None:
        self.places[span] = (buffer, offset)
        if buffer in self.shared:
            self.shared[buffer] = self.shared.pop(buffer) | span.access | READ  # last, as on the quick path
        else:
            self.shared[buffer] = span.access if span.nbytes == buffer.nbytes else span.access | READ
        if buffer.current is ON_HOST:
            self.wanting = True

    def _meet(self, span: Span, touched: list[Buffer]) -> bool:
        """Share the one range that a host span lies in, or else loosen all that it touches."""
        if touched and span.dense:
            offset = touched[0].offset_of(span.low, span.nbytes, span.alignment)
            if offset is not None:
                self._share(span, touched[0], offset)
                return True
        for buffer in touched:
            refuse_if_pinned(buffer, span.name)
            self.loose[buffer] = None
        return False

    def _loosen(self, frugal: bool) -> list[Span]:
        covered = {buffer for span, (buffer, _) in self.places.items() if buffer and span.nbytes == buffer.nbytes}
        for buffer in self.shared:
            host = buffer.host
            # Our own storage comes back whole once its views have moved as much as that would.
            away = host is not None and host.evicted and (bool(host.holds) or host.rent < buffer.nbytes)
            if (frugal or away) and buffer not in covered and buffer.managed and not buffer.pins:
                self.loose[buffer] = None
        for buffer in self.loose:
            self.shared.pop(buffer, None)
        return [span for span, (buffer, _) in self.places.items() if buffer in self.loose]

    def _lay_out(self, travellers: list[Span]) -> None:
        """Dense spans that overlap form one group, and so share device memory as they share the host's."""
        self.wanting = True
        group: list[Span] = []
        end = 0
        for span in sorted(dict.fromkeys(travellers), key=_start):
            if not span.dense:
                self._add([span], span.nbytes)
            elif group and span.low < end and span.buffer is group[0].buffer:
                group.append(span)
                end = max(end, span.high)
            else:
                if group:
                    self._add(group, end - group[0].low)
                group, end = [span], span.high
        if group:
            self._add(group, end - group[0].low)

    def _add(self, group: list[Span], nbytes: int) -> None:
        first = group[0]
        offset = -(-self.scratch_bytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT
        if len(group) > 1:
            strictest = max(group, key=lambda span: span.alignment)
            offset += (first.low - strictest.low) % strictest.alignment
            misfit = next((span for span in group if (offset + span.low - first.low) % span.alignment), None)
            if misfit is not None:
                if any(span.access & WRITE for span in group):
                    raise ValueError(
                        f"{misfit.name} overlaps another argument, one of them is written, and no one device copy "
                        "could align them both. Pass a copy of one."
                    )
                for span in group:
                    self._add([span], span.nbytes)
                return
        self.scratch_bytes = offset + nbytes
        if first.access & READ or len(group) > 1:
            self.uploads.append((offset, nbytes, first.low, first))
        reached = 0  # so that no byte comes down twice
        for span in group:
            start = offset + span.low - first.low
            self.places[span] = (None, start)
            if span.access & WRITE and start + span.nbytes > reached:
                skip = max(reached - start, 0)
                self.downloads.append((start + skip, span.nbytes - skip, span.low + skip, span))
                reached = start + span.nbytes
