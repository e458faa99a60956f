"""None, for a null pointer."""

from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter

RANK = 30


def matches(parameter: KernelParameter, value: object) -> bool:
    return value is None and parameter.pointer


def bind(parameter: KernelParameter, value: None) -> Binding:
    return Binding("Q", (0,))


def repeat(parameter: KernelParameter, value: None, arg: str, case: Case) -> bool:
    case.type_tests.append(f"{arg} is None")
    case.values.append("0")
    return True
