"""Holds and pins: why host memory is resident, and why a block may not move.

Invariants: each resident range is exactly one connected group of overlapping holds. A pinned range cannot
change shape, because its pin has a copy of each hold. Whatever can fail or wait (a write-back) comes before the
bookkeeping, and the bookkeeping is finished in spite of an interrupt.

Callers hold the state's lock.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from cudrv import _host, _trace
from cudrv._host import Array, chain_of
from cudrv._lru import CLOSED
from cudrv._residency import freeze
from cudrv._residency.forms import form_of
from cudrv._residency.model import DIRTY, Buffer, Hold, HoldKind, Pin, PinKind, Span, union
from cudrv._residency.ranges import Ranges
from cudrv._residency.storage import Storage, next_key


def _complete(step: Callable[[], None]) -> None:
    """Run an idempotent step to its end, even if it is interrupted once."""
    try:
        step()
    except BaseException:
        step()
        raise


def _export_under(owner: Array) -> object:
    """A buffer export of the owner's base, which ends when the result is dropped or the owner dies."""
    try:
        export = {0: memoryview(owner.base)}  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return None
    return weakref.ref(owner, functools.partial(export.pop, 0))


def holds_of(buffer: Buffer) -> dict[Hold, None]:
    return {} if buffer.host is None else buffer.host.holds


def refuse_if_pinned(buffer: Buffer, name: object) -> None:
    if buffer.pins:
        raise ValueError(
            f"{name} overlaps resident memory that it cannot share, and that memory cannot move while it is pinned "
            f"({buffer.pins[0].kind.value}). Pass a contiguous, aligned view that lies inside it, or a copy."
        )


class Holds:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.ranges = Ranges()
        self.by_array: dict[int, Hold] = {}  # by the id of the array that was named, for the quick path
        self._uses: dict[tuple[int, int, int], Hold] = {}

    def all(self) -> list[Hold]:
        return [hold for buffer in self.ranges.buffers.values() for hold in holds_of(buffer)]

    def make(self, span: Span, kind: HoldKind, block: object = None) -> Hold:
        """Not yet acquired. Its maker keeps it first, so that no interrupt can orphan an acquired hold."""
        owner = chain_of(span.array)[-1]
        hold = Hold(owner, self._storage.enqueue)
        hold.key, hold.kind, hold.low, hold.high = next_key(), kind, span.low, span.high
        base: object = owner.base  # an unpickled array lies in a bytes object that nobody else has
        hold.owned = owner.flags.owndata or type(base) is bytes
        hold.entire = owner.nbytes == span.nbytes
        hold.export = None if hold.owned else _export_under(owner)
        hold.strong = None if kind is HoldKind.USE else span.array
        hold.block = None if block is None else weakref.ref(block)
        hold.thread, hold.site = threading.get_ident(), _trace.user_site()
        hold.array, hold.header, hold.snapshot = weakref.ref(span.array), None, bytearray()
        hold.array_id, hold.owner_id = id(span.array), id(owner)
        hold._buffer, hold._offset, hold._form = None, 0, 0
        return hold

    def existing_use(self, span: Span) -> Hold | None:
        owner = chain_of(span.array)[-1]
        hold = self._uses.get((id(owner), span.low, span.high))
        return hold if hold is not None and hold() is owner and hold._buffer is not None else None

    def acquire(self, hold: Hold, array: Array) -> None:
        storage = self._storage
        freeze.check_freezable(array)
        touched = self.ranges.overlapping(hold.low, hold.high)
        starts = [storage.host_of(buffer).address for buffer in touched]
        low = min([hold.low, *starts])
        high = max([hold.high, *(start + buffer.nbytes for start, buffer in zip(starts, touched, strict=True))])
        if len(touched) == 1 and touched[0].nbytes == high - low:
            old, new = [], touched[0]
        else:
            for buffer in touched:
                refuse_if_pinned(buffer, "This array")
            for buffer in touched:
                self._empty(buffer)
            old, new = touched, storage.new_range(low, high, hold.site)
        members = [*(other for buffer in old for other in holds_of(buffer)), hold]

        def commit() -> None:
            self._replace(old, [(new, members)])
            self.name(hold, array)
            if hold.kind is HoldKind.USE:
                self._uses[hold.owner_id, hold.low, hold.high] = hold
            if new.current is DIRTY and not hold.owned:
                storage.host_of(new).keep.append(hold())

        _complete(commit)
        if not storage.host_of(new).checksums:
            storage.seal(new)

    def name(self, hold: Hold, array: Array) -> None:
        """Freeze an array object that covers the hold's bytes, and let the quick path know it."""
        freeze.freeze(hold, array)
        if _host.LAYOUT_KNOWN and hold.array() is array:
            hold.header = _host.header_of(array)
            hold.snapshot = bytearray(hold.header)
            hold._form = form_of(array.dtype, hold._offset, freeze.writeable(array), type(array))
            self.by_array[id(array)] = hold

    def _empty(self, buffer: Buffer) -> None:
        """Before a range changes shape."""
        self._storage.lru.evict(buffer, "overlap")
        self._storage.unlock(buffer)

    def _replace(self, old: list[Buffer], new: list[tuple[Buffer, list[Hold]]]) -> None:
        storage = self._storage
        for buffer in old:
            self.ranges.discard(storage.host_of(buffer).address, buffer)
            if _trace.on and buffer.current is not None:
                _trace.emit("range/end", key=buffer.key)
            storage.discard(buffer)
        for buffer, members in new:
            host = storage.host_of(buffer)
            if _trace.on and buffer not in storage.with_host:
                _trace.emit("range/new", key=buffer.key, address=host.address, nbytes=buffer.nbytes, site=buffer.site)
            storage.with_host[buffer] = None
            self.ranges.add(host.address, buffer)
            for hold in members:
                host.holds[hold] = None
                hold._buffer, hold._offset = buffer, hold.low - host.address
                if hold.snapshot and (array := hold.array()) is not None and hold.snapshot == hold.header:
                    self.name(hold, array)  # its alignment in the block may have changed

    def release(self, hold: Hold) -> None:
        """Write back and end a hold. Does nothing to one that is not acquired."""
        buffer, storage = hold._buffer, self._storage
        if buffer is None:
            return
        host = storage.host_of(buffer)
        whole = (host.address, host.address + buffer.nbytes)
        if any(other is not hold and (other.low, other.high) == whole for other in host.holds):
            remaining = [whole]
        else:
            remaining = union([(other.low, other.high) for other in host.holds if other is not hold])
        old, new = [], []
        if remaining == [whole]:
            if hold() is not None:
                storage.write_back(buffer, hold.low, hold.high)
        else:
            storage.write_back(buffer)
            old = [buffer]
            for low, high in remaining:
                members = [other for other in host.holds if other is not hold and low <= other.low < high]
                new.append((storage.new_range(low, high, members[0].site), members))
        if old or not any(other.allows_locking(buffer) for other in host.holds if other is not hold):
            storage.unlock(buffer)

        def commit() -> None:
            self._replace(old, new)
            host.holds.pop(hold, None)
            self.forget(hold)

        _complete(commit)
        for part, _ in new:
            storage.seal(part)

    def forget(self, hold: Hold) -> None:
        freeze.thaw(hold)
        if self.by_array.get(hold.array_id) is hold:
            del self.by_array[hold.array_id]
            if hold._buffer is not None:  # an outer hold on the same array takes over
                for other in holds_of(hold._buffer):
                    if other.array_id == hold.array_id and other.snapshot:
                        self.by_array[other.array_id] = other
                        break
        if self._uses.get((hold.owner_id, hold.low, hold.high)) is hold:
            del self._uses[hold.owner_id, hold.low, hold.high]
        hold._buffer = hold.strong = hold.export = None

    def uses_within(self, span: Span) -> list[Hold]:
        """What `free` ends. A `run` that vanished without ending counts as a `use`."""
        return [
            hold
            for buffer in self.ranges.overlapping(span.low, span.high)
            for hold in holds_of(buffer)
            if hold.low < span.high and span.low < hold.high
            if hold.kind is HoldKind.USE or (hold.block is not None and hold.block() is None)
        ]

    # Pins

    def pin(self, buffer: Buffer, holder: Any, kind: PinKind, key: int) -> Pin:
        """The buffer has a block."""
        storage = self._storage
        pin = Pin(holder, storage.enqueue)
        pin.key, pin.kind, pin.buffer, pin.holds = key, kind, buffer, []
        owners = {(hold.low, hold.high): owner for hold in holds_of(buffer) if (owner := hold()) is not None}
        for (low, high), owner in owners.items():
            pin.holds.append(self.make(Span(None, low, high, high - low, True, owner), HoldKind.PIN))
        buffer.gate = CLOSED

        def commit() -> None:
            if pin not in buffer.pins:
                buffer.pins = (*buffer.pins, pin)
            storage.lru.pin(buffer)
            for hold in pin.holds:
                holds_of(buffer)[hold] = None
                hold._buffer = buffer
                freeze.freeze(hold, owners[hold.low, hold.high])

        _complete(commit)
        if kind is PinKind.EXPORT:
            storage.mark_dirty(buffer)
        return pin

    def unpin(self, pin: Pin) -> None:
        """Idempotent. The pin's holds outlast it, so that the last write-back can leave the range clean."""
        buffer = pin.buffer
        if pin in buffer.pins:
            if pin.kind.exported:
                self._storage.streams.absorb(buffer)

            def commit() -> None:
                buffer.pins = tuple(other for other in buffer.pins if other is not pin)
                if not buffer.pins:
                    self._storage.lru.unpin(buffer)

            _complete(commit)
        try:
            for hold in pin.holds:
                self.release(hold)
        except BaseException:
            self._storage.enqueue(pin)  # nothing else may be left that knows of its holds
            raise
