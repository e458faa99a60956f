"""The user's arrays, as rows to read and write.

Host memory is copied in the background, straight from and to where it lies. Anything else is sliced, and only by the
loop's own thread, since its library may not be safe in any other.
"""

import itertools
import math
from typing import Any

import numpy as np

from cudrv._api.modify import modify
from cudrv._array.device_array import DeviceArray, asarray, view_of
from cudrv._array.fetching import fetched
from cudrv._array.layout import parse
from cudrv._array.view import HeldView
from cudrv._foreign import torch
from cudrv._foreign.device import on_device
from cudrv._foreign.host import host_array
from cudrv._held import guards
from cudrv._host import Array, address_of, alias_of, bounds_of, bytes_at, has_gaps
from cudrv._marshal.overlap import overlaps_itself, share_memory
from cudrv._marshal.promises import Promise
from cudrv._residency.residency import holding
from cudrv._residency.span import READ, WRITE, host_span
from cudrv._signals import reraise_if_signalled
from cudrv._transfer import background

_SOME_ADDRESS = 1 << 20


class Store:
    """One of the user's arrays. `dtype` is that of its tiles, which is in native byte order."""

    chunk_rows = 1  # it is quickest in whole multiples of this
    place: tuple[object, Array] | None = None  # an address space, and an array at its addresses there

    def __init__(self, shape: tuple[int, ...], dtype: Any, access: int) -> None:
        if not len(shape):
            raise ValueError("it has no axis to cut along. Pass it to the kernel itself")
        layout = parse(shape, np.dtype(dtype).newbyteorder("="))[0]
        self.shape, self.dtype, self.row_bytes = layout.shape, layout.dtype, layout.nbytes // max(layout.shape[0], 1)
        self.reads, self.writes = bool(access & READ), bool(access & WRITE)

    def claim(self, loop: object) -> None:
        """Refuse the host's writes, where that can be done, until `guards.thaw(loop)`."""

    def read(self, start: int, stop: int) -> Array:
        """Return the current contents of some rows, in any layout."""
        raise NotImplementedError

    def target(self, start: int, stop: int) -> Array | None:
        """Return the memory into which results may go directly, or None if they must be given to `write`."""
        return None

    def write(self, start: int, rows: Array) -> None:
        raise NotImplementedError


class HostStore(Store):
    """An array in host memory."""

    def __init__(self, value: object, array: Array, access: int) -> None:
        super().__init__(array.shape, array.dtype, access)
        if self.writes:
            if not guards.writeable(array):
                raise ValueError(_READ_ONLY)
            if array.size and overlaps_itself(array):
                raise ValueError("it is written, but its elements overlap (a broadcast?). Pass cudrv.readonly(a)")
        guards.check_freezable(array)
        self._value, self._array = value, array
        self._elements = alias_of(array)  # which no freeze affects
        self._fits_slots = array.itemsize <= background.CHUNK_BYTES
        self.place = None, self._elements

    def claim(self, loop: object) -> None:
        guards.freeze(loop, self._array)
        if self.writes and (tell := torch.write_listener(self._value)) is not None:
            tell()

    def read(self, start: int, stop: int) -> Array:
        rows = self._elements[start:stop]
        if self._fits_slots and not holding(host_span(rows)):
            return rows
        return np.array(fetched(rows), self.dtype, order="C")

    def target(self, start: int, stop: int) -> Array | None:
        """Return the rows themselves, unless they are resident, or their elements have gaps or fit no slot.

        The gaps in a record may hold other fields, which only NumPy's assignment leaves alone.
        """
        rows = self._elements[start:stop]
        return rows if self._fits_slots and not has_gaps(self.dtype) and not holding(host_span(rows)) else None

    def write(self, start: int, rows: Array) -> None:
        with modify(self._elements[start : start + len(rows)]) as view:
            view[...] = rows


class SlicedStore(Store):
    """An array that is read and written by slicing, such as an h5py dataset, a Zarr array or a DeviceArray."""

    def __init__(self, value: Any, access: int) -> None:
        super().__init__(value.shape, value.dtype, access)
        if self.writes and _is_read_only(value):
            raise ValueError(_READ_ONLY)
        self._value = value
        # Zarr writes a whole shard to change any chunk in it.
        chunks = (self.writes and getattr(value, "shards", None)) or getattr(value, "chunks", None)
        if isinstance(chunks, tuple | list) and chunks:
            first = chunks[0][0] if isinstance(chunks[0], tuple) else chunks[0]  # Dask lists every chunk's length
            self.chunk_rows = max(int(first), 1)
        if isinstance(value, DeviceArray):
            (view := view_of(value)).check_not_freed()
            space, low = (view.buffer, _SOME_ADDRESS) if view.buffer.managed else (view.runtime, view.buffer.ptr)
            if value.nbytes:
                self.place = space, view.layout.over(bytes_at(low + view.span().low, view.layout.extent))

    def read(self, start: int, stop: int) -> Array:
        found = self._value[start:stop]
        rows = np.asarray(found) if (array := host_array(found, written=False)) is None else fetched(array)
        if rows.shape != (wanted := (stop - start, *self.shape[1:])):
            kind = type(self._value).__name__
            raise ValueError(f"Rows {start} to {stop} of this {kind} have the shape {rows.shape}, not {wanted}.")
        return np.ascontiguousarray(rows, self.dtype)

    def write(self, start: int, rows: Array) -> None:
        self._value[start : start + len(rows)] = rows


_READ_ONLY = "it is read-only, but its tiles would be written back. Pass cudrv.readonly(a), or open it for writing"


def _is_read_only(value: Any) -> bool:
    if isinstance(value, DeviceArray):
        return not view_of(value).layout.writeable
    return (
        not hasattr(value, "__setitem__")
        or getattr(value, "read_only", False) is True  # Zarr
        or getattr(getattr(value, "file", None), "mode", None) == "r"  # h5py
    )


def _store_of(value: Any, access: int) -> Store:
    if isinstance(value, DeviceArray):
        if isinstance(view := view_of(value), HeldView):
            view.check_not_freed()
            return HostStore(view.source, view.elements(), access)
        return SlicedStore(value, access)
    if on_device(value):
        return SlicedStore(asarray(value), access)
    # NumPy would read all of a dataset in order to view it, so only what shows its memory is asked for that.
    in_memory = hasattr(value.__class__, "__array_interface__") or torch.is_tensor(value)
    if not in_memory and all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__")):
        return SlicedStore(value, access)
    if (array := host_array(value, written=bool(access & WRITE))) is None:
        advice = ". For a list of them, write cudrv.tiles(*arrays)" * isinstance(value, list | tuple)
        raise TypeError(f"it is {type(value).__name__}, not an array{advice}")
    return HostStore(value, array, access)


def _rows_agree(first: Array, second: Array) -> bool:
    """Can a row of one share memory only with the same row of the other?"""
    if (address_of(first), first.shape, first.strides, first.itemsize) == (
        address_of(second), second.shape, second.strides, second.itemsize,
    ):  # fmt: skip
        return True
    lows, highs = zip(bounds_of(first[:1]), bounds_of(second[:1]), strict=True)
    return first.strides[0] == second.strides[0] and max(highs) - min(lows) <= abs(first.strides[0])


def _check_overlaps(stores: list[Store]) -> None:
    """Raise if two stores overlap in a way whose result would depend on the tiles.

    A row is read before the same row of any array is written. Nothing orders other rows, or two writes.
    """
    placed = [(number, store, *store.place) for number, store in enumerate(stores, 1) if store.place is not None]
    for (one, first, space, a), (other, second, same_space, b) in itertools.combinations(placed, 2):
        if (first.writes or second.writes) and space is same_space and share_memory(a, b):
            if first.writes and second.writes:
                raise ValueError(
                    f"Arrays {one} and {other} of cudrv.tiles overlap, and both would be written back. "
                    "Wrap the one that is only read in cudrv.readonly."
                )
            if not _rows_agree(a, b):
                raise ValueError(
                    f"Arrays {one} and {other} of cudrv.tiles overlap in different rows, and one of them is written. "
                    "Pass a copy of the one that is only read, or pass one array with a halo."
                )


def stores_of(arguments: tuple[object, ...]) -> list[Store]:
    if not arguments:
        raise TypeError("cudrv.tiles needs at least one array.")
    stores = []
    for number, value in enumerate(arguments, 1):
        value, access = (value.array, value.access) if type(value) is Promise else (value, None)
        try:
            stores.append(_store_of(value, access or READ | WRITE))
        except (TypeError, ValueError) as error:
            reraise_if_signalled(error)
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cudrv.tiles cannot take array {number}: {str(error).rstrip('.')}.") from None
    if len(set(lengths := [store.shape[0] for store in stores])) > 1:
        raise ValueError(
            f"cudrv.tiles cuts along the first axis, whose lengths must agree, but they are {lengths}. "
            "Pass an array that every tile needs whole to the kernel itself."
        )
    _check_overlaps(stores)
    return stores


class Reader:
    """Reads a store from its first row to its last, each row once.

    A halo puts the reads out of step with the chunks. So where a chunk is no larger than a tile, a read goes on to
    the chunk's end, and the rest is kept for the next.
    """

    def __init__(self, store: Store, tile_rows: int) -> None:
        self._store = store
        self._unit = store.chunk_rows if store.chunk_rows <= tile_rows else 1
        self._read = 0
        self._rest: list[Array] = []
        self.position = 0

    def up_to(self, stop: int) -> list[Array]:
        """Return the rows from `position` to `stop`, in parts."""
        parts, self._rest = self._rest, []
        if stop > self._read:
            end = min(math.ceil(stop / self._unit) * self._unit, self._store.shape[0])
            parts.append(self._store.read(self._read, end))
            self._read = end
        if extra := self._read - stop:
            self._rest, parts[-1] = [parts[-1][-extra:]], parts[-1][:-extra]
        self.position = stop
        return [part for part in parts if len(part)]
