"""Moving pieces of host arrays to and from a staging slot. No device is involved."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudrv._host import Array, alias_of, bytes_at, copy_bytes


class Piece(NamedTuple):
    """Host data, and where in a block it goes. The caller keeps its memory alive."""

    offset: int
    nbytes: int
    address: int
    array: Array | None = None  # set where the elements must be packed: strided, or byte-swapped


Chunk = tuple[Piece, int, int]  # a piece, and the start and size of a part of it


def _slabs(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views that together are elements `start` to `stop` of `array`, in C order."""
    if stop - start == array.size:
        yield array
    elif start < stop:
        row = array.size // len(array)
        first, last = -(-start // row), stop // row  # the rows that are wholly inside
        if first > last:
            yield from _slabs(array[last], start - last * row, stop - last * row)
            return
        if start < first * row:
            yield from _slabs(array[first - 1], start - (first - 1) * row, row)
        yield array[first:last]
        if last * row < stop:
            yield from _slabs(array[last], 0, stop - last * row)


def _pairs(array: Array, start: int, nbytes: int, slot: int) -> Iterator[tuple[Array, Array]]:
    """Each slab of some of the array's packed bytes, with its place in the slot."""
    packed = bytes_at(slot, nbytes).view(array.dtype.newbyteorder("="))
    for slab in _slabs(alias_of(array), start // array.itemsize, (start + nbytes) // array.itemsize):
        yield slab, packed[: slab.size].reshape(slab.shape)
        packed = packed[slab.size :]


def gather(piece: Piece, start: int, nbytes: int, slot: int) -> None:
    """Copy part of a piece into a slot. A large copy of either kind releases the GIL."""
    if piece.array is None:
        copy_bytes(slot, piece.address + start, nbytes)
    else:
        for slab, packed in _pairs(piece.array, start, nbytes, slot):
            np.copyto(packed, slab)


def scatter(piece: Piece, start: int, nbytes: int, slot: int) -> None:
    """Copy part of a piece out of a slot."""
    if piece.array is None:
        copy_bytes(piece.address + start, slot, nbytes)
    else:
        for slab, packed in _pairs(piece.array, start, nbytes, slot):
            np.copyto(slab, packed)


def chunks(pieces: list[Piece], size: int) -> list[Chunk]:
    """Cut each piece into parts of at most `size` bytes. An element is never split."""
    parts = []
    for piece in pieces:
        unit = 1 if piece.array is None else piece.array.itemsize
        step = max(size // unit, 1) * unit
        parts += [(piece, start, min(step, piece.nbytes - start)) for start in range(0, piece.nbytes, step)]
    return parts
