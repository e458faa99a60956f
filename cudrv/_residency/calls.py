"""One call: lease every argument or none, order the work, submit it, and bring plain results back.

Callers hold the state's lock.
"""

from collections.abc import Callable, Sequence

import numpy as np

from cudrv import _trace
from cudrv._errors import OutOfMemoryError
from cudrv._host import Array, address_of
from cudrv._lru import CLOSED, Lease
from cudrv._residency import checks
from cudrv._residency.model import CLEAN, ON_HOST, READ, WRITE, Buffer, Reach, Span
from cudrv._residency.plan import Leg, Plan
from cudrv._residency.ranges import Ranges
from cudrv._residency.storage import Storage
from cudrv._streams import Timeline, Used
from cudrv._transfer.staging import Piece

Submit = Callable[[list[int], int], None]  # takes each span's pointer, and a stream
Vet = Callable[[list[int]], None]  # may refuse those pointers, before any data has moved
Extras = Sequence[tuple[Used, bool]]  # other memory that the work uses, and whether it writes it
Guest = tuple[int, int, int, object]  # another library's array: pointer, bytes, access, and what keeps it alive


def _claim_edit_views(spans: list[Span]) -> None:
    """The view that `modify` gives of a DeviceArray is that array's memory, should one call take them both."""
    for buffer in {span.buffer for span in spans if span.buffer is not None}:
        for span in spans:
            if span.buffer is None and buffer.host and 0 <= span.low - buffer.host.address < buffer.nbytes:
                offset = buffer.offset_of(span.low, span.nbytes, span.alignment) if span.dense else None
                if offset is None:
                    raise ValueError(f"{span.name} is a view of another argument that cannot share it. Pass a copy.")
                span.buffer, span.low, span.high = buffer, offset, offset + span.nbytes


def _reached(plan: Plan, guests: Sequence[Guest], access: int) -> list[Reach]:
    places = plan.places.items()
    ours = [buffer.reach(offset, span.nbytes) for span, (buffer, offset) in places if buffer and span.access & access]
    return [*ours, *((None, ptr, ptr + nbytes) for ptr, nbytes, its_access, _ in guests if its_access & access)]


class Calls:
    def __init__(self, storage: Storage, ranges: Ranges) -> None:
        self._storage = storage
        self._ranges = ranges
        self._lru = storage.lru
        self._streams = storage.streams

    def call(
        self,
        spans: list[Span],
        submit: Submit,
        timeline: Timeline,
        extras: Extras,
        vet: Vet | None,
        guests: Sequence[Guest] = (),
    ) -> None:
        storage = self._storage
        if storage.edits:
            _claim_edit_views(spans)
        plan = Plan(spans, self._ranges)
        if _trace.on:
            self._trace_lookups(spans, plan)
        lease = Lease(self._lru, plan.shared)
        try:
            if plan.wanting:
                plan = self._make_room(spans, plan, lease)
            if vet is not None:
                vet(plan.pointers(spans, lease.scratch))
            if plan.wanting:
                self._fill(plan, lease.scratch, timeline)
            if storage.edits:
                storage.move_reached_edits(_reached(plan, guests, READ | WRITE), upload=True)
            watched = self._watch(plan, lease.scratch, timeline) if storage.checking else None
            try:
                self._submit(spans, plan, lease.scratch, submit, timeline, extras)
            except OutOfMemoryError:  # a kernel's local memory is allocated at its launch
                self._lru.retry(lambda: self._submit(spans, plan, lease.scratch, submit, timeline, extras))
            self._submitted(plan, timeline)
            if watched:
                self._check_promises(watched, timeline)
            if storage.edits:
                storage.move_reached_edits(_reached(plan, guests, WRITE), upload=False)
            if plan.downloads and lease.scratch is not None:
                self._bring_back(plan, lease.scratch, timeline)
        finally:
            lease.release()

    def fetch(self, buffer: Buffer, exact: bool = False) -> None:
        """Have a whole buffer on the device; if `exact`, in a block with no room to spare."""
        lru, table = self._lru, self._lru.table
        lease = Lease(lru, (buffer,))
        try:
            if exact and buffer.size > table._round(buffer.nbytes) and not buffer.pins:
                self._shrink(buffer, lease)
            if not buffer.ptr:
                lru.insist(lambda: lru.place(buffer, exact), buffer.nbytes)
            lru.touch(buffer)
            if buffer.current is ON_HOST:
                self._storage.restore(buffer, self._streams.home)
        finally:
            lease.release()

    def _shrink(self, buffer: Buffer, lease: Lease[Buffer]) -> None:
        lease.scratch = tight = self._storage.new_buffer(lease, buffer.nbytes, buffer.site)
        if not self._lru.place(tight, exact=True, evict=False):
            self._lru.evict(buffer, "rounding")
            return
        home = self._streams.home
        self._streams.begin_all(home, [(buffer, True), (tight, True)])
        self._streams.driver.copy(tight.ptr, buffer.ptr, buffer.nbytes, home.handle)
        if _trace.on:
            _trace.emit("swap", key=buffer.key, other=tight.key)
        buffer.ptr, buffer.size, tight.ptr, tight.size = tight.ptr, tight.size, buffer.ptr, buffer.size

    def _trace_lookups(self, spans: list[Span], plan: Plan) -> None:
        found = [buffer.key for buffer in plan.shared if buffer.ptr]
        missing = [buffer.key for buffer in (*plan.shared, *plan.loose) if buffer.key not in found]
        plain = [span.low for span in spans if span.buffer is None and plan.places[span][0] is None]
        _trace.emit("lookup", found=found, missing=missing, plain=plain)

    # Room

    def _make_room(self, spans: list[Span], plan: Plan, lease: Lease[Buffer]) -> Plan:
        """Fall back on a frugal plan, so that the call fails only if its own bytes do not fit."""
        if self._place(plan, lease, frugal=False):
            return plan

        def attempt() -> bool:
            nonlocal plan
            lease.drop_scratch()
            plan = Plan(spans, self._ranges, frugal=True)
            if self._place(plan, lease, frugal=True):
                return True
            lease.entries = ()  # the collection that follows may reshape these ranges
            return False

        self._lru.insist(attempt, sum(span.nbytes for span in spans))
        return plan

    def _place(self, plan: Plan, lease: Lease[Buffer], frugal: bool) -> bool:
        lru, table = self._lru, self._lru.table
        size_of = table._round if frugal else table._class_of
        needed = size_of(plan.scratch_bytes)
        for buffer in plan.shared:
            if buffer.managed and not buffer.pins:
                needed += size_of(buffer.nbytes) if frugal or not buffer.ptr else buffer.size
        if needed > lru.room():
            return False
        lease.entries = {**plan.shared, **plan.loose} if plan.loose else plan.shared
        for buffer in plan.loose:
            lru.evict(buffer, "partial" if frugal else "overlap")
            self._storage.host_of(buffer).evicted = True
        if frugal:
            for buffer in plan.shared:
                if buffer.size > size_of(buffer.nbytes) and not buffer.pins:
                    lru.evict(buffer, "rounding")
        for buffer in plan.shared:
            if not buffer.ptr and not lru.place(buffer, frugal):
                return False
        if plan.scratch_bytes:
            lease.scratch = self._storage.new_buffer(lease, plan.scratch_bytes, None)
            return lru.place(lease.scratch, frugal)
        return True

    # Data

    def _pieces(self, legs: list[Leg]) -> list[Piece]:
        pieces = []
        for offset, nbytes, low, span in legs:
            if span.buffer is not None:
                host = self._storage.host_of(span.buffer)
                host.rent += nbytes
                low += host.address
            pieces.append(Piece(offset, nbytes, low, None if span.dense else span.array))
        return pieces

    def _fill(self, plan: Plan, scratch: Buffer | None, timeline: Timeline) -> None:
        storage = self._storage
        for buffer in plan.loose:
            storage.write_back(buffer)
        for buffer, access in plan.shared.items():
            if buffer.current is ON_HOST and (access & READ or storage.checking):
                storage.restore(buffer, timeline)
        if plan.uploads and scratch is not None:
            storage.copy(scratch, self._pieces(plan.uploads), timeline, upload=True)

    def _submit(
        self, spans: list[Span], plan: Plan, scratch: Buffer | None, submit: Submit, timeline: Timeline, extras: Extras
    ) -> None:
        storage, streams = self._storage, self._streams
        uses: list[tuple[Used, bool]] = [*extras]
        for buffer, access in plan.shared.items():
            buffer.gate = CLOSED
            self._lru.touch(buffer)
            if buffer.shared:
                streams.absorb(buffer)
                plan.visible = True
            if access & WRITE and buffer.current is CLEAN:
                storage.mark_dirty(buffer)
            uses.append((buffer, access >= WRITE))
        if scratch is not None:
            uses.append((scratch, True))
        plan.contested = streams.begin_all(timeline, uses)
        submit(plan.pointers(spans, scratch), timeline.handle)

    def _submitted(self, plan: Plan, timeline: Timeline) -> None:
        storage, streams = self._storage, self._streams
        for buffer in plan.shared:
            if buffer.current is ON_HOST:  # it was not uploaded, because the work writes all of it
                storage.host_of(buffer).evicted = False
                storage.mark_dirty(buffer)
            if timeline is streams.home and not (plan.visible and buffer.shared):
                buffer.open_gate()
        if plan.visible:
            streams.publish(timeline)
        else:
            streams.finish(timeline, plan.contested)

    def _bring_back(self, plan: Plan, scratch: Buffer, timeline: Timeline) -> None:
        try:
            self._storage.copy(scratch, self._pieces(plan.downloads), timeline, upload=False)
        finally:
            for buffer in plan.loose:
                self._storage.seal(buffer)

    # check-host

    def _read(self, buffer: Buffer, offset: int, nbytes: int, timeline: Timeline) -> Array:
        data = np.empty(nbytes, np.uint8)
        self._storage.transfer.download(buffer, [Piece(offset, nbytes, address_of(data))], timeline)
        return data

    def _watch(self, plan: Plan, scratch: Buffer | None, timeline: Timeline) -> list[tuple[Span, Buffer, int, Array]]:
        """The contents before the work, of each argument with a promise that no overlap makes moot."""
        watched = []
        for buffer in plan.shared:
            self._storage.verify(buffer)
        for span, (holder, offset) in plan.places.items():
            block = holder or scratch
            neighbours = [
                other
                for other, (other_holder, start) in plan.places.items()
                if other is not span and other_holder is holder and -other.nbytes < start - offset < span.nbytes
            ]
            if block is None or block.shared or not hasattr(span.array, "dtype"):
                continue
            if span.access == READ and not any(other.access & WRITE for other in neighbours):
                watched.append((span, block, offset, self._read(block, offset, span.nbytes, timeline)))
            elif span.access == WRITE and not neighbours:
                pattern = checks.unwritten_pattern(span.nbytes)
                if holder is not None:
                    self._storage.mark_dirty(holder)
                self._storage.transfer.upload(block, [Piece(offset, span.nbytes, address_of(pattern))], timeline)
                watched.append((span, block, offset, pattern))
        return watched

    def _check_promises(self, watched: list[tuple[Span, Buffer, int, Array]], timeline: Timeline) -> None:
        for span, block, offset, before in watched:
            after = self._read(block, offset, span.nbytes, timeline)
            if span.access == READ:
                checks.check_unchanged(span.name, before, after)
            else:
                checks.check_all_written(span.name, before, after, span.array.dtype.itemsize)
