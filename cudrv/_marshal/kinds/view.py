"""Any array, for a `cudrv::view`, a span or an mdspan. It comes to an address, followed by extents and strides.

An array keeps its strides if the parameter can express them, and then its span covers the gaps between its elements.
A host array is packed instead if the parameter cannot, or if the gaps would have to travel with it.
"""

import ctypes
import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cudrv._array.device_array import DeviceArray, view_of
from cudrv._array.layout import c_strides, reach
from cudrv._compile.model import Indexing
from cudrv._foreign import torch
from cudrv._foreign.device import borrow, is_cupy_array, not_contiguous
from cudrv._held import guards
from cudrv._host import Array, address_of, is_native
from cudrv._marshal.binding import Binding, Inside
from cudrv._marshal.case import Case
from cudrv._marshal.kinds import borrowed_array, device_array, host_array, rows
from cudrv._marshal.overlap import overlaps_itself
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.promises import Promise
from cudrv._residency.buffer import Buffer
from cudrv._residency.span import READ, WRITE, Span, host_span

RANK = 15

_REMEMBERED = 512
_REQUIRED_LAYOUTS = {
    "any": "strides that are whole numbers of its elements",
    "positive": "positive strides that are whole numbers of its elements",
    "C": "a C-contiguous array",
    "flat": "a C-contiguous array",
    "F": "an array in Fortran order",
}


class _Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    itemsize: int


def matches(parameter: KernelParameter, value: object) -> bool:
    return parameter.indexing is not None and not isinstance(value, Promise | ctypes.Structure | np.void)


def _indexing(parameter: KernelParameter) -> Indexing:
    assert parameter.indexing is not None
    return parameter.indexing


def _extents(parameter: KernelParameter, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Check the array's shape, and return it as the kernel sees it, where the lanes of a vector are no axis."""
    (extents, order, _), lanes = _indexing(parameter), parameter.element.size // itemsize
    if order == "flat":
        rows.check(parameter, shape, itemsize)
        count, rest = divmod(math.prod(shape) * itemsize, parameter.element.size)
        if rest:
            raise ValueError(f"each {parameter.element.name} is {lanes} elements, but the array has {math.prod(shape)}")
        found: tuple[int, ...] = (count,)
    elif not lanes:
        raise TypeError("its elements are single characters. Pass a[..., None].view('S1'), which has an axis for them")
    elif lanes > 1:
        if len(shape) != len(extents) + 1 or shape[-1] != lanes:
            raise ValueError(
                f"it takes {len(extents)} dimension(s) and then a last axis of {lanes} for each "
                f"{parameter.element.name}, but the array's shape is {tuple(shape)}"
            )
        found = tuple(shape[:-1])
    elif len(found := tuple(shape)) != len(extents):
        raise TypeError(f"it takes {len(extents)} dimension(s), but the array has {len(shape)}: its shape is {found}")
    for axis, (extent, length) in enumerate(zip(extents, found, strict=True)):
        if extent not in (None, length):
            raise ValueError(f"its extent {axis} is fixed at {extent}, but the array's is {length}")
    return found


def _packed_steps(order: str, extents: tuple[int, ...]) -> tuple[int, ...]:
    lengths = [max(length, 1) for length in extents]
    return c_strides(lengths[::-1], 1)[::-1] if order == "F" else c_strides(lengths, 1)


def _steps(parameter: KernelParameter, geometry: _Geometry) -> tuple[int, ...] | None:
    """The array's strides, in the parameter's elements. None if the parameter cannot express them."""
    shape, strides, itemsize = geometry
    order, size, extents = _indexing(parameter).order, parameter.element.size, _extents(parameter, shape, itemsize)
    packed = _packed_steps(order, extents)
    if 0 in shape:
        return packed
    if order == "flat":
        in_order = zip(shape, strides, c_strides(shape, itemsize), strict=True)
        return packed if all(length == 1 or stride == usual for length, stride, usual in in_order) else None
    if size > itemsize and strides[-1] != itemsize:
        return None
    axes = zip(extents, strides, packed, strict=False)
    strides = [stride if length > 1 else usual * size for length, stride, usual in axes]
    steps = tuple(stride // size for stride in strides)
    suits = order == "any" or (min(steps) > 0 if order == "positive" else steps == packed)
    return steps if suits and not any(stride % size for stride in strides) else None


def _pack_extents_and_strides(parameter: KernelParameter, extents: tuple[int, ...], steps: tuple[int, ...]) -> bytes:
    """Return the bytes that follow the address in the parameter."""
    static, order, code = _indexing(parameter)
    numbers = [length for length, extent in zip(extents, static, strict=True) if extent is None]
    numbers += steps if order in ("any", "positive") else ()
    largest = max(reach(extents, steps, 1)[1] if 0 not in extents else 0, *numbers, 0)
    if largest > np.iinfo(code).max:
        raise OverflowError(f"the array spans {largest} elements, which is beyond its index type. Declare a wider one")
    return struct.pack(f"={len(numbers)}{code}", *numbers)


def _describe_in_place(parameter: KernelParameter, geometry: _Geometry) -> bytes | None:
    """Return the bytes that follow the address, or None if the parameter cannot express the array's strides."""
    if (steps := _steps(parameter, geometry)) is None:
        return None
    return _pack_extents_and_strides(parameter, _extents(parameter, geometry.shape, geometry.itemsize), steps)


def _binding(parameter: KernelParameter, span: Span, first: int, numbers: bytes, gaps: bool) -> Binding:
    if gaps and parameter.promise == WRITE:  # the promise is not true of the gaps
        span.access, span.name = span.access | READ, parameter.promised(READ | WRITE, True)
    return Binding(_layout(parameter), (Inside(span, first) if span.nbytes else 0, numbers))


def _layout(parameter: KernelParameter) -> str:
    return f"Q{parameter.size - 8}s"


def _bind_device_array(parameter: KernelParameter, value: DeviceArray) -> Binding:
    span, layout = device_array.span_of(parameter, view := view_of(value)), view.layout
    if (numbers := _describe_in_place(parameter, _Geometry(layout.shape, layout.strides, view.dtype.itemsize))) is None:
        order = _indexing(parameter).order
        advice = parameter.advise("d.T.copy().T" if order == "F" else "d.copy()")
        raise ValueError(
            f"it takes {_REQUIRED_LAYOUTS[order]}, but the DeviceArray's strides are {layout.strides}. {advice}"
        )
    return _binding(parameter, span, layout.first, numbers, layout.extent > layout.nbytes)


def _bind_borrowed(parameter: KernelParameter, value: object) -> Binding:
    array = borrow(value, parameter.runtime.memory.streams, parameter.runtime.device.ordinal, strided=True)
    parameter.check_aligned(array.ptr, array.dtype)
    parameter.check_writeable(array.writeable)
    itemsize, ptr, order = array.dtype.itemsize, array.ptr, _indexing(parameter).order
    geometry = _Geometry(array.shape, array.strides or c_strides(array.shape, itemsize), itemsize)
    if (numbers := _describe_in_place(parameter, geometry)) is None:
        if order == "F":
            raise ValueError(
                f"it takes {_REQUIRED_LAYOUTS[order]}, and another library's device array is never copied. Pass one"
            )
        raise not_contiguous(value)
    if array.strides is not None:
        if parameter.writes and overlaps_itself(cast(Array, geometry)):
            raise ValueError(f"it is written, but its elements overlap (a broadcast?). {parameter.advise('a copy')}")
        first, extent = reach(*geometry)
        array = array._replace(ptr=ptr - first, shape=(extent,), dtype=np.dtype(np.uint8), strides=None)
    return Binding(_layout(parameter), (ptr, numbers), ((array, parameter.access),))


def _span_with_gaps(parameter: KernelParameter, array: Array, first: int, extent: int) -> Span:
    low, alignment = address_of(array) - first, parameter.alignment_for(array.dtype)
    return Span(None, low, low + extent, extent, True, array, parameter.access, alignment, parameter)


def _is_resident(parameter: KernelParameter, span: Span) -> bool:
    """Does the span lie in a resident range? If that changes before the call is placed, the gaps only travel too."""
    memory = parameter.runtime.memory
    if memory.lock.owned():  # a launcher binds again to describe its call for a trace
        return memory.buffers.find(span) is not None
    return bool(memory.table.index.entries) and memory.lock.run(memory.buffers.find, span) is not None


def _bind_host_array(parameter: KernelParameter, value: object) -> Binding:
    span = host_array.span_of(parameter, value)
    array, order = span.array, _indexing(parameter).order
    geometry = _Geometry(array.shape, array.strides, array.itemsize)
    if (numbers := _describe_in_place(parameter, geometry)) is not None and is_native(array.dtype):
        if span.dense:
            return _binding(parameter, span, 0, numbers, False)
        first, extent = reach(*geometry)
        whole = _span_with_gaps(parameter, array, first, extent)
        if extent <= array.nbytes or _is_resident(parameter, whole):
            return _binding(parameter, whole, first, numbers, extent > array.nbytes)
    extents = _extents(parameter, array.shape, array.itemsize)
    if order == "F":
        axes = [*reversed(range(len(extents))), *range(len(extents), array.ndim)]
        span = host_span(array.transpose(axes), span.access, span.alignment, parameter)
    return _binding(
        parameter, span, 0, _pack_extents_and_strides(parameter, extents, _packed_steps(order, extents)), False
    )


def bind(parameter: KernelParameter, value: object) -> Binding:
    if value is None:
        if any(_indexing(parameter).extents):
            raise TypeError("got None, but its extents are fixed. Pass an array")
        return Binding(_layout(parameter), (0, b""))
    if isinstance(value, DeviceArray):
        return _bind_device_array(parameter, value)
    if borrowed_array.matches(parameter, value):
        return _bind_borrowed(parameter, value)
    return _bind_host_array(parameter, value)


def _remember(parameter: KernelParameter, key: Hashable, found: object, expression: str, case: Case) -> str:
    """Remember what an array with `key` has come to, and guard on `expression` being such a key.

    Return the local that then holds what was remembered.
    """
    known = parameter.launcher_cache.setdefault("geometries", {})
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key], local = found, case.local()
    case.guards.append(f"({local} := {case.constant(known)}.get({expression})) is not None")
    return local


class _Place(NamedTuple):
    buffer: Buffer
    offset: int


def _place_of_window(parameter: KernelParameter, array: Array, first: int, extent: int) -> _Place | None:
    found = parameter.runtime.memory.buffers.find(_span_with_gaps(parameter, array, first, extent))
    if found is None or id(array) not in guards.by_array or (parameter.writes and not guards.writeable(array)):
        return None
    return _Place(found[0], found[1] + first)


def _repeat_window(parameter: KernelParameter, value: Array, arg: str, case: Case) -> bool:
    """Do `repeat` for a host array that is not contiguous, and that lies in a resident one."""
    geometry = _Geometry(value.shape, value.strides, value.itemsize)
    numbers, (first, extent) = _describe_in_place(parameter, geometry), reach(*geometry)
    if numbers is None or not is_native(value.dtype) or not _place_of_window(parameter, value, first, extent):
        return False
    case.type_tests.append(f"id({arg}) in {case.constant(guards.by_array)}")
    key, expression = (value.shape, value.strides, value.dtype, 0), f"({arg}.shape, {arg}.strides, {arg}.dtype, 0)"
    known, place = _remember(parameter, key, (numbers, first, extent), expression, case), case.local()
    find = f"{case.constant(_place_of_window)}({case.constant(parameter)}, {arg}, {known}[1], {known}[2])"
    case.guards.append(f"({place} := {find})")
    case.values += [case.resident_pointer(place, f"{known}[2]", parameter.writes), f"{known}[0]"]
    return True


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    key: Hashable
    if value is None:
        case.type_tests.append(f"{arg} is None")
        case.values += ["0", "b''"]
        return True
    if isinstance(value, DeviceArray):
        kind: Any = device_array
        geometry = _Geometry(value.shape, value.strides, value.dtype.itemsize)
        key, expression = view_of(value).layout.geometry, f"{arg}._view.layout.geometry"
    elif torch.is_stock_tensor(value) and borrowed_array.matches(parameter, value):
        kind, itemsize = borrowed_array, torch.dtype_of(value.dtype).itemsize
        geometry = _Geometry(value.shape, [stride * itemsize for stride in value.stride()], itemsize)
        key, expression = (value.shape, value.stride(), -itemsize), f"({arg}.shape, {arg}.stride(), {-itemsize})"
    elif isinstance(value, np.ndarray) or is_cupy_array(value):
        kind = borrowed_array if is_cupy_array(value) else host_array
        if kind is host_array and not value.flags.c_contiguous:
            return _repeat_window(parameter, value, arg, case)
        key = geometry = _Geometry(value.shape, value.strides, value.itemsize)
        expression = f"({arg}.shape, {arg}.strides, {arg}.itemsize)"
    else:
        return False
    if (numbers := _describe_in_place(parameter, geometry)) is None or not kind.repeat(parameter, value, arg, case):
        return False
    case.values.append(_remember(parameter, key, numbers, expression, case))
    return True
