"""Builds kernels ahead of time into a Python module, which then needs no compiler."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cudrv._compile import embedded, inputs
from cudrv._signals import tolerating

if TYPE_CHECKING:
    from cudrv._launch.module import Module

__all__ = ["write"]


def write(
    source: str | os.PathLike[str],
    kernels: Iterable[str] | Mapping[str, str],
    output: str | os.PathLike[str],
    *,
    arch: Iterable[str],
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str | None = None,
    link: Iterable[str | os.PathLike[str]] = (),
    include_source: bool = True,
    check: bool = False,
) -> bool:
    """Build kernels into a Python module, whose attributes they are. It needs no GPU, and the module no compiler.

        cudrv.embed.write(Path("blur.cu"), ["blur"], "blur_kernels.py", arch=["sm_80", "sm_90"])

    Args:
        source: CUDA C++ text, or a `Path`.
        kernels: C++ names, each of which may be written "python_name=c++ name", or a dict from the one to the other.
        output: The file to write.
        arch: The architectures that get a cubin. The module also has PTX, for newer devices and the simulator.
        options, include_dirs, compiler, link: As for `cudrv.kernel`.
        include_source: Whether to embed the source too, which the simulator needs only for code that has no PTX.
        check: Write nothing, and only say whether `output` is up to date.

    Returns:
        Whether `output` was up to date already.

    Raises:
        CompileError: The source does not build.
    """
    from cudrv._compile import generate

    attributes = generate.attributes(kernels)
    request = inputs.request_for(source, attributes.values(), options, include_dirs, compiler, link)
    archs = generate.architectures(arch, request)
    path = os.path.realpath(os.path.expanduser(output))
    files = [each.label for each in (request, *request.linked)]
    files += [header for each in request.sources for header, _ in each.headers]
    if path in map(os.path.realpath, files):
        raise ValueError(f"The output {output} is one of the inputs. Give another path, such as kernels.py.")
    old = None
    with tolerating(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as file:
        old = file.read()
    if check:
        return old is not None and generate.is_current(old, request, attributes, archs, include_source)
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(f"Cannot write {output}: there is no directory {os.path.dirname(path)}.")
    if include_source and not request.certain:
        warnings.warn(
            f"{request.label} reaches headers that only the preprocessor can find (as with #include MACRO). "
            "They are not embedded, so the simulator cannot build the module from its source.",
            RuntimeWarning,
            stacklevel=2,
        )
    new = generate.module_text(request, attributes, archs, include_source)
    if new != old:
        _replace(path, new)
    return new == old


def _replace(path: str, text: str) -> None:
    """Nobody can import half of the file."""
    partial = f"{path}.{os.urandom(4).hex()}.partial"
    try:
        with open(partial, "x", encoding="ascii") as file:
            file.write(text)
        os.replace(partial, path)
    finally:
        with tolerating(FileNotFoundError):
            os.unlink(partial)


def _load(version: int, data: dict[str, Any]) -> "Module":
    """Every generated module calls this, so its name and arguments are fixed."""
    from cudrv._launch.module import Module

    return Module(embedded.load(version, data))
