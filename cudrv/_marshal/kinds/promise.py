"""An array inside `readonly`, `writeonly` or `packed`."""

from cudrv._marshal import kinds
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.promises import Promise

RANK = 30


def matches(parameter: KernelParameter, value: object) -> bool:
    return type(value) is Promise and parameter.pointer


def bind(parameter: KernelParameter, value: Promise) -> Binding:
    return kinds.bind(parameter.promised(value.access, value.packed), value.array)


def repeat(parameter: KernelParameter, value: Promise, arg: str, case: Case) -> bool:
    case.has_type(arg, Promise)
    inner = case.local()
    case.type_tests.append(f"{arg}.access == {value.access} and (({inner} := {arg}.array) is not {arg})")
    return kinds.repeat(parameter.promised(value.access, value.packed), value.array, inner, case)
