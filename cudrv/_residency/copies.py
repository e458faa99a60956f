"""Moving a buffer's contents between its block and its host side.

Invariants: the user's memory is touched only while its owner is held strongly. Where an edit is open (`modify`), the
host has the truth, whatever the buffer's `current` says. Elsewhere, the user's memory has checksums for as long as the
device has a copy, and no download overwrites it before they are verified.

Callers hold the state's lock.
"""

import functools
import time
from collections.abc import Callable, Collection
from typing import Protocol

from cudrv import _trace
from cudrv._held import guards
from cudrv._host import address_of
from cudrv._residency import checks
from cudrv._residency.buffer import CLEAN, DIRTY, ON_HOST, Buffer, Hold, HoldKind, HostSide, PinKind
from cudrv._residency.span import Interval, clip, union, without
from cudrv._streams.order import Order
from cudrv._streams.timeline import Timeline
from cudrv._transfer.checksums import Checksums
from cudrv._transfer.routes import Transfer
from cudrv._transfer.staging import Piece

# Page-locking costs about two staged copies, so it pays only for memory that keeps moving.
_MOVES_BEFORE_LOCKING = 2
_LEAST_LOCKED = 4 << 20

EVERYWHERE = [(0, 1 << 64)]


class Edited(Protocol):
    extent: Interval


class Copies:
    """Decides when buffers' contents move, and counts the copies. It only reads `edits`, which are the open edits."""

    def __init__(self, home: Timeline, order: Order, transfer: Transfer, edits: Collection[Edited]) -> None:
        self.transfer = transfer
        self._home, self._order, self._edits = home, order, edits
        self.with_host: dict[Buffer, None] = {}  # every buffer that has a host side
        self.on_write: dict[Buffer, Callable[[], None]] = {}  # for other libraries' arrays that must hear of writes
        # The next launch may write these through their `ptr`, and their host sides would not know it.
        self.ptr_writable: dict[Buffer, None] = {}
        self.checking = False  # the check-host flag is on
        self.spilling: list[Buffer] | None = None  # during a call: the ranges whose spills it must wait for
        self.uploads = self.downloads = self.bytes_uploaded = self.bytes_downloaded = 0

    def host_of(self, buffer: Buffer) -> HostSide:
        """Return a buffer's host side. A DeviceArray's is allocated on first need."""
        if buffer.host is None:
            storage = self.transfer.host_storage(buffer.nbytes)
            address = address_of(storage)
            self.with_host[buffer] = None
            buffer.address, buffer.end, buffer.host = address, address + buffer.nbytes, HostSide(storage)
        return buffer.host

    def forget(self, buffer: Buffer) -> None:
        """Let go of a discarded buffer's host side."""
        for known in (self.with_host, self.ptr_writable):
            known.pop(buffer, None)
        self.on_write.pop(buffer, None)
        if buffer.host is not None:
            buffer.host.storage = None

    def live_extents(self, buffer: Buffer) -> tuple[list[Interval], list[object]]:
        """Return a buffer's host addresses that are safe to touch, and the owners to keep while they are used."""
        host = self.host_of(buffer)
        if not host.weak_holds:
            return [(buffer.address, buffer.end)], []
        for hold in host.whole_holds:
            if (owner := hold()) is not None:
                return [(buffer.address, buffer.end)], [owner]
        owners = {hold: owner for hold in host.holds if (owner := hold()) is not None}
        return union([(hold.low, hold.high) for hold in owners]), [*owners.values()]

    def copy(self, buffer: Buffer, pieces: list[Piece], timeline: Timeline, upload: bool) -> None:
        began = time.perf_counter()
        move = self.transfer.upload if upload else self.transfer.download
        move(buffer, pieces, timeline, self.transfer.label(pieces, timeline, upload))
        self.count(buffer, pieces, timeline, upload, began)

    def count(
        self, buffer: Buffer, pieces: list[Piece], timeline: Timeline, upload: bool, began: float, locked: bool = False
    ) -> None:
        """Add a copy to the counters and the trace. `began` is its `perf_counter` time."""
        sizes = [piece.nbytes for piece in pieces]
        if upload:
            self.uploads += len(sizes)
            self.bytes_uploaded += sum(sizes)
        else:
            self.downloads += len(sizes)
            self.bytes_downloaded += sum(sizes)
        if _trace.on:
            kind, seconds = "upload" if upload else "download", time.perf_counter() - began
            _trace.emit(kind, key=buffer.key, sizes=sizes, stream=timeline.number, seconds=seconds, direct=locked)

    def _move(self, buffer: Buffer, extents: list[Interval], timeline: Timeline, upload: bool, summed: bool) -> None:
        """Copy extents between a buffer's block and its host side. If `summed`, checksums are taken or verified too."""
        host = self.host_of(buffer)
        if extents and buffer.external:
            self._order.wait_for_context(buffer)
        for low, high in extents:
            if high - low == buffer.nbytes:
                host.whole_moves += 1
                if (
                    host.whole_moves > _MOVES_BEFORE_LOCKING
                    and not self.transfer.is_page_locked(host)
                    and self.may_page_lock(buffer)
                ):
                    self.transfer.page_lock(host, buffer.address, buffer.nbytes)
                    host.whole_moves = 0  # after a refusal, do not ask again at once
            piece, sums = Piece(low - buffer.address, high - low, low), host.checksums if summed else None
            began = time.perf_counter()
            if self.transfer.is_page_locked(host):
                host.in_flight = True
                self.transfer.copy_page_locked(buffer, piece, upload, sums)
                self.count(buffer, [piece], timeline, upload, began, locked=True)
            elif sums is not None:
                self.transfer.copy_with_checksums(buffer, piece, timeline, upload, sums)
                self.count(buffer, [piece], timeline, upload, began)
            else:
                self.copy(buffer, [piece], timeline, upload)
        if upload and extents and buffer.external:
            self.wait_for_copies(buffer)
            self._order.make_context_wait(timeline)

    def may_page_lock(self, buffer: Buffer, ending: Collection[Hold] = ()) -> bool:
        """May a buffer's host side be page-locked, once the holds `ending` have gone?

        The user's memory is locked only under a `run` of a whole array, which keeps it alive. Part of an array never
        is, because the driver refuses anybody's copy that lies partly in locked memory.
        """
        host = self.host_of(buffer)
        runs = (hold for hold in host.whole_holds if hold.kind is HoldKind.RUN and hold not in ending)
        allowed = not host.holds or any(hold.owned and hold.entire for hold in runs)
        return allowed and buffer.nbytes >= _LEAST_LOCKED and not self.checking

    def wait_for_copies(self, buffer: Buffer) -> None:
        """Wait until no copy is using the host side."""
        if buffer.host is not None and buffer.host.in_flight:
            self._order.wait_for(buffer, writes=True)
            buffer.host.in_flight = False

    def page_unlock(self, buffer: Buffer) -> None:
        if buffer.host is not None and self.transfer.is_page_locked(buffer.host):
            self.wait_for_copies(buffer)
            self.transfer.page_unlock(buffer.host)

    def restore(self, buffer: Buffer, timeline: Timeline) -> None:
        """Fill a buffer's new block from the host."""
        extents, _owners = self.live_extents(buffer)
        host = self.host_of(buffer)
        if host.holds:
            self._begin_checksums(buffer)
        self._move(buffer, extents, timeline, upload=True, summed=not self.edited(buffer))
        if self._edits:
            self.wait_for_copies(buffer)
        host.evicted = False
        buffer.mark_clean()
        if self.edited(buffer):
            self.record_checksums(buffer)

    def write_back(
        self,
        buffer: Buffer,
        wanted: list[Interval] = EVERYWHERE,
        wait: bool = True,
        rest_is_current: bool = False,
        leaving: bool = False,
    ) -> None:
        """Bring the host side up to date, at least in the `wanted` addresses. If `leaving`, the block is to go."""
        if buffer.current is DIRTY:
            self.expect_ptr_writes(buffer)
            host = self.host_of(buffer)
            extents, _owners = self._covered_extents(buffer)
            parts = extents if self.checking else [part for low, high in wanted for part in clip(extents, low, high)]
            buffer.writable_on = None  # an array may now become current, and the next write must undo that
            self._move(buffer, without(parts, self.edited(buffer)), self._home, upload=False, summed=True)
            self._note_mismatch(host)
            if host.checksums is not None and not leaving:
                self.wait_for_copies(buffer)
                self.record_checksums(buffer, parts)
            if (rest_is_current or parts == extents) and buffer.managed and not buffer.pinned_by(PinKind.EXPORT):
                buffer.mark_clean()
        elif leaving:
            self.remove_checksums(buffer)
        if wait or self._edits:
            self.wait_for_copies(buffer)

    def spill(self, buffer: Buffer) -> None:
        """Save a buffer that is being evicted.

        A host write could be lost under a download that is still running, so none outlasts its operation.
        """
        self.write_back(buffer, wait=bool(buffer.holds) and self.spilling is None, leaving=True)
        host = self.host_of(buffer)
        if host.holds and self.spilling is not None:
            self.spilling.append(buffer)
        host.evicted, host.bytes_moved_since_eviction, host.checksums = True, 0, None
        buffer.mark_on_host()

    def finish_spills(self) -> None:
        """Wait for the spills that the present call has begun."""
        buffers, self.spilling = self.spilling or [], None
        for buffer in buffers:
            self.wait_for_copies(buffer)

    def expect_ptr_writes(self, buffer: Buffer) -> None:
        """Have the next launch count as writing a buffer, if a kernel could write it through its `ptr`."""
        if buffer.pins is not None and buffer.pins.written_by_address:
            self.ptr_writable[buffer] = None

    def tell_of_write(self, buffer: Buffer) -> None:
        """Tell the library whose memory this is that it is being written, as PyTorch's autograd requires."""
        if buffer in self.on_write:
            self.on_write[buffer]()
        for hold in buffer.host.write_through if buffer.host is not None else ():
            if hold.on_write is not None:
                hold.on_write()

    def invalidate(self, buffer: Buffer) -> bool:
        """Put the arrays over a range out of date. True if some reader of it cannot be made to fetch."""
        host = self.host_of(buffer)
        host.read_in_parts = 0
        host.guards = {guard: None for guard in host.guards if guard.claims}
        unguarded = [guards.invalidate(guard, buffer.address, buffer.end) for guard in host.guards]
        return any(unguarded) or bool(host.write_through)

    def before_write(self, buffer: Buffer) -> bool:
        """Record that the device is about to write `buffer`. Return True if the caller must then `write_through`."""
        self.tell_of_write(buffer)
        if not buffer.holds:
            buffer.mark_dirty()
            return False
        self.check_host(buffer)
        unguarded, was = self.invalidate(buffer), buffer.current
        buffer.mark_dirty()
        if was is ON_HOST:  # it was not uploaded
            self._begin_checksums(buffer)
            self.record_checksums(buffer)
        if self.checking and was is not DIRTY and not unguarded:
            self._poison(buffer)
        return unguarded

    def write_through(self, buffer: Buffer, written: list[Interval], was_clean: bool) -> None:
        """Bring results to the host at once. `written` are offsets in the buffer."""
        addresses = union([(buffer.address + low, buffer.address + high) for low, high in written])
        self.write_back(buffer, addresses if was_clean else EVERYWHERE, rest_is_current=True)

    # Edits

    def edited(self, buffer: Buffer) -> list[Interval]:
        """Return a buffer's host addresses that lie in open edits."""
        if not self._edits or buffer.host is None:
            return []
        return union(clip([edit.extent for edit in self._edits], buffer.address, buffer.end))

    def move_edited(self, buffer: Buffer, extents: list[Interval], upload: bool) -> None:
        """Copy edited extents to or from the block, if that holds the buffer's contents, and wait for the copy."""
        if extents and buffer.current in (CLEAN, DIRTY):
            self._move(buffer, extents, self._home, upload, summed=False)
            self.wait_for_copies(buffer)

    # Checksums

    def _begin_checksums(self, buffer: Buffer) -> None:
        if buffer in (self.spilling or ()):
            self.wait_for_copies(buffer)
        self.host_of(buffer).checksums = self.transfer.new_checksums(buffer.address, buffer.nbytes)

    def _covered_extents(self, buffer: Buffer) -> tuple[list[Interval], list[object]]:
        """Return `live_extents`, after dropping the checksums of any other memory."""
        extents, owners = self.live_extents(buffer)
        if (checksums := self.host_of(buffer).checksums) is not None and extents != [(buffer.address, buffer.end)]:
            self.transfer.for_each_cell(checksums, checksums.forget, without([(buffer.address, buffer.end)], extents))
        return extents, owners

    def _for_checksums(self, buffer: Buffer, action: Callable[..., None], wanted: list[Interval]) -> None:
        if (host := buffer.host) is not None and host.checksums is not None and buffer.current is not ON_HOST:
            extents, _owners = self._covered_extents(buffer)
            parts = without([part for low, high in wanted for part in clip(extents, low, high)], self.edited(buffer))
            self.transfer.for_each_cell(host.checksums, functools.partial(action, host.checksums), parts)
            self._note_mismatch(host)

    def record_checksums(self, buffer: Buffer, wanted: list[Interval] = EVERYWHERE) -> None:
        self._for_checksums(buffer, Checksums.record, wanted)

    def remove_checksums(self, buffer: Buffer, wanted: list[Interval] = EVERYWHERE) -> None:
        """Verify and drop the checksums of host bytes that are about to change."""
        self._for_checksums(buffer, Checksums.remove, wanted)

    def _note_mismatch(self, host: HostSide) -> None:
        """If a checksum has failed, mark the holds, so that the stray write is reported."""
        if host.checksums is not None and host.checksums.mismatch:
            for hold in host.holds:
                hold.stray_write = True
            host.checksums.mismatch = False

    # check-host

    def set_checking(self, checking: bool) -> None:
        self.checking = checking
        for buffer in self.with_host:
            if checking and buffer.holds and buffer.current is DIRTY and not self.invalidate(buffer):
                self._poison(buffer)

    def _poison(self, buffer: Buffer) -> None:
        if not self.edited(buffer):
            self.remove_checksums(buffer)
            checks.poison(self.host_of(buffer))
            self.record_checksums(buffer)

    def check_host(self, buffer: Buffer) -> None:
        """Under check-host, look for a stray write now, and not only when the hold ends."""
        if self.checking:
            self._for_checksums(buffer, Checksums.verify, EVERYWHERE)
            checks.report_stray_writes(buffer.holds)
