"""Other libraries' arrays: on the device (DLPack, the CUDA Array Interface) or on the host.

No library is imported here; one is recognised only if the program has imported it. Errors are phrases, to
which the caller adds the argument's name.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudrv._compile.model import bfloat16
from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._foreign import dlpack
from cudrv._host import Array, address_of, is_native
from cudrv._streams import Streams


class Foreign(NamedTuple):
    """A contiguous device array."""

    ptr: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool
    stream: int  # work that is queued on it comes before ours
    stream_known: bool  # the producer's next work goes there too
    keep: object  # alive for as long as the memory is used


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _not_contiguous(fix: str) -> ValueError:
    return ValueError(f"it is not C-contiguous, and another library's device array is never copied. Pass {fix}")


def _check_device(found: int | None, ordinal: int) -> None:
    if found != ordinal:
        where = "not in any device's memory" if found is None else f"on device {found}"
        raise ValueError(
            f"it is {where}, but cudrv is using device {ordinal}. Move it there, or call inside "
            "`with cudrv.state.State(device=...)`"
        )


def _check_strides(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> None:
    if strides is not None and 0 not in shape:
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length != 1 and stride != step:
                raise _not_contiguous("a contiguous copy (ascontiguousarray)")
            step *= length


@functools.cache
def _torch_dtype(dtype: object) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    try:
        return bfloat16() if name == "bfloat16" else np.dtype(name)
    except TypeError:
        raise TypeError(f"{dtype} has no NumPy dtype. View the tensor as integers") from None


def loses_bfloat16(value: object) -> bool:
    """Is it a bfloat16 tensor, whose bits must pass for uint16 since ml_dtypes is missing?"""
    return _is_tensor(value) and str(getattr(value, "dtype", "")) == "torch.bfloat16" and bfloat16() == np.uint16


def is_stock_tensor(value: object) -> bool:
    """Of PyTorch's own classes, whose methods run nobody else's code."""
    return type(value).__module__ in ("torch", "torch.nn.parameter") and _is_tensor(value)


def open_tensor(tensor: Any, ordinal: int) -> tuple[int, np.dtype[Any]]:
    """Its pointer and dtype. Directly, since `__dlpack__` costs more than a launch, and does not name the stream."""
    _check_device(tensor.get_device() if tensor.is_cuda else None, ordinal)
    if not tensor.is_contiguous():
        raise _not_contiguous("tensor.contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("its sign or conjugation is only pending. Pass tensor.resolve_conj().resolve_neg()")
    return tensor.data_ptr(), _torch_dtype(tensor.dtype)


def torch_stream(ordinal: int) -> int:
    torch = sys.modules["torch"]
    raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return (raw_stream(ordinal) if raw_stream else torch.cuda.current_stream(ordinal).cuda_stream) or CU_STREAM_LEGACY


def _from_torch(tensor: Any, ordinal: int) -> Foreign:
    ptr, dtype = open_tensor(tensor, ordinal)
    keep = (tensor, tensor.untyped_storage())  # `tensor.data = ...` lets go of the storage
    return Foreign(ptr, tensor.shape, dtype, True, torch_stream(ordinal), True, keep)


def _from_interface(value: object, interface: dict[str, Any], streams: Streams, ordinal: int) -> Foreign:
    if interface.get("mask") is not None:
        raise TypeError("it is masked, and a kernel would ignore the mask. Pass its data and mask apart")
    shape, (ptr, read_only) = tuple(interface["shape"]), interface["data"]
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):  # the typestr of bfloat16 or of a struct says too little
        dtype = np.dtype(interface["typestr"])
    if not is_native(dtype):
        raise TypeError("it is byte-swapped. Convert it to native byte order")
    _check_strides(shape, interface.get("strides"), dtype.itemsize)
    if math.prod(shape):
        _check_device(streams.driver.device_of(ptr), ordinal)
    # No stream should mean no pending work, but producers say so too when they use the default stream.
    stream = interface.get("stream")
    return Foreign(ptr or 0, shape, dtype, not read_only, stream or CU_STREAM_LEGACY, bool(stream), value)


def _from_dlpack(value: Any, read_only: bool, streams: Streams, ordinal: int) -> Foreign:
    _check_device(value.__dlpack_device__()[1], ordinal)
    stream = streams.home.handle
    try:
        capsule = value.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:
        capsule = value.__dlpack__(stream=stream)
    tensor, writeable = dlpack.open_capsule(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    _check_strides(shape, tensor.strides[: tensor.ndim] if tensor.strides else None, 1)
    ptr = (tensor.data or 0) + tensor.byte_offset
    return Foreign(ptr, shape, tensor.dtype(), writeable and not read_only, stream, False, (value, capsule))


def _is_immutable(value: object) -> bool:
    """JAX's arrays are, but its capsules cannot say so."""
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def _dlpack_device(value: Any) -> int | None:
    return int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack_device__") else None


def on_device(value: object) -> bool:
    if _is_tensor(value):
        return bool(getattr(value, "is_cuda", False))
    kind = _dlpack_device(value)
    return hasattr(value, "__cuda_array_interface__") if kind is None else kind in (dlpack.CUDA, dlpack.MANAGED)


def device_array(value: Any, streams: Streams, ordinal: int) -> Foreign | None:
    """None if `value` is not on a device."""
    if _is_tensor(value):
        return _from_torch(value, ordinal) if value.is_cuda else None
    if not on_device(value):
        return None
    immutable = _is_immutable(value)
    interface = None if immutable else getattr(value, "__cuda_array_interface__", None)
    if interface is not None and (interface.get("stream") or not hasattr(value, "__dlpack__")):
        return _from_interface(value, interface, streams, ordinal)
    return _from_dlpack(value, immutable or bool(interface and interface["data"][1]), streams, ordinal)


def _view_of(value: Any) -> Array | None:
    if _is_tensor(value):
        tensor = value.detach()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(tensor.view(sys.modules["torch"].uint16).numpy()).view(bfloat16())
        return np.asarray(tensor.numpy())
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        return np.asarray(value)
    if _dlpack_device(value) in (dlpack.CPU, dlpack.PINNED):
        return np.from_dlpack(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None


def host_array(value: object, shared: bool) -> Array | None:
    """`value` as a NumPy array, or None if it is no array. If `shared`, it must not be a copy."""
    if isinstance(value, np.ndarray):
        array: Array | None = value
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(value, masked.MaskedArray):
            raise TypeError("it is a masked array, and a kernel would ignore the mask. Pass a.filled(...) or a.data")
    elif isinstance(value, np.generic):
        return None
    else:
        array = _view_of(value)
        if shared and array is not None and array.size:
            again = _view_of(value)
            if again is None or address_of(again) != address_of(array):
                raise ValueError("NumPy can only copy it, so results would not reach it. Pass a NumPy array")
    if array is not None and array.dtype.hasobject:
        raise TypeError(f"its dtype {array.dtype} holds Python objects. Convert it with a.astype(...)")
    return array
