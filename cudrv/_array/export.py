"""Lending device memory to other libraries through DLPack.

A ctypes callback is not safe as a deleter, so NumPy makes the capsule, for an array over the device address
that nobody ever reads, and we relabel it. NumPy's deleter then drops the `Loan`, which ends its pin.
"""

from typing import Any

import numpy as np

from cudrv._foreign import dlpack


class Loan:
    """Lives for as long as the consumer holds the memory, and keeps the lender alive."""

    __array_interface__: dict[str, Any]

    def __init__(self, lender: object) -> None:
        self._lender = lender


def carrier_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What NumPy can export in `dtype`'s place."""
    if dtype.name == "bfloat16":
        return np.dtype(np.uint16)
    if dtype.kind not in "biufc" or dtype.char in "gG" or dtype.isbuiltin == 2:
        raise BufferError(f"DLPack cannot describe the dtype {dtype}. Export a view of numbers: d.view(...).")
    return dtype


def capsule(
    loan: Loan,
    ptr: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    writeable: bool,
    ordinal: int,
    max_version: tuple[int, int] | None,
) -> object:
    carrier = carrier_dtype(dtype)
    # NumPy wants an address even for no elements.
    loan.__array_interface__ = {"version": 3, "shape": shape, "typestr": carrier.str, "data": (ptr or 1, not writeable)}
    result = np.asarray(loan).__dlpack__(max_version=max_version)
    tensor, _ = dlpack.open_capsule(result)
    tensor.data, tensor.device_type, tensor.device_id = ptr, dlpack.CUDA, ordinal
    if carrier != dtype:
        tensor.code = dlpack.BFLOAT
    return result
