"""Anything else that is passed by value: a struct, a vector, a complex number or a bfloat16."""

import ctypes

import numpy as np

from cudrv._host import is_native
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.scalars import to_bytes

RANK = 90


def matches(parameter: KernelParameter, value: object) -> bool:
    return not parameter.declared.pointer


def bind(parameter: KernelParameter, value: object) -> Binding:
    return Binding(f"{parameter.size}s", (to_bytes(value, parameter.declared.element),))


def repeat(parameter: KernelParameter, value: object, arg: str, case: Case) -> bool:
    case.has_type(arg, type(value))
    if any(use.position == parameter.position for use in parameter.usage.pointers):
        case.statements.append("timeline.send()")  # it holds a bare address, so this launch must not be gathered
    if isinstance(value, np.void) and is_native(value.dtype):
        parameter.accepted[np.void].add(value.dtype)
        case.guards.append(f"{arg}.dtype in {case.constant(parameter.accepted[np.void])}")
        case.values.append(f"b''.join(({arg},))")  # a quarter of the cost of `tobytes`
    elif isinstance(value, ctypes.Structure) and not isinstance(value, ctypes.BigEndianStructure):
        case.values.append(f"bytes({arg})")
    else:
        case.values.append(f"{case.constant(to_bytes)}({arg}, {case.constant(parameter.declared.element)})")
    return True
