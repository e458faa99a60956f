"""NVRTC as a compiler: what to tell it, and how to know it without loading it."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudrv._compile import probe, process, staging, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Output, Request
from cudrv._errors import CompileError

NAME = "NVRTC"

# NVRTC looks for a quoted include beside its includer, which for a bare name is the working directory.
_NOWHERE = "/dev/null/"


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
    found = toolkit.find_nvrtc()
    if found not in _facts:
        reply = _ask(found, None)
        if isinstance(reply, str):
            problem = f"at {found.path} could not be loaded ({reply})" if found else "was not found"
            raise CompileError(f"NVRTC {problem}. Get it with: {toolkit.INSTALL}.", reply)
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
    """Habits from nvcc: NVRTC optimises without being asked, and wants `=` before an option's value."""
    return [re.sub(r"^(-[\w-]+)\s+", r"\1=", option) for option in options if option not in ("-O2", "-O3")]


def translate(request: Request, after: str, arch: Arch) -> Output:
    with process.undisturbed():
        from cudrv._compile import nvrtc_pool, shims

    found = library()
    given, macros = staging.macros(request.options)
    home = "" if nvrtc_pool.has_children() else request.home  # only a child can change its directory
    unit = staging.unit(request, probe.DECLARATIONS + macros, after, directory=_NOWHERE, home=home)
    options = [f"-arch={arch}", *_as_nvrtc_spells(given), *unit.options]
    options += [f"-I{directory}" for directory in toolkit.header_directories(found)]
    if version() >= (12, 9):
        options += ["--no-cache"]  # NVRTC's own cache would start the driver
        if not any("frandom-seed" in option for option in options):
            options += ["--frandom-seed=1"]
    unit = unit._replace(headers=shims.HEADERS | unit.headers, options=tuple(options))
    output = _run(found, request, unit, arch)
    if not output.image and (remedies := shims.remedies(output.log)):
        second = _run(found, request, unit._replace(options=(*options, *remedies)), arch)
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
    image = ptx if arch.virtual else cubin
    if not (ptx and image):
        unloadable = "error: the options leave no code to load. Remove those for linking, such as -dlto."
        return Output(unloadable if symbols else log.decode(errors="replace"))
    return Output(log.decode(errors="replace"), image, ptx.decode(errors="replace"), tuple(map(bytes.decode, symbols)))
