"""Module, and the two functions that define kernels."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cudrv import _config
from cudrv._compile.inputs import request_for
from cudrv._compile.program import Program, SourceProgram
from cudrv._launch.boot import get_runtime
from cudrv._launch.code import Code
from cudrv._launch.kernel import Kernel

if TYPE_CHECKING:
    from cudrv._host import Array


class Module:
    """Kernels that share one set of `__device__` and `__constant__` variables."""

    __module__ = "cudrv"

    def __init__(self, _program: Program) -> None:
        self._code = Code(_program)  # stored pickles hold these two attributes, by name
        self._kernels = {name: Kernel(self._code, name) for name in _program.names}

    def __repr__(self) -> str:
        return f"<Module of {', '.join(self._kernels)}>"

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(f"{name!r} is not among this module's names. {_config.suggest(str(name), self._kernels)}")
        return self._kernels[name]

    def get(self, symbol: str) -> "Array":
        """A copy of a variable, as the launches so far leave it."""
        return self._code.variables_in(get_runtime()).get(symbol)

    def set(self, symbol: str, array: object, *, offset: int | None = None) -> None:
        """Write a variable, for the launches that follow. The value goes with the module when it is pickled.

        With an `offset`, which counts its elements in C order, only as many are written as `array` has.
        """
        self._code.set(get_runtime(), symbol, array, offset)


def module(
    source: str | os.PathLike[str],
    names: Iterable[str],
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str | None = None,
    link: Iterable[str | os.PathLike[str]] = (),
    declaration: str | os.PathLike[str] | None = None,
) -> Module:
    """Several kernels from one source. See `kernel`."""
    return Module(SourceProgram(request_for(source, names, options, include_dirs, compiler, link, declaration)))


def kernel(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str | None = None,
    link: Iterable[str | os.PathLike[str]] = (),
    declaration: str | os.PathLike[str] | None = None,
) -> Kernel:
    """The kernel with the C++ name `name`, from text or a Path. It builds in the background.

    A source with one kernel needs no name. Template arguments that the name leaves out are deduced at each call.
    `link` holds other sources, and compiled code. A cubin, a fatbin or PTX as the source needs a C++ `declaration`.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"name must be one kernel's name, not a {type(name).__name__}. For several, use cudrv.module.")
    names = ["unnamed" if name is None else name]
    request = request_for(source, names, options, include_dirs, compiler, link, declaration)
    if name is None:
        from cudrv._compile.declarations import only_kernel

        request = request._replace(names=(name := only_kernel(request),))
    if any("template" in text for _, text in [("", request.source), *request.headers]):
        from cudrv._compile.deduction import for_name

        if (deduction := for_name(request, name)) is not None:
            from cudrv._launch.template import Template

            return Template(request, deduction)
    return Module(SourceProgram(request))[name]
