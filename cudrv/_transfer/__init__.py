"""Copies between the host and a block, each ordered against the work on that block.

Three routes: small pieces share one pinned slot and one copy; large ones go through the ring; page-locked
memory goes directly, on a stream for each direction. The first two are done with the host memory when they
return. The direct route is not: wait for the block's work before touching that memory.

Callers hold the state's lock.
"""

import os

import numpy as np

from cudrv._errors import OutOfMemoryError
from cudrv._host import Array, address_of, alias_of
from cudrv._streams import Streams, Timeline, Used
from cudrv._transfer.ring import Pinned, Ring
from cudrv._transfer.staging import Piece, chunks, gather, scatter

SMALL_BYTES = 1 << 20
_PAGE = 4096
_LOCKED_SHARE = 4  # at most a quarter of the host's memory is page-locked


class _SmallSlot:
    def __init__(self, address: int) -> None:
        self.address = address
        self.task: tuple[Timeline, int] | None = None  # the last copy that used it


def _extent(pieces: list[Piece]) -> tuple[int, int]:
    """Pieces come in order of offset, but may overlap."""
    end = 0
    for offset, nbytes, _, _ in pieces:
        if offset + nbytes > end:
            end = offset + nbytes
    return pieces[0].offset, end - pieces[0].offset


class Transfer:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._driver = streams.driver
        self._ring = Ring(self._driver)
        self._small: Pinned | None = None
        self._slots: list[_SmallSlot] = []
        self._direct: list[Timeline] = []  # up, down
        self._locked: dict[object, tuple[int, int]] = {}  # by holder: a dead range's address may be in use again
        self._lockable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _LOCKED_SHARE

    def close(self) -> None:
        self._ring.close()
        self._slots, small, self._small = [], self._small, None
        if small is not None:
            small.close()

    def host_storage(self, nbytes: int) -> Array:
        """Somewhere to spill to."""
        return np.empty(nbytes, np.uint8)

    def copy_on_host(self, piece: Piece, address: int, into_piece: bool) -> None:
        """For a buffer whose host side is current."""
        (scatter if into_piece else gather)(piece, 0, piece.nbytes, address)

    def small_slot(self) -> _SmallSlot:
        """Two take turns, so that a copy seldom waits for the one before. Its user sets `task`."""
        if not self._slots:
            self._small = small = self._small or Pinned(self._driver, 2 * SMALL_BYTES)
            self._slots = [_SmallSlot(small.address), _SmallSlot(small.address + SMALL_BYTES)]
        self._slots.reverse()
        slot = self._slots[0]
        if slot.task is not None:
            slot.task[0].wait(slot.task[1])
        return slot

    def upload(self, block: Used, pieces: list[Piece], timeline: Timeline) -> None:
        """Bytes of the block that lie between the pieces may be overwritten."""
        start, extent = _extent(pieces)
        if extent > SMALL_BYTES:
            self._copy_large(block, pieces, timeline, upload=True)
            return
        slot = self.small_slot()
        for piece in pieces:
            gather(piece, 0, piece.nbytes, slot.address + piece.offset - start)
        self._streams.begin(timeline, block, True)
        slot.task = (timeline, timeline.tick)
        self._driver.upload(block.ptr + start, slot.address, extent, timeline.handle)
        self._streams.finish(timeline)

    def download(self, block: Used, pieces: list[Piece], timeline: Timeline) -> None:
        start, extent = _extent(pieces)
        if extent > SMALL_BYTES:
            self._copy_large(block, pieces, timeline, upload=False)
            return
        slot = self.small_slot()
        self._streams.begin(timeline, block, False)
        slot.task = (timeline, timeline.tick)
        self._driver.download(slot.address, block.ptr + start, extent, timeline.handle)
        if timeline.foreign:
            timeline.mark()
        timeline.wait(timeline.tick)
        for piece in pieces:
            scatter(piece, 0, piece.nbytes, slot.address + piece.offset - start)

    def _copy_large(self, block: Used, pieces: list[Piece], timeline: Timeline, upload: bool) -> None:
        move = self.upload if upload else self.download
        if any(piece.array is not None and piece.array.itemsize > SMALL_BYTES for piece in pieces):
            for piece in pieces:  # an element fits no slot, so pack it whole
                if piece.array is None:
                    move(block, [piece], timeline)
                    continue
                packed = np.ascontiguousarray(piece.array, piece.array.dtype.newbyteorder("="))
                move(block, [Piece(piece.offset, piece.nbytes, address_of(packed))], timeline)
                if not upload:
                    np.copyto(alias_of(piece.array), packed)
            return
        self._streams.wait_for(block, writes=upload)
        if not self._ring.copy(block.ptr, pieces, upload):
            staging = np.empty(SMALL_BYTES, np.uint8)
            for piece, start, nbytes in chunks(pieces, SMALL_BYTES):
                if upload:
                    gather(piece, start, nbytes, address_of(staging))
                move(block, [Piece(piece.offset + start, nbytes, address_of(staging))], timeline)
                if not upload:
                    scatter(piece, start, nbytes, address_of(staging))

    # Page-locked memory

    def locked(self, holder: object) -> bool:
        return holder in self._locked

    def lock(self, holder: object, address: int, nbytes: int) -> None:
        """Page-lock memory if the budget and the driver allow it."""
        if nbytes > self._lockable:
            return
        try:
            while len(self._direct) < 2:
                self._direct.append(self._streams.create())
        except OutOfMemoryError:
            return
        self._locked[holder] = (address, nbytes)  # first, so that an interrupt cannot leave it locked unnoticed
        self._lockable -= nbytes
        try:
            locked = self._driver.host_register(address, nbytes)
        except BaseException:
            self.unlock(holder)
            raise
        if not locked:
            del self._locked[holder]
            self._lockable += nbytes

    def unlock(self, holder: object) -> None:
        """No direct copy may be pending."""
        if holder in self._locked:
            address, nbytes = self._locked[holder]
            self._driver.host_unregister(address)
            self._lockable += nbytes
            del self._locked[holder]

    def copy_locked(self, block: Used, piece: Piece, upload: bool) -> None:
        timeline = self._direct[not upload]
        self._streams.begin(timeline, block, writes=upload)
        # The bus carries a tenth more where the host's side is aligned, and NumPy's arrays start just past a page.
        head = min(-piece.address % _PAGE, piece.nbytes)
        for start, nbytes in ((0, head), (head, piece.nbytes - head)):
            ptr, address = block.ptr + piece.offset + start, piece.address + start
            if nbytes and upload:
                self._driver.upload(ptr, address, nbytes, timeline.handle)
            elif nbytes:
                self._driver.download(address, ptr, nbytes, timeline.handle)
        timeline.mark()
