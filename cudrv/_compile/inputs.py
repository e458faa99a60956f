"""Checks the arguments of `kernel`, `module` and `embed.write`, and reads the files that they name into a request."""

import os
import re
from collections.abc import Iterable

from cudrv._compile import snapshot, sources
from cudrv._compile.program import SourceProgram
from cudrv._compile.request import AUTOMATIC, CodeFile, Request
from cudrv._errors import CompileError
from cudrv._messages import suggest
from cudrv._signals import reraise_if_signalled

Source = str | os.PathLike[str]

COMPILERS = ("nvcc", "nvrtc")
_SUFFIXES = (".cubin", ".fatbin", ".ptx", ".o", ".a")


def _strings(values: Iterable[Source], what: str) -> tuple[str, ...]:
    """Check that the argument `what` is a list of strings or paths, and return them as strings."""
    if isinstance(values, str | os.PathLike):
        # Several options in one string would be read as one, and a macro's value would take in the rest.
        items = re.split(r"\s+(?=-)", os.fspath(values).strip()) if what == "options" else [os.fspath(values)]
        raise TypeError(f"{what} must be a list of strings, not a single one. Write {what}={items!r}.")
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list of strings, not {type(values).__name__}.")
    strings = tuple(os.fspath(value) if isinstance(value, os.PathLike) else value for value in values)
    for value in strings:
        if not isinstance(value, str):
            raise TypeError(f"{what} must be strings, but one is {value!r}.")
        if not value.strip() or "\0" in value:
            raise ValueError(f"{what} holds {value!r}, which is empty or has a NUL in it.")
    return strings


def _names(names: Iterable[str]) -> tuple[str, ...]:
    checked = tuple(dict.fromkeys(_strings(names, "names")))
    if not checked:
        raise ValueError("names is empty. Give the name of at least one kernel.")
    for name in checked:
        balanced = name.count("(") == name.count(")")
        if not balanced or re.search(r'[\n\r;{}#"\\]|//|/\*', name) or not re.match(r"\s*([^\W\d]|[:(&])", name):
            raise ValueError(
                f"{name[:60]!r} is not a kernel's name. Give its C++ name, such as 'axpy' or "
                "'ns::k<float, 4>', after the source."
            )
    return checked


def _text_and_path(source: Source) -> tuple[str, str | None]:
    """The source's text, and its path if it has one."""
    if isinstance(source, os.PathLike):
        path = os.path.abspath(os.path.expanduser(os.fsdecode(source)))
        try:
            return sources.read(path), path
        except OSError as error:
            reraise_if_signalled(error)
            raise type(error)(error.errno, f"Cannot read the kernel source: {error.strerror}", path) from None
    if not isinstance(source, str):
        raise TypeError(f"The source must be a str of CUDA C++ or a pathlib.Path, not {type(source).__name__}.")
    one_line = not re.search(r"[\n;{#]", source)
    if one_line and (re.search(r"\.(cuh?|[ch](pp|xx|c)?)$", source, re.IGNORECASE) or os.path.isfile(source)):
        raise ValueError(f"A str is taken as CUDA C++, but this looks like a path. Pass Path({source!r}).")
    return sources.tidy(source, "The source"), None


def from_source(
    source: Source,
    names: Iterable[str],
    options: Iterable[str] = (),
    include_dirs: Iterable[Source] = (),
    compiler: str | None = None,
) -> SourceProgram:
    """Make a program of one source, reading it and its headers now. Later edits do not reach the program."""
    if compiler is not None and compiler not in COMPILERS:
        raise ValueError(f"{compiler!r} is not a compiler. {suggest(str(compiler), COMPILERS)}")
    text, path = _text_and_path(source)
    directories = _strings(include_dirs, "include_dirs")
    for directory in directories:
        if os.path.isfile(directory):
            raise ValueError(f"include_dirs holds the file {directory}. Give the directory that it is in.")
    flags = tuple(option.strip() for option in _strings(options, "options"))
    return SourceProgram(snapshot.take(text, path, _names(names), flags, directories, compiler or AUTOMATIC))


def _is_code(source: object) -> bool:
    """Is it compiled code, as a file with such a suffix or as PTX text?"""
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
    """Make the request for `cudrv.kernel`'s arguments, reading every file now. Later edits do not reach it."""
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
