"""Whatever NumPy can view in host memory, as a NumPy array."""

import sys
from typing import Any

import numpy as np

from cudrv._foreign import dlpack, torch
from cudrv._host import Array, address_of
from cudrv._signals import tolerating


def _view_of(value: Any) -> Array | None:
    if torch.is_tensor(value):
        torch.check_has_memory(tensor := value.detach())
        if str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8_")):
            bits = getattr(sys.modules["torch"], f"uint{8 * (dtype := torch.dtype_of(tensor.dtype)).itemsize}")
            return np.asarray(tensor.view(bits).numpy()).view(dtype)
        return np.asarray(tensor.numpy())
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        return np.asarray(value)
    if dlpack.device_type(value) in (dlpack.CPU, dlpack.PINNED):
        return np.from_dlpack(value)
    with tolerating(TypeError):
        return np.asarray(memoryview(value))
    return None


def host_array(value: object, written: bool) -> Array | None:
    """`value` as a NumPy array, or None if it is no array. If it may be `written`, that must not be a copy."""
    if isinstance(value, np.ndarray):
        array: Array | None = value
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(value, masked.MaskedArray):
            advice = "a.data" if written else "a.filled(...) or a.data"
            raise TypeError(f"it is a masked array, and a kernel would ignore the mask. Pass {advice}")
    elif isinstance(value, np.generic):
        return None
    else:
        array = _view_of(value)
        if written and array is not None and array.size:
            again = _view_of(value)
            if again is None or address_of(again) != address_of(array):
                raise ValueError(
                    "NumPy can only copy it, so results would not reach it. Pass a NumPy array, and read them there"
                )
    if array is not None and array.dtype.hasobject:
        raise TypeError(f"its dtype {array.dtype} holds Python objects. Use an array of numbers")
    return array
