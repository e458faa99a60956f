"""A NumPy array, or anything else that NumPy can view. It is the last kind to be asked, so it explains a refusal."""

from typing import Any

import numpy as np

from cudrv._array.fetching import join_if_resident
from cudrv._array.layout import signature_of
from cudrv._foreign import torch
from cudrv._foreign.host import host_array
from cudrv._held import guards
from cudrv._held.guards import Member
from cudrv._held.retyping import original_of
from cudrv._host import Array, address_of, is_native
from cudrv._marshal.binding import Binding, pointer_to
from cudrv._marshal.case import Case
from cudrv._marshal.overlap import overlaps_itself
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency.span import Span, host_span

RANK = 100

_member_of = guards.by_array.get


def matches(parameter: KernelParameter, value: object) -> bool:
    return parameter.pointer


def bind(parameter: KernelParameter, value: object) -> Binding:
    return pointer_to(span_of(parameter, value))


def span_of(parameter: KernelParameter, value: object) -> Span:
    """Check a host array's dtype, layout and flags, and return its span."""
    array = value if type(value) is np.ndarray and not value.dtype.hasobject else host_array(value, parameter.writes)
    if array is None:
        raise TypeError(f"got {type(value).__name__}. {_advice(parameter, value)}")
    alignment = parameter.alignment_for(array.dtype)
    contiguous = array.flags.c_contiguous
    if parameter.writes:
        if not contiguous and overlaps_itself(array):
            raise ValueError(f"it is written, but its elements overlap (a broadcast?). {parameter.advise('a.copy()')}")
        parameter.check_writeable(guards.writeable(array))
    if not (contiguous or parameter.packed) and array.ndim > 1:
        raw = "a.T" if array.flags.f_contiguous else "the contiguous array that it is a view of, and its offset there"
        raise ValueError(
            "the array is not C-contiguous. If the kernel expects its elements packed in C order, pass "
            f"cudrv.packed(a). If it expects the raw layout, pass {raw}"
        )
    if parameter.writes and array is not value and (tell := torch.write_listener(value)) is not None:
        tell()
    if array is value:
        join_if_resident(array)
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


def _locate(parameter: KernelParameter, array: Array, member: Member) -> bool:
    """Bring a held array's `buffer`, `offset` and `signature` up to date, for a launcher."""
    if not array.size or (found := parameter.runtime.memory.buffers.find(host_span(array))) is None:
        return False
    member.signature = 0
    member.buffer, member.offset = found
    member.signature = signature_of(array.dtype, member.offset, guards.writeable(array), np.ndarray)
    return True


def _repeat_held(parameter: KernelParameter, array: Array, arg: str, case: Case) -> bool:
    member = _member_of(id(array))
    if member is None or not _locate(parameter, array, member) or member.offset % parameter.alignment_for(array.dtype):
        return False
    parameter.accepted[np.ndarray].add(member.signature)
    accepted, place = case.constant(parameter.accepted[np.ndarray]), case.local()
    case.type_tests.append(f"({place} := {case.constant(_member_of)}(id({arg})))")
    located = f"{case.constant(_locate)}({case.constant(parameter)}, {arg}, {place})"
    known = f"{place}.signature in {accepted}"
    case.guards.append(f"({known} and {place}.buffer.current or {located} and {known})")
    case.values.append(case.resident_pointer(place, f"{arg}.nbytes", parameter.writes))
    return True


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    if type(value) in original_of:
        return _repeat_held(parameter, value, arg, case)
    if type(value) is not np.ndarray or not (value.flags.c_contiguous and is_native(value.dtype) and value.size):
        return False
    if parameter.runtime.memory.buffers.touched(host_span(value)):  # it could not be guarded
        return False
    parameter.accepted[np.ndarray].add(value.dtype)
    accepted, flags = case.constant(parameter.accepted[np.ndarray]), case.local()
    case.has_type(arg, np.ndarray)
    case.guards.append(f"{arg}.dtype in {accepted} and ({flags} := {arg}.flags).c_contiguous")
    if parameter.writes:
        case.guards.append(f"({flags}.writeable or {case.constant(guards.writeable)}({arg}))")
    address = f"{case.constant(address_of)}({arg})"
    case.values.append(case.plain_pointer(address, f"{arg}.nbytes", parameter.access, parameter))
    return True
