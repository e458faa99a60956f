"""A DeviceArray's shape, dtype and strides, and the signature by which a launcher knows it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cudrv._host import Array, address_of, bytes_at, is_native, whole_number
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._shape import cannot_change
from cudrv._signals import reraise_if_signalled

_REMEMBERED = 1024
_UNREADABLE = 4096  # an address in no mapping, so that a read by mistake cannot pass unseen

_numbers = itertools.count(1)
_signatures: dict[tuple[object, ...], int] = {}


def signature_of(dtype: np.dtype[Any], offset: int, writeable: bool, kind: object = None) -> int:
    """Return one small number for all that decides whether a resident array suits a parameter.

    Those are its dtype, the alignment of its `offset` in its block, whether it is writeable, and its `kind`.
    """
    aligned = offset | BLOCK_ALIGNMENT
    key = (dtype, aligned & -aligned, writeable, kind)
    return _signatures.get(key) or _signatures.setdefault(key, next(_numbers))


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return where element zero lies among a non-empty array's bytes, and the bytes from its lowest to its highest."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize


class Layout:
    """An immutable layout. Its elements lie in `extent` bytes, and the one with all indexes zero is at `first`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        writeable: bool = True,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        """`strides` are given only if they are not those of C order."""
        self.shape, self.dtype, self.writeable = shape, dtype, writeable
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.contiguous = strides is None
        self.first, self.extent = (0, self.nbytes) if strides is None else reach(shape, strides, dtype.itemsize)
        self._strides = strides

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides or c_strides(self.shape, self.dtype.itemsize)

    @functools.cached_property
    def geometry(self) -> str:
        """The shape and strides as a key for launchers. A string keeps its hash."""
        return repr((self.shape, self._strides, self.dtype.itemsize))

    def signature(self, offset: int, kind: object = None) -> int:
        return signature_of(self.dtype, offset, self.writeable, kind if self.contiguous else (kind, "strided"))

    def over(self, memory: Any, start: int = 0) -> Array:
        """The array whose extent begins at `start` in some host memory."""
        return np.ndarray(self.shape, self.dtype, memory, start + self.first, self._strides)

    def derive(self, view_of: Callable[[Array], Array]) -> "tuple[Layout, int]":
        """The layout of a view, and how far it moves the first element.

        `view_of` must only make a view: the array that it gets is over addresses that cannot be read.
        """
        view = view_of(whole := self.over(bytes_at(_UNREADABLE, self.extent + 1)))
        strides = None if view.flags.c_contiguous else view.strides
        return Layout(view.shape, view.dtype, self.writeable, strides), address_of(view) - address_of(whole)


# What `empty` was given, and what that comes to: the layout, its bytes, and its signature at the start of a block.
parsed: dict[tuple[Any, Any], tuple[Layout, int, int]] = {}


def parse(shape: Any, dtype: Any) -> tuple[Layout, int, int]:
    """Check the arguments of `empty`, and return their entry for `parsed`. It is kept if they cannot change."""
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
    layout = Layout(lengths + element.shape, element.base)
    result = layout, layout.nbytes, signature_of(layout.dtype, 0, True)
    if cannot_change(shape) and isinstance(dtype, type | str | np.dtype):
        if len(parsed) >= _REMEMBERED:
            parsed.clear()
        parsed[shape, dtype] = result
    return result


def check_index(key: object, ndim: int) -> tuple[tuple[Any, ...], bool]:
    """Check that `key` is a basic index. Return one that always gives a view, and whether NumPy would give a scalar."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, int | np.integer | slice)):
            raise TypeError(
                f"A DeviceArray is indexed by ints and slices, not by {type(part).__name__}. To read, index "
                "np.asarray(d). To write, index the view that `with cudrv.modify(d) as view:` gives."
            )
    is_element = len(parts) == ndim and all(isinstance(part, int | np.integer) for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...), is_element
