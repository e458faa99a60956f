"""A NumPy array, or anything else that NumPy can view. It is the last kind to be asked, so it explains a refusal."""

import numpy as np

from cudrv._array.layout import signature_of
from cudrv._foreign import torch
from cudrv._foreign.host import host_array
from cudrv._host import Array, address_of, is_native
from cudrv._marshal.binding import Binding, pointer_to
from cudrv._marshal.case import Case
from cudrv._marshal.overlap import overlaps_itself
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency import freeze
from cudrv._residency.buffer import Buffer
from cudrv._residency.span import Span, host_span

RANK = 100


def matches(parameter: KernelParameter, value: object) -> bool:
    return parameter.pointer


def bind(parameter: KernelParameter, value: object) -> Binding:
    return pointer_to(span_of(parameter, value))


def span_of(parameter: KernelParameter, value: object) -> Span:
    array = value if type(value) is np.ndarray and not value.dtype.hasobject else host_array(value, parameter.writes)
    if array is None:
        raise TypeError(f"got {type(value).__name__}. {_advice(parameter, value)}")
    alignment = parameter.alignment_for(array.dtype)
    contiguous = array.flags.c_contiguous
    if parameter.writes:
        if not contiguous and overlaps_itself(array):
            raise ValueError(f"it is written, but its elements overlap (a broadcast?). {parameter.advise('a.copy()')}")
        parameter.check_writeable(freeze.writeable(array))
    if not (contiguous or parameter.packed) and array.ndim > 1:
        raw = "a.T" if array.flags.f_contiguous else "the contiguous array that it is a view of, and its offset there"
        raise ValueError(
            "the array is not C-contiguous. If the kernel expects its elements packed in C order, pass "
            f"cudrv.packed(a). If it expects the raw layout, pass {raw}"
        )
    if parameter.writes and array is not value and (tell := torch.write_listener(value)) is not None:
        tell()
    return host_span(array, parameter.access, alignment, parameter)


def _advice(parameter: KernelParameter, value: object) -> str:
    if isinstance(value, list | tuple):
        if parameter.element.kind == "pointer":
            return "Embed the kernel again for it to take a list, or pass np.array([d.ptr for d in arrays], np.uint64)"
        return parameter.advise(f"np.array(values, '{parameter.element.dtype}')")
    if isinstance(value, np.generic):
        return "It is a value, as d[i] is. Pass the array, or d[i, ...] for a view of one element, but never an address"
    if isinstance(value, int):
        return "Pass the array itself rather than its address, or None for a null pointer"
    return "Pass a NumPy array, a DeviceArray, another library's array, or None"


class _Place:
    def __init__(self, buffer: Buffer, offset: int, signature: int) -> None:
        self.buffer, self.offset, self.signature = buffer, offset, signature


def _place_of(parameter: KernelParameter, array: Array) -> _Place | None:
    if (found := parameter.runtime.memory.buffers.find(host_span(array))) is None:
        return None
    return _Place(*found, signature_of(array.dtype, found[1], freeze.writeable(array), np.ndarray))


def repeat(parameter: KernelParameter, value: object, arg: str, case: Case) -> bool:
    if type(value) is not np.ndarray or not (value.flags.c_contiguous and is_native(value.dtype) and value.size):
        return False
    accepted = case.constant(parameter.accepted[np.ndarray])
    case.has_type(arg, np.ndarray)
    if (place := _place_of(parameter, value)) is not None:
        if place.offset % parameter.alignment_for(value.dtype):
            return False
        parameter.accepted[np.ndarray].add(place.signature)
        name = case.local()
        case.guards.append(f"({name} := {case.constant(_place_of)}({case.constant(parameter)}, {arg}))")
        case.guards.append(f"{name}.signature in {accepted}")
        case.values.append(case.resident_pointer(name, f"{arg}.nbytes", parameter.writes))
        return True
    parameter.accepted[np.ndarray].add(value.dtype)
    flags = case.local()
    case.guards.append(f"{arg}.dtype in {accepted} and ({flags} := {arg}.flags).c_contiguous")
    if parameter.writes:
        case.guards.append(f"({flags}.writeable or {case.constant(freeze.writeable)}({arg}))")
    address = f"{case.constant(address_of)}({arg})"
    case.values.append(case.plain_pointer(address, f"{arg}.nbytes", parameter.access, parameter))
    return True
