"""`run`, `use`, `peek`, `free` and `modify`."""

from cudrv import _trace
from cudrv._errors import Error, OutOfMemoryError
from cudrv._residency.checks import StrayWriteError
from cudrv._residency.core import operation
from cudrv._residency.holds import holds_of
from cudrv._residency.model import Buffer, Hold, HoldKind, PinKind, Span
from cudrv._residency.operations.base import Operations


class HoldOperations(Operations):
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
        self.exclusively_or_later(lambda: self._release(holds))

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

    def _met(self, span: Span) -> list[Buffer]:
        return self.holds.ranges.overlapping(span.low, span.high) if span.buffer is None else [span.buffer]

    def free(self, span: Span) -> None:
        self.exclusively_or_later(lambda: self._free(span))

    def _free(self, span: Span) -> None:
        if any(buffer.exported for buffer in self._met(span)):
            self.lru.release_others()  # only our own queued work may be keeping the export alive
        buffers, holds = self._met(span), self.holds.uses_within(span) if span.buffer is None else []
        for buffer in buffers:
            for pin in buffer.pins:
                if pin.kind is not PinKind.POINTER:
                    holder = "an export" if pin.kind.exported else "a graph"
                    raise Error(f"This array cannot be freed while {holder} holds it. Drop or close that first.")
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
            self.storage.upload_edits(buffer)
        self.storage.edits.remove(opened.pop())
        self.update_quick()
        for buffer in buffers:
            self.storage.seal(buffer)
