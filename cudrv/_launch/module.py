"""Module, and the two functions that define kernels."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cudrv._compile.inputs import request_for
from cudrv._compile.program import Program, SourceProgram
from cudrv._launch.boot import get_runtime
from cudrv._launch.code import Code
from cudrv._launch.kernel import Kernel
from cudrv._messages import suggest

if TYPE_CHECKING:
    from cudrv._host import Array


class Module:
    """Kernels that share one set of `__device__` and `__constant__` variables. `cudrv.module` makes one."""

    __module__ = "cudrv"

    def __init__(self, _program: Program) -> None:
        self._code = Code(_program)  # stored pickles hold these two attributes, by name
        self._kernels = {name: Kernel(self._code, name) for name in _program.names}

    def __repr__(self) -> str:
        return f"<Module of {', '.join(self._kernels)}>"

    def __getitem__(self, name: str) -> Kernel:
        """Return the kernel `name`, which is one of the names that the module was made with."""
        if name not in self._kernels:
            raise KeyError(f"{name!r} is not among this module's names. {suggest(str(name), self._kernels)}")
        return self._kernels[name]

    def get(self, symbol: str) -> "Array":
        """Return a NumPy copy of the variable whose C++ name is `symbol`, as the launches so far leave it."""
        return self._code.variables_in(get_runtime()).get(symbol)

    def set(self, symbol: str, array: object, *, offset: int | None = None) -> None:
        """Write `array` to the variable whose C++ name is `symbol`, for the launches that follow.

        Its type and size are checked. With an `offset`, which counts the variable's elements in C order, only as many
        are written as `array` has. The value goes with the module when it is pickled.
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
    """Define several kernels from one source, which share its variables. Returns a `Module`.

        m = cudrv.module(Path("filters.cu"), ["blur", "sharpen"])
        m.set("weights", weights)
        m["blur"][grid, block](image, out)

    `names` are the kernels' C++ names. `source`, `options`, `include_dirs`, `compiler`, `link` and `declaration` are as
    for `cudrv.kernel`.
    """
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
    """Define a kernel from CUDA C++. Returns a `Kernel`, which builds in the background and is cached on disk.

        twice = cudrv.kernel("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }")
        twice[1, 4](a)

    Args:
        source: The text, or the `Path` of a source, a cubin, a fatbin or PTX. Files are read now.
        name: The kernel's C++ name, such as "ns::k<float, 4>". A source with one kernel needs none. Template arguments
            that it leaves out are deduced at each call.
        options: The compiler's options, such as ["-DN=4", "--use_fast_math"].
        include_dirs: Where to look for headers.
        compiler: "nvrtc" or "nvcc". By default NVRTC, and then nvcc for a source that only it can build.
        link: Other sources, PTX, objects or static libraries to link with.
        declaration: For a cubin, a fatbin or PTX, the kernel's C++ declaration, against which calls are checked.

    A mistake in the source raises `CompileError` at the kernel's first use, or from `Kernel.compile`.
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
