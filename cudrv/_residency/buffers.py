"""Making buffers, finding them in the table, having them on the device, and discarding them.

Callers hold the state's lock.
"""

import functools

from cudrv import _trace
from cudrv._errors import OutOfMemoryError
from cudrv._residency.buffer import CLEAN, DIRTY, ON_HOST, Buffer, HostSide
from cudrv._residency.copies import Copies
from cudrv._residency.journal import Journal
from cudrv._residency.lru import LRU, Lease
from cudrv._residency.span import Span, freed_error
from cudrv._signals import reraise_if_signalled
from cudrv._streams.order import Order
from cudrv._streams.timeline import Timeline
from cudrv._table import next_key


class Buffers:
    def __init__(self, home: Timeline, order: Order, lru: LRU, copies: Copies, journal: Journal) -> None:
        self._home, self._order, self._lru, self._copies, self._journal = home, order, lru, copies, journal
        self._table = lru.table

    def new(self, owner: object, nbytes: int, site: _trace.Site) -> Buffer:
        """Make a buffer with no block. It is finalised when `owner` dies."""
        buffer = Buffer(owner, self._table.enqueue)
        buffer.key = next_key()
        buffer.nbytes = nbytes
        buffer.site = site
        buffer.timeline = self._home
        buffer.ptr = buffer.size = buffer.written_at = buffer.read_at = 0
        buffer.others = buffer.host = buffer.pins = buffer.readable_on = buffer.writable_on = None
        buffer.managed = True
        buffer.current = ON_HOST
        return buffer

    def new_range(self, low: int, high: int, site: _trace.Site) -> Buffer:
        """Make a buffer for a range of the user's memory. It is not in the table until `insert`."""
        buffer = self.new(self, high - low, site)
        buffer.address, buffer.end, buffer.host = low, high, HostSide()
        return buffer

    def insert(self, buffer: Buffer) -> None:
        """Enter a range in the table's index. It is idempotent."""
        if _trace.on and buffer not in self._copies.with_host:
            _trace.emit("range/new", key=buffer.key, address=buffer.address, nbytes=buffer.nbytes, site=buffer.site)
        self._copies.with_host[buffer] = None
        self._table.index.add(buffer)

    def ranges(self) -> list[Buffer]:
        return [entry for entry in list(self._table.index.entries) if type(entry) is Buffer]

    def lookup(self, low: int, high: int) -> list[Buffer]:
        """Return the resident ranges that meet some host addresses."""
        found = self._table.lookup(low, high)
        return found and [entry for entry in found if type(entry) is Buffer]

    def find(self, span: Span) -> tuple[Buffer, int] | None:
        """Return the buffer whose block a span can share, and its offset there, or None if there is none."""
        if span.buffer is not None:
            if span.buffer.current is None:
                raise freed_error(span.name)
            return span.buffer, span.low
        for buffer in self.lookup(span.low, span.high) if span.dense else ():
            if (offset := buffer.offset_of(span.low, span.nbytes, span.alignment)) is not None:
                return buffer, offset
        return None

    def locate(self, span: Span) -> tuple[Buffer, int]:
        """Return what `find` does, but raise if the span is not resident."""
        if (place := self.find(span)) is None:
            raise ValueError(
                f"{span.name} is not resident, or is not a contiguous, aligned part of what is. "
                "Hold it with cudrv.use or cudrv.run, or pass a DeviceArray."
            )
        return place

    def touched(self, span: Span) -> list[Buffer]:
        """Return every buffer that holds any of a span's bytes."""
        return self.lookup(span.low, span.high) if span.buffer is None else [self.locate(span)[0]]

    def host_extent(self, span: Span) -> tuple[int, int]:
        """Return a span's host addresses. A DeviceArray's buffer is given a host side if it has none."""
        if span.buffer is None:
            return span.low, span.high
        self._copies.host_of(self.locate(span)[0])
        return span.buffer.address + span.low, span.buffer.address + span.high

    def make_ready(self, buffer: Buffer, timeline: Timeline, writes: bool) -> bool:
        """Order `timeline` for a launch that needs nothing else of `buffer`. False if the launch would need more."""
        if buffer.current is not DIRTY and (writes or buffer.current is not CLEAN):
            return False
        if buffer.timeline.driver is not timeline.driver or buffer.external or not buffer.ptr:
            return False
        if buffer.host is not None and (self._copies.edited(buffer) or (writes and self._copies.invalidate(buffer))):
            return False
        self._lru.touch(buffer)
        self._order.prepare(timeline, buffer, writes)
        buffer.readable_on = timeline
        if writes:
            buffer.writable_on = timeline
        return True

    def fetch(self, span: Span) -> None:
        """Bring a span's whole buffer to the device, as `use` does."""
        if _trace.on:
            self._journal.note("fetch", span=span.record())
        buffer, _ = self.locate(span)
        try:
            self._journal.attempt(functools.partial(self.bring_in, buffer))
        except OutOfMemoryError as error:
            reraise_if_signalled(error)
            if span.nbytes == buffer.nbytes:  # part of a range that cannot fit is usable: it travels with each call
                raise

    def bring_in(self, buffer: Buffer, exact: bool = False) -> None:
        """Give a buffer a block and its contents. If `exact`, the block has no room to spare."""
        lru = self._lru
        lease = Lease(lru, (buffer,))
        try:
            if exact and buffer.size > self._table.whole_chunks(buffer.nbytes) and not buffer.pins:
                self._shrink(buffer, lease)
            if not buffer.ptr:
                lru.require(lambda: lru.malloc(buffer, exact), buffer.nbytes)
            lru.touch(buffer)
            if buffer.current is ON_HOST:
                self._copies.restore(buffer, self._home)
        finally:
            lease.release()

    def _shrink(self, buffer: Buffer, lease: Lease) -> None:
        """Move a buffer into a block of its exact size, or evict it if there is no room for both."""
        lease.scratch = tight = self.new(lease, buffer.nbytes, buffer.site)
        if not self._lru.malloc(tight, exact=True, evict=False):
            self._lru.evict(buffer, "rounding")
            return
        self._order.begin(self._home, [(buffer, True), (tight, True)])
        self._home.copy(tight.ptr, buffer.ptr, buffer.nbytes)
        self._table.swap(buffer, tight)

    def discard(self, buffer: Buffer) -> None:
        """Free a buffer without saving it, whatever pins it. It is idempotent."""
        if buffer.pins is not None:
            if buffer.exported:
                self._order.wait_for_context(buffer)
            self.drop_pins(buffer)
        self._copies.page_unlock(buffer)
        buffer.mark_discarded()
        self._lru.free(buffer)
        if buffer.host is not None or not buffer.managed:
            self._table.index.discard(buffer)
            self._copies.forget(buffer)

    def drop_pins(self, buffer: Buffer) -> None:
        if buffer in self._order.addressable:
            self._order.set_addressable(buffer, False)
        self._copies.ptr_writable.pop(buffer, None)
        self._lru.unpin(buffer)
        buffer.pins = None
