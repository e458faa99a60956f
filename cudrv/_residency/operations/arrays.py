"""Making, reading and writing DeviceArrays."""

import functools

from cudrv import _trace
from cudrv._host import Array, address_of
from cudrv._lru import CLOSED, WRITEABLE
from cudrv._residency.core import operation, reentered
from cudrv._residency.model import DIRTY, ON_HOST, Buffer, Span
from cudrv._residency.operations.base import Operations
from cudrv._transfer.staging import Piece


class ArrayOperations(Operations):
    def allocate(self, owner: object, nbytes: int, site: _trace.Site) -> Buffer:
        # `operation`, written out: its call, and even its `with`, would show in the cost of `empty`.
        if self.busy():
            raise reentered()
        try:
            self.acquire()
            buffer, dead = self.storage.new_buffer(owner, nbytes, site), self.dead
            old = dead[0] if dead and self.quick and not _trace.on else None
            if self.lru.pinned and self.holds.ranges.buffers:  # as on the quick path, the queue cannot wait
                old = None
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
        self.limit_guests()
        buffer = self.storage.new_buffer(owner, nbytes, _trace.user_site())
        if _trace.on:
            self._note("adopt", key=buffer.key, nbytes=nbytes)
        if ptr or nbytes:  # an empty array may have no pointer
            self.guests[buffer] = guest
            self.lru.table._insert_unmanaged(buffer, ptr)
        buffer.current = DIRTY
        return buffer

    @operation
    def read(self, span: Span, out: Array) -> None:
        """Copy part of a buffer that has no host array into contiguous `out`."""
        if _trace.on:
            self._note("read", span=span.record())
        buffer, offset = self._locate(span)
        piece = Piece(offset, span.nbytes, address_of(out))
        if buffer.current is DIRTY:
            self.storage.move_reached_edits([buffer.reach(offset, span.nbytes)], upload=True)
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
        if buffer.shared:
            self.streams.absorb(buffer)
        self.lru.touch(buffer)
        storage.mark_dirty(buffer)
        storage.copy(buffer, [piece], home, upload=True)
        if buffer.shared:
            self.streams.publish(home)
        storage.move_reached_edits([buffer.reach(offset, span.nbytes)], upload=False)
