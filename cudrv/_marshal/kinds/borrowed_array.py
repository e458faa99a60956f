"""Another library's device array.

The generated launcher takes only PyTorch's and CuPy's, whose current stream it can ask for cheaply.
"""

import sys
from typing import Any

import numpy as np

from cudrv._foreign import torch
from cudrv._foreign.device import borrow, is_cupy_array, on_device
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter

RANK = 40


def matches(parameter: KernelParameter, value: object) -> bool:
    return parameter.pointer and not isinstance(value, np.ndarray) and on_device(value)


def bind(parameter: KernelParameter, value: object) -> Binding:
    array = borrow(value, parameter.runtime.memory.streams, parameter.runtime.device.ordinal)
    parameter.check_aligned(array.ptr, array.dtype)
    parameter.check_writeable(array.writeable)
    return Binding("Q", (array.ptr,), ((array, parameter.access),))


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    ordinal, ptr = parameter.runtime.device.ordinal, case.local()
    dense = parameter.indexing is None  # a view has a guard of its own on the strides
    if torch.is_stock_tensor(value):
        dtype = torch.dtype_of(value.dtype)
        offset = f"{arg}.storage_offset() * {dtype.itemsize}"
        extent = f"{arg}.nbytes" if dense else f"{case.constant(torch.extent)}({arg})"
        case.guards += [
            f"{arg}.dtype is {case.constant(value.dtype)} and {arg}.is_cuda and {arg}.get_device() == {ordinal}",
            f"{arg}.is_contiguous() and " * dense
            + f"not {arg}.is_neg()"
            + f" and not {arg}.is_conj()" * (dtype.kind == "c"),
            # If its storage has no memory, its address is only its offset, which is never as much as a tebibyte.
            f"(({ptr} := {arg}.data_ptr()) > {1 << 40} or {ptr} > {offset})",
            f"{arg}.untyped_storage().nbytes() >= {offset} + {extent}",
        ]
        case.streams[f"{case.constant(torch.stream_getter())}({ordinal})"] = None
        if parameter.writes:
            case.statements.append(f"{arg}.is_inference() or {case.constant(torch.version_incrementer())}({arg})")
    elif is_cupy_array(value):
        parameter.accepted[type(value)].add(dtype := value.dtype)
        memory = case.local()
        case.guards += [
            f"{arg}.dtype in {case.constant(parameter.accepted[type(value)])} and {arg}.itemsize == {dtype.itemsize}",
            f"{arg}._c_contiguous and " * dense + f"{arg}.size",
            f"({memory} := {arg}.data).device_id == {ordinal} and ({ptr} := {memory}.ptr)",
        ]
        case.streams[f"{case.constant(sys.modules['cupy'].cuda.get_current_stream)}().ptr"] = None
    else:
        return False
    case.has_type(arg, type(value))
    case.guards.append(f"not {ptr} % {parameter.alignment_for(dtype)}")
    case.values.append(ptr)
    return True
