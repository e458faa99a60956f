"""What cudrv must know of PyTorch, whose `__dlpack__` costs more than a launch and does not name the stream."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cudrv._compile.model import bfloat16, float8
from cudrv._signals import tolerating


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_stock_tensor(value: object) -> bool:
    """Is it a tensor of one of PyTorch's own classes, whose methods run nobody else's code?"""
    return type(value).__module__ in ("torch", "torch.nn.parameter") and is_tensor(value)


@functools.cache
def dtype_of(dtype: object) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name.startswith("float8_"):
        return float8(name)
    with tolerating(TypeError):
        return bfloat16() if name == "bfloat16" else np.dtype(name)
    raise TypeError(f"{dtype} has no NumPy dtype. View the tensor as integers")


def loses_bfloat16(value: object) -> bool:
    """Is it a bfloat16 tensor, whose bits must pass for uint16 since ml_dtypes is missing?"""
    return is_tensor(value) and str(getattr(value, "dtype", "")) == "torch.bfloat16" and bfloat16() == np.uint16


def extent(tensor: Any) -> int:
    """Return the bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.nbytes:
        return int(tensor.nbytes)
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def check_has_memory(tensor: Any) -> None:
    if tensor.nbytes:
        with tolerating(RuntimeError):
            storage = tensor.untyped_storage()
            if storage.data_ptr() and storage.nbytes() >= tensor.data_ptr() - storage.data_ptr() + extent(tensor):
                return
        raise ValueError(
            "it has elements but no memory for them, like a DTensor or a parameter that FSDP has freed. "
            "Pass tensor.to_local(), or gather the parameter first"
        )


def stream_getter() -> Callable[[int], int]:
    """A function from a device's ordinal to the handle of its current stream."""
    torch = sys.modules["torch"]
    getter: Callable[[int], int] | None = getattr(vars(torch)["_C"], "_cuda_getCurrentRawStream", None)
    return getter or (lambda ordinal: int(torch.cuda.current_stream(ordinal).cuda_stream))


def version_incrementer() -> Callable[[Any], None]:
    """A function that tells autograd of a write to a tensor, and so to all that share its version."""
    return sys.modules["torch"].autograd.graph.increment_version  # type: ignore[no-any-return]


def write_listener(value: Any) -> Callable[[], None] | None:
    """Return a function that tells autograd of a write to `value`, or None if it is no tensor with a version.

    The function does not keep `value` itself alive.
    """
    if not is_tensor(value) or value.is_inference():  # such a tensor has no version
        return None
    return functools.partial(version_incrementer(), value.detach())
