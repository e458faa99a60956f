"""The operations on one state's memory. They speak in spans, and each emits the `op/` event that replays it."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cudrv import _trace
from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._errors import Error, OutOfMemoryError
from cudrv._host import Array, address_of
from cudrv._lru import CLOSED, WRITEABLE, Lease
from cudrv._residency.checks import StrayWriteError
from cudrv._residency.core import Core, everyone, operation, reentered
from cudrv._residency.holds import holds_of
from cudrv._residency.model import DIRTY, ON_HOST, Buffer, Hold, HoldKind, Pin, PinKind, Span
from cudrv._residency.plan import freed_error
from cudrv._residency.storage import next_key
from cudrv._residency.work import Guests, Recording, Work
from cudrv._streams import Timeline, poll
from cudrv._transfer.staging import Piece
from cudrv.table import _RemoteArray

T = TypeVar("T")


def holding(span: Span) -> "list[Residency]":
    """The states in which some of a host span is resident, or was lost."""
    return [residency for residency in everyone if residency.concerns(span)]


class Residency(Core):
    def _note(self, kind: str, **fields: Any) -> None:
        _trace.emit(f"op/{kind}", state=self.key, **fields)

    def _note_failure(self, error: BaseException) -> None:
        """The operation that was noted last did not take effect."""
        if _trace.on:
            self._note("failed", error=type(error).__name__)

    def _noting_failure(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except BaseException as error:
            self._note_failure(error)
            raise

    def concerns(self, span: Span) -> bool:
        if not self.holds.ranges.buffers and not self.lost:
            return False
        if self.nested():  # the ranges may be half changed
            return True
        with self.lock:
            lost = any(hold.low < span.high and span.low < hold.high and hold() is not None for hold in self.lost or ())
            return lost or bool(self.holds.ranges.overlapping(span.low, span.high))

    def refuse_if_elsewhere(self, span: Span) -> None:
        """Called without the lock, since it takes the other states'."""
        for other in everyone:
            if other is not self and other.concerns(span) and other.exclusively(lambda o=other: o.concerns(span)):
                raise ValueError(f"{span.name} is resident in another State. Free it there first, or pass a copy.")

    def refuse_if_capturing(self, call: str) -> None:
        if self.recordings and threading.get_ident() in self.recordings:
            raise Error(f"{call} cannot be captured, since it involves the host. Move it out of the capture block.")

    @operation
    def exclusively(self, action: Callable[[], T]) -> T:
        return action()

    # Device arrays

    def allocate(self, owner: object, nbytes: int, site: _trace.Site) -> Buffer:
        # `operation`, written out: its call, and even its `with`, would show in the cost of `empty`.
        if self.busy():
            raise reentered()
        try:
            self.acquire()
            buffer, dead = self.storage.new_buffer(owner, nbytes, site), self.dead
            old = dead[0] if dead and self.quick and not _trace.on else None
            # Loops mostly drop an array just like the one that they make next. Where burying that one would only
            # put its block in the nursery, it goes straight to the new one.
            if type(old) is Buffer and old.nbytes == nbytes and old.gate == WRITEABLE and not (old.host or old.pins):
                self.lru.hand_over(old, buffer)
                buffer.current, old.current = DIRTY, None
                dead.popleft()
            else:
                self._place_new(buffer)
            self.release_lock()
        except BaseException as error:
            self.abort(error)
            raise
        return buffer

    def _place_new(self, buffer: Buffer) -> None:
        self.catch_up()
        if _trace.on:
            self._note("allocate", key=buffer.key, nbytes=buffer.nbytes)
        if buffer.nbytes and not self.lru.place(buffer):
            place = functools.partial(self.lru.place, buffer, exact=True)
            self._noting_failure(lambda: self.lru.insist(place, buffer.nbytes))
        buffer.current = DIRTY
        buffer.gate = WRITEABLE if buffer.ptr and not buffer.away else CLOSED

    @operation
    def adopt(self, owner: object, ptr: int, nbytes: int, guest: object) -> Buffer:
        """Another library's memory, which `guest` keeps alive."""
        buffer = self.storage.new_buffer(owner, nbytes, _trace.user_site())
        if _trace.on:
            self._note("adopt", key=buffer.key, nbytes=nbytes)
        self.guests[buffer] = guest
        self.lru.table._insert_unmanaged(buffer, ptr)
        buffer.current = DIRTY
        return buffer

    def _locate(self, span: Span) -> tuple[Buffer, int]:
        """The buffer that a resident span lies in, and its offset."""
        if span.buffer is not None:
            if span.buffer.current is None:
                raise freed_error(span.name)
            return span.buffer, span.low
        for buffer in self.holds.ranges.overlapping(span.low, span.high):
            if span.dense and (offset := buffer.offset_of(span.low, span.nbytes, span.alignment)) is not None:
                return buffer, offset
        raise ValueError(
            f"{span.name} is not resident, or is not a contiguous, aligned part of what is. "
            "Hold it with cudrv.use or cudrv.run, or pass a DeviceArray."
        )

    @operation
    def read(self, span: Span, out: Array) -> None:
        """Copy part of a buffer that has no host array into contiguous `out`."""
        if _trace.on:
            self._note("read", span=span.record())
        buffer, offset = self._locate(span)
        piece = Piece(offset, span.nbytes, address_of(out))
        if buffer.current is DIRTY:
            self.storage.move_edits(buffer, upload=True)
            if buffer.shared:
                self.streams.absorb(buffer)
            self.storage.copy(buffer, [piece], self.streams.home, upload=False)
        else:
            self.storage.settle(buffer)
            self.storage.transfer.copy_on_host(piece, self.storage.host_of(buffer).address + offset, into_piece=True)

    @operation
    def write(self, span: Span, source: Span) -> None:
        """Copy a current host array over a resident span of the same size."""
        if _trace.on:
            self._note("write", span=span.record())
        storage, home = self.storage, self.streams.home
        buffer, offset = self._locate(span)
        piece = Piece(offset, source.nbytes, source.low, None if source.dense else source.array)
        if buffer.current is ON_HOST:
            storage.write_back(buffer)
            storage.transfer.copy_on_host(piece, storage.host_of(buffer).address + offset, into_piece=False)
            storage.seal(buffer)
            return
        storage.move_edits(buffer, upload=True)
        if buffer.shared:
            self.streams.absorb(buffer)
        self.lru.touch(buffer)
        storage.mark_dirty(buffer)
        storage.copy(buffer, [piece], home, upload=True)
        if buffer.shared:
            self.streams.publish(home)
        storage.move_edits(buffer, upload=False)

    # Calls

    @operation
    def call(self, work: Work) -> None:
        if self.recordings and (recording := self.recordings.get(threading.get_ident())) is not None:
            self._record(recording, work)
            return
        name, spans, submit, timeline, launches, extras, guests = work
        if timeline is None:
            timeline = (
                self.streams.foreign(next(iter(guests.streams))) if guests and guests.streams else self.streams.home
            )
        if timeline.foreign:
            self._refuse_foreign_capture(name, timeline)
        if _trace.on:
            _trace.emit("op/call", **self.call_fields(name, spans, timeline, launches))
        try:
            if guests is None:
                self.calls.call(spans, submit, timeline, extras)
            else:
                self._call_with_guests(work, timeline, guests)
        except BaseException as error:
            self._note_failure(error)
            raise
        self.launches += launches

    def _refuse_foreign_capture(self, name: str, timeline: Timeline) -> None:
        if timeline.handle != CU_STREAM_LEGACY and self.driver.stream_capturing(timeline.handle):
            raise Error(f"{name} cannot be part of another library's graph capture. Use cudrv.capture instead.")

    def call_fields(self, name: str, spans: list[Span], timeline: Timeline, launches: int) -> dict[str, Any]:
        return {
            "state": self.key,
            "name": name,
            "spans": [span.record() for span in spans],
            "positions": [getattr(span.name, "position", -1) for span in spans],
            "stream": timeline.number,
            "launches": launches,
        }

    def _call_with_guests(self, work: Work, timeline: Timeline, guests: Guests) -> None:
        producers = [other for other in map(self.streams.foreign, guests.streams) if other is not timeline]
        for producer in producers:
            timeline.follow(producer, producer.advance())
        table, entries = self.lru.table, list[_RemoteArray]()

        def let_go() -> None:
            for entry in entries:
                table._free(entry)
            guests.arrays.clear()

        try:
            for ptr, _ in guests.arrays:
                entry = _RemoteArray(self)
                entry.key = next_key()
                table._insert_unmanaged(entry, ptr)
                entries.append(entry)
            self.calls.call(work.spans, work.submit, timeline, work.extras)
        finally:
            self.after([(timeline, timeline.tick)], let_go)
        timeline.mark()
        for producer in producers:
            producer.follow(timeline, timeline.tick)
        if guests.must_wait:
            timeline.wait(timeline.tick)
            self.catch_up()

    def _record(self, recording: Recording, work: Work) -> None:
        if work.guests is not None:
            raise Error(f"{work.name} cannot be captured with another library's array. Pass cudrv.asarray(array).")
        try:
            places = [self._locate(span) for span in work.spans]
        except ValueError as error:
            raise Error(f"{work.name} cannot be captured: {error}") from None
        pointers, new = [], []
        try:
            for span, (buffer, offset) in zip(work.spans, places, strict=True):
                pin = self._pin(span, buffer, recording, PinKind.GRAPH)
                if pin not in recording.pins:
                    new.append(pin)
                    recording.pins[pin] = None
                pointers.append(buffer.ptr + offset)
        except BaseException:
            for pin in new:
                self.bury(pin)
                recording.pins.pop(pin, None)
            raise
        recording.steps.append((work, pointers, [buffer for buffer, _ in places]))

    def set_recording(self, thread: int, recording: Recording | None) -> None:
        with self.lock:
            if recording is None:
                self.recordings.pop(thread, None)
            else:
                self.recordings[thread] = recording
            self.update_quick()

    # Pins

    def _pin(self, span: Span, buffer: Buffer, holder: object, kind: PinKind) -> Pin:
        for pin in buffer.pins:
            if pin() is holder and pin.kind is kind:
                return pin
        key = next_key()
        if _trace.on:
            self._note("pin", key=key, span=span.record(), how=kind.value)
        # Under a limit, rounding that can never be taken back would count against other calls.
        self._noting_failure(lambda: self.calls.fetch(buffer, exact=self.lru.limited))
        return self.holds.pin(buffer, holder, kind, key)

    @operation
    def pin(self, span: Span, holder: object, kind: PinKind) -> int:
        """The span's device address, fixed for as long as `holder` lives."""
        buffer, offset = self._locate(span)
        self._pin(span, buffer, holder, kind)
        if kind.exported:
            self.storage.move_edits(buffer, upload=True)
            self.streams.begin(self.streams.home, buffer, writes=True)
            self.streams.publish(self.streams.home)
        return buffer.ptr + offset

    @operation
    def unpin(self, pins: list[Pin]) -> None:
        for pin in pins:
            self.bury(pin)

    # Holds

    def _acquire(self, hold: Hold, span: Span) -> None:
        if _trace.on:
            self._note(
                "hold", key=hold.key, span=span.record(), how=hold.kind.value, owned=hold.owned, owner=hold.owner_id
            )
        self._noting_failure(lambda: self.holds.acquire(hold, span.array))

    @operation
    def hold(self, spans: list[Span], block: object, acquired: list[Hold]) -> None:
        """Begin a `run`. Even after a failure, the caller must `release` what is in `acquired`."""
        # Read-only views go first: after their owner they would look as if the freeze had made them so.
        for span in sorted(spans, key=lambda span: span.array.flags.writeable):
            acquired.append(self.holds.make(span, HoldKind.RUN, block))
            self._acquire(acquired[-1], span)

    def release(self, holds: list[Hold]) -> None:
        """End a `run`."""
        if self.nested():
            self.storage.enqueue(lambda: self._release(holds))
        else:
            self.exclusively(lambda: self._release(holds))

    def _release(self, holds: list[Hold]) -> None:
        stray = None
        for hold in holds:
            if _trace.on and hold._buffer is not None:
                self._note("release", key=hold.key)
            try:
                self.holds.release(hold)
            except StrayWriteError as error:
                stray = str(error)
                self.holds.release(hold)
        if stray is not None:
            raise StrayWriteError(stray)

    @operation
    def use(self, span: Span) -> Hold:
        hold = self.holds.existing_use(span)
        if hold is not None:
            self.holds.name(hold, span.array)
            self._fetch(span)
            return hold
        hold = self.holds.make(span, HoldKind.USE)
        try:
            self._acquire(hold, span)
            self._fetch(span)
        except BaseException:
            if self.driver.fault is None:
                self._release([hold])
            raise
        return hold

    def _fetch(self, span: Span) -> None:
        if _trace.on:
            self._note("fetch", span=span.record())
        buffer, _ = self._locate(span)
        try:
            self._noting_failure(lambda: self.calls.fetch(buffer))
        except OutOfMemoryError:
            if span.nbytes == buffer.nbytes:  # part of a range that cannot fit is usable: it travels with each call
                raise

    @operation
    def fetch(self, span: Span) -> None:
        self._fetch(span)

    def _touched(self, span: Span) -> list[tuple[Buffer, int, int]]:
        """The buffers that a span meets, each with the span's host addresses."""
        if span.buffer is None:
            return [(buffer, span.low, span.high) for buffer in self.holds.ranges.overlapping(span.low, span.high)]
        buffer, _ = self._locate(span)
        address = self.storage.host_of(buffer).address
        return [(buffer, address + span.low, address + span.high)]

    @operation
    def peek(self, span: Span) -> None:
        self._peek(span)

    def _peek(self, span: Span) -> None:
        if _trace.on:
            self._note("peek", span=span.record())
        for buffer, low, high in self._touched(span):
            self.storage.write_back(buffer, low, high)

    def free(self, span: Span) -> None:
        if self.nested():
            self.storage.enqueue(lambda: self._free(span))
        else:
            self.exclusively(lambda: self._free(span))

    def _free(self, span: Span) -> None:
        if span.buffer is not None:
            buffers, holds = [span.buffer], []
        else:
            buffers, holds = self.holds.ranges.overlapping(span.low, span.high), self.holds.uses_within(span)
        for buffer in buffers:
            for pin in buffer.pins:
                if pin.kind is not PinKind.POINTER:
                    raise Error(f"This array cannot be freed while a{'n' * (pin.kind is PinKind.EXPORT)} "
                                f"{pin.kind.value} holds it. Drop or close that first.")  # fmt: skip
        for buffer in buffers:
            if span.buffer is not None or any(hold in holds_of(buffer) for hold in holds):
                for pin in buffer.pins:
                    self.bury(pin)
        if span.buffer is not None:
            self.bury(span.buffer)
            return
        self._release(holds)
        self._peek(span)  # what a `run` still holds

    # Edits

    @operation
    def begin_edit(self, span: Span, opened: list[tuple[int, int]]) -> None:
        """Make the host the truth for a span. Even after a failure, the caller must `end_edit` with `opened`."""
        if _trace.on:
            self._note("edit", span=span.record())
        extent = (span.low, span.high)
        for buffer, low, high in self._touched(span):
            self.storage.write_back(buffer, low, high)
            extent = (low, high)
        self.quick = False
        opened += [extent]
        self.storage.edits += [extent]

    @operation
    def end_edit(self, span: Span, opened: list[tuple[int, int]]) -> None:
        if not opened:
            return
        if _trace.on:
            self._note("edited", span=span.record())
        freed = span.buffer is not None and span.buffer.current is None
        buffers = [] if freed else [buffer for buffer, _, _ in self._touched(span)]
        for buffer in buffers:  # if this fails the edit stays open, which is slow but loses nothing
            self.storage.move_edits(buffer, upload=True)
        self.storage.edits.remove(opened.pop())
        self.update_quick()
        for buffer in buffers:
            self.storage.seal(buffer)

    # The whole state

    def announce(self) -> None:
        """Tell a trace of this state."""
        if _trace.on:
            table = self.lru.table
            self._note("state", total=table._remote.total_memory(), chunk=table._chunk)

    def checkpoint(self) -> "tuple[set[Lease[Buffer]], int]":
        """For the leak check: the open leases, and a key that is below those of all later holds."""
        return set(self.lru.leases), next_key()

    def counters(self) -> dict[str, int]:
        table, storage = self.lru.table, self.storage
        return {
            "live_bytes": table._live_bytes,
            "nursery_bytes": table._held_bytes - table._live_bytes,
            "peak_bytes": table._peak_bytes,
            "driver_allocs": table._driver_allocs,
            "nursery_hits": table._nursery_hits,
            "uploads": storage.uploads,
            "downloads": storage.downloads,
            "bytes_uploaded": storage.bytes_uploaded,
            "bytes_downloaded": storage.bytes_downloaded,
            "evictions": self.lru.evictions,
            "launches": self.launches,
        }

    def wait(self, tasks: list[tuple[Timeline, int]]) -> None:
        """Without holding the lock, so that other threads can go on submitting."""
        for timeline, tick in tasks:
            poll(lambda tick, timeline=timeline: self.exclusively(lambda: timeline.done(tick)), tick)  # type: ignore[misc]
        if self.lingering:
            self.exclusively(lambda: None)

    @operation
    def reclaim(self) -> None:
        if _trace.on:
            self._note("reclaim")
        self.lru.table._clean(self.lru.collect)
        self.lru.table.purge()

    @operation
    def set_limit(self, limit: int) -> None:
        if limit == self.lru.table._limit:
            return
        if _trace.on:
            self._note("limit", limit=limit if limit < self.lru.total else None)
        self._noting_failure(lambda: self.lru.set_limit(limit))

    @operation
    def set_checking(self, checking: bool) -> None:
        if checking == self.storage.checking:
            return
        self.storage.checking = checking
        self.update_quick()
        for buffer in self.holds.ranges.buffers.values():
            self.storage.host_of(buffer).checksums = {}
            if buffer.current is DIRTY:
                self.storage.mark_dirty(buffer)
            self.storage.seal(buffer)

    @operation
    def flush(self) -> None:
        """At exit: write back what is due to memory that may outlive the process."""
        if _trace.on:
            self._note("exit")
        for buffer in list(self.holds.ranges.buffers.values()):
            if not all(hold.owned for hold in holds_of(buffer)):
                self.storage.write_back(buffer)

    @operation
    def release_all(self) -> None:
        """Write everything back, thaw it, and give all memory to the driver."""
        for timeline, tick in self.streams.unfinished():
            timeline.wait(tick)
        for buffer in list(self.lru.pinned):
            for pin in buffer.pins:
                self.bury(pin)
        self._release(self.holds.all())
        for buffer in {*self.lru.order, *self.lru.pinned, *self.storage.with_host, *self.guests}:
            self.bury(buffer)
        for timeline, tick in self.streams.unfinished():
            timeline.wait(tick)
        self.catch_up()
        if _trace.on:
            self._note("close")
        self.lru.table.purge()
