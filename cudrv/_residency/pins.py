"""Pins: why a block may not move. An export, a graph and `ptr` each pin a buffer for as long as their holder lives.

A pinned range must also keep its shape when its holds end, so its pins share one hold of their own, on all of it.
Callers hold the state's lock.
"""

import functools

from cudrv import _trace
from cudrv._held import guards
from cudrv._residency.buffer import Buffer, HoldKind, Pin, PinKind, PinSet
from cudrv._residency.buffers import Buffers
from cudrv._residency.copies import Copies
from cudrv._residency.holds import Holds, run_to_end
from cudrv._residency.journal import Journal
from cudrv._residency.lru import LRU
from cudrv._residency.span import WRITE, Span
from cudrv._streams.order import Order
from cudrv._table import next_key

EXPORTS = (PinKind.EXPORT, PinKind.READ_EXPORT)


class Pins:
    def __init__(
        self, order: Order, lru: LRU, buffers: Buffers, holds: Holds, copies: Copies, journal: Journal
    ) -> None:
        self._order, self._lru, self._buffers = order, lru, buffers
        self._holds, self._copies, self._journal = holds, copies, journal

    def pin(self, span: Span, holder: object, kind: PinKind, outlasts_holds: bool = True) -> tuple[Pin, int]:
        """Pin a span's buffer for `holder`, unless it has already. Return the pin, and the span's device address."""
        buffer, offset = self._buffers.locate(span)
        pin = None if buffer.pins is None else buffer.pins.by_holder.get((id(holder), kind))
        if pin is None or pin() is not holder:
            key = next_key()
            if _trace.on:
                self._journal.note("pin", key=key, span=span.record(), how=kind.value, outlasts=outlasts_holds)
            # Under a limit, rounding that can never be taken back would count against other calls.
            self._journal.attempt(functools.partial(self._buffers.bring_in, buffer, exact=self._lru.limited))
            pin = self.add(buffer, holder, kind, key, outlasts_holds)
        if kind is PinKind.POINTER:
            if buffer not in self._order.addressable:
                self._order.set_addressable(buffer, True)
            if (span.access & WRITE or not buffer.managed) and buffer.pins and not buffer.pins.written_by_address:
                buffer.pins.written_by_address = True
                if buffer.host is not None:
                    self._copies.expect_ptr_writes(buffer)
        if buffer.external:  # every launch that may follow its `ptr` must be ordered against the other library
            self._copies.expect_ptr_writes(buffer)
        return pin, buffer.ptr + offset

    def add(self, buffer: Buffer, holder: object, kind: PinKind, key: int, outlasts_holds: bool = True) -> Pin:
        """Add a pin to a buffer that has a block."""
        pin, pins = Pin(holder, self._lru.table.enqueue), buffer.pins or PinSet()
        pin.key, pin.kind, pin.buffer, pin.holder_id = key, kind, buffer, id(holder)
        needs_hold = outlasts_holds and pins.hold is None
        arrays = [array for hold in buffer.holds if (array := hold.memory()) is not None] if needs_hold else []
        owners = list({id(owner): owner for owner in map(guards.owner_of, arrays)}.values())
        hold = pins.hold
        if owners:
            hold = self._holds.make(
                Span(None, buffer.address, buffer.end, buffer.nbytes, True, owners[0]), HoldKind.PIN
            )
            hold.keep, hold.write_through = owners, any(other.write_through for other in buffer.holds)
            hold.on_write = next((other.on_write for other in buffer.holds if other.on_write), None)

        def commit() -> None:
            if pins.by_holder.get((id(holder), kind)) is not pin:
                pins.counts[kind] += (pin.holder_id, kind) not in pins.by_holder
                pins.by_holder[pin.holder_id, kind] = pin
            buffer.pins, pins.hold = pins, hold
            buffer.mark_unready()
            self._lru.pin(buffer)
            if hold is not None:
                for owner in owners:
                    guards.freeze(hold, owner)
                self._holds.attach(hold, buffer)

        run_to_end(commit)
        if kind is PinKind.EXPORT:
            self._copies.before_write(buffer)
        return pin

    def unpin(self, pin: Pin) -> None:
        """Remove a pin. It is idempotent.

        The pins' hold outlasts them, so that the last write-back can leave the range clean.
        """
        buffer, name = pin.buffer, (pin.holder_id, pin.kind)
        if (pins := buffer.pins) is None:
            return
        if pins.by_holder.get(name) is pin:
            if pin.kind in EXPORTS:
                self._order.wait_for_context(buffer)
            pins.counts[pin.kind] -= 1
            del pins.by_holder[name]
        if not pins.counts[PinKind.POINTER] and buffer in self._order.addressable:
            pins.written_by_address = False
            self._copies.ptr_writable.pop(buffer, None)
            self._order.set_addressable(buffer, False)
        if not pins.by_holder:
            try:
                if pins.hold is not None:
                    self._holds.release([pins.hold], noted=False)
                self._buffers.drop_pins(buffer)
            except BaseException:
                self._lru.table.enqueue(pin)  # nothing else may be left that knows of the hold
                raise

    def of(self, buffer: Buffer) -> list[Pin]:
        return [] if buffer.pins is None else list(buffer.pins.by_holder.values())
