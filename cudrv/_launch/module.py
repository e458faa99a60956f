"""Module, and the two functions that define kernels."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cudrv import _config
from cudrv._compile.program import Program, from_source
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

    def set(self, symbol: str, array: object) -> None:
        """Write a whole variable, for the launches that follow. The value goes with the module when it is pickled."""
        self._code.set(get_runtime(), symbol, array)


def module(
    source: str | os.PathLike[str],
    names: Iterable[str],
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
) -> Module:
    """Several kernels from one source. See `kernel`."""
    return Module(from_source(source, names, options, include_dirs, compiler))


def kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
) -> Kernel:
    """The kernel with the C++ name `name`, from text or a Path. It builds in the background."""
    if not isinstance(name, str):
        raise TypeError(f"name must be one kernel's name, not a {type(name).__name__}. For several, use cudrv.module.")
    return module(source, [name], options=options, include_dirs=include_dirs, compiler=compiler)[name]
