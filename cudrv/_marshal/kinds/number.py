"""A number, for a parameter of a type that `struct` knows."""

import struct

import numpy as np

from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.scalars import STRUCT_CODES, to_bytes

RANK = 10

# `struct` packs values of these types as they are, and refuses those that are out of range.
_BOOLEANS = frozenset({bool, np.bool_})
_INTEGERS = frozenset({int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})
_REALS = _INTEGERS | {float, np.float16, np.float32, np.float64}


def matches(parameter: KernelParameter, value: object) -> bool:
    element = parameter.element
    return not parameter.pointer and element.lanes == 1 and (element.kind, element.size) in STRUCT_CODES


def bind(parameter: KernelParameter, value: object) -> Binding:
    code = STRUCT_CODES[parameter.element.kind, parameter.size]
    return Binding(code, struct.unpack(f"={code}", to_bytes(value, parameter.element)))


def repeat(parameter: KernelParameter, value: object, arg: str, case: Case) -> bool:
    kind = parameter.element.kind
    usual, types = (bool, _BOOLEANS) if kind == "bool" else (float, _REALS) if kind == "float" else (int, _INTEGERS)
    if type(value) in types:
        case.guards.append(f"(type({arg}) is {usual.__name__} or type({arg}) in {case.constant(types)})")
        case.values.append(arg)
    else:
        case.has_type(arg, type(value))
        case.values.append(f"{case.constant(bind)}({case.constant(parameter)}, {arg}).values[0]")
    return True
