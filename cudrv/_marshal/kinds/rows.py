"""An array for a pointer to vectors or to rows, such as `uchar4*` or `float m[][4]`. Its last axes must fit them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from cudrv._array.like import shape_and_dtype
from cudrv._compile.model import CType
from cudrv._marshal import kinds
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.promises import Promise

RANK = 18


def matches(parameter: KernelParameter, value: object) -> bool:
    return parameter.element.lanes > 1 and parameter.declared.pointer and not (value is None or type(value) is Promise)


def _fits(element: CType, shape: Sequence[int], itemsize: int) -> bool:
    """Can an array of this shape be read as `element`s?

    A flat array always can. A longer row may be read as vectors, but not as shorter rows.
    """
    if element.kind == "char" and itemsize > 1:  # strings, each of which is a row
        shape, itemsize = (*shape, itemsize), 1
    count = element.size // itemsize
    if count == 1 or len(shape) < 2 or 0 in shape or not (element.row or shape[-1] % count):
        return True
    in_order = shape[-1] == count or not shape[-1] % (element.row or 1)
    return in_order and count in itertools.accumulate(reversed(shape), operator.mul)


def check(parameter: KernelParameter, shape: Sequence[int], itemsize: int) -> None:
    if not _fits(element := parameter.element, shape, itemsize):
        if element.kind == "char" and itemsize > 1:
            copy = f"a.astype('S{element.row}')"
            raise TypeError(f"its strings are {element.row} bytes, not {itemsize}. {parameter.advise(copy)}")
        raise ValueError(
            f"each {element.name} is {element.size // itemsize} of the array's elements, but its shape is "
            f"{tuple(shape)}. Make its last axis {element.row or element.size // itemsize} long, or change the "
            "parameter's type. If its rows do not matter, pass it flat: a.reshape(-1)"
        )


def bind(parameter: KernelParameter, value: object) -> Binding:
    binding = kinds.kind_of(parameter, value, above=RANK).bind(parameter, value)
    assert isinstance(binding, Binding)
    if binding.borrowed:
        check(parameter, binding.borrowed[0][0].shape, binding.borrowed[0][0].dtype.itemsize)
    elif (found := shape_and_dtype(value)) is not None:
        check(parameter, found[0], found[1].itemsize)
    return binding


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    if not kinds.repeat_as(kinds.kind_of(parameter, value, above=RANK), parameter, value, arg, case):
        return False
    shape, element = case.local(), parameter.element
    fits = f"{case.constant(_fits)}({case.constant(element)}, {shape}, {arg}.dtype.itemsize)"
    case.guards.append(f"(len({shape} := {arg}.shape) < 2 or {shape}[-1] == {element.lanes} or {fits})")
    return True
