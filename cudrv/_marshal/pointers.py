"""Pointer parameters: which arrays suit them."""

import sys
import warnings
from typing import Any

import numpy as np

from cudrv import _trace
from cudrv._compile.model import CType, Parameter
from cudrv._errors import LayoutWarning
from cudrv._host import Array, is_native
from cudrv._residency import freeze
from cudrv._residency.model import BLOCK_ALIGNMENT, READ, WRITE


def _lane_dtypes(dtype: np.dtype[Any]) -> set[np.dtype[Any]]:
    if dtype.fields is None:
        return {dtype.base}
    return {lane for field in dtype.fields.values() for lane in _lane_dtypes(field[0])}


def suits(element: CType, dtype: np.dtype[Any]) -> bool:
    if element.kind == "void":
        return True
    if element.kind == "struct":
        return dtype.itemsize == element.size
    if element.kind == "char":
        return dtype.kind == "S" or dtype in (np.int8, np.uint8)
    if element.kind == "pointer":
        return dtype in (np.uint64, np.int64)
    if dtype == element.dtype:
        return True
    if element.lanes > 1 and dtype.itemsize == element.size:
        if dtype.kind == "c":
            return element.kind == "float" and element.lanes == 2
        return _lane_dtypes(dtype) == {element.dtype}
    return False


def overlaps_itself(array: Array) -> bool:
    """Might two elements share bytes, as in a broadcast or a sliding window?"""
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1:
            if stride < reach:
                return True
            reach += stride * (length - 1)
    return False


class PointerSlot:
    code = "Q"
    alignment = 8

    def __init__(self, parameter: Parameter, kernel: str) -> None:
        self.parameter = parameter
        self.position = parameter.position
        self.access = READ if parameter.const else READ | WRITE
        self.overaligned = parameter.element.alignment > BLOCK_ALIGNMENT  # then no offset is sure to suit
        self.alignments: dict[np.dtype[Any], int] = {}  # of the dtypes that have passed `alignment_for`
        self.native: set[np.dtype[Any]] = set()  # those of them that need no byte swap
        self.forms: set[int] = set()  # of the resident arrays that have passed every check
        self._kernel = kernel
        self._warned = False

    def __str__(self) -> str:
        return describe(self.parameter, self._kernel)

    def alignment_for(self, dtype: np.dtype[Any]) -> int:
        """What the device address must be a multiple of. Raises if the dtype does not suit."""
        if dtype not in self.alignments:
            element = self.parameter.element
            if not suits(element, dtype.newbyteorder("=")):
                if element.kind == "struct":
                    raise TypeError(
                        f"its elements are {element.size} bytes, but those of dtype {dtype} are {dtype.itemsize}. "
                        f"Match the fields and their padding, or allocate with k.signature[{self.position}].dtype"
                    )
                raise TypeError(
                    f"it takes {element.dtype}, but the array is {dtype}. Convert it (a.astype('{element.dtype}')), "
                    "or change the parameter's type"
                )
            self.alignments[dtype] = dtype.alignment if element.kind == "void" else element.alignment
            if is_native(dtype):
                self.native.add(dtype)
        return self.alignments[dtype]

    def check_address(self, ptr: int) -> None:
        if ptr % (alignment := self.parameter.element.alignment):
            raise ValueError(
                f"{self}: its type needs an address that is a multiple of {alignment}, but device memory is only "
                f"sure to be aligned to {BLOCK_ALIGNMENT}. Lower the type's alignas, and pad it instead."
            )

    def check_host(self, array: Array, access: int, packed: bool) -> None:
        flags = array.flags
        if access & WRITE:
            if not flags.c_contiguous and overlaps_itself(array):
                raise ValueError("it is written, but the array's elements overlap (a broadcast?). Pass a.copy()")
            if not (flags.writeable or freeze.writeable(array)):
                raise read_only()
        if not (flags.c_contiguous or packed or self._warned) and array.ndim > 1:
            self._warn(array)

    def _warn(self, array: Array) -> None:
        raw = "a.T" if array.flags.f_contiguous else "the padded parent array that it is a view of"
        level, frame = 1, sys._getframe()
        while frame.f_back is not None and _trace.is_ours(frame):
            level, frame = level + 1, frame.f_back
        warnings.warn(
            f"{self}: the array is not C-contiguous, so the kernel sees a copy packed in C order. If it expects "
            f"the raw layout, pass {raw}; if packing is meant, pass cudrv.packed(a).",
            LayoutWarning,
            stacklevel=level,
        )
        self._warned = True


def read_only() -> ValueError:
    return ValueError(
        "it is written, but the array is read-only. Declare it const, pass cudrv.readonly(a), or pass a copy"
    )


def describe(parameter: Parameter, kernel: str) -> str:
    return f"Parameter {parameter.position} ({parameter}) of {kernel}"
