"""The memory of DeviceArrays: allocating it, adopting another library's, reading it and writing it.

`allocate` takes the state's lock itself. The callers of the other methods hold it.
"""

import functools
import time
from collections.abc import Callable

from cudrv import _trace
from cudrv._host import Array, address_of
from cudrv._residency.buffer import DIRTY, ON_HOST, Buffer
from cudrv._residency.buffers import Buffers
from cudrv._residency.copies import Copies
from cudrv._residency.deferred import Deferred
from cudrv._residency.edits import Edits
from cudrv._residency.journal import Journal
from cudrv._residency.lock import StateLock, reentered
from cudrv._residency.lru import LRU
from cudrv._residency.span import Span
from cudrv._streams.order import Order
from cudrv._streams.pool import Streams
from cudrv._transfer.staging import Piece


class Arrays:
    def __init__(
        self,
        lock: StateLock,
        streams: Streams,
        order: Order,
        lru: LRU,
        buffers: Buffers,
        copies: Copies,
        edits: Edits,
        deferred: Deferred,
        journal: Journal,
    ) -> None:
        self._lock, self._streams, self._order, self._lru, self._buffers = lock, streams, order, lru, buffers
        self._copies, self._edits, self._deferred, self._journal = copies, edits, deferred, journal
        self._home, self._queue, self._indexed = streams.home, lru.table.queue, lru.table.index.entries
        self.adopted: dict[Buffer, object] = {}  # what keeps each unmanaged buffer's memory alive

    def allocate(self, owner: object, nbytes: int, site: _trace.Site) -> Buffer:
        """Make the buffer of a new DeviceArray, which lasts as long as `owner`.

        The locking is `StateLock.run` written out, since that call would show in the cost of `empty`.
        """
        lock, home = self._lock, self._home
        if lock.owned():
            raise reentered()
        try:
            if not lock.acquire(False):
                lock.contend()
            old = self._queue[0] if self._queue and not (_trace.on or home.driver.fault) else None
            # Loops mostly drop an array just like the one that they make next. Where finalising that one would only
            # put its block in the nursery, and no host array waits for the queue, the block goes straight to this one.
            if (
                type(old) is Buffer
                and old.nbytes == nbytes
                and old.writable_on is home
                and not (old.host or old.pins or (self._indexed and len(self._queue) > 1))
            ):
                buffer = self._lru.recycle(old, owner, site)
            else:
                self._malloc(buffer := self._buffers.new(owner, nbytes, site))
            lock.release()
        except BaseException as error:
            lock.abort(error)
            raise
        return buffer

    def _malloc(self, buffer: Buffer) -> None:
        self._lock.prepare()
        if _trace.on:
            self._journal.note("allocate", key=buffer.key, nbytes=buffer.nbytes)
        if buffer.nbytes and not self._lru.malloc(buffer):
            exactly = functools.partial(self._lru.malloc, buffer, exact=True)
            self._journal.attempt(lambda: self._lru.require(exactly, buffer.nbytes))
        buffer.mark_dirty()
        if buffer.ptr and not buffer.others:
            buffer.readable_on = buffer.writable_on = self._home

    def adopt(self, owner: object, ptr: int, nbytes: int, keep: object, on_write: Callable[[], None] | None) -> Buffer:
        """Make an unmanaged buffer for another library's memory, which `keep` keeps alive."""
        self._deferred.limit_borrowed()
        buffer = self._buffers.new(owner, nbytes, _trace.user_site())
        if _trace.on:
            self._journal.note("adopt", key=buffer.key, nbytes=nbytes)
        if ptr or nbytes:  # an empty array may have no pointer
            self.adopted[buffer] = keep
            self._lru.table.insert_unmanaged(buffer, ptr)
            if on_write is not None:
                self._copies.on_write[buffer] = on_write
        buffer.mark_dirty()
        return buffer

    def discard(self, buffer: Buffer) -> None:
        """Discard a buffer. Adopted memory is kept alive until the work so far has finished."""
        if buffer in self.adopted:
            self._deferred.keep(self._streams.unfinished(), self.adopted[buffer], buffer.nbytes)
            del self.adopted[buffer]
        self._buffers.discard(buffer)

    def read(self, span: Span, out: Array) -> None:
        """Copy part of a buffer that has no host array into contiguous `out`. Other threads go on while it waits."""
        copies, transfer = self._copies, self._copies.transfer
        if not transfer.is_small(span.nbytes):
            self._lock.wait(self._order.conflicts(self._buffers.locate(span)[0], writes=False))
        if _trace.on:
            self._journal.note("read", span=span.record())
        buffer, offset = self._buffers.locate(span)
        pieces = [Piece(offset, span.nbytes, address_of(out))]
        if buffer.current is not DIRTY:
            copies.wait_for_copies(buffer)
            transfer.copy_on_host(pieces[0], buffer.address + offset, into_piece=True)
            return
        self._edits.move_reached([(buffer, buffer.ptr + offset, buffer.ptr + offset + span.nbytes)], upload=True)
        if buffer.external:
            self._order.wait_for_context(buffer)
        began, label = time.perf_counter(), transfer.label(pieces, self._home, upload=False)
        if (slot := transfer.begin_download(buffer, pieces, self._home, label)) is None:
            copies.copy(buffer, pieces, self._home, upload=False)
        else:
            copies.count(buffer, pieces, self._home, False, began)
            transfer.slots.wait(slot, self._lock.wait)
            transfer.end_download(slot, pieces)

    def write(self, span: Span, source: Span) -> None:
        """Copy a current host array over a resident span of the same size."""
        if _trace.on:
            self._journal.note("write", span=span.record())
        copies = self._copies
        buffer, offset = self._buffers.locate(span)
        piece = Piece(offset, source.nbytes, source.low, None if source.dense else source.array)
        if buffer.current is ON_HOST:
            copies.write_back(buffer)
            copies.tell_of_write(buffer)
            copies.transfer.copy_on_host(piece, buffer.address + offset, into_piece=False)
            return
        if buffer.external:
            self._order.wait_for_context(buffer)
        self._lru.touch(buffer)
        was_clean = buffer.current is not DIRTY
        write_through = copies.before_write(buffer)
        copies.copy(buffer, [piece], self._home, upload=True)
        if buffer.external:
            self._order.make_context_wait(self._home)
        self._edits.move_reached([(buffer, buffer.ptr + offset, buffer.ptr + offset + span.nbytes)], upload=False)
        if write_through:
            copies.write_through(buffer, [(offset, offset + span.nbytes)], was_clean)
