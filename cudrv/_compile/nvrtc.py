"""NVRTC, through `cuda.bindings`. Nothing is loaded until a build needs it."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cudrv._compile import probe, process, staging, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Output, Request
from cudrv._errors import CompileError

NAME = "NVRTC"

_library: toolkit.Library | None = None
_bindings: Any = None


def available() -> bool:
    """Whether NVRTC is installed, without loading it."""
    return (_library or toolkit.find_nvrtc()) is not None


def library() -> toolkit.Library:
    """The library that builds will use. It is loaded only if it cannot be found otherwise."""
    global _library
    if _library is None:
        found = toolkit.find_nvrtc()
        if found is None:
            _load()
        _library = _library or found
    assert _library is not None
    return _library


def identity() -> str:
    found = library()
    return " ".join([toolkit.stamp(found.path), *toolkit.header_stamps(toolkit.header_directories(found))])


def _load() -> Any:
    global _bindings, _library
    with process.undisturbed():
        if _bindings is not None:
            return _bindings
        try:
            # cuda.pathfinder prefers a library that is loaded already, so this steers it to ours.
            if found := _library or toolkit.find_nvrtc():
                with suppress(OSError):
                    ctypes.CDLL(found.path)
            from cuda.bindings import nvrtc
            from cuda.pathfinder import load_nvidia_dynamic_lib

            path = load_nvidia_dynamic_lib("nvrtc").abs_path
            nvrtc.nvrtcVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise CompileError(f"NVRTC was not found. Get it with: {toolkit.INSTALL}.", str(error)) from None
        # Another package may have loaded its own NVRTC first, and then that is the one that compiles.
        _library = toolkit.library_at(path)
        _bindings = nvrtc
        return nvrtc


def _check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise CompileError(f"NVRTC failed with {status.name}.")
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    major, minor = _check(_load().nvrtcVersion())
    return major, minor


def architectures() -> Sequence[int]:
    return list(_check(_load().nvrtcGetSupportedArchs()))


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytes(_check(getattr(_bindings, f"nvrtcGet{what}Size")(program)))
    if len(buffer) > 1:
        _check(getattr(_bindings, f"nvrtcGet{what}")(program, buffer))
    return buffer


def translate(request: Request, after: str, arch: Arch) -> Output:
    api = _load()
    with process.undisturbed():
        from cudrv._compile import shims

    unit = staging.unit(request, after=after)
    headers = shims.HEADERS | unit.headers
    options = [f"-arch={arch}", "--no-source-include", *request.options, *unit.options]
    options += [f"-I{directory}" for directory in toolkit.header_directories(library())]
    if version() >= (12, 9):
        # NVRTC's own cache would call cuInit, after which a process cannot fork.
        options += ["--no-cache"]
        if not any("frandom-seed" in option for option in options):
            options += ["--frandom-seed=1"]
    texts = [text.encode(errors="replace") for text in (unit.source, *headers.values())]
    names = [name.encode() for name in headers]
    expressions = [probe.address(name).encode() for name in request.names]
    program = _check(api.nvrtcCreateProgram(texts[0], staging.SOURCE.encode(), len(names), texts[1:], names))
    try:
        for expression in expressions:
            _check(api.nvrtcAddNameExpression(program, expression))
        (status,) = api.nvrtcCompileProgram(program, len(options), [os.fsencode(word) for word in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Output(log or f"error: {status.name}")
        ptx = _fetch(program, "PTX")
        image = ptx if arch.virtual else _fetch(program, "CUBIN")
        if len(image) <= 1 or len(ptx) <= 1:
            return Output(
                "error: the options leave no code to load. Remove those for linking, such as -dlto."
            )
        symbols = tuple(_check(api.nvrtcGetLoweredName(program, each)).decode() for each in expressions)
        return Output(log, image, ptx.decode(errors="replace"), symbols)
    finally:
        api.nvrtcDestroyProgram(program)
