"""Borrowing another library's device array: a PyTorch tensor, or one with DLPack or the CUDA Array Interface."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._driver.driver import Driver
from cudrv._foreign import dlpack, torch
from cudrv._host import is_native
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._streams.pool import Streams


class Borrowed(NamedTuple):
    """Another library's device array, as far as a launch needs to know it."""

    ptr: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool
    keep: object  # alive for as long as the memory is used
    stream: int  # the work that is queued on it comes before ours
    stream_known: bool = False  # the producer's next work goes there too
    reuse_ordered: bool = False  # so does any next use of the memory, once the array is dropped
    on_write: Callable[[], None] | None = None
    strides: tuple[int, ...] | None = None  # in bytes, unless it is C-contiguous

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def not_contiguous(value: object) -> ValueError:
    copy = "tensor.contiguous()" if torch.is_tensor(value) else "ascontiguousarray(a)"
    return ValueError(
        f"it is not C-contiguous, and another library's device array is never copied. Make b = {copy} and pass b, "
        "which then gets any results"
    )


def _check_device(found: int | None, ordinal: int) -> None:
    if found != ordinal:
        where = "not in any device's memory" if found is None else f"on device {found}"
        raise ValueError(
            f"it is {where}, but cudrv is using device {ordinal}. Make it there, or call inside "
            "`with cudrv.state.State(device=...)`"
        )


def _check_context(ptr: int, driver: Driver) -> None:
    if driver.in_other_context(ptr):
        raise ValueError(
            "it belongs to another CUDA context, whose work cudrv cannot wait for. Make it in the device's primary "
            "context (in PyCUDA, import pycuda.autoprimaryctx rather than pycuda.autoinit)"
        )


def _strides_unless_c_order(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> tuple[int, ...] | None:
    """Return the strides, or None if they are those of C order for elements of `step` bytes."""
    if strides is not None and 0 not in shape:
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length != 1 and stride != step:
                return tuple(strides)
            step *= length
    return None


def _from_tensor(tensor: Any, ordinal: int) -> Borrowed:
    _check_device(tensor.get_device(), ordinal)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "its sign or conjugation is only pending. Make b = tensor.resolve_conj().resolve_neg() and pass b"
        )
    torch.check_has_memory(tensor)
    keep = (tensor, tensor.untyped_storage())  # `tensor.data = ...` lets go of the storage
    stream, dtype = torch.stream_getter()(ordinal), torch.dtype_of(tensor.dtype)
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    on_write = torch.write_listener(tensor)
    return Borrowed(tensor.data_ptr(), tensor.shape, dtype, True, keep, stream, True, True, on_write, strides)


def is_cupy_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def _from_interface(value: object, interface: dict[str, Any], driver: Driver, ordinal: int) -> Borrowed:
    if interface.get("mask") is not None:
        raise TypeError("it is masked, and a kernel would ignore the mask. Pass its data and mask apart")
    shape, (ptr, read_only) = tuple(interface["shape"]), interface["data"]
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):  # the typestr of bfloat16 or of a struct says too little
        dtype = np.dtype(interface["typestr"])
    if not is_native(dtype):
        raise TypeError("it is byte-swapped. Make it in native byte order")
    strides = _strides_unless_c_order(shape, interface.get("strides"), dtype.itemsize)
    if math.prod(shape):
        _check_device(driver.device_of(ptr), ordinal)
        _check_context(ptr, driver)
    # No stream should mean no pending work, but producers say so too when they use the default stream.
    stream = interface.get("stream") or 0
    return Borrowed(
        ptr or 0, shape, dtype, not read_only, value, stream, bool(stream), is_cupy_array(value), None, strides
    )


def _capsule(value: Any, stream: int) -> tuple[object, int]:
    """A capsule, and the stream that the producer has made wait.

    Old producers know no `max_version`, and TensorFlow refuses any stream. With none named, the legacy one waits.
    """
    with tolerating(Exception):
        return value.__dlpack__(stream=stream, max_version=dlpack.VERSION), stream
    try:
        return value.__dlpack__(stream=stream), stream
    except Exception as error:
        reraise_if_signalled(error)
        with tolerating(Exception):
            return value.__dlpack__(), CU_STREAM_LEGACY
        raise


def _from_dlpack(value: Any, read_only: bool, streams: Streams, ordinal: int) -> Borrowed:
    _check_device(value.__dlpack_device__()[1], ordinal)
    capsule, stream = _capsule(value, streams.home_handle)
    tensor, writeable = dlpack.open_capsule(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    dtype = tensor.dtype()
    given = [stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    strides = _strides_unless_c_order(shape, given, dtype.itemsize)
    if math.prod(shape):
        if not tensor.data:
            raise ValueError("it has elements but no memory for them. Pass an array that has been computed")
        _check_context(tensor.data, streams.driver)
    ptr = (tensor.data or 0) + tensor.byte_offset
    return Borrowed(ptr, shape, dtype, writeable and not read_only, (value, capsule), stream, strides=strides)


def on_device(value: object) -> bool:
    """Is `value` another library's array in device memory?"""
    if torch.is_tensor(value):
        return bool(getattr(value, "is_cuda", False))
    kind = dlpack.device_type(value)
    return hasattr(value, "__cuda_array_interface__") if kind is None else kind in (dlpack.CUDA, dlpack.MANAGED)


def borrow(value: Any, streams: Streams, ordinal: int, strided: bool = False) -> Borrowed:
    """Describe an array that is `on_device`. Unless `strided`, one that is not C-contiguous raises ValueError."""
    array = _borrow(value, streams, ordinal)
    if array.strides is not None and not strided:
        raise not_contiguous(value)
    return array


def _borrow(value: Any, streams: Streams, ordinal: int) -> Borrowed:
    if torch.is_tensor(value):
        return _from_tensor(value, ordinal)
    immutable = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")  # its capsules cannot say so
    interface = None if immutable else getattr(value, "__cuda_array_interface__", None)
    if interface is not None and (interface.get("stream") or not hasattr(value, "__dlpack__")):
        return _from_interface(value, interface, streams.driver, ordinal)
    return _from_dlpack(value, immutable or bool(interface and interface["data"][1]), streams, ordinal)
