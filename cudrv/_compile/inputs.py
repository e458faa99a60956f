"""Reads the files of compiled code that a kernel is made from, and the other sources that it is linked with."""

import os
import re
from collections.abc import Iterable

from cudrv._compile.program import from_source
from cudrv._compile.request import CodeFile, Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

Source = str | os.PathLike[str]

_SUFFIXES = (".cubin", ".fatbin", ".ptx", ".o", ".a")


def _is_code(source: object) -> bool:
    if isinstance(source, os.PathLike):
        return os.fsdecode(source).lower().endswith(_SUFFIXES)
    return isinstance(source, str) and ".version" in source and bool(re.match(r"(\s|//.*+)*+\.version\s", source))


def _refuse_path_as_text(source: object) -> None:
    if isinstance(source, str) and not re.search(r"[\n;{#]", source) and source.lower().endswith(_SUFFIXES):
        raise ValueError(f"A str is taken as code, but this looks like a path. Pass Path({source!r}).")


def _code_file(source: Source, label: str) -> CodeFile:
    import binascii

    if isinstance(source, str):
        data = source.encode(errors="replace")
    else:
        label = os.path.abspath(os.path.expanduser(os.fsdecode(source)))
        try:
            with open(label, "rb") as file:
                data = file.read()
        except OSError as error:
            reraise_if_signalled(error)
            raise type(error)(error.errno, f"Cannot read the compiled code: {error.strerror}", label) from None
    return CodeFile(label, binascii.b2a_base64(data, newline=False).decode())


def request_for(
    source: Source,
    names: Iterable[str],
    options: Iterable[str],
    include_dirs: Iterable[Source],
    compiler: str | None,
    link: Iterable[Source] = (),
    declaration: Source | None = None,
) -> Request:
    """Reads every file now. Later edits do not reach the request."""
    if isinstance(link, str | bytes | os.PathLike) or not isinstance(link, Iterable):
        raise TypeError(f"link must be a list, not a {type(link).__name__}. Write link=[...].")
    link = tuple(link)
    for each in (source, *link):
        _refuse_path_as_text(each)
    if declaration is not None or _is_code(source):
        if not (isinstance(source, os.PathLike) or _is_code(source)):
            raise TypeError("declaration= goes with compiled code: the Path of a cubin, a fatbin or PTX, or PTX text.")
        code = _code_file(source, "<PTX>")
        if declaration is None:
            raise CompileError(
                f"{code.label} is compiled code, which does not tell its parameters' types. Give them, as in "
                "declaration='extern \"C\" __global__ void k(float* a, int n);'."
            )
        if link:
            raise TypeError("To link compiled code, pass its declaration as the source, and the file in link=[...].")
        request = from_source(declaration, names, options, include_dirs, compiler).request
        return request._replace(prebuilt=code, path=request.path or "<declaration>")
    if not link:
        return from_source(source, names, options, include_dirs, compiler).request
    # Each source reads these, so an iterator must not be used up by the first.
    options, include_dirs = (list(each) if hasattr(each, "__next__") else each for each in (options, include_dirs))  # type: ignore[assignment]
    request = from_source(source, names, options, include_dirs, compiler).request

    def linked(index: int, each: Source) -> Request | CodeFile:
        if _is_code(each):
            return _code_file(each, f"<link {index}>")
        unit = from_source(each, request.names, options, include_dirs, compiler).request
        return unit._replace(names=(), path=unit.path or f"<link {index}>")

    return request._replace(linked=tuple(linked(index, each) for index, each in enumerate(link)))
