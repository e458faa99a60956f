"""The kinds of argument. Each module here is one, and nothing else need be told of a new one.

A kind has:

- `RANK`: the kinds are asked in this order, lowest first.
- `matches(parameter, value)`: is `value` of this kind?
- `bind(parameter, value)`: its rules. It returns a `Binding`, or raises with a phrase that says what to do.
- `repeat(parameter, value, arg, case)`, which is optional: for a `value` that has just been launched, it adds the
  guards and values with which a launcher can take one like it from the local `arg`. It returns False if it cannot.
  Its caller holds the state's lock.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._signals import reraise_if_signalled, tolerating

T = TypeVar("T")

REFUSALS = (TypeError, ValueError, OverflowError)


@functools.cache
def load() -> list[Any]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return sorted(modules, key=lambda module: module.RANK)


def kind_of(parameter: KernelParameter, value: object, above: int = 0) -> Any:
    """Return the first kind that matches `value`, among those ranked `above`.

    A kind that only adds a rule passes its own rank, and leaves the rest to the kind that this finds.
    """
    for kind in load():
        if kind.matches(parameter, value) and above < kind.RANK:
            return kind
    raise TypeError(f"got {type(value).__name__}")


def bind(parameter: KernelParameter, value: object) -> Binding:
    """Check `value` by the rules of its kind."""
    bind_to: Callable[[KernelParameter, object], Binding] = kind_of(parameter, value).bind
    if parameter.const_but_stored:
        with tolerating(ValueError):  # the array may be read-only, or its elements may overlap
            return bind_to(parameter, value)
        parameter = parameter.as_unwritten
    return bind_to(parameter, value)


def labelled(label: str, step: Callable[..., T], *arguments: object) -> T:
    """Call `step` for one part of an argument, and put the part's `label` before the message of any refusal."""
    try:
        return step(*arguments)
    except REFUSALS as error:
        reraise_if_signalled(error)
        raise next(kind for kind in REFUSALS if isinstance(error, kind))(f"{label}: {error}") from None


def bind_part(label: str, part: KernelParameter, value: object) -> Binding:
    return labelled(label, bind, part, value)


def repeat(parameter: KernelParameter, value: object, arg: str, case: Case) -> bool:
    return repeat_as(kind_of(parameter, value), parameter, value, arg, case)


def repeat_as(kind: Any, parameter: KernelParameter, value: object, arg: str, case: Case) -> bool:
    return hasattr(kind, "repeat") and bool(kind.repeat(parameter, value, arg, case))
