"""Device blocks for NumPy arrays (Accelerate's Remote.Table).

A `MemoryTable` turns an array into an entry, and calls `cudrv._table.Table`, where the steps and their invariants
are. One re-entrant lock guards a table that stands alone. Finalizers only enqueue, and do not keep it alive.
"""

import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cudrv import _config, _trace
from cudrv._held.guards import owner_of
from cudrv._host import Array, address_of
from cudrv._table import Entry, Table, next_key
from cudrv._trace import sinks
from cudrv.remote import RemoteMemory

__all__ = ["MemoryTable", "StableArray", "make_stable_array", "make_weak_array_data"]

T = TypeVar("T")


class StableArray(NamedTuple):
    """A name for an array's memory that is never used again, even when its address is. See `make_stable_array`.

    Attributes:
        serial: A number that only the memory's owner has.
        address: The host address of the first byte.
        nbytes: The number of bytes.
    """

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
    return owner_of(array)


def make_stable_array(array: Array) -> StableArray:
    """Return the name of `array`'s bytes. Views of the same bytes get the same name, and it keeps nothing alive.

    Raises:
        ValueError: The array is not contiguous.
    """
    owner = _owner_of(array)
    if not array.flags.forc:
        raise ValueError("Only a contiguous array has a stable name. Pass np.ascontiguousarray(array).")
    # The callback is a C call, which no interrupt can cut short: the name goes before the id is reused.
    forget = weakref.ref(owner, functools.partial(_names.pop, id(owner)))
    serial, _ = _names.setdefault(id(owner), (next(_serials), forget))
    return StableArray(serial, address_of(array), array.nbytes)


def make_weak_array_data(array: Array, finalizer: Callable[[], object] | None = None) -> Callable[[], Array | None]:
    """Return a weak reference to the array that owns `array`'s memory.

    `finalizer` is called with no arguments when that owner dies, in whichever thread that happens, but not at exit.
    """
    owner = _owner_of(array)
    if finalizer is not None:
        weakref.finalize(owner, finalizer).atexit = False
    return weakref.ref(owner)


class ArrayEntry(Entry):
    """An entry that the user made by hand. Nothing is ever copied to or from its block."""

    __slots__ = ("dtype", "name")

    name: StableArray
    dtype: np.dtype[Any]


class MemoryTable:
    """Associates device blocks with host arrays, and reuses a block once its array is collected. It copies nothing.

        table = MemoryTable(cudrv.state.get_state().remote)
        ptr = table.malloc(a)
        assert table.lookup(a) == ptr

    Args:
        remote: The `cudrv.remote.RemoteMemory` that blocks come from.
        release: Frees a block by its pointer, from any thread. The default is `remote.free`.

    A table that is itself collected releases all its blocks.
    """

    def __init__(self, remote: RemoteMemory, release: Callable[[int], object] | None = None) -> None:
        sinks.apply(_config.settings())
        self._table = Table(remote, release or remote.free)
        self._lock = threading.RLock()

    def _operation(self, action: Callable[[], T]) -> T:
        """Run pending finalizers before `action`, and recover if it fails."""
        with self._lock:
            try:
                self._table.drain()
                return action()
            except BaseException:
                self._table.recover()
                raise

    def _entry(self, name: StableArray) -> ArrayEntry | None:
        entries = self._table.lookup(name.address, name.address + 1)
        return next((entry for entry in entries if type(entry) is ArrayEntry and entry.name == name), None)

    def _insert(self, array: Array, nbytes: int, give_pointer: Callable[[Entry], object]) -> int | None:
        entry = ArrayEntry(_owner_of(array), self._table.enqueue)
        entry.name = name = make_stable_array(array)
        entry.key, entry.dtype, entry.nbytes = next_key(), array.dtype, nbytes
        entry.address, entry.end = name.address, name.address + max(name.nbytes, 1)
        give_pointer(entry)
        if entry.key not in self._table.entries:
            return None
        self._table.index.add(entry)
        return entry.ptr

    def _lookup(self, array: Array) -> int | None:
        entry = self._entry(name := make_stable_array(array))
        if _trace.on:
            _trace.emit("lookup/not found" if entry is None else "lookup/found", key=str(name))
        if entry is not None and entry.dtype != array.dtype:
            raise TypeError(f"lookup: this memory was entered as {entry.dtype}, but the array is {array.dtype}.")
        return None if entry is None else entry.ptr

    def _malloc(self, array: Array, n: int | None) -> int | None:
        known = self._entry(make_stable_array(array))
        if n is not None and n < 0:
            raise ValueError(f"malloc: the number of elements is negative ({n}).")
        nbytes = array.nbytes if n is None else n * array.itemsize
        if known is None:
            if ptr := self._insert(array, nbytes, self._table.malloc):
                self._table.wait_for(ptr)  # its new owner knows nothing of earlier work on it
            return ptr
        if known.nbytes < nbytes:
            raise ValueError(f"malloc: this array has a block of {known.nbytes} bytes. Free it first.")
        return self._lookup(array)

    def _insert_unmanaged(self, array: Array, ptr: int) -> None:
        if self._entry(make_stable_array(array)) is not None:
            raise ValueError("insert_unmanaged: this array has an entry already. Free it first.")
        self._insert(array, array.nbytes, lambda entry: self._table.insert_unmanaged(entry, ptr))

    def _free(self, name: StableArray) -> None:
        if (entry := self._entry(name)) is not None:
            self._table.remove(entry)
        elif _trace.on:
            _trace.emit("free/already-removed", key=str(name))

    def lookup(self, array: Array) -> int | None:
        """Return the pointer that goes with `array`, or None. It is valid until the array dies or is freed.

        Raises:
            TypeError: The memory was entered with another dtype.
        """
        return self._operation(lambda: self._lookup(array))

    def malloc(self, array: Array, n: int | None = None) -> int | None:
        """Return a block of `n` elements (by default all) for `array`, or None if memory is exhausted.

        Nothing is copied. An array that has a large enough block already keeps it. No elements get the pointer 0.

        Raises:
            ValueError: The array has a smaller block already, or `n` is negative.
        """
        return self._operation(lambda: self._malloc(array, n))

    def insert_unmanaged(self, array: Array, ptr: int) -> None:
        """Associate `array` with the memory at `ptr`, which is somebody else's: it is never reused or freed.

        Raises:
            ValueError: The array has an entry already.
        """
        self._operation(lambda: self._insert_unmanaged(array, int(ptr)))

    def free(self, array: Array) -> None:
        """Remove `array`'s entry, if any. Its block goes to the nursery, so no work may still need it."""
        self.free_stable(make_stable_array(array))

    def free_stable(self, key: StableArray) -> None:
        """Do as `free` does, for the array whose `make_stable_array` is `key`."""
        self._operation(lambda: self._free(key))

    def clean(self) -> None:
        """Collect garbage, and move the blocks of dead arrays to the nursery."""
        self._operation(lambda: self._table.clean(gc.collect))

    def purge(self) -> None:
        """Give the nursery's blocks back to the device."""
        self._operation(self._table.purge)

    def reclaim(self) -> None:
        """Give back every block that no live array needs: `clean`, and then `purge`."""
        self.clean()
        self.purge()
