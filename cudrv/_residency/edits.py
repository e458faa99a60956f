"""Edits: host memory that `modify` has opened for writing, and which is therefore newer than the device's copy.

An open edit keeps its memory alive, so that no other array can come to lie at its addresses. It refers weakly to the
context manager that opened it, and so ends when that dies, even if its `with` statement never finished. Until then it
makes calls on that memory slow, but not wrong.

Callers hold the state's lock.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from cudrv import _trace
from cudrv._residency.buffer import Buffer
from cudrv._residency.buffers import Buffers
from cudrv._residency.copies import Copies
from cudrv._residency.journal import Journal
from cudrv._residency.lru import LRU
from cudrv._residency.span import Interval, Span, clip, union

DeviceExtent = tuple[Buffer | None, int, int]  # device addresses that work touches, in a buffer or in a borrowed array


class Edit(weakref.ref[Any]):
    """A span that `modify` has opened. It refers weakly to the context manager."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    span: Span
    extent: Interval  # host addresses
    storage: Any = None  # a DeviceArray's, which it would lose if it were freed meanwhile


class Edits:
    def __init__(self, opened: dict[Edit, None], lru: LRU, buffers: Buffers, copies: Copies, journal: Journal) -> None:
        self.open = opened
        self._lru, self._buffers, self._copies, self._journal = lru, buffers, copies, journal

    def make(self, span: Span, block: object) -> Edit:
        """Make an edit that is not yet open, so that its maker can keep it first. This needs no lock."""
        edit = Edit(block, self._lru.table.enqueue)
        edit.span = span
        return edit

    def begin(self, edit: Edit) -> None:
        """Bring an edit's memory up to date on the host, and open it."""
        span = edit.span
        if _trace.on:
            self._journal.note("edit", span=span.record())
        extent = self._buffers.host_extent(span)
        for buffer in self._buffers.touched(span):
            self._copies.write_back(buffer, [extent])
            self._copies.remove_checksums(buffer, [extent])
        self.register(edit)

    def register(self, edit: Edit) -> None:
        """Open an edit whose host memory is current already."""
        span = edit.span
        edit.extent = self._buffers.host_extent(span)
        if span.buffer is not None:
            edit.storage = self._copies.host_of(span.buffer).storage
        for buffer in self._buffers.touched(span):
            buffer.mark_unready()
            self._copies.expect_ptr_writes(buffer)
        self.open[edit] = None

    def end(self, edit: Edit) -> None:
        """Upload an edit's memory, and close it. It is idempotent, and if it fails the edit stays open."""
        if edit not in self.open:
            return
        span = edit.span
        if _trace.on:
            self._journal.note("edited", span=span.record())
        buffers = [] if span.buffer is not None and span.buffer.current is None else self._buffers.touched(span)
        for buffer in buffers:
            self.upload(buffer)
        del self.open[edit]
        for buffer in buffers:
            self._copies.record_checksums(buffer, [edit.extent])

    def upload(self, buffer: Buffer) -> None:
        self._copies.move_edited(buffer, self._copies.edited(buffer), upload=True)

    def move_reached(self, reached: Sequence[DeviceExtent], upload: bool) -> None:
        """Copy the parts of open edits that some work reaches: up before it runs, or down after it has written them.

        No more may come down than that, since another thread may be writing to its edit meanwhile.
        """
        if not self.open:
            return
        buffers = [buffer for buffer, _, _ in reached if buffer is not None]
        if any(buffer is None or buffer.external for buffer, _, _ in reached):  # it may have other names
            buffers += [buffer for buffer in (*self._lru.pinned, *self._copies.with_host) if buffer.external]
        for buffer in dict.fromkeys(buffers):
            if edited := self._copies.edited(buffer):
                shift = buffer.address - buffer.ptr
                parts = [part for _, low, high in reached for part in clip(edited, low + shift, high + shift)]
                self._copies.move_edited(buffer, union(parts), upload)

    def reach_other_libraries(self) -> bool:
        """Could another library's array be an alias of memory that is being edited?"""
        return any(
            buffer.external
            for edit in self.open
            for buffer in ([edit.span.buffer] if edit.span.buffer else self._buffers.lookup(*edit.extent))
        )
