"""One array's part of a tile: its device memory, and the copies that fill and empty it.

The memory is that of an ordinary DeviceArray, so it spills if the loop's body needs the room. It outlives the views
that the body is given, because its download does. The methods here take the state's lock when they need it.
"""

import time
import weakref
from collections.abc import Callable
from typing import Self

import numpy as np

from cudrv import _trace
from cudrv._array.layout import Layout
from cudrv._array.view import View
from cudrv._host import Array
from cudrv._residency.buffer import DIRTY, Buffer, PinKind
from cudrv._residency.pins import EXPORTS
from cudrv._residency.span import Span, host_span
from cudrv._runtime import Runtime
from cudrv._tiles.stores import Store
from cudrv._transfer.background import Copy, unfinished_work
from cudrv._transfer.staging import Piece


class TileView(View):
    """A view that the loop's body is given. It knows the views made of it, so that all can be ended together."""

    __slots__ = ("family",)

    family: "weakref.WeakSet[TileView]"

    def place(self, parent: Self, offset: int, view_of: Callable[[Array], Array]) -> None:
        super().place(parent, offset, view_of)
        self.family = parent.family
        self.family.add(self)

    def check_not_freed(self, name: object = "This array") -> None:
        if self.freed:
            self.runtime.memory.refresh()  # a closed state or a sticky error is the better explanation
            raise ValueError(f"{name} is part of a tile, and was freed when its loop moved on. Keep d.copy() instead.")


def _piece(offset: int, array: Array) -> Piece:
    span = host_span(array)
    return Piece(offset, span.nbytes, span.low, None if span.dense else array)


class TileArray:
    """A store's rows from `low` on. It has room for `capacity` rows, so that all of a loop's are one size."""

    def __init__(self, runtime: Runtime, store: Store, low: int, capacity: int) -> None:
        self.store, self._low = store, low
        self._runtime, self._memory, self._capacity = runtime, runtime.memory, capacity
        self._allocated: TileView | None = None
        self._copy: Copy | None = None  # the latest
        self._results: Array | None = None  # where they are going, if that is not the store itself
        self._saved = not (store.writes and store.row_bytes)

    @property
    def _whole(self) -> TileView:
        """All of its device memory, allocated on first use. For a store that is not read, the body's use is first."""
        if self._allocated is None:
            layout = Layout((self._capacity, *self.store.shape[1:]), self.store.dtype)
            whole = TileView.allocate(self._runtime, layout)
            whole.family = weakref.WeakSet()
            self._allocated = whole
        return self._allocated

    def rows(self, start: int, stop: int) -> View:
        """Return a view of some rows, which are numbered as in the store. It lasts until `end_views`."""
        return self._whole.derive(lambda array: array[start - self._low : stop - self._low])

    def end_views(self) -> None:
        """Give the body's views a discarded buffer, so that launchers and operations alike take them for freed."""
        nothing = self._memory.buffers.new(self, 0, None)
        nothing.mark_discarded()
        for view in list(self._whole.family):
            view.buffer = nothing

    def _can_copy_in_background(self) -> bool:
        """Does the device have the only current copy, and can a thread be had? After a spill, the host has it."""
        copies, buffer = self._memory.copies, self._whole.buffer
        return buffer.current is DIRTY and not copies.edited(buffer) and copies.transfer.background.start()

    def _submit(self, pieces: list[Piece], upload: bool, keep: object) -> None:
        memory, buffer = self._memory, self._whole.buffer
        self._copy = copy = Copy(memory.streams, buffer.ptr, pieces, upload, (keep, self.store))
        memory.copies.transfer.background.submit(copy, buffer)
        memory.copies.count(buffer, pieces, copy, upload, time.perf_counter())

    def begin_upload(self, start: int, parts: list[Array]) -> None:
        """Begin to copy `parts`, one after another, into the rows from `start` on."""
        sources = {}
        for part in parts:
            sources[self.rows(start, start := start + len(part)).span_to_write()] = part
        if sources and self.store.row_bytes:
            self._memory.lock.run(self._upload, sources)

    def _upload(self, sources: dict[Span, Array]) -> None:
        memory = self._memory
        if not self._can_copy_in_background():
            for span, source in sources.items():
                memory.arrays.write(span, host_span(source))
            return
        for span in sources if _trace.on else ():
            memory.journal.note("write", span=span.record())
        memory.lru.touch(self._whole.buffer)
        self._submit([_piece(span.low, source) for span, source in sources.items()], True, [*sources.values()])

    def wait(self) -> None:
        """Wait for its latest copy. One that has failed raises once."""
        if (copy := self._copy) is not None:
            copy.wait()
            if copy.error is not None:
                self._copy = None
                self._memory.lock.run(copy.raise_error)  # as an operation, which says what a sticky error has cost

    def end_upload(self) -> None:
        """Wait for the upload, and take it out of the buffer's history, or later work on it would need events."""
        self.wait()
        self._memory.lock.run(self._forget_copies, self._whole.buffer)

    @staticmethod
    def _forget_copies(buffer: Buffer) -> None:
        buffer.others = unfinished_work(buffer) or None

    def check_not_freed(self) -> None:
        if self._whole.freed and not self._saved:
            self._memory.refresh()
            raise ValueError("A tile's array was freed before it was written back. Leave the freeing to cudrv.tiles.")

    def begin_download(self, start: int, stop: int) -> None:
        """Begin to copy those rows out, if that can be done in the background. `save` works without this."""
        if not self._saved:
            view, target = self.rows(start, stop), self.store.target(start, stop)
            if target is None:
                self._results = target = np.empty(view.layout.shape, view.dtype)
            self._memory.lock.run(self._download, view.span(), target)

    def _download(self, span: Span, target: Array) -> None:
        memory, buffer = self._memory, self._whole.buffer
        if self._can_copy_in_background():
            if _trace.on:
                memory.journal.note("read", span=span.record())
            if buffer.external:
                memory.order.wait_for_context(buffer)
            self._submit([_piece(span.low, target)], False, target)

    def save(self, start: int, stop: int) -> None:
        """Make sure that those rows have reached the store. It is idempotent."""
        if not self._saved:
            self.wait()
            if self._copy is None or self._copy.upload or self._copy.cancelled:
                self.store.write(start, self.rows(start, stop).read())
            elif self._results is not None:
                self.store.write(start, self._results)
            self._saved, self._results = True, None

    def cancel(self) -> None:
        """Stop its copy. Once this returns, no copy touches the store."""
        if self._copy is not None and not self._copy.done(1):
            self._copy.cancelled = True
            self._copy.wait()

    def free(self) -> None:
        """Free its memory, or leave that until an export or a graph that holds it has gone. It is idempotent."""
        memory, whole = self._memory, self._allocated
        if whole is None or whole.freed:
            return
        self.end_views()
        if memory.driver.fault is None:
            if whole.buffer.pins is not None:
                memory.refresh()  # the pins of dead holders do not count
            if not whole.buffer.pinned_by(PinKind.GRAPH, *EXPORTS):
                memory.free(whole.span())
