"""Buffers: making them, moving their contents between host and device, and freeing them.

Invariants: `current` is DIRTY or CLEAN only while the buffer has a block. It changes after the copy that
justifies the change, so an interrupted copy is simply made again. The user's memory is touched only while its
owner is held strongly. Where an edit is open (`modify`), the host has the truth, whatever `current` says.

Callers hold the state's lock.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from cudrv import _trace
from cudrv._host import Array, address_of
from cudrv._lru import CLOSED, LRU, READABLE
from cudrv._residency import checks
from cudrv._residency.model import CLEAN, DIRTY, ON_HOST, Buffer, HostCopy, PinKind, Reach, clip, union, without
from cudrv._streams import Streams, Timeline
from cudrv._transfer import Transfer
from cudrv._transfer.staging import Piece
from cudrv.remote import RemoteMemory

# Page-locking costs about two staged copies, so it pays only for memory that keeps moving.
_MOVES_BEFORE_LOCKING = 2
_LEAST_LOCKED = 4 << 20

next_key = itertools.count(1).__next__  # shared by all states, so that one trace can cover several


class Storage:
    def __init__(self, remote: RemoteMemory, streams: Streams, transfer: Transfer, drain: Callable[[], None]) -> None:
        self.streams = streams
        self.transfer = transfer
        self.lru: LRU[Buffer] = LRU(remote, streams.home, self._spill, drain)
        self.dead: deque[Any] = deque()  # what finalizers have enqueued
        self.enqueue = self.dead.append  # C code, since a callback in Python could swallow Ctrl-C
        self.with_host: dict[Buffer, None] = {}  # every buffer that has a host side
        self.edits: list[tuple[int, int]] = []  # host addresses
        self.checking = False
        self.uploads = self.downloads = self.bytes_uploaded = self.bytes_downloaded = 0

    def new_buffer(self, owner: object, nbytes: int, site: _trace.Site) -> Buffer:
        """With no block yet. It is buried when `owner` dies."""
        buffer = Buffer(owner, self.enqueue)
        buffer.key = next_key()
        buffer.nbytes = nbytes
        buffer.site = site
        buffer.ptr = buffer.size = buffer.gate = buffer.written_at = buffer.read_at = 0
        buffer.away = buffer.host = None
        buffer.pins = ()
        buffer.managed = True
        buffer.current = ON_HOST
        return buffer

    def new_range(self, low: int, high: int, site: _trace.Site) -> Buffer:
        buffer = self.new_buffer(self, high - low, site)
        buffer.host = HostCopy(low)
        return buffer

    def host_of(self, buffer: Buffer) -> HostCopy:
        if buffer.host is None:
            storage = self.transfer.host_storage(buffer.nbytes)
            self.with_host[buffer] = None
            buffer.host = HostCopy(address_of(storage), storage)
        return buffer.host

    def discard(self, buffer: Buffer) -> None:
        """Free it without saving it. Idempotent."""
        if buffer.host is not None:
            self.unlock(buffer)
        buffer.gate = CLOSED
        buffer.current = None
        self.lru.vacate(buffer)
        if buffer.host is not None:
            buffer.host.storage = None
            self.with_host.pop(buffer, None)

    def live_extents(self, buffer: Buffer) -> tuple[list[tuple[int, int]], list[Array | None]]:
        """The host addresses that are safe to touch for as long as the second result is kept."""
        host = self.host_of(buffer)
        whole = (host.address, host.address + buffer.nbytes)
        if not host.holds:
            return [whole], []
        extents, owners = [], []
        for hold in host.holds:
            if (owner := hold()) is not None:
                if (hold.low, hold.high) == whole:
                    return [whole], [owner]
                extents.append((hold.low, hold.high))
                owners.append(owner)
        return union(extents), [*owners]

    # Copies

    def copy(self, buffer: Buffer, pieces: list[Piece], timeline: Timeline, upload: bool, direct: bool = False) -> None:
        """Every transfer of the general path passes here, to be counted and traced."""
        start = time.perf_counter() if _trace.on else 0.0
        if direct:
            self.transfer.copy_locked(buffer, pieces[0], upload)
        elif upload:
            self.transfer.upload(buffer, pieces, timeline)
        else:
            self.transfer.download(buffer, pieces, timeline)
        for piece in pieces:
            if upload:
                self.uploads += 1
                self.bytes_uploaded += piece.nbytes
            else:
                self.downloads += 1
                self.bytes_downloaded += piece.nbytes
        if start:
            sizes = [piece.nbytes for piece in pieces]
            kind, seconds = "upload" if upload else "download", time.perf_counter() - start
            _trace.emit(kind, key=buffer.key, sizes=sizes, stream=timeline.number, seconds=seconds, direct=direct)

    def _move(self, buffer: Buffer, extents: list[tuple[int, int]], timeline: Timeline, upload: bool) -> None:
        """Between a buffer's block and its own host side."""
        host = self.host_of(buffer)
        if extents and buffer.shared:
            self.streams.absorb(buffer)
        for low, high in extents:
            if high - low == buffer.nbytes:
                host.moves += 1
                if host.moves > _MOVES_BEFORE_LOCKING and self._lockable(buffer, host):
                    self.transfer.lock(host, host.address, buffer.nbytes)
                    host.moves = 0  # after a refusal, do not ask again at once
            direct = self.transfer.locked(host)
            host.in_flight |= direct
            self.copy(buffer, [Piece(low - host.address, high - low, low)], timeline, upload, direct)
        if upload and extents and buffer.shared:
            self.settle(buffer)
            self.streams.publish(timeline)

    def _lockable(self, buffer: Buffer, host: HostCopy) -> bool:
        if buffer.nbytes < _LEAST_LOCKED or self.checking or self.transfer.locked(host):
            return False
        return not host.holds or any(hold.allows_locking(buffer) for hold in host.holds)

    def settle(self, buffer: Buffer) -> None:
        """Wait until no copy is using the host side."""
        if buffer.host is not None and buffer.host.in_flight:
            self.streams.wait_for(buffer, writes=True)
            buffer.host.in_flight = False

    def unlock(self, buffer: Buffer) -> None:
        if buffer.host is not None and self.transfer.locked(buffer.host):
            self.settle(buffer)
            self.transfer.unlock(buffer.host)

    def restore(self, buffer: Buffer, timeline: Timeline) -> None:
        """Fill a buffer's new block from the host."""
        extents, _owners = self.live_extents(buffer)
        self.verify(buffer)
        self._move(buffer, extents, timeline, upload=True)
        if self.edits:
            self.settle(buffer)
        self.host_of(buffer).evicted = False
        buffer.current = CLEAN

    def write_back(self, buffer: Buffer, low: int = 0, high: int = 1 << 64, wait: bool = True) -> None:
        """Bring the host side up to date, at least between two addresses."""
        if buffer.current is DIRTY:
            self.verify(buffer)
            extents, _owners = self.live_extents(buffer)
            wanted = extents if self.checking else clip(extents, low, high)
            self.host_of(buffer).checksums.clear()
            self._move(buffer, without(wanted, self._edited(buffer)), self.streams.home, upload=False)
            if wanted == extents and buffer.managed and all(pin.kind is not PinKind.EXPORT for pin in buffer.pins):
                buffer.gate = min(buffer.gate, READABLE)
                buffer.current = CLEAN
                self.host_of(buffer).keep = []
            self.seal(buffer)
        else:
            self.verify(buffer)
        if wait or self.edits:
            self.settle(buffer)

    def _spill(self, buffer: Buffer) -> None:
        self.write_back(buffer, wait=False)
        host = self.host_of(buffer)
        host.evicted, host.rent = True, 0
        buffer.current = ON_HOST

    def mark_dirty(self, buffer: Buffer) -> None:
        host = buffer.host
        if host is not None and host.holds:
            host.keep = [hold() for hold in host.holds if not hold.owned]
            if self.checking:
                self.verify(buffer)
                buffer.current = DIRTY
                if not self._edited(buffer):
                    checks.poison(host)
                self.seal(buffer)
        buffer.current = DIRTY

    # Edits

    def _edited(self, buffer: Buffer) -> list[tuple[int, int]]:
        if not self.edits or buffer.host is None:
            return []
        return union(clip(self.edits, buffer.host.address, buffer.host.address + buffer.nbytes))

    def upload_edits(self, buffer: Buffer) -> None:
        self._move_edits(buffer, self._edited(buffer), upload=True)

    def move_reached_edits(self, reached: Sequence[Reach], upload: bool) -> None:
        """Open edits go up before work uses their device memory, and come down after it writes there.

        No more may come down than that, since another thread may be writing to its edit meanwhile.
        """
        if not self.edits:
            return
        buffers = [buffer for buffer, _, _ in reached if buffer is not None]
        if any(buffer is None or buffer.shared for buffer, _, _ in reached):  # it may have other names
            buffers += [buffer for buffer in (*self.lru.pinned, *self.with_host) if buffer.shared]
        for buffer in dict.fromkeys(buffers):
            if edited := self._edited(buffer):
                shift = self.host_of(buffer).address - buffer.ptr
                parts = [part for _, low, high in reached for part in clip(edited, low + shift, high + shift)]
                self._move_edits(buffer, union(parts), upload)

    def _move_edits(self, buffer: Buffer, edited: list[tuple[int, int]], upload: bool) -> None:
        if edited and buffer.current is not ON_HOST:
            self._move(buffer, edited, self.streams.home, upload)
            self.settle(buffer)

    # check-host

    def seal(self, buffer: Buffer) -> None:
        """Remember what the host side holds now."""
        if self.checking and buffer.host is not None and buffer.host.holds:
            self.settle(buffer)
            extents, _owners = self.live_extents(buffer)
            buffer.host.checksums = {} if self._edited(buffer) else checks.checksums(extents)

    def verify(self, buffer: Buffer) -> None:
        if self.checking and buffer.host is not None and buffer.host.checksums and not self._edited(buffer):
            extents, _owners = self.live_extents(buffer)
            checks.verify(buffer, buffer.host, extents)
