"""Which device block belongs to which host array (Accelerate's Remote.Table).

Invariants: every block that the table has allocated is in `_blocks`, and in exactly one entry or in the
nursery. An unmanaged pointer is in neither `_blocks` nor the nursery. Updates are ordered so that an
interrupt can only mislay a block, never hand it out twice, and `_recover` finds mislaid ones.

One re-entrant lock guards it all. Finalizers only enqueue, and do not keep the table alive. The runtime's
LRU layer shares the lock, and builds on the underscored operations, which work on entries, not arrays.
"""

import functools
import gc
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cudrv import _config, _trace
from cudrv._host import Array, address_of, chain_of
from cudrv._trace import sinks
from cudrv.nursery import Nursery
from cudrv.remote import RemoteMemory

__all__ = ["MemoryTable", "StableArray", "make_stable_array", "make_weak_array_data"]


class StableArray(NamedTuple):
    """A name for an array's memory that is never used again, even when its address is."""

    serial: int  # of the owner
    address: int
    nbytes: int

    def __str__(self) -> str:
        return f"#{self.serial}@{self.address:x}+{self.nbytes}"


_serials = itertools.count(1)
_names: dict[int, tuple[int, "weakref.ref[Array]"]] = {}  # by the owner's id


def _owner_of(array: Array) -> Array:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"The memory table is keyed by NumPy arrays, not by {type(array).__name__}.")
    return chain_of(array)[-1]


def make_stable_array(array: Array) -> StableArray:
    """The name of a contiguous array's bytes. Views of the same bytes get the same name."""
    owner = _owner_of(array)
    if not array.flags.forc:
        raise ValueError("Only a contiguous array has a stable name. Pass np.ascontiguousarray(array).")
    # The callback is a C call, which no interrupt can cut short: the name goes before the id is reused.
    forget = weakref.ref(owner, functools.partial(_names.pop, id(owner)))
    serial, _ = _names.setdefault(id(owner), (next(_serials), forget))
    return StableArray(serial, address_of(array), array.nbytes)


def make_weak_array_data(array: Array, finalizer: Callable[[], object] | None = None) -> Callable[[], Array | None]:
    """A weak reference to the owner of `array`'s memory. `finalizer` runs when that dies, in any thread."""
    owner = _owner_of(array)
    if finalizer is not None:
        weakref.finalize(owner, finalizer).atexit = False
    return weakref.ref(owner)


class _RemoteArray(weakref.ref[Any]):
    """An entry: a weak reference to the host side, and the block that goes with it."""

    __slots__ = ("key", "managed", "nbytes", "ptr", "size")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: Hashable
    nbytes: int  # as asked for
    size: int  # as rounded
    ptr: int
    managed: bool


def _size_class(size: int, chunk: int) -> int:
    """Four classes to each doubling: sizes that vary still meet in the nursery, and under 25% is wasted."""
    step = chunk << max((size // chunk - 1).bit_length() - 3, 0)
    return -(-size // step) * step


def _give_back(release: Callable[[int], object], blocks: dict[int, int]) -> None:
    while blocks:
        release(blocks.popitem()[0])


class MemoryTable:
    """Device blocks for host arrays, freed when the host array is collected.

    `release` frees a block, from any thread; the default is `remote.free`. A table that is itself collected
    releases all its blocks.
    """

    def __init__(self, remote: RemoteMemory, release: Callable[[int], object] | None = None) -> None:
        self._remote = remote
        self._release = release or remote.free
        self._chunk = remote.chunk_size
        self._lock = threading.RLock()
        self._entries: dict[Hashable, _RemoteArray] = {}
        self._dtypes: dict[Hashable, np.dtype[Any]] = {}
        self._blocks: dict[int, int] = {}
        self._dead: deque[_RemoteArray] = deque()
        this = weakref.proxy(self)  # no cycle, so that a dropped table lets go at once
        self._nursery = Nursery(lambda ptr: this._release_block(ptr))
        self._nursery._finalizer.detach()  # the table's covers its blocks too
        self._nursery_bound = remote.total_memory() // 4
        self._limit = sys.maxsize
        self._collect: Callable[[], object] = gc.collect
        self._class_of = functools.lru_cache(4096)(lambda nbytes: _size_class(this._round(nbytes), this._chunk))
        self._live_bytes = self._held_bytes = self._peak_bytes = 0  # held is live plus nursery
        self._driver_allocs = self._nursery_hits = 0
        self._finalizer = weakref.finalize(self, _give_back, self._release, self._blocks)
        self._finalizer.atexit = False
        sinks.apply(_config.settings())
        if _trace.on:
            _trace.emit("initialise memory table")

    @contextmanager
    def _tidy(self) -> Iterator[None]:
        """Run pending finalizers before an operation, and recover after a failed one."""
        try:
            self._finalise()
            yield
        except GeneratorExit:  # abandoned by an interrupt, and closed later without the lock
            raise
        except BaseException:
            self._recover()
            raise

    def lookup(self, array: Array) -> int | None:
        """The pointer that goes with `array`, valid while the array lives and is not freed; or None."""
        key = make_stable_array(array)
        with self._lock, self._tidy():
            entry = self._entries.get(key)
            dtype = self._dtypes.get(key)
        if _trace.on:
            _trace.emit("lookup/not found" if entry is None else "lookup/found", key=str(key))
        if entry is not None and dtype != array.dtype:
            raise TypeError(f"lookup: this memory was entered as {dtype}, but the array is {array.dtype}.")
        return None if entry is None else entry.ptr

    def malloc(self, array: Array, n: int | None = None) -> int | None:
        """Allocate a block of `n` elements (by default all) for `array`. None means out of memory.

        Nothing is copied. An array that has a large enough block already keeps it; no elements get pointer 0.
        """
        with self._lock, self._tidy():
            entry = self._new_entry(array)
            if n is not None:
                if n < 0:
                    raise ValueError(f"malloc: the number of elements is negative ({n}).")
                entry.nbytes = n * array.itemsize
            known = self._entries.get(entry.key)
            if known is None:
                self._dtypes[entry.key] = array.dtype
                if self._malloc(entry):
                    return entry.ptr
                del self._dtypes[entry.key]
                return None
            if known.nbytes < entry.nbytes:
                raise ValueError(f"malloc: this array has a block of {known.nbytes} bytes. Free it first.")
            return self.lookup(array)

    def insert_unmanaged(self, array: Array, ptr: int) -> None:
        """Associate `array` with memory that is somebody else's: it is never reused or freed."""
        with self._lock, self._tidy():
            entry = self._new_entry(array)
            if entry.key in self._entries:
                raise ValueError("insert_unmanaged: this array has an entry already. Free it first.")
            self._dtypes[entry.key] = array.dtype
            self._insert_unmanaged(entry, int(ptr))

    def free(self, array: Array) -> None:
        """Remove `array`'s entry, if any. Its block goes to the nursery, so no work may still need it."""
        self.free_stable(make_stable_array(array))

    def free_stable(self, key: StableArray) -> None:
        """`free`, by name."""
        with self._lock, self._tidy():
            if (entry := self._entries.get(key)) is not None:
                self._free(entry)
                del self._dtypes[key]
            elif _trace.on:
                _trace.emit("free/already-removed", key=str(key))

    def clean(self) -> None:
        """Collect garbage, and move the blocks of dead arrays to the nursery."""
        with self._lock, self._tidy():
            self._clean(gc.collect)

    def purge(self) -> None:
        """Give the nursery's blocks back to the device."""
        with self._lock, self._tidy(), self._management("purge"):
            self._nursery.cleanup()

    def reclaim(self) -> None:
        """`clean`, then `purge`."""
        self.clean()
        self.purge()

    # Entries. The caller holds the lock, and calls `_recover` after any exception.

    def _new_entry(self, array: Array) -> _RemoteArray:
        entry = _RemoteArray(_owner_of(array), self._dead.append)
        entry.key, entry.nbytes = make_stable_array(array), array.nbytes
        return entry

    def _round(self, nbytes: int) -> int:
        return -(-nbytes // self._chunk) * self._chunk

    def _malloc(self, entry: _RemoteArray, exact: bool = False) -> bool:
        """Give `entry` a block of its size class or, if `exact`, of whole chunks; and insert it."""
        size = self._round(entry.nbytes) if exact else self._class_of(entry.nbytes)
        ptr = self._nursery.lookup(size) if size else 0
        if ptr is None:
            if (ptr := self._ladder(size, self._round(entry.nbytes))) is None:
                return False
            size = self._blocks[ptr]
        elif size:
            self._nursery_hits += 1
            if _trace.on:
                _trace.emit("malloc/nursery", size=size)
        entry.ptr = ptr
        entry.size = size
        entry.managed = True
        self._entries[entry.key] = entry
        self._live_bytes += size
        if _trace.on:
            _trace.emit("insert", key=_show(entry.key), size=size)
        return True

    def _ladder(self, size: int, least: int) -> int | None:
        """The steps after a miss in the nursery. Once memory is short, a block of `least` bytes will do."""
        if (ptr := self._new_block(size)) is not None:
            return ptr
        _report_failure("cleaning", size)
        self._clean(self._collect)
        for acceptable in (size, least):
            if (ptr := self._nursery.lookup(acceptable)) is not None:
                self._nursery_hits += 1
                if _trace.on:
                    _trace.emit("malloc/nursery", size=acceptable)
                return ptr
        _report_failure("purging", size)
        self.purge()
        for acceptable in dict.fromkeys((size, least)):
            if (ptr := self._new_block(acceptable)) is not None:
                return ptr
        _report_failure("non-recoverable", size)
        return None

    def _new_block(self, size: int) -> int | None:
        if self._held_bytes + size > self._limit or (ptr := self._remote.malloc(size)) is None:
            return None
        self._blocks[ptr] = size
        self._held_bytes += size
        self._driver_allocs += 1
        self._peak_bytes = max(self._peak_bytes, self._held_bytes)
        if _trace.on:
            _trace.emit("malloc/new", size=size)
        return ptr

    def _release_block(self, ptr: int) -> None:
        size = self._blocks[ptr]
        del self._blocks[ptr]  # first: a leak is better than a double free
        self._held_bytes -= size
        self._release(ptr)
        if _trace.on:
            _trace.emit("nursery/release", size=size)

    def _insert_unmanaged(self, entry: _RemoteArray, ptr: int) -> None:
        entry.ptr, entry.size, entry.managed = ptr, 0, False
        self._entries[entry.key] = entry
        if _trace.on:
            _trace.emit("insertUnmanaged", key=_show(entry.key))

    def _free(self, entry: _RemoteArray) -> None:
        ptr, size = entry.ptr, entry.size
        del self._entries[entry.key]
        entry.ptr = entry.size = 0
        self._live_bytes -= size
        if _trace.on:
            _trace.emit("free/evict", key=_show(entry.key), size=size)
        if entry.managed and size:
            self._nursery.insert(size, ptr)
            if self._held_bytes - self._live_bytes > self._nursery_bound:
                # Sizes that are no longer used must not crowd out the one that is.
                self._nursery._trim(self._nursery_bound, wanted=size if size <= self._nursery_bound else 0)

    def _finalise(self) -> None:
        while self._dead:
            entry = self._dead[0]
            if self._entries.get(entry.key) is entry:
                if _trace.on:
                    _trace.emit("finalise", key=_show(entry.key))
                self._free(entry)
            self._dtypes.pop(entry.key, None)
            self._dead.popleft()

    def _clean(self, collect: Callable[[], object]) -> None:
        with self._management("clean"):
            collect()
            self._finalise()

    def _recover(self) -> None:
        """Put any block that an interrupted update mislaid into the nursery."""
        found = {ptr for _, ptr in self._nursery._contents()}
        if self._live_bytes + sum(self._blocks[ptr] for ptr in found) != self._held_bytes:
            found.update(entry.ptr for entry in self._entries.values() if entry.managed)
            for ptr in self._blocks.keys() - found:
                self._nursery.insert(self._blocks[ptr], ptr)

    @contextmanager
    def _management(self, step: str) -> Iterator[None]:
        held, live = self._held_bytes, self._live_bytes
        yield
        if _trace.on:
            _trace.emit(
                step,
                freed=held - self._held_bytes,
                stashed=live - self._live_bytes,
                remaining=min(self._remote.available_memory(), self._limit - self._held_bytes),
                total=min(self._remote.total_memory(), self._limit),
            )


def _show(key: Hashable) -> int | str:
    return key if isinstance(key, int) else str(key)


def _report_failure(next_step: str, size: int) -> None:
    if _trace.on:
        _trace.emit(f"malloc/remote-malloc-failed ({next_step})", size=size)
