"""NVRTC as a compiler: what to tell it, and how to know it without loading it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cudrv._compile import probe, process, staging, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Output
from cudrv._compile.request import Request
from cudrv._errors import CompileError

NAME = "NVRTC"

# NVRTC looks for a quoted include beside its includer, which for a bare name is the working directory.
_NOWHERE = "/dev/null/"
# A libcu++ that has this file includes its own parts by names such as "limits". NVRTC prefers a header in memory
# to the file beside the includer, so with such a libcu++ our stand-ins of the same names must be files too.
_OLD_LIBCUXX = "cuda/std/detail/libcxx/include/limits"


class _Facts(NamedTuple):
    path: str
    version: tuple[int, int]
    architectures: list[int]


_facts: dict[toolkit.Library | None, _Facts] = {}


def available() -> bool:
    """Whether NVRTC is installed, without loading it."""
    return toolkit.find_nvrtc() is not None


def _ask(found: toolkit.Library | None, job: tuple[Any, ...] | None, directory: str = "") -> Any:
    with process.undisturbed():
        from cudrv._compile import nvrtc_pool

    return nvrtc_pool.ask(found.files if found else [], job, directory)


def _loaded() -> _Facts:
    """Load NVRTC once, in a child, and return its path, version and architectures."""
    found = toolkit.find_nvrtc()
    if found not in _facts:
        reply = _ask(found, None)
        if isinstance(reply, str):
            problem = f"at {found.path} could not be loaded ({reply})" if found else "was not found"
            raise CompileError(f"NVRTC {problem}. {toolkit.GET_NVRTC}", reply)
        _facts[found] = _Facts(*reply)
    return _facts[found]


def library() -> toolkit.Library:
    """The library that builds use. Where it is in none of the usual places, `cuda.pathfinder` is asked."""
    return toolkit.find_nvrtc() or toolkit.library_at(_loaded().path)


def identity() -> str:
    found = library()
    return " ".join([toolkit.stamp(found.path), *toolkit.header_stamps(toolkit.header_directories(found))])


def version() -> tuple[int, int]:
    return _loaded().version


def architectures() -> Sequence[int]:
    return _loaded().architectures


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _as_nvrtc_spells(options: list[str]) -> list[str]:
    """Respell options that were written for nvcc. NVRTC needs no -O2 or -O3, and wants `=` before a value."""
    return [re.sub(r"^(-[\w-]+)\s+", r"\1=", option) for option in options if option not in ("-O2", "-O3")]


@contextmanager
def _with_shims(unit: staging.Unit, directories: list[str]) -> Iterator[staging.Unit]:
    """Adds CUDA's include directories and our stand-ins for the standard headers."""
    from cudrv._compile import shims

    cudas = [f"-I{directory}" for directory in directories]
    if not any(os.path.exists(os.path.join(directory, _OLD_LIBCUXX)) for directory in directories):
        yield unit._replace(headers=shims.HEADERS | unit.headers, options=(*unit.options, *cudas))
        return
    with process.private_directory() as directory:
        for name, text in shims.HEADERS.items():
            with open(os.path.join(directory, name), "w", encoding="ascii") as file:
                file.write(text)
        yield unit._replace(options=(*unit.options, f"-I{directory}", *cudas))


def translate(request: Request, after: str, arch: Arch) -> Output:
    """Compile the request. If it fails for names that need an include, add those headers and try again.

    They are added only after a failure, so they cannot spoil a source that builds.
    """
    with process.undisturbed():
        from cudrv._compile import implicit

    added: list[str] = []
    output = _translate(request, "", after, arch)
    while not output.image and (more := [h for h in implicit.headers_for(request, output.log) if h not in added]):
        added += more
        again = _translate(request, "".join(f"#include <{header}>\n" for header in added), after, arch)
        if not again.image and implicit.clashes(again.log):
            break
        output = again
    return output


def _translate(request: Request, includes: str, after: str, arch: Arch) -> Output:
    with process.undisturbed():
        from cudrv._compile import nvrtc_pool, shims

    found = library()
    given, macros = staging.macros(request.options)
    home = "" if nvrtc_pool.has_children() else request.home  # only a child can change its directory
    unit = staging.unit(request, probe.DECLARATIONS + includes + macros, after, directory=_NOWHERE, home=home)
    options = [f"-arch={arch}", *_as_nvrtc_spells(given), *unit.options]
    if version() >= (12, 9):
        options += ["--no-cache"]  # NVRTC's own cache would start the driver
        if not any("frandom-seed" in option for option in options):
            options += ["--frandom-seed=1"]
    with _with_shims(unit._replace(options=tuple(options)), toolkit.header_directories(found)) as unit:
        output = _run(found, request, unit, arch)
        if not output.image and (remedies := shims.remedies(output.log)):
            second = _run(found, request, unit._replace(options=(*unit.options, *remedies)), arch)
            # An old libcu++ may lack a name that the other form needs.
            if second.image or "cudrv_std.h(" not in second.log:
                return second
    return output


def _run(found: toolkit.Library, request: Request, unit: staging.Unit, arch: Arch) -> Output:
    job = (
        _encode(_NOWHERE + staging.SOURCE),
        _encode(unit.source),
        {_encode(name): _encode(text) for name, text in unit.headers.items()},
        [os.fsencode(option) for option in unit.options],
        [_encode(probe.address(name)) for name in request.names],
    )
    reply = _ask(found, job, request.home)
    if isinstance(reply, str):
        raise CompileError(f"NVRTC failed on {request.label}: {reply}")
    log, ptx, cubin, symbols = reply
    # NVRTC 12.4 numbers these comments on from its previous compile, so equal sources would give different bytes.
    ptx = re.sub(rb"// callseq \d+", b"// callseq", ptx)
    image = ptx if arch.virtual else cubin
    if not (ptx and image):
        unloadable = "error: the options leave no code to load. Remove those for linking, such as -dlto."
        return Output(unloadable if symbols else log.decode(errors="replace"))
    return Output(log.decode(errors="replace"), image, ptx.decode(errors="replace"), tuple(map(bytes.decode, symbols)))
