"""Copies between the host and a block, each ordered against the work on that block.

Three routes: small pieces share one slot and one copy; large ones go through the ring; an array that is page-locked
goes directly, on a stream for each direction. The first two are done with the host memory when they
return. The third is not: wait for the block's work before touching that memory.

A copy that is given a label is timed for a trace: by events if it is queued on a stream, and by the host's clock if it
goes through the ring, where the host's part and the bus's overlap.

Callers hold the state's lock.
"""

import os
from collections.abc import Callable

import numpy as np

from cudrv import _trace
from cudrv._errors import OutOfMemoryError
from cudrv._host import Array, address_of, alias_of
from cudrv._signals import reraise_if_signalled
from cudrv._streams.order import Order, Used
from cudrv._streams.pool import Streams
from cudrv._streams.timeline import Timeline
from cudrv._trace import Label
from cudrv._transfer.background import Background
from cudrv._transfer.checksums import Checksums
from cudrv._transfer.ring import ExtentReader, Ring, share_size
from cudrv._transfer.slots import SMALL_SLOT_BYTES, Slot, Slots
from cudrv._transfer.staging import Piece, chunks, gather, scatter

SMALL_BYTES = SMALL_SLOT_BYTES
_PAGE = 4096
_LOCKED_SHARE = 4  # at most a quarter of the host's memory is page-locked


def _extent(pieces: list[Piece]) -> tuple[int, int]:
    """Return the offset and size of what the pieces span. They come in order of offset, but may overlap."""
    end = 0
    for offset, nbytes, _, _ in pieces:
        if offset + nbytes > end:
            end = offset + nbytes
    return pieces[0].offset, end - pieces[0].offset


class Transfer:
    """Chooses each copy's route, and keeps the record of page-locked memory."""

    def __init__(self, streams: Streams, order: Order) -> None:
        self._streams, self._order = streams, order
        self._driver = streams.driver
        self._ring = Ring(self._driver)
        self.background = Background(streams, order)
        self.slots = Slots(self._driver)
        self._copy_streams: list[Timeline] = []  # for page-locked uploads, and for downloads
        self._locked: dict[object, tuple[int, int]] = {}  # by holder: a dead range's address may be in use again
        self._lockable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _LOCKED_SHARE

    def close(self) -> None:
        self._ring.close()
        self.background.close()
        self.slots.close()

    @staticmethod
    def is_small(nbytes: int) -> bool:
        return nbytes <= SMALL_BYTES

    def host_storage(self, nbytes: int) -> Array:
        """Allocate host memory for a DeviceArray to spill to."""
        return np.empty(nbytes, np.uint8)

    def copy_on_host(self, piece: Piece, address: int, into_piece: bool) -> None:
        """Copy between a piece and `address`, which is in a buffer's host side."""
        (scatter if into_piece else gather)(piece, 0, piece.nbytes, address)

    @staticmethod
    def new_checksums(address: int, nbytes: int) -> Checksums:
        """Make a range's checksums. A cell is what one lane takes, since each call there waits for the GIL."""
        return Checksums(address, nbytes if nbytes <= SMALL_BYTES else share_size(nbytes))

    def for_each_cell(self, sums: Checksums, action: ExtentReader, extents: list[tuple[int, int]]) -> None:
        """Apply one of `sums`' methods to host memory that no copy is passing through."""
        self._ring.for_each(action, sums.by_cell(extents))

    def label(self, pieces: list[Piece], timeline: Timeline, upload: bool) -> Label | None:
        """Return the label under which to time a copy, or None if no trace is being written."""
        if not (_trace.files and pieces):
            return None
        nbytes = sum(piece.nbytes for piece in pieces)
        return self._streams.stopwatch.transfer_label(upload, nbytes, timeline.number, _trace.user_site())

    def _queue(self, label: Label | None, stream: int, submit: Callable[..., None], *arguments: int) -> None:
        if label is None:
            submit(*arguments, stream)
        else:
            self._streams.stopwatch.measure(stream, (label, submit, (*arguments, stream)))

    def copy_with_checksums(self, block: Used, piece: Piece, timeline: Timeline, upload: bool, sums: Checksums) -> None:
        """Copy a piece. An upload records its source's checksums, and a download first verifies its destination's."""
        low, high, prepare = piece.address, piece.address + piece.nbytes, sums.record if upload else sums.remove
        label = self.label([piece], timeline, upload)
        if piece.nbytes > max(SMALL_BYTES, sums.cell_bytes):
            self._order.wait_for(block, writes=upload)
            cells = [Piece(piece.offset + start - low, end - start, start) for start, end in sums.cut(low, high)]
            if self._ring.copy(block.ptr, cells, upload, label, prepare):
                return
        self.for_each_cell(sums, prepare, [(low, high)])
        (self.upload if upload else self.download)(block, [piece], timeline, label)

    def upload(self, block: Used, pieces: list[Piece], timeline: Timeline, label: Label | None = None) -> None:
        """Copy pieces into a block. Bytes of the block that lie between the pieces may be overwritten."""
        start, extent = _extent(pieces)
        if extent > SMALL_BYTES:
            self._copy_large(block, pieces, timeline, label, upload=True)
            return
        slot = self.slots.take()
        for piece in pieces:
            gather(piece, 0, piece.nbytes, slot.address + piece.offset - start)
        self._order.begin(timeline, [(block, True)])
        slot.task = (timeline, timeline.tick)
        self._queue(label, timeline.handle, self._driver.upload, block.ptr + start, slot.address, extent)
        timeline.finish()

    def download(self, block: Used, pieces: list[Piece], timeline: Timeline, label: Label | None = None) -> None:
        if (slot := self.begin_download(block, pieces, timeline, label)) is None:
            self._copy_large(block, pieces, timeline, label, upload=False)
        else:
            timeline.wait(timeline.tick)
            self.end_download(slot, pieces)

    def begin_download(self, block: Used, pieces: list[Piece], timeline: Timeline, label: Label | None) -> Slot | None:
        """Queue a copy into a slot, or return None if it is too large. Wait for the slot, and then end it."""
        start, extent = _extent(pieces)
        if extent > SMALL_BYTES:
            return None
        slot = self.slots.take()
        self._order.begin(timeline, [(block, False)])
        slot.task = (timeline, timeline.tick)
        self._queue(label, timeline.handle, self._driver.download, slot.address, block.ptr + start, extent)
        if timeline.foreign:
            timeline.finish()
        return slot

    def end_download(self, slot: Slot, pieces: list[Piece]) -> None:
        """Copy from a slot that `begin_download` has filled into the pieces."""
        for piece in pieces:
            scatter(piece, 0, piece.nbytes, slot.address + piece.offset - pieces[0].offset)

    def _copy_large(
        self, block: Used, pieces: list[Piece], timeline: Timeline, label: Label | None, upload: bool
    ) -> None:
        self._order.wait_for(block, writes=upload)
        began = _trace.now()
        if any(piece.array is not None and piece.array.itemsize > SMALL_BYTES for piece in pieces):
            self._copy_packed_whole(block, pieces, timeline, upload)
        elif self._ring.copy(block.ptr, pieces, upload, label):
            return
        else:
            self._copy_through_slots(block, pieces, timeline, upload)
        if label is not None:
            label.report(began, _trace.now() - began)

    def _copy_packed_whole(self, block: Used, pieces: list[Piece], timeline: Timeline, upload: bool) -> None:
        """Copy arrays whose elements fit no slot, by way of a contiguous copy of each."""
        move = self.upload if upload else self.download
        for piece in pieces:
            if piece.array is None:
                move(block, [piece], timeline)
                continue
            packed = np.ascontiguousarray(alias_of(piece.array), piece.array.dtype.newbyteorder("="))
            move(block, [Piece(piece.offset, piece.nbytes, address_of(packed))], timeline)
            if not upload:
                np.copyto(alias_of(piece.array), packed)

    def _copy_through_slots(self, block: Used, pieces: list[Piece], timeline: Timeline, upload: bool) -> None:
        """Make a large copy as many small ones, when there is no memory for the ring."""
        move, staging = self.upload if upload else self.download, np.empty(SMALL_BYTES, np.uint8)
        for piece, start, nbytes in chunks(pieces, SMALL_BYTES):
            if upload:
                gather(piece, start, nbytes, address_of(staging))
            move(block, [Piece(piece.offset + start, nbytes, address_of(staging))], timeline)
            if not upload:
                scatter(piece, start, nbytes, address_of(staging))

    # Page-locked memory

    def is_page_locked(self, holder: object) -> bool:
        return holder in self._locked

    def page_lock(self, holder: object, address: int, nbytes: int) -> None:
        """Page-lock memory if the budget and the driver allow it."""
        if nbytes > self._lockable:
            return
        try:
            while len(self._copy_streams) < 2:
                self._copy_streams.append(self._streams.create())
        except OutOfMemoryError as error:
            reraise_if_signalled(error)
            return
        self._locked[holder] = (address, nbytes)  # first, so that an interrupt cannot leave it locked unnoticed
        self._lockable -= nbytes
        try:
            locked = self._driver.host_register(address, nbytes)
        except BaseException:
            self.page_unlock(holder)
            raise
        if not locked:
            del self._locked[holder]
            self._lockable += nbytes

    def page_unlock(self, holder: object) -> None:
        """Undo `page_lock`. No page-locked copy may be pending."""
        if holder in self._locked:
            address, nbytes = self._locked[holder]
            self._driver.host_unregister(address)
            self._lockable += nbytes
            del self._locked[holder]

    def copy_page_locked(self, block: Used, piece: Piece, upload: bool, sums: Checksums | None) -> None:
        """Queue a direct copy, and do not wait for it. An upload's checksums are taken while the bus works."""
        timeline, extent = self._copy_streams[not upload], (piece.address, piece.address + piece.nbytes)
        if sums is not None and not upload:
            self.for_each_cell(sums, sums.remove, [extent])
        self._order.begin(timeline, [(block, upload)])

        def submit(stream: int) -> None:
            # The bus carries a tenth more where the host's side is aligned, and NumPy's arrays start just past a page.
            head = min(-piece.address % _PAGE, piece.nbytes)
            for start, nbytes in ((0, head), (head, piece.nbytes - head)):
                ptr, address = block.ptr + piece.offset + start, piece.address + start
                if nbytes and upload:
                    self._driver.upload(ptr, address, nbytes, stream)
                elif nbytes:
                    self._driver.download(address, ptr, nbytes, stream)

        self._queue(self.label([piece], timeline, upload), timeline.handle, submit)
        timeline.mark()
        if sums is not None and upload:
            self.for_each_cell(sums, sums.record, [extent])
