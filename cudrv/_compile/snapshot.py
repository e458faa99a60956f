"""Reads a source and every user header that it reaches, once.

The scan ignores `#if`, so it may read more than the compiler will, never less. An include that is not found
here is left for the compiler's own directories.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudrv._compile import sources
from cudrv._compile.request import Request
from cudrv._signals import reraise_if_signalled

_BLANK = r"(?:[ \t\f\v]|\\\n|/\*(?:[^*]|\*(?!/))*+\*/)"
_GAP = f"{_BLANK}*+"
_OPERAND = r"""(?:"[^"\n]*"|<[^>\n]*>)"""
# A gap that leads to no directive is matched too, or the search would cross it again from each of its lines.
_INCLUDES = rf"""
    (?: ^{_GAP}(?:\#|%:){_GAP}(?P<directive>include(?:_next)?|import|embed)\b | __has_include(?P<next>_next)?{_GAP}\( )
    {_GAP}(?P<operand>{_OPERAND}|(?=[\w$]))
  | ^{_BLANK}++
  | {sources.COMMENT_OR_LITERAL}
"""

_DIRECTORY_OPTIONS = ("--include-path", "--system-include", "-isystem", "-I")
_FILE_OPTIONS = ("--pre-include", "-include")
_READING_OPTIONS = (
    *_DIRECTORY_OPTIONS,
    *_FILE_OPTIONS,
    *("@", "--options-file", "-optf", "-specs", "--specs", "--config"),
    *("-pch", "--pch", "-use-pch", "--use-pch"),
    *("--include", "-iquote", "-idirafter", "-imacros", "--imacros", "-iprefix", "-iwithprefix", "-isysroot"),
)


class Include(NamedTuple):
    operand: str  # with its quotes or angle brackets; empty where only the preprocessor can tell
    start: int
    end: int


def includes(text: str) -> Iterator[Include]:
    """Find the operand of each #include and __has_include, outside comments and literals."""
    if "include" not in text and "import" not in text and "embed" not in text:
        return
    for match in re.finditer(_INCLUDES, text, re.VERBOSE | re.MULTILINE | re.DOTALL):
        if match["operand"] is not None:
            plain = match["directive"] in (None, "include") and not match["next"]
            yield Include(match["operand"] if plain else "", *match.span("operand"))


def with_operands(text: str, replacement: Callable[[str], str]) -> str:
    """Return `text` with the operand of each plain include replaced."""
    pieces, done = [], 0
    for operand, start, end in includes(text):
        if operand:
            pieces += [text[done:start], replacement(operand)]
            done = end
    return "".join([*pieces, text[done:]])


def _operands(text: str) -> list[str]:
    """List the operands of `includes`, with an empty one if a trigraph or a spliced line hides another include."""
    found = [include.operand for include in includes(text)]
    if "\\" in text or "??" in text:
        lines = text.replace("??=", "#").replace("??/", "\\").split("\n")
        joined = "\n".join(line.rstrip(" \t\f\v") for line in lines).replace("\\\n", "")
        if joined != text and [include.operand for include in includes(joined)] != found:
            found.append("")
    return found


def reads_files(flags: str) -> bool:
    """Whether these make a compiler, or a tool that it hands them to, read files that the scan never sees."""
    words = flags.replace(",", " ").replace("=", " ").split()
    return any(word.lstrip("\"'").startswith(_READING_OPTIONS) for word in words)


def _split_options(options: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """The options proper, the directories of -I and its kin, and the files of -include."""
    rest: list[str] = []
    directories: list[str] = []
    files: list[str] = []
    words = iter(options)
    for word in words:
        flag = next((flag for flag in _DIRECTORY_OPTIONS + _FILE_OPTIONS if word.startswith(flag)), None)
        if flag is None:
            rest.append(word)
            continue
        value = word.removeprefix(flag).lstrip("= ") or next(words, "")
        if not value:
            raise ValueError(f"The option {flag} needs a path after it.")
        (files if flag in _FILE_OPTIONS else directories).append(value)
    return rest, directories, files


def _resolve(operand: str, beside: str, include_dirs: tuple[str, ...]) -> str | None:
    """Return the path that an include leads to among the user's directories, or None."""
    name = operand[1:-1].replace("\\", "/")
    for directory in (beside, *include_dirs) if operand[0] == '"' else include_dirs or ("",):
        candidate = os.path.join(directory, name)
        if os.path.isabs(candidate) and os.path.isfile(candidate):
            # One name for each file, or `#pragma once` would let it in twice.
            folder, file = os.path.split(candidate)
            return os.path.join(os.path.realpath(folder), file)
    return None


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError as error:
        reraise_if_signalled(error)
        return ""


def take(
    source: str,
    path: str | None,
    names: tuple[str, ...],
    options: tuple[str, ...],
    include_dirs: tuple[str, ...],
    compiler: str,
) -> Request:
    """The request for `source`, which came from `path`, with its headers as they are now."""
    rest, directories, files = _split_options(options)
    include_dirs = tuple(os.path.abspath(os.path.expanduser(d)) for d in (*include_dirs, *directories))
    preincludes = tuple(f'"{os.path.abspath(file) if os.path.isfile(file) else file}"' for file in files)
    home = os.path.dirname(path) if path else _working_directory()
    certain = not any(map(reads_files, rest))
    headers: dict[str, str] = {}
    links: list[tuple[str, str, str]] = []
    pending = [("", [*preincludes, *_operands(source)])]
    for includer, operands in pending:
        for operand in dict.fromkeys(operands):
            header = operand and _resolve(operand, os.path.dirname(includer) or home, include_dirs)
            if not header:
                certain = certain and operand != "" and not os.path.isabs(operand[1:-1])
                continue
            links.append((includer, operand, header))
            if header not in headers:
                headers[header] = sources.read(header)
                pending.append((header, _operands(headers[header])))
    return Request(
        source,
        path,
        names,
        tuple(rest),
        include_dirs if certain or not home else (home, *include_dirs),
        compiler,
        tuple(headers.items()),
        certain,
        tuple(links),
        preincludes,
        "" if certain else os.urandom(8).hex(),
    )
