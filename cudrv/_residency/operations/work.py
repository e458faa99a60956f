"""Submitting work, with other libraries' arrays too; capturing it; and pinning what it points to."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from cudrv import _trace
from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._errors import Error
from cudrv._locks import under
from cudrv._residency.core import operation
from cudrv._residency.holds import holds_of
from cudrv._residency.model import WRITE, Buffer, Hold, HoldKind, Pin, PinKind, Span
from cudrv._residency.operations.base import Operations, T
from cudrv._residency.storage import next_key
from cudrv._residency.work import Guests, Recording, Work
from cudrv._streams import Timeline
from cudrv.table import _RemoteArray


class WorkOperations(Operations):
    @operation
    def call(self, work: Work) -> None:
        if self.recordings and (recording := self.recordings.get(threading.get_ident())) is not None:
            self._record(recording, work)
            return
        name, spans, submit, timeline, launches, extras, guests, vet = work
        if timeline is None:
            timeline = self.streams.home if guests is None else self.streams.foreign(next(iter(guests.streams)))
        if timeline.foreign and timeline.handle not in (guests.streams if guests else ()):
            self._enter_foreign(name, timeline)
        if _trace.on:
            _trace.emit("op/call", **self.call_fields(name, spans, timeline, launches))
        try:
            if guests is None:
                self.calls.call(spans, submit, timeline, extras, vet)
            else:
                call = functools.partial(self.calls.call, spans, submit, timeline, extras, vet, guests.arrays)
                self.with_guests(name, timeline, guests, call)
        except BaseException as error:
            self._note_failure(error)
            raise
        self.launches += launches

    def _enter_foreign(self, name: str, timeline: Timeline) -> None:
        """Before each call that touches another library's stream."""
        if timeline.foreign and timeline.handle != CU_STREAM_LEGACY:
            if self.driver.stream_capturing(timeline.handle):
                raise Error(f"{name} cannot be part of another library's graph capture. Use cudrv.capture instead.")
            timeline.resume()

    def call_fields(self, name: str, spans: list[Span], timeline: Timeline, launches: int) -> dict[str, Any]:
        return {
            "state": self.key,
            "name": name,
            "spans": [span.record() for span in spans],
            "positions": [getattr(span.name, "position", -1) for span in spans],
            "stream": timeline.number,
            "launches": launches,
        }

    def with_guests(self, name: str, timeline: Timeline, guests: Guests, call: Callable[[], T]) -> T:
        """Inside an operation: order `call` against the guests' producers, and hold the guests until it is done."""
        producers = []
        for handle in guests.streams:
            self._enter_foreign(name, producer := self.streams.foreign(handle))
            if producer is not timeline:
                producers.append(producer)
        self.limit_guests()
        for producer in producers:
            timeline.follow(producer, producer.advance())
        table = self.lru.table
        entries: list[_RemoteArray] = []

        def let_go() -> None:
            for entry in entries:
                table._free(entry)
            guests.arrays.clear()

        try:
            for ptr, _, _, _ in guests.arrays:
                entry = _RemoteArray(self)
                entry.key = next_key()
                table._insert_unmanaged(entry, ptr)
                entries.append(entry)
            result = call()
        finally:
            self.keep_guests([(timeline, timeline.tick)], guests.nbytes, let_go)
        timeline.mark()
        for producer in producers:
            producer.follow(timeline, timeline.tick)
        if guests.must_wait:
            timeline.wait(timeline.tick)
            self.catch_up()
        return result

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
            if work.vet is not None:
                work.vet(pointers)
        except BaseException:
            for pin in new:
                self.bury(pin)
                recording.pins.pop(pin, None)
            raise
        recording.steps.append((work, pointers, [buffer for buffer, _ in places]))

    def captured_a_write(self, holds: list[Hold]) -> bool:
        """Has this thread's capture recorded a write to memory that no other `run` or `use` holds? Needs no lock."""
        recording = self.recordings.get(threading.get_ident())
        held = [
            buffer
            for hold in holds
            if (buffer := hold._buffer) is not None
            if all(other in holds or other.kind is HoldKind.PIN for other in list(holds_of(buffer)))
        ]
        if recording is None or not held:  # a helper's `run` may end once for each recorded step
            return False
        return any(
            span.access & WRITE and buffer in held
            for work, _, buffers in recording.steps
            for span, buffer in zip(work.spans, buffers, strict=True)
        )

    def set_recording(self, thread: int, recording: Recording | None) -> None:
        def change() -> None:
            if recording is None:
                self.recordings.pop(thread, None)
            else:
                self.recordings[thread] = recording
            self.update_quick()

        under(self.lock, change)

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
            self.storage.upload_edits(buffer)
            self.streams.begin(self.streams.home, buffer, writes=True)
            self.streams.publish(self.streams.home)
        return buffer.ptr + offset

    @operation
    def unpin(self, pins: list[Pin]) -> None:
        for pin in pins:
            self.bury(pin)
