"""A program is something that can be built for a target. This module makes one from source."""

import os
import re
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cudrv import _config
from cudrv._compile import snapshot, sources
from cudrv._compile.request import AUTOMATIC, Request
from cudrv._signals import reraise_if_signalled

if TYPE_CHECKING:
    from cudrv._compile.builds import Build
    from cudrv._compile.model import Target

COMPILERS = ("nvcc", "nvrtc")


class Program(Protocol):
    """Picklable, with all that it needs to build where its files are gone."""

    @property
    def names(self) -> tuple[str, ...]:
        """The keys of `Binary.kernels`."""

    def start(self, target: "Target") -> "Build":
        """Returns at once. The build is shared for as long as somebody holds it."""


# The programs that were defined before any device was known, by holder. Their builds start with the first state.
waiting: "weakref.WeakKeyDictionary[object, Program]" = weakref.WeakKeyDictionary()


class SourceProgram(NamedTuple):
    request: Request

    @property
    def names(self) -> tuple[str, ...]:
        return self.request.names

    def start(self, target: "Target") -> "Build":
        from cudrv._compile import builds

        return builds.start(self.request, target)


def _strings(values: Iterable[str | os.PathLike[str]], what: str) -> tuple[str, ...]:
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


def _text(source: str | os.PathLike[str]) -> tuple[str, str | None]:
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
    source: str | os.PathLike[str],
    names: Iterable[str],
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str | None = None,
) -> SourceProgram:
    """Reads the source and its headers now. Later edits do not reach the program."""
    if compiler is not None and compiler not in COMPILERS:
        raise ValueError(f"{compiler!r} is not a compiler. {_config.suggest(str(compiler), COMPILERS)}")
    text, path = _text(source)
    directories = _strings(include_dirs, "include_dirs")
    for directory in directories:
        if os.path.isfile(directory):
            raise ValueError(f"include_dirs holds the file {directory}. Give the directory that it is in.")
    flags = tuple(option.strip() for option in _strings(options, "options"))
    return SourceProgram(snapshot.take(text, path, _names(names), flags, directories, compiler or AUTOMATIC))
