"""The general path of one piece of work: place its arrays, upload, order, submit, and bring plain results back.

It leases every argument or none. It holds the state's lock throughout, except while it waits for its results.
"""

import operator
import time
from typing import Any

import numpy as np

from cudrv import _trace
from cudrv._call import borrowed, capture
from cudrv._call.gaps import Gap, pattern
from cudrv._call.placement import Placement, ScratchCopy
from cudrv._call.promises import PromiseCheck
from cudrv._call.work import CHECKED, Work
from cudrv._errors import BoundsError, OutOfMemoryError
from cudrv._held import guards
from cudrv._host import address_of
from cudrv._residency.buffer import DIRTY, ON_HOST, Buffer
from cudrv._residency.edits import DeviceExtent
from cudrv._residency.lru import Lease
from cudrv._residency.residency import Residency
from cudrv._residency.span import READ, WRITE, Interval, Span, whole_span
from cudrv._signals import reraise_if_signalled
from cudrv._streams.order import Used
from cudrv._streams.timeline import Timeline
from cudrv._transfer.staging import Piece

_OFFSET = operator.attrgetter("offset")


def execute(memory: Residency, work: Work) -> None:
    """Carry out one piece of work, or record it if a capture is open."""
    if capture.recordings and (recording := capture.current()) is not None:
        recording.record(memory, work)
        return
    timeline = work.timeline or memory.streams.home
    if work.borrowed or timeline.foreign:
        timeline = work.timeline or memory.streams.foreign(work.borrowed[0][0].stream)
        if borrowed.record_in_their_capture(memory, work, timeline):
            return
    if work.checked is None or CHECKED not in memory.obstacles:
        memory.lock.run(_Call(memory, work, timeline).run)
        return
    findings: list[Exception] = []
    memory.lock.run(_Call(memory, work._replace(submit=work.checked(findings)), timeline).run)
    for warning in [each for each in findings if isinstance(each, Warning)]:
        _trace.warn_user(warning)
    findings[:] = [each for each in findings if not isinstance(each, Warning)]
    if findings:
        raise findings.pop(0)  # a name for it here would be a cycle, which keeps the call's arrays alive


def call_fields(memory: Residency, name: str, spans: list[Span], timeline: Timeline, launches: int) -> dict[str, Any]:
    """Return the fields of a trace's `op/call` event."""
    return {
        "state": memory.journal.key,
        "name": name,
        "spans": [span.record() for span in spans],
        "positions": [getattr(span.name, "position", -1) for span in spans],
        "stream": timeline.number,
        "launches": launches,
    }


def lookup_fields(spans: list[Span], placement: Placement) -> dict[str, Any]:
    """Return the fields of a trace's `lookup` event."""
    missing = [buffer.key for buffer in placement.resident if not buffer.ptr]
    return {
        "found": [buffer.key for buffer in placement.resident if buffer.ptr],
        "missing": missing + [buffer.key for buffer in placement.must_evict],
        "plain": [span.low for span in spans if span.buffer is None and placement.places[span][0] is None],
    }


def _claim_edit_views(spans: list[Span]) -> None:
    """Turn each span of a `modify` view into a span of its DeviceArray, if the call takes them both."""
    for buffer in {span.buffer for span in spans if span.buffer is not None and span.buffer.host}:
        for span in spans:
            if span.buffer is None and buffer.address <= span.low < buffer.end:
                offset = buffer.offset_of(span.low, span.nbytes, span.alignment) if span.dense else None
                if offset is None:
                    raise ValueError(f"{span.name} is a view of another argument that cannot share it. Pass a copy.")
                span.buffer, span.low, span.high = buffer, offset, offset + span.nbytes


class _Call:
    """One execution of a `Work`. Its `run` is called under the state's lock."""

    def __init__(self, memory: Residency, work: Work, timeline: Timeline) -> None:
        self._memory, self._work, self._timeline, self._spans = memory, work, timeline, work.spans

    def run(self) -> None:
        memory, work = self._memory, self._work
        if memory.edits.open:
            _claim_edit_views(self._spans)
        if memory.copies.ptr_writable:
            self._spans = self._with_ptr_writable()
        if _trace.on:
            _trace.emit("op/call", **call_fields(memory, work.name, self._spans, self._timeline, work.launches))
        memory.journal.attempt(self._run)

    def _with_ptr_writable(self) -> list[Span]:
        """Return the work's spans and, for a launch, those of the buffers that it may write through their `ptr`."""
        ptr_writable = self._memory.copies.ptr_writable if self._work.launches else ()
        return [*self._work.spans, *(whole_span(buffer, READ | WRITE) for buffer in ptr_writable)]

    def _run(self) -> None:
        memory, work, timeline = self._memory, self._work, self._timeline
        self._placement = Placement(self._spans, memory.buffers, with_gaps=bool(work.launches))
        if _trace.on:
            _trace.emit("lookup", **lookup_fields(self._spans, self._placement))
        self._lease = lease = Lease(memory.lru, self._placement.resident)
        try:
            memory.copies.spilling = []
            if self._placement.needs_upload:
                self._make_room()
            if work.check_addresses is not None:
                work.check_addresses(self._placement.pointers(self._spans, lease.scratch))
            if work.borrowed or timeline.foreign:
                borrowed.ordered_with_producers(memory, work, timeline, self._upload_and_submit)
            else:
                self._upload_and_submit()
            memory.launches += work.launches
            memory.copies.finish_spills()
            if self._placement.downloads and lease.scratch is not None:
                self._bring_back(lease.scratch)
        finally:
            if memory.lock.owned():
                lease.release()
                if memory.driver.fault is None:
                    memory.copies.finish_spills()
        if not all(array.stream_known for array, _ in work.borrowed):
            memory.lock.wait([(timeline, timeline.tick)])
            memory.lock.prepare()

    # Room

    def _make_room(self) -> None:
        """Get blocks for the arguments, at an exact fit if need be, so that only their own bytes can be too many."""

        def attempt() -> bool:
            self._lease.drop_scratch()
            self._spans = self._with_ptr_writable()  # a collection may have freed some of them
            self._placement = Placement(self._spans, self._memory.buffers, exact_fit=True)
            if self._malloc(exact_fit=True):
                return True
            self._lease.buffers = ()  # the collection that follows may reshape these ranges
            return False

        if not self._malloc(exact_fit=False):
            self._memory.lru.require(attempt, sum(span.nbytes for span in self._spans))

    def _malloc(self, exact_fit: bool) -> bool:
        """Evict what the placement says, and allocate the blocks that are missing. Return False if they do not fit."""
        memory, lru, placement, lease = self._memory, self._memory.lru, self._placement, self._lease
        size_of = memory.table.whole_chunks if exact_fit else memory.table.size_class
        needed = size_of(placement.scratch_bytes)
        for buffer in placement.resident:
            if buffer.managed and not buffer.pins:
                needed += size_of(buffer.nbytes) if exact_fit or not buffer.ptr else buffer.size
        if needed > lru.room():
            return False
        lease.buffers = placement.resident.keys() | placement.must_evict.keys()
        for buffer in placement.must_evict:
            lru.evict(buffer, "partial" if exact_fit else "overlap")
            memory.copies.host_of(buffer).evicted = True
        if exact_fit:
            for buffer in placement.resident:
                if buffer.size > size_of(buffer.nbytes) and not buffer.pins:
                    lru.evict(buffer, "rounding")
        for buffer in placement.resident:
            if not buffer.ptr and not lru.malloc(buffer, exact_fit):
                return False
        if placement.scratch_bytes:
            lease.scratch = memory.buffers.new(lease, placement.scratch_bytes, None)
            return lru.malloc(lease.scratch, exact_fit)
        return True

    # Data

    def _pieces(self, copies: list[ScratchCopy]) -> list[Piece]:
        pieces = []
        for offset, nbytes, start, span in copies:
            base = 0
            if span.buffer is not None:
                self._memory.copies.host_of(span.buffer).bytes_moved_since_eviction += nbytes
                base = span.buffer.address
            pieces.append(Piece(offset, nbytes, base + start, None if span.dense else span.array))
        return pieces

    def _reached(self, access: int) -> list[DeviceExtent]:
        """Return the device addresses of the resident and borrowed arguments that have any of this access."""
        places = [(span, buffer, offset) for span, (buffer, offset) in self._placement.places.items() if buffer]
        ours = [
            (at, at.ptr + offset, at.ptr + offset + span.nbytes) for span, at, offset in places if span.access & access
        ]
        return [*ours, *((None, a.ptr, a.ptr + a.nbytes) for a, how in self._work.borrowed if how & access)]

    def _upload_and_submit(self) -> None:
        memory, copies, placement, timeline = self._memory, self._memory.copies, self._placement, self._timeline
        scratch = self._lease.scratch
        for buffer in placement.must_evict:
            copies.write_back(buffer)
        for buffer, access in placement.resident.items():
            if buffer.current is ON_HOST and (access & READ or copies.checking):
                copies.restore(buffer, timeline)
            elif copies.checking:
                copies.check_host(buffer)
        if scratch is not None and (placement.uploads or placement.gaps):
            pieces, began = self._pieces(placement.uploads), time.perf_counter()
            fillings = [gap.filling() for gap in placement.gaps if copies.transfer.is_small(placement.scratch_bytes)]
            if pieces or fillings:
                label = copies.transfer.label(pieces, timeline, upload=True)
                copies.transfer.upload(scratch, sorted(pieces + fillings, key=_OFFSET), timeline, label)
            if pieces:
                copies.count(scratch, pieces, timeline, True, began)
        if memory.edits.open:
            memory.edits.move_reached(self._reached(READ | WRITE), upload=True)
        promised = self._work.promises
        promises = PromiseCheck(promised, copies, placement, scratch, timeline) if promised else None
        self._write_through: dict[Buffer, bool] = {}  # with whether each was clean before
        try:
            contested = self._submit()
        except OutOfMemoryError as error:  # a kernel's local memory is allocated at its launch
            reraise_if_signalled(error)
            contested = memory.lru.retry(self._submit)
        self._after_submitting(contested)
        if promises is not None:
            promises.verify()
        if memory.edits.open:
            memory.edits.move_reached(self._reached(WRITE), upload=False)
        written: dict[Buffer | None, list[Interval]] = {}
        for span, (holder, offset) in placement.places.items() if self._write_through else ():
            if span.access & WRITE:
                written.setdefault(holder, []).append((offset, offset + span.nbytes))
        for buffer, was_clean in self._write_through.items():
            copies.write_through(buffer, written[buffer], was_clean)

    def _writes_unguarded_array(self, buffer: Buffer) -> bool:
        """Is a buffer written through an array whose reads cannot be made to fetch, such as a tensor's memory?"""
        places = self._placement.places.items() if buffer.holds else ()
        arrays = [span.array for span, (holder, _) in places if holder is buffer and span.access & WRITE]
        return any(issubclass(type(array), np.ndarray) and id(array) not in guards.by_array for array in arrays)

    def _will_write(self, buffer: Buffer) -> None:
        """Mark a buffer as written, and note whether its results must come to the host at once."""
        copies, was_clean = self._memory.copies, buffer.current is not DIRTY
        if copies.before_write(buffer) or self._writes_unguarded_array(buffer):
            self._write_through.setdefault(buffer, was_clean)
        elif buffer in copies.ptr_writable and not (copies.edited(buffer) or buffer.external):
            del copies.ptr_writable[buffer]

    def _submit(self) -> bool:
        """Order, stamp and submit the work. Return True if other streams have been using its memory."""
        memory, order, placement, timeline = self._memory, self._memory.order, self._placement, self._timeline
        scratch = self._lease.scratch
        uses: list[tuple[Used, bool]] = [variables.activate() for variables in self._work.variables]
        for buffer, access in placement.resident.items():
            memory.lru.touch(buffer)
            if buffer.external:
                order.wait_for_context(buffer)
            if access & WRITE and buffer.current is not ON_HOST:
                self._will_write(buffer)
            uses.append((buffer, access >= WRITE))
        if scratch is not None:
            uses.append((scratch, True))
        if self._work.launches:
            order.serialise(timeline)
        timeline.send()  # so that this is not gathered
        contested = order.begin(timeline, uses)
        if scratch is not None and not memory.copies.transfer.is_small(placement.scratch_bytes):
            for gap in map(Gap.filling, placement.gaps):  # too small to be worth the ring
                memory.driver.upload(scratch.ptr + gap.offset, gap.address, gap.nbytes, timeline.handle)
        if placement.needs_upload and self._work.launches and not memory.copies.checking:
            self._blank_what_was_not_uploaded()
        timeline.time_as(self._work.name if self._work.launches else None)
        self._work.submit(placement.pointers(self._spans, scratch), timeline)
        return contested

    def _blank_what_was_not_uploaded(self) -> None:
        """Set every bit of the writeonly arguments, which is NaN as a float.

        An element that the kernel skips must not show what the block held before.
        """
        for buffer in self._placement.resident:
            if buffer.current is ON_HOST:
                self._timeline.memset(buffer.ptr, 0xFF, 1, buffer.nbytes)
        if (scratch := self._lease.scratch) is not None:
            for offset, nbytes, _, _ in self._placement.unfilled:
                self._timeline.memset(scratch.ptr + offset, 0xFF, 1, nbytes)

    def _after_submitting(self, contested: bool) -> None:
        memory, order, placement, timeline = self._memory, self._memory.order, self._placement, self._timeline
        for buffer in placement.resident:
            if buffer.current is ON_HOST:  # it was not uploaded, because the work writes all of it
                memory.copies.host_of(buffer).evicted = False
                self._will_write(buffer)
        if any(buffer.external for buffer in placement.resident):
            order.make_context_wait(timeline)
        else:
            timeline.finish(contested)

    def _bring_back(self, scratch: Buffer) -> None:
        """Wait for the work, check the gaps, and copy the results from scratch to the plain arrays."""
        memory, copies, timeline = self._memory, self._memory.copies, self._timeline
        pieces, began = self._pieces(self._placement.downloads), time.perf_counter()
        gaps = [gap for gap in self._placement.gaps if gap.checked]
        if self._placement.must_evict:  # the lock is kept, or another thread could upload such a range without them
            self._check_gaps(scratch, gaps, timeline)
            for buffer in self._placement.must_evict:
                copies.tell_of_write(buffer)
            copies.copy(scratch, pieces, timeline, upload=False)
            return
        self._lease.buffers = ()
        start = gaps[0].offset if gaps else pieces[0].offset
        extent = [Piece(start, gaps[-1].offset + gaps[-1].nbytes - start, 0)] if gaps else pieces
        label = copies.transfer.label(pieces, timeline, upload=False)
        if (slot := copies.transfer.begin_download(scratch, extent, timeline, label)) is not None:
            self._lease.drop_scratch()
            copies.transfer.slots.wait(slot, memory.lock.wait)
            try:
                for gap in gaps:
                    gap.check(slot.bytes[gap.offset - start :][: gap.nbytes])
                # The first piece says where the slot's contents begin.
                copies.transfer.end_download(slot, [Piece(start, 0, slot.address), *pieces])
            finally:  # the results have crossed the bus even if an overrun keeps them from the user
                copies.count(scratch, pieces, timeline, False, began)
            return

        def finish() -> None:
            """Download the results. Another thread calls this early if it needs the memory."""
            if self._lease.scratch is not None:
                try:
                    self._check_gaps(scratch, gaps, memory.streams.home)
                except BoundsError as error:  # it is for this call's own thread to raise
                    reraise_if_signalled(error)
                    overruns.append(str(error))
                else:
                    copies.copy(scratch, pieces, memory.streams.home, upload=False)
                self._lease.drop_scratch()

        overruns: list[str] = []
        try:
            memory.waiting_calls[self] = finish
            memory.lock.wait([(timeline, timeline.tick)])
            finish()
        finally:
            memory.waiting_calls.pop(self, None)
        if overruns:
            raise BoundsError(overruns[0])

    def _check_gaps(self, scratch: Buffer, gaps: list[Gap], timeline: Timeline) -> None:
        """Download and check each gap, where the results are too far apart to come down with them."""
        for gap in gaps:
            found = np.frombuffer(pattern(gap.number), np.uint8, gap.nbytes).copy()  # a trace's replay moves no data
            self._memory.copies.transfer.download(scratch, [Piece(gap.offset, gap.nbytes, address_of(found))], timeline)
            gap.check(found.data)
