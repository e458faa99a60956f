"""Which device block belongs to which entry (Accelerate's Remote.Table). `cudrv.table` is its public face.

The steps are Accelerate's: `lookup`, `malloc` with its ladder, `free`, `insert_unmanaged`, `clean` and `purge`.
Only the table writes an entry's pointer and size, the byte counts and the index, and only it empties the queue.

Invariants: every block that the table has allocated is in `blocks`, and in exactly one entry or in the nursery.
An unmanaged pointer is in neither `blocks` nor the nursery. Updates are ordered so that an interrupt can only mislay
a block, and never hand it out twice. Callers run `recover` after any exception, which finds the mislaid ones.

The table has no lock of its own: its owner holds one around every call. Finalizers only append to `queue`.
"""

import functools
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from cudrv import _trace
from cudrv._index import Index
from cudrv.nursery import FreeLists
from cudrv.remote import RemoteMemory

next_key = itertools.count(1).__next__  # shared by all tables, so that one trace can cover several


class Entry(weakref.ref[Any]):
    """A weak reference to whatever owns some data, and the block that goes with it."""

    __slots__ = ("address", "end", "key", "managed", "nbytes", "ptr", "size")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: int
    nbytes: int  # as asked for
    size: int  # as rounded
    ptr: int
    managed: bool
    address: int  # with `end`, its bytes on the host, if it has any
    end: int


def _size_class(chunk: int, nbytes: int) -> int:
    """Four classes to each doubling: sizes that vary still meet in the nursery, and under 25% is wasted."""
    step = chunk << max((-(-nbytes // chunk) - 1).bit_length() - 3, 0)
    return -(-nbytes // step) * step


def _release_all(release: Callable[[int], object], blocks: dict[int, int]) -> None:
    while blocks:
        release(blocks.popitem()[0])


def remove_dead(table: "Table", entry: Entry) -> bool:
    """The finalizer of an entry that is no more than a block."""
    if _trace.on and entry.key in table.entries:
        _trace.emit("finalise", key=entry.key)
    table.remove(entry)
    return True


class Table:
    """The entries, their blocks and the nursery. A table that is itself collected releases all its blocks.

    `collect` is the ladder's garbage collection. `wait_for` returns once no work is using a block. `finalise` deals
    with one queued item, or returns False to leave it for later.
    """

    def __init__(
        self,
        remote: RemoteMemory,
        release: Callable[[int], object],
        *,
        collect: Callable[[], object] = gc.collect,
        wait_for: Callable[[int], object] = int,
        finalise: Callable[["Table", Any], bool] = remove_dead,
    ) -> None:
        self.remote = remote
        self.chunk = remote.chunk_size
        self.size_class = functools.lru_cache(4096)(functools.partial(_size_class, self.chunk))
        self.entries: dict[int, Entry] = {}  # by key: those with a pointer
        self.blocks: dict[int, int] = {}  # sizes, by pointer
        self.reserved: dict[Any, int] = {}  # sizes of memory that is no block but counts as live, by its owner
        self.index: Index[Entry] = Index()
        self.nursery = FreeLists()
        self.queue: deque[Any] = deque()
        self.enqueue = self.queue.append  # C code, since a callback in Python could swallow Ctrl-C
        self.limit = sys.maxsize
        self.live_bytes = self.held_bytes = self.peak_bytes = 0  # held is live plus nursery
        self.driver_allocs = self.nursery_hits = 0
        self.wait_for = wait_for
        self._release, self._collect, self._finalise = release, collect, finalise
        self._nursery_bound = remote.total_memory() // 4
        weakref.finalize(self, _release_all, release, self.blocks).atexit = False
        if _trace.on:
            _trace.emit("initialise memory table")

    def whole_chunks(self, nbytes: int) -> int:
        return -(-nbytes // self.chunk) * self.chunk

    def lookup(self, low: int, high: int) -> list[Any]:
        """The entries for any host bytes from `low` up to `high`. Drain the queue first, since addresses are reused."""
        return self.index.overlapping(low, high)

    def malloc(self, entry: Entry, exact: bool = False) -> bool:
        """Give `entry` a block of its size class or, if `exact`, of whole chunks. False means out of memory."""
        size = self.whole_chunks(entry.nbytes) if exact else self.size_class(entry.nbytes)
        ptr = self._from_nursery(size) if size else 0
        if ptr is None:
            if (ptr := self._ladder(size, self.whole_chunks(entry.nbytes))) is None:
                return False
            size = self.blocks[ptr]
        entry.ptr = ptr
        entry.size = size
        entry.managed = True
        self.entries[entry.key] = entry
        self.live_bytes += size
        if _trace.on:
            _trace.emit("insert", key=entry.key, size=size)
        return True

    def _ladder(self, size: int, least: int) -> int | None:
        """The steps after a miss in the nursery. Once memory is short, a block of `least` bytes will do."""
        if (ptr := self.new_block(size)) is not None:
            return ptr
        _report_failure("cleaning", size)
        self.clean(self._collect)
        for acceptable in (size, least):
            if (ptr := self._from_nursery(acceptable)) is not None:
                return ptr
        _report_failure("purging", size)
        self.purge()
        for acceptable in dict.fromkeys((size, least)):
            if (ptr := self.new_block(acceptable)) is not None:
                return ptr
        _report_failure("non-recoverable", size)
        return None

    def _from_nursery(self, size: int) -> int | None:
        if (ptr := self.nursery.lookup(size)) is not None:
            self.nursery_hits += 1
            if _trace.on:
                _trace.emit("malloc/nursery", size=size)
        return ptr

    def new_block(self, size: int) -> int | None:
        """Get a block from the device, or return None if the limit or the device refuses."""
        if self.held_bytes + size > self.limit or (ptr := self.remote.malloc(size)) is None:
            return None
        self.blocks[ptr] = size
        self.held_bytes += size
        self.driver_allocs += 1
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        if _trace.on:
            _trace.emit("malloc/new", size=size)
        return ptr

    def _release_block(self, ptr: int) -> None:
        self.wait_for(ptr)
        size = self.blocks[ptr]
        del self.blocks[ptr]  # first, because a leak is better than a double free
        self.held_bytes -= size
        self._release(ptr)
        if _trace.on:
            _trace.emit("nursery/release", size=size)

    def reserve(self, owner: object, size: int) -> None:
        """Count memory that is no block, such as a texture's, as live. The caller has made room under the limit."""
        self.reserved[owner] = size
        self.live_bytes += size
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    def unreserve(self, owner: object) -> None:
        size = self.reserved[owner]
        del self.reserved[owner]
        self.live_bytes -= size
        self.held_bytes -= size

    def insert_unmanaged(self, entry: Entry, ptr: int) -> None:
        entry.ptr, entry.size, entry.managed = ptr, 0, False
        self.entries[entry.key] = entry
        if _trace.on:
            _trace.emit("insertUnmanaged", key=entry.key)

    def free(self, entry: Entry) -> None:
        """Move `entry`'s block to the nursery. The entry stays in the index, as an evicted one must."""
        ptr, size = entry.ptr, entry.size
        del self.entries[entry.key]
        entry.ptr = entry.size = 0
        self.live_bytes -= size
        if _trace.on:
            _trace.emit("free/evict", key=entry.key, size=size)
        if entry.managed and size:
            self.nursery.insert(size, ptr)
            if self.held_bytes - self.live_bytes > self._nursery_bound:
                # Sizes that are no longer used must not crowd out the one that is.
                wanted = size if size <= self._nursery_bound else 0
                self.nursery.cleanup(self._release_block, self._nursery_bound, wanted)

    def remove(self, entry: Entry) -> None:
        """Free `entry` and take it out of the index. Idempotent."""
        if entry.key in self.entries:
            self.free(entry)
        self.index.discard(entry)

    def recycle(self, new: Entry) -> None:
        """`free` the dead entry at the head of the queue and `malloc` one of the same size, in one step."""
        old = self.queue[0]
        new.key, new.ptr, new.size = old.key, old.ptr, old.size
        old.key = old.ptr = old.size = 0  # no entry has this key
        del self.queue[0]
        self.entries[new.key] = new
        self.nursery_hits += 1

    def spare_block(self, nbytes: int) -> int | None:
        """Return a block that stays in the nursery while work is submitted on it, or None if none has the size.

        This is `malloc` and `free` in one step. A caller that goes on to use the block calls `count_spare_block`.
        """
        return self.nursery.peek(self.size_class(nbytes))

    def count_spare_block(self) -> None:
        self.nursery_hits += 1

    def swap(self, first: Entry, second: Entry) -> None:
        """Exchange the blocks of two entries."""
        if _trace.on:
            _trace.emit("swap", key=first.key, other=second.key)
        first.ptr, first.size, second.ptr, second.size = second.ptr, second.size, first.ptr, first.size

    def drain(self) -> None:
        """Run the queued finalizers. Each is idempotent and leaves the queue last, so an interrupt loses none."""
        queue, left = self.queue, 0
        while left < len(queue):  # a finalizer can drop an array's last reference, and so add to the queue
            if self._finalise(self, item := queue[left]):
                queue.remove(item)
                left = 0
            else:
                left += 1

    def clean(self, collect: Callable[[], object]) -> None:
        """Collect garbage, and move the blocks of dead entries to the nursery."""
        before = self.held_bytes, self.live_bytes
        collect()
        self.drain()
        self._report("clean", *before)

    def purge(self) -> None:
        """Give the nursery's blocks back to the device."""
        before = self.held_bytes, self.live_bytes
        self.nursery.cleanup(self._release_block)
        self._report("purge", *before)

    def set_limit(self, limit: int) -> None:
        """Set the limit, and release what the nursery has beyond it. The live bytes must be within it already."""
        self.nursery.cleanup(self._release_block, keep=limit - self.live_bytes)
        self.limit = limit

    def recover(self) -> None:
        """Put any block that an interrupted update mislaid into the nursery."""
        found = {ptr for _, ptr in self.nursery.contents()}
        if self.live_bytes + sum(self.blocks[ptr] for ptr in found) != self.held_bytes:
            found.update(entry.ptr for entry in self.entries.values() if entry.managed)
            for ptr in self.blocks.keys() - found:
                self.nursery.insert(self.blocks[ptr], ptr)

    def _report(self, step: str, held: int, live: int) -> None:
        if _trace.on:
            _trace.emit(
                step,
                freed=held - self.held_bytes,
                stashed=live - self.live_bytes,
                remaining=min(self.remote.available_memory(), self.limit - self.held_bytes),
                total=min(self.remote.total_memory(), self.limit),
            )


def _report_failure(next_step: str, size: int) -> None:
    if _trace.on:
        _trace.emit(f"malloc/remote-malloc-failed ({next_step})", size=size)
