"""A dict, a dataclass or a named tuple, for a struct that is passed by value. Each field is bound like an argument."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cudrv._array.contents import up_to_date
from cudrv._compile.model import CType, Field
from cudrv._marshal import kinds
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._marshal.scalars import to_bytes
from cudrv._messages import suggest

RANK = 80


def _is_dataclass(value: object) -> bool:
    """Only the type is passed, since an `isinstance` inside `dataclasses` would fetch a held array."""
    return dataclasses.is_dataclass(type(value))


def matches(parameter: KernelParameter, value: object) -> bool:
    if parameter.pointer or parameter.element.kind != "struct":
        return False
    return (
        isinstance(value, Mapping) or _is_dataclass(value) or (isinstance(value, tuple) and hasattr(value, "_asdict"))
    )


def _by_name(value: Any) -> Mapping[Any, Any]:
    if _is_dataclass(value):  # `asdict` would copy the arrays
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else dict(zip(value._fields, value, strict=True))


def _check_names(struct: CType, given: Mapping[Any, Any]) -> None:
    if not struct.fields and struct.size > 1:
        raise TypeError(
            "its fields are not known: it is a union, or its code was embedded by an older cudrv or does not build "
            "with -G. Pass a structured NumPy scalar or a ctypes.Structure"
        )
    names = [field.name for field in struct.fields]
    if shared := next((name for name in names if "," in name), None):
        raise TypeError(f"its fields {shared} are bit-fields or a union, which a ctypes.Structure can give. Pass one")
    missing = [name for name in names if name not in given]
    for name in given:
        if name not in names:
            raise TypeError(f"it has no field `{name}`. {suggest(str(name), missing or names)}")
    if missing:
        raise TypeError(f"no value was given for its field {', '.join(f'`{name}`' for name in missing)}")


def _items(value: Any, length: int) -> Any:
    if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.ndim):
        raise TypeError(f"got a {type(value).__name__}. Pass a list of {length}")
    if len(value) != length:
        raise TypeError(f"it takes {length} items, but got {len(value)}")
    return value


def _array_bytes(value: Any, element: CType, shape: tuple[int, ...]) -> bytes:
    if element.kind == "char" and len(shape) == 1 and isinstance(value, str | bytes):
        if len(text := value.encode() if isinstance(value, str) else value) > shape[0]:
            raise TypeError(f"it holds {shape[0]} bytes, but got {len(text)}")
        return text.ljust(shape[0], b"\0")
    if not shape:
        return to_bytes(value, element)
    return b"".join(_array_bytes(item, element, shape[1:]) for item in _items(value, shape[0]))


def _holds_numbers(field: Field) -> bool:
    return bool(field.shape) and field.type.kind not in ("struct", "pointer")


def _elements(field: Field) -> list[Field]:
    """Split a field that is an array into a field for each index of its first axis."""
    name, offset, element, (length, *rest) = field
    step = element.size * math.prod(rest)
    return [Field(f"{name}[{index}]", offset + index * step, element, tuple(rest)) for index in range(length)]


def _part(parameter: KernelParameter, field: Field) -> KernelParameter:
    return parameter.part(f".{field.name}", field.type, field.offset)


def _bind_field(parameter: KernelParameter, field: Field, value: object) -> list[tuple[Field, Binding]]:
    label = f"field `{field.name}`"
    if not field.shape:
        return [(field, kinds.bind_part(label, _part(parameter, field), value))]
    if _holds_numbers(field):
        numbers = value if isinstance(value, str | bytes) else kinds.labelled(label, up_to_date, value)
        data = kinds.labelled(label, _array_bytes, numbers, field.type, field.shape)
        return [(field, Binding(f"{len(data)}s", (data,)))]
    items = zip(_elements(field), kinds.labelled(label, _items, value, field.shape[0]), strict=True)
    return [bound for element, item in items for bound in _bind_field(parameter, element, item)]


def bind(parameter: KernelParameter, value: object) -> Binding:
    _check_names(parameter.element, given := _by_name(value))
    layout, end = "", 0
    bound = [each for field in _in_order(parameter) for each in _bind_field(parameter, field, given[field.name])]
    for field, binding in bound:
        layout += f"{field.offset - end}x{binding.layout}"
        end = field.offset + field.type.size * math.prod(field.shape)
    return Binding(
        f"{layout}{parameter.size - end}x",
        tuple(each for _, binding in bound for each in binding.values),
        tuple(each for _, binding in bound for each in binding.borrowed),
    )


def _in_order(parameter: KernelParameter) -> list[Field]:
    return sorted(parameter.element.fields, key=lambda field: field.offset)


def _listed_bytes(value: Any, element: CType, shape: tuple[int, ...]) -> bytes:
    """Do as `_array_bytes`, but refuse an array. A launcher holds the lock, and so could not fetch one."""
    if isinstance(value, str | bytes) or not shape:
        return _array_bytes(value, element, shape)
    if not isinstance(value, list | tuple):
        raise TypeError
    return b"".join(_listed_bytes(item, element, shape[1:]) for item in _items(value, shape[0]))


def _repeat_field(parameter: KernelParameter, field: Field, value: Any, local: str, case: Case) -> bool:
    if not field.shape:
        return kinds.repeat(_part(parameter, field), value, local, case)
    if not isinstance(value, list | tuple | str | bytes):
        return False
    if _holds_numbers(field):
        case.has_type(local, type(value))
        case.values.append(f"{case.constant(_listed_bytes)}({local}, {case.constant(field.type)}, {field.shape})")
        return True
    items = zip(_elements(field), value, case.items(local, value), strict=True)
    return all(_repeat_field(parameter, *each, case) for each in items)


def repeat(parameter: KernelParameter, value: Any, arg: str, case: Case) -> bool:
    if isinstance(value, Mapping) and type(value) is not dict:
        return False
    given = _by_name(value)
    case.has_type(arg, type(value))
    if type(value) is dict:
        case.type_tests.append(f"len({arg}) == {len(given)}")
    for field in _in_order(parameter):
        local, name = case.local(), case.constant(field.name)
        found = f"{arg}.get({name}, {arg})" if type(value) is dict else f"getattr({arg}, {name}, {arg})"
        case.type_tests.append(f"({local} := {found}) is not {arg}")
        if not _repeat_field(parameter, field, given[field.name], local, case):
            return False
    return True
