"""Writes the Python module that embeds a program, and tells whether one is up to date.

The text depends only on the inputs and the compiler: no time, and no path above the source's directory.
Whatever the user wrote enters it as a checked identifier, a string literal or packed data.
"""

import ast
import hashlib
import json
import keyword
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cudrv._compile import arch as arches
from cudrv._compile import builds, compilers, cuda, declarations, embedded, pipeline
from cudrv._compile.arch import Arch
from cudrv._compile.request import AUTOMATIC, Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled, tolerating

_TEMPLATE = '''\
"""CUDA kernels, built ahead of time by `cudrv embed`. Do not edit: generate it again."""

# ruff: noqa
# fmt: off
from cudrv.embed import _load

__all__ = {exported}

module = _load({version}, {{
    "names": {names},
    "inputs": {inputs},
    "cuda": {cuda},
    "code": {{
{code}
    }},
    "source": {source},
}})

{kernels}
'''


def attributes(kernels: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """The C++ name for each attribute of the module."""
    if isinstance(kernels, str):
        raise TypeError(f"kernels must be a list of names or a dict. Write [{kernels!r}].")
    pairs = list(kernels.items()) if isinstance(kernels, Mapping) else [_split(each) for each in kernels]
    found: dict[str, str] = {}
    for attribute, name in pairs:
        usable = isinstance(attribute, str) and re.fullmatch(r"(?!__)[A-Za-z_]\w*", attribute, re.ASCII)
        if not usable or keyword.iskeyword(attribute) or attribute in ("module", "_load"):
            raise ValueError(
                f"{attribute!r} cannot be a kernel's name in the Python module. Choose one: 'my_name={name}'."
            )
        if found.setdefault(attribute, name) != name:
            raise ValueError(
                f"Both {found[attribute]} and {name} would be called {attribute}. Name one: 'my_name={name}'."
            )
    return found


def _split(kernel: str) -> tuple[str, str]:
    if not isinstance(kernel, str):
        raise TypeError(f"kernels must be strings, but one is {kernel!r}.")
    if match := re.fullmatch(r"([^<(=]*)=(.*)", kernel, re.DOTALL):
        return match[1].strip(), match[2].strip()
    return declarations.base_name(kernel), kernel.strip()


def architectures(given: Iterable[str], request: Request) -> list[Arch]:
    if isinstance(given, str):
        given = [given]
    found = sorted(set(map(arches.parse, given)))
    if not found:
        raise ValueError("There is no architecture to build for. Give one, such as 'sm_90'.")
    if pipeline.split_arch(request.options)[1]:
        raise ValueError("Give architectures with --arch (arch= in Python), not among the compiler's options.")
    return found


def _source_directory(request: Request) -> str:
    return os.path.realpath(os.path.dirname(request.path) if request.path else os.getcwd())


def _portable(request: Request) -> Request:
    """The request with its paths relative to the source, so that it is the same in every checkout."""
    home = _source_directory(request)

    def relative(path: str) -> str:
        return path and os.path.relpath(path, home)

    forced = {spelt: f'"{relative(to)}"' for _, spelt, to in request.links if spelt in request.preincludes}
    return request._replace(
        path=request.path and os.path.basename(request.path),
        include_dirs=(),
        headers=tuple((relative(path), text) for path, text in request.headers),
        certain=True,
        links=tuple((relative(at), forced.get(spelt, spelt), relative(to)) for at, spelt, to in request.links),
        preincludes=tuple(forced.get(spelt, spelt) for spelt in request.preincludes),
        nonce="",
        linked=tuple(
            _portable(each) if isinstance(each, Request) else each._replace(label=os.path.basename(each.label))
            for each in request.linked
        ),
    )


def _to_build(request: Request) -> Request:
    """Make the request portable, but keep an uncertain one's include directories, by their relative names."""
    if request.linked:
        pairs = zip(request.linked, _portable(request).linked, strict=True)
        linked = tuple(_to_build(each) if isinstance(each, Request) else portable for each, portable in pairs)
        return _to_build(request._replace(linked=()))._replace(linked=linked)
    if request.certain:
        return _portable(request)
    home = _source_directory(request)
    directories = tuple(os.path.relpath(os.path.realpath(directory), home) for directory in request.include_dirs)
    return _portable(request)._replace(include_dirs=directories, certain=False, nonce=request.nonce, home=home)


def _digest(request: Request, archs: list[Arch], with_source: bool) -> str:
    """Hash all that goes into a module, for `cudrv embed --check`."""
    if request.compiler == AUTOMATIC:  # a module that NVRTC built is the same, whether or not it was named
        request = request._replace(compiler="nvrtc")
    inputs = [list(embedded.request_fields(_portable(request)).values()), list(map(str, archs)), with_source]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _build_code(request: Request, archs: list[Arch]) -> tuple[dict[str, str], tuple[int, int]]:
    """Return the packed binary for each architecture, and the version of the newest compiler that made one."""
    newest = Arch(archs[-1].number, virtual=True)
    started = {arch: builds.start(request, cuda.CudaTarget(str(arch))) for arch in [*archs, newest]}
    code, versions = {}, []
    for arch, build in started.items():
        try:
            binary = build.wait()
        except CompileError as error:
            reraise_if_signalled(error)
            # Code that needs one device's own instructions has no form for newer devices, nor has machine code.
            if arch not in archs and (archs[-1].suffix or request.needs_linker):
                continue
            raise
        # A target falls back on older PTX, which is right for a device in hand but not for a typing error.
        compiler = compilers.for_request(request._replace(compiler=binary.compiler))
        versions.append(compiler.version())
        supported = compiler.architectures()
        if arch.number not in supported:
            known = ", ".join(str(Arch(number, virtual=arch.virtual)) for number in supported)
            raise CompileError(f"{binary.compiler} cannot build for {arch}. It knows {known}.")
        code[str(arch)] = embedded.pack_binary(binary)
    return code, max(versions)


def _literal(packed: str | None) -> str:
    if packed is None:
        return "None"
    packed = "".join(packed.split())
    return '"""\n' + "\n".join(packed[start : start + 100] for start in range(0, len(packed), 100)) + '"""'


def _render(data: dict[str, Any], kernels: dict[str, str]) -> str:
    return _TEMPLATE.format(
        exported=ascii([*kernels, "module"]),
        version=embedded.FORMAT,
        names=ascii(list(dict.fromkeys(kernels.values()))),
        inputs=ascii(data["inputs"]),
        cuda=ascii(data["cuda"]),
        code="\n".join(f"        {arch!a}: {_literal(packed)}," for arch, packed in data["code"].items()),
        source=_literal(data["source"]),
        kernels="\n".join(f"{attribute} = module[{name!a}]" for attribute, name in kernels.items()),
    )


def module_text(request: Request, kernels: dict[str, str], archs: list[Arch], with_source: bool) -> str:
    code, version = _build_code(_to_build(request), archs)
    data = {
        "inputs": _digest(request, archs, with_source),
        "code": code,
        "cuda": list(version),
        "source": embedded.pack_request(_portable(request)) if with_source else None,
    }
    return _render(data, kernels)


def is_current(text: str, request: Request, kernels: dict[str, str], archs: list[Arch], with_source: bool) -> bool:
    """Whether `text` was generated from these inputs and is intact. It is parsed, never run."""
    if not builds.repeatable(request, cuda.CudaTarget(str(archs[0]))):  # only a build can tell what it includes
        return text == module_text(request, kernels, archs, with_source)
    with tolerating(SyntaxError, ValueError, LookupError, TypeError, AttributeError, CompileError):
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
        data = ast.literal_eval(calls[0].args[1])
        for packed in filter(None, [*data["code"].values(), data["source"]]):
            embedded.unpack(packed)
        return data["inputs"] == _digest(request, archs, with_source) and text == _render(data, kernels)
    return False
