"""A list of arrays, for a pointer to pointers. Their addresses go up as one more plain array."""

import struct
from typing import Any

import numpy as np

from cudrv._host import address_of
from cudrv._marshal import kinds
from cudrv._marshal.binding import Binding, PointerTable
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.promises import Promise
from cudrv._residency.span import READ, host_span

RANK = 12

_MOST_REPEATED = 32  # a launcher has text for each array


def matches(parameter: KernelParameter, value: object) -> bool:
    if not (parameter.declared.pointer and parameter.element.kind == "pointer" and parameter.element.target):
        return False
    return isinstance(value.array if type(value) is Promise else value, list | tuple)


def _name(parameter: KernelParameter) -> str:
    return f"the list of arrays for {parameter.declared}"


def bind(parameter: KernelParameter, value: Any) -> Binding:
    each = parameter.part("[i]", parameter.element)
    if type(value) is Promise:
        each, value = each.promised(value.access, value.packed), value.array
    bindings = [kinds.bind_part(f"item {index}", each, item) for index, item in enumerate(value)]
    if not bindings:
        return Binding("Q", (0,))
    span = host_span(np.zeros(len(bindings), np.uint64), READ, 8, _name(parameter))
    table = PointerTable(span, tuple(binding.values[0] for binding in bindings))
    return Binding("Q", (table,), tuple(borrowed for binding in bindings for borrowed in binding.borrowed))


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    each = parameter.part("[i]", parameter.element)
    if type(value) not in (list, tuple) or not 0 < len(value) <= _MOST_REPEATED or each.element.kind == "pointer":
        return False
    start = len(case.values)
    if not all(
        kinds.repeat(each, item, local, case) for item, local in zip(value, case.items(arg, value), strict=True)
    ):
        return False
    addresses, case.values[start:] = ", ".join(case.values[start:]), []
    # One table serves all of the parameter's cases, since a launcher copies it before it lets go of the lock.
    table, name = parameter.launcher_cache.setdefault("table", (np.zeros(_MOST_REPEATED, np.uint64), _name(parameter)))
    fill = case.constant(struct.pack_into)
    case.statements.append(f"{fill}('{len(value)}Q', {case.constant(table)}, 0, {addresses})")
    case.values.append(case.plain_pointer(str(address_of(table)), str(8 * len(value)), READ, name))
    return True
