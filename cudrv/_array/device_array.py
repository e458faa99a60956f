"""DeviceArray, which is the public face of a `View`, and the functions that make one."""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from cudrv import _trace
from cudrv._array import contents, export
from cudrv._array.layout import Layout, check_index, parse, parsed
from cudrv._array.view import View
from cudrv._call.capture import refuse_if_capturing
from cudrv._foreign import dlpack, torch
from cudrv._foreign.device import borrow, on_device
from cudrv._foreign.host import host_array
from cudrv._host import Array
from cudrv._residency.buffer import PinKind
from cudrv._runtime import Runtime
from cudrv._signals import reraise_if_signalled
from cudrv.state import get_runtime

_new = object.__new__
_frame = sys._getframe  # noqa: SLF001 (`inspect` would cost more than all of `empty`)


class DeviceArray:
    """An array on the device. Make one with `cudrv.empty`, `zeros`, `asarray` or `use`.

        d = cudrv.zeros((4, 8), np.float32)
        k[grid, block](d[1:])  # slices are views
        result = np.asarray(d)  # waits for the kernel, and copies

    It has no arithmetic, so comparisons and operators raise TypeError. Other libraries share it through DLPack or the
    CUDA Array Interface. It is spilled to the host when memory runs short, and freed when it is dropped.
    """

    __module__ = "cudrv"
    __slots__ = ("__weakref__", "_view")

    _view: View

    def __init__(self) -> None:
        raise TypeError("Make a DeviceArray with cudrv.empty, cudrv.zeros, cudrv.asarray or cudrv.use.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._view.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        return self._view.layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self._view.layout.strides

    @property
    def T(self) -> "DeviceArray":
        """A view with the axes reversed. It suits a `cudrv::view` parameter, and `d.T.copy()` a pointer."""
        return wrap(self._view.derive(lambda array: array.T))

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take, without any gaps between them."""
        return self._view.layout.nbytes

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A DeviceArray of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Give `d[0]`, `d[1]` and so on: views, or NumPy scalars if there is one axis."""
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: object) -> Any:
        """Return a view or, if `key` has an integer for every axis, the element's present value as a NumPy scalar.

        `key` is made of integers, slices, None and `...`. So `d[i, j, ...]` is a view of one element.
        """
        index, is_element = check_index(key, self.ndim)
        view = self._view.derive(lambda array: array[index])
        if not is_element:
            return wrap(view)
        element = view.read()
        element.flags.writeable = False  # a record is a view of this copy, where a write would be lost
        return element[()]

    def __setitem__(self, key: object, value: object) -> None:
        """Copy `value`, which is a number or a host or device array, into `d[key]`, broadcasting as NumPy does."""
        index, _ = check_index(key, self.ndim)
        target = self._view.derive(lambda array: array[index])
        if isinstance(value, np.generic):  # a conversion to an array would wrap where NumPy's assignment raises
            contents.fill(target, value)
        elif self.dtype != np.uint16 and torch.loses_bfloat16(value):
            raise TypeError(f"bfloat16 converts to {self.dtype} only with ml_dtypes. Run: pip install ml_dtypes")
        elif isinstance(value, DeviceArray):
            contents.assign(target, view_of(value))
        else:
            contents.assign(target, _share_foreign(target.runtime, value) if on_device(value) else value)

    def reshape(self, *shape: Any) -> "DeviceArray":
        """Return a view with another `shape`, given as NumPy takes it. It never copies.

        Raises:
            ValueError: The sizes differ, or this is a strided view that only a copy could reshape.
        """
        try:
            return wrap(self._view.derive(lambda array: array.reshape(*shape, copy=False)))
        except ValueError as error:
            if "copy" not in str(error):
                raise
            reraise_if_signalled(error)
            raise ValueError("This strided view cannot take that shape in place. Reshape d.copy().") from None

    def view(self, dtype: "np.typing.DTypeLike | None" = None) -> "DeviceArray":
        """Return a view of the same bytes as `dtype`. If its size differs, the last axis changes length."""
        element = self.dtype if dtype is None else np.dtype(dtype)
        return wrap(self._view.derive(lambda array: array.view(element)))

    def __array__(self, dtype: "np.typing.DTypeLike | None" = None, copy: bool | None = None) -> Array:
        """Wait for the kernels that write this array, and return a NumPy copy. `np.asarray(d)` calls this."""
        if copy is False:
            raise ValueError("A DeviceArray reaches NumPy only as a copy.")
        return self._view.read().astype(self.dtype if dtype is None else dtype, copy=False)

    def item(self) -> Any:
        """Return the only element as a Python value, after waiting for the kernels that write it.

        Raises:
            ValueError: The array does not have exactly one element.
        """
        if self.size != 1:
            raise ValueError(f"item needs one element, but this array has {self.size}. Index it first.")
        return self._view.read().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    # Python's defaults would compare identities, and would bind the name to a new NumPy array.

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("A DeviceArray has no arithmetic. Compare np.asarray(d) or d.item(), or use `is`.")

    def __iadd__(self, other: object) -> NoReturn:
        raise TypeError(
            "A DeviceArray has no arithmetic. For d += x, write d[...] = np.asarray(d) + x, or use a kernel."
        )

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__
    __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __iadd__
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__
    __hash__ = object.__hash__

    def fill(self, value: object) -> None:
        """Set every element to `value`. This happens on the device, in order with the launches."""
        contents.fill(self._view, value)

    def copy(self) -> "DeviceArray":
        """Return a new, C-contiguous DeviceArray on the same device, with the same contents."""
        return wrap(contents.copy_of(self._view))

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self._view.read(),)

    @property
    def ptr(self) -> int:
        """The device address, as an int, for storing in other data.

        Once it is taken, the array is never spilled, every launch counts as writing it, and no two launches overlap.
        That lasts until it is freed, or until it and the array that it is a view of have died.
        """
        return self._view.pin(self._view.root or self._view, PinKind.POINTER)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the CUDA Array Interface. Once it is read, the array stays at its address for life."""
        return export.interface(self._view)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._view.runtime.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Share the array through DLPack, as `torch.from_dlpack(d)` asks. It stays at its address while shared."""
        # PyTorch would abort the process, and DLPack gives a producer no other way to know who is asking.
        if (
            not copy
            and min(self.strides, default=0) < 0
            and _frame(1).f_globals.get("__name__", "").startswith("torch.")
        ):
            raise BufferError("PyTorch has no negative strides. Give it d.copy(), or an array that is not reversed.")
        return export.to_dlpack(self._view, stream, max_version, dl_device, copy)


def wrap(view: View) -> DeviceArray:
    array = _new(DeviceArray)
    array._view = view  # noqa: SLF001 (its own constructor is closed to users)
    return array


def view_of(array: DeviceArray) -> View:
    return array._view  # noqa: SLF001 (the one way in)


def empty(shape: int | tuple[int, ...], dtype: "np.typing.DTypeLike" = np.float64) -> DeviceArray:
    """Return a new DeviceArray whose elements are not set. `shape` and `dtype` are as for `np.empty`.

    Raises:
        TypeError: The dtype holds Python objects, or is byte-swapped.
        OutOfMemoryError: It does not fit, even with other arrays spilled.
    """
    # This is `wrap(View.allocate(...))`, with no calls and with all that can be remembered looked up.
    array = _new(DeviceArray)
    array._view = view = View()  # noqa: SLF001 (as in `wrap`)
    try:
        view.layout, nbytes, view.signature = parsed[shape, dtype]
    except (KeyError, TypeError) as error:
        reraise_if_signalled(error)
        view.layout, nbytes, view.signature = parse(shape, dtype)
    view.runtime = runtime = get_runtime()
    view.root = None
    view.offset = 0
    try:
        caller = _frame(1)
        site: _trace.Site = (caller.f_code, caller.f_lasti)
    except ValueError as error:  # it is a thread's own function
        reraise_if_signalled(error)
        site = None
    view.buffer = runtime.memory.arrays.allocate(view, nbytes, site)
    return array


def zeros(shape: int | tuple[int, ...], dtype: "np.typing.DTypeLike" = np.float64) -> DeviceArray:
    """Return a new DeviceArray of zeros. `shape` and `dtype` are as for `np.zeros`. It raises as `empty` does."""
    contents.fill_bytes(view := View.allocate(get_runtime(), parse(shape, dtype)[0]), b"\0")
    return wrap(view)


def _share_foreign(runtime: Runtime, value: object) -> View:
    borrowed, memory = borrow(value, runtime.memory.streams, runtime.device.ordinal), runtime.memory
    view = View.without_buffer(runtime, Layout(tuple(borrowed.shape), borrowed.dtype, borrowed.writeable))
    view.buffer = memory.lock.run(
        memory.arrays.adopt, view, borrowed.ptr, borrowed.nbytes, borrowed.keep, borrowed.on_write
    )
    return view


def asarray(a: object) -> DeviceArray:
    """Return `a` as a DeviceArray.

    A host array, or anything else that NumPy can read, is copied in C order and stays writeable. Another library's
    device array, such as PyTorch's or CuPy's, is shared with no copy. A DeviceArray is returned as it is.
    """
    if isinstance(a, DeviceArray):
        return a
    runtime = get_runtime()
    if torch.loses_bfloat16(a):
        message = "Without ml_dtypes, this bfloat16 array is uint16 to all but kernels. Run: pip install ml_dtypes"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    try:
        if on_device(a):
            return wrap(_share_foreign(runtime, a))
        host = host_array(a, written=False)
    except (TypeError, ValueError) as error:
        reraise_if_signalled(error)
        raise type(error)(f"asarray cannot take this array: {error}.") from None
    host = np.asarray(contents.up_to_date(a if host is None else host))
    refuse_if_capturing("cudrv.asarray of a host array")
    contents.upload(view := View.allocate(runtime, parse(host.shape, host.dtype.newbyteorder("="))[0]), host)
    return wrap(view)


asarray.__module__ = "cudrv"  # so that new pickles name no private path
