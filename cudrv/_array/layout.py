"""A DeviceArray's shape and dtype, and the signature by which a launcher knows it."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cudrv._host import is_native, whole_number
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._shape import cannot_change
from cudrv._signals import reraise_if_signalled

_REMEMBERED = 1024

_numbers = itertools.count(1)
_signatures: dict[tuple[object, ...], int] = {}


def signature_of(dtype: np.dtype[Any], offset: int, writeable: bool, kind: object = None) -> int:
    """One small number for all that decides whether a resident array suits a parameter. `offset` is in its block."""
    aligned = offset | BLOCK_ALIGNMENT
    key = (dtype, aligned & -aligned, writeable, kind)
    return _signatures.get(key) or _signatures.setdefault(key, next(_numbers))


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    writeable: bool


def layout_of(shape: tuple[int, ...], dtype: np.dtype[Any], writeable: bool = True) -> Layout:
    return Layout(shape, dtype, math.prod(shape) * dtype.itemsize, writeable)


# What `empty` was given, and what that comes to: the layout, its bytes, and its signature at the start of a block.
parsed: dict[tuple[Any, Any], tuple[Layout, int, int]] = {}


def parse(shape: Any, dtype: Any) -> tuple[Layout, int, int]:
    try:
        many = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
        lengths = tuple(map(whole_number, shape if many else (shape,)))
    except TypeError as error:
        reraise_if_signalled(error)
        raise TypeError(f"A shape is an int or a tuple of ints, not {shape!r}.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"The shape {lengths} has a negative length.")
    element = np.dtype(dtype)
    if element.hasobject or not element.itemsize or not is_native(element):
        raise TypeError(f"A DeviceArray holds plain data in native byte order, which the dtype {element} is not.")
    layout = layout_of(lengths + element.shape, element.base)
    result = layout, layout.nbytes, signature_of(layout.dtype, 0, True)
    if cannot_change(shape) and isinstance(dtype, type | str | np.dtype):
        if len(parsed) >= _REMEMBERED:
            parsed.clear()
        parsed[shape, dtype] = result
    return result


def check_index(key: object, ndim: int) -> tuple[tuple[Any, ...], bool]:
    """A basic index that gives a view even of one element, and whether NumPy would give a scalar for `key`."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, int | np.integer | slice)):
            raise TypeError(
                f"A DeviceArray is indexed by ints and slices, not by {type(part).__name__}. To read, index "
                "np.asarray(d). To write, index the view that `with cudrv.modify(d) as view:` gives."
            )
    is_element = len(parts) == ndim and all(isinstance(part, int | np.integer) for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...), is_element
