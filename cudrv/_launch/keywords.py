"""Functions whose parameters have a kernel's names, so that Python itself matches keywords, at no cost to other calls.

They are compiled with the parameters `a0`, `a1` and so on, and then renamed. So a user's name never enters their text.
"""

import functools
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from cudrv import _trace

MISSING = object()  # the default of every parameter, which no guard accepts


def arguments(count: int) -> str:
    """Return the text of `count` parameters, each followed by a comma."""
    return "".join(f"a{index}, " for index in range(count))


def code_of(source: str) -> CodeType:
    """Compile the source of one function, and return that function's code."""
    module = compile(source, f"{_trace.PACKAGE}<launcher>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


def renamed(code: CodeType, names: Sequence[str | None]) -> CodeType:
    """Copy the code of a function that takes a target and then a kernel's arguments, giving those their `names`."""
    keywords = (name or f"<{position}>" for position, name in enumerate(names))
    return code.replace(co_varnames=(code.co_varnames[0], *keywords, *code.co_varnames[len(names) + 1 :]))


@functools.cache
def _forwarding(count: int) -> CodeType:
    return code_of(f"def launch(target, /, {arguments(count)}*extra): target.call(({arguments(count)}*extra,))")


def forwarder(kernel: str, names: Sequence[str | None], namespace: dict[str, Any]) -> FunctionType:
    """Make a function that hands its arguments, in order, to its target's `call`."""
    namespace["__builtins__"] = __builtins__  # tools that read bytecode expect it
    function = FunctionType(renamed(_forwarding(len(names)), names), namespace, kernel, (MISSING,) * len(names))
    function.__qualname__ = kernel
    return function


def check_count(kernel: str, parameters: Sequence[object], args: Sequence[object]) -> None:
    missing = [str(parameter) for parameter, arg in zip(parameters, args, strict=False) if arg is MISSING]
    if missing or len(args) != len(parameters):
        lacking = f" Missing: {', '.join(missing)}." * bool(missing)
        raise TypeError(
            f"{kernel}({', '.join(map(str, parameters))}) takes {len(parameters)} argument(s), but got "
            f"{len(args) - len(missing)}.{lacking}"
        )
