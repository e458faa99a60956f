"""The shape and dtype of any array, found without reading its elements, and new arrays that have them too."""

from typing import Any

import numpy as np

from cudrv._array.device_array import DeviceArray, empty, zeros
from cudrv._foreign import torch
from cudrv._foreign.device import borrow, on_device
from cudrv._foreign.host import host_array
from cudrv.state import get_runtime


def shape_and_dtype(value: Any) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """Return the shape and dtype of any library's array, or None if `value` is no array."""
    if isinstance(value, np.generic):
        return None
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
        return tuple(value.shape), dtype
    if torch.is_tensor(value):
        return tuple(value.shape), torch.dtype_of(dtype)
    if on_device(value):
        runtime = get_runtime()
        borrowed = borrow(value, runtime.memory.streams, runtime.device.ordinal, strided=True)
        return tuple(borrowed.shape), borrowed.dtype
    array = host_array(value, written=False)
    return None if array is None else (array.shape, array.dtype)


def _like(a: object, dtype: "np.typing.DTypeLike | None") -> tuple[tuple[int, ...], "np.typing.DTypeLike"]:
    if (found := shape_and_dtype(a)) is None:
        raise TypeError(f"Pass an array, not a {type(a).__name__}. For a shape, use cudrv.empty or cudrv.zeros.")
    return found[0], found[1].newbyteorder("=") if dtype is None else dtype


def empty_like(a: object, dtype: "np.typing.DTypeLike | None" = None) -> DeviceArray:
    """Return a new, C-contiguous DeviceArray with the shape of `a`, and its dtype unless `dtype` is given.

    `a` is any host or device array, and is not read. The elements are not set.
    """
    return empty(*_like(a, dtype))


def zeros_like(a: object, dtype: "np.typing.DTypeLike | None" = None) -> DeviceArray:
    """Return a new, C-contiguous DeviceArray of zeros with the shape of `a`, and its dtype unless `dtype` is given.

    `a` is any host or device array, and is not read.
    """
    return zeros(*_like(a, dtype))
