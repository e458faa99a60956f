"""Turns a request's snapshot into files that a compiler can read in place of the user's.

Each header gets a flat name, each include that reached it is rewritten to that name, and `#line` keeps the
user's paths in diagnostics. So no compiler is told about the user's directories, and none can read a header
that the cache key does not cover. Only an uncertain request gets those directories as well.

For an external compiler:

    with staging.staged(request, before=prelude, after=probe.table(request.names)) as stage:
        status, log = process.run(["c++", *stage.options, stage.source, "-o", "out"], stage.directory)
        if status:
            raise diagnostics.compile_error(request, log, "c++")
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cudrv._compile import process, snapshot, sources
from cudrv._compile.request import Request
from cudrv._errors import CompileError

SOURCE = "cudrv_source.cu"
OURS = "cudrv_generated"  # the file name that diagnostics give to text that the user did not write
HOME = "cudrv_home"  # in a stage, the link to a request's `home`


class Unit(NamedTuple):
    source: str
    headers: dict[str, str]  # by the name that includes now use
    options: tuple[str, ...]  # -I options; none for a certain request


class Stage(NamedTuple):
    directory: str  # private; run the compiler here and put its output here
    source: str  # relative to `directory`, so that the output does not depend on where that is
    options: tuple[str, ...]


@functools.cache
def _our_header() -> str:
    return sources.read(os.path.join(os.path.dirname(__file__), "include", "cudrv.h"))


def spelling(path: str) -> str:
    """`path` as `#line` gives it to a compiler, and so as it comes back in the log."""
    return "".join("?" if c in '"\\' or not c.isprintable() else c for c in path)


def macros(options: Iterable[str]) -> tuple[list[str], str]:
    """The other options, and directives that stand for the -D and -U options.

    As an option, a macro such as `T` would also rewrite the compiler's built-in headers. Those meant for
    them (NDEBUG and the reserved names) stay options.
    """
    rest, text = [], ""
    words = iter(options)
    for word in words:
        match = re.fullmatch(r"(-D|--define-macro|-U|--undefine-macro)[= ]*(.*)", word, re.DOTALL)
        if match is None:
            rest.append(word)
            continue
        defines = match[1] in ("-D", "--define-macro")
        macro = match[2] or next(words, "")
        _check_macro(macro)
        if macro.startswith(("_", "NDEBUG", "CUDA_")) or not re.match(r"[A-Za-z]", macro):
            rest.append(f"-{'D' if defines else 'U'}{macro}")
        else:
            text += directive(defines, macro)
    return rest, text


def directive(defines: bool, macro: str) -> str:
    """The line that does the work of -D (or else -U) with `macro`."""
    name, equals, value = macro.partition("=")
    return f"#define {name} {value if equals else 1}\n" if defines else f"#undef {name}\n"


def _check_macro(macro: str) -> None:
    """Refuses what a preprocessor would cut short, or would join to the next macro."""
    # The line end shows a raw string that is never closed, which takes it in.
    tokens = [match[0] for match in re.finditer(sources.COMMENT_OR_LITERAL, f"{macro}\n", re.VERBOSE | re.DOTALL)]
    if re.search(r"[\n\r\ud800-\udfff]", macro):
        problem = "holds a line break, or bytes that are not text"
    elif re.search(r"(\\|\?\?/)\s*$", macro):
        problem = "ends in a backslash, which would join the next line to it"
    elif any(token.startswith("/") for token in tokens):
        problem = "holds // or /*, which would start a comment"
    elif any(token.endswith("\n") for token in tokens):
        problem = "holds a raw string that is never closed"
    else:
        return
    raise CompileError(
        f"The macro {macro!r} in the options {problem}. Write its value as one line of C++, with any text as a "
        "string literal in double quotes."
    )


def unit(
    request: Request,
    before: str = "",
    after: str = "",
    directory: str = "",
    home: str = "",
) -> Unit:
    """Make the text that a compiler gets: the source between `before` and `after`, and its headers.

    `directory` is put before each header's name, and `home` before each relative include directory.
    """
    # A computed include may reach the original of a header, and `#pragma once` cannot match it to a copy.
    originals = ((os.path.join(request.home, path), text) for path, text in request.headers)
    use_originals = not request.certain and all(sources.reads_as(*header) for header in originals)
    headers = () if use_originals else request.headers
    names = {path: f"{directory}cudrv_header_{index}.h" for index, (path, _) in enumerate(headers)}
    links = {(includer, spelt): f'"{names[to]}"' for includer, spelt, to in request.links if to in names}

    def relink(includer: str, text: str) -> str:
        text = snapshot.with_operands(text, lambda operand: links.get((includer, operand), operand))
        return f'#line 1 "{spelling(includer or request.label)}"\n{text}\n\n'

    forced = "".join(f"#include {links.get(('', operand), operand)}\n" for operand in request.preincludes)
    ours = f'#line 1 "{OURS}"\n'
    return Unit(
        f"{ours}{before}\n{forced}{relink('', request.source)}{ours}{after}\n",
        {"cudrv.h": _our_header()} | {names[path]: relink(path, text) for path, text in headers},
        () if request.certain else tuple(f"-I{os.path.join(home, each)}" for each in request.include_dirs),
    )


@contextmanager
def staged(request: Request, before: str = "", after: str = "") -> Iterator[Stage]:
    """`unit`, written to a private directory that is removed afterwards."""
    source, headers, options = unit(request, before, after, home=HOME)
    with process.private_directory() as directory:
        if request.home:
            os.symlink(request.home, os.path.join(directory, HOME))
        for name, text in {SOURCE: source, **headers}.items():
            with open(os.path.join(directory, name), "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
        yield Stage(directory, SOURCE, options)
