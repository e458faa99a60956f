"""A DeviceArray's shape and dtype."""

import math
from typing import Any, NamedTuple

import numpy as np

from cudrv._host import is_native, whole_number
from cudrv._residency.forms import form_of

_REMEMBERED = 1024


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    writeable: bool


def layout_of(shape: tuple[int, ...], dtype: np.dtype[Any], writeable: bool = True) -> Layout:
    return Layout(shape, dtype, math.prod(shape) * dtype.itemsize, writeable)


# What `empty` was given, and what that comes to: the layout, its bytes, and its form at the start of a block.
parsed: dict[tuple[Any, Any], tuple[Layout, int, int]] = {}


def parse(shape: Any, dtype: Any) -> tuple[Layout, int, int]:
    try:
        lengths = tuple(map(whole_number, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"A shape is an int or a tuple of ints, not {shape!r}.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"The shape {lengths} has a negative length.")
    element = np.dtype(dtype)
    if element.hasobject or not element.itemsize or not is_native(element):
        raise TypeError(f"A DeviceArray holds plain data in native byte order, which the dtype {element} is not.")
    layout = layout_of(lengths + element.shape, element.base)
    result = layout, layout.nbytes, form_of(layout.dtype, 0, True)
    if isinstance(shape, int | tuple) and isinstance(dtype, type | str | np.dtype):
        if len(parsed) >= _REMEMBERED:
            parsed.clear()
        parsed[shape if isinstance(shape, int) else lengths, dtype] = result
    return result


def check_index(key: object) -> tuple[Any, ...]:
    """Basic indexing only, and with an ellipsis, so that even one element is a view."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, int | np.integer | slice)):
            raise TypeError(
                f"A DeviceArray is indexed by ints and slices, not by {type(part).__name__}. Index np.asarray(d)."
            )
    return parts if any(part is ... for part in parts) else (*parts, ...)
