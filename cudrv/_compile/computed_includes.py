"""Guards the headers that only the preprocessor can find, as with `#include MACRO`.

The compiler opens such a header itself, and decodes nothing. In Shift JIS, Big5 and GBK a comment can end in the byte
of a backslash, and the compiler would then drop the next line without a word. NVRTC does not say which files it has
read, so this module looks at every file whose name the macros could spell.
"""

import os
import re
from collections.abc import Iterator

from cudrv._compile import snapshot, sources
from cudrv._compile.request import Request
from cudrv._errors import CompileError
from cudrv._signals import tolerating

_DIRECTIVE = r"^[ \t]*(?:#|%:|\?\?=)\s*(?:define|include|import).*"


def _directives(text: str) -> str:
    return "\n".join(re.findall(_DIRECTIVE, text.replace("\\\n", ""), re.MULTILINE))


def _without_plain_includes(text: str) -> str:
    """A plain include in a source leads to the decoded copy, so it cannot reach the file itself."""
    return snapshot.with_operands(text, lambda operand: "")


def _can_spell(words: set[str], word: str, pasting: bool) -> bool:
    if word in words or not pasting:
        return word in words
    ends = [0]  # the lengths of the prefixes that can be pasted together
    for end in range(1, len(word) + 1):
        ends += [end] * any(word[start:end] in words for start in ends)
    return ends[-1] == len(word)


def _named_files(directories: set[str], directives: str) -> Iterator[str]:
    """The files in or under `directories` whose names are made of the words of `directives`."""
    words, pasting = set(re.findall(r"\w+", directives)), "##" in directives
    # A path that is written out whole may lead anywhere, as by `..`.
    paths = [*re.findall(r'"([^"\n]*)"', directives), *re.findall(r"(?<![\w./+-])[\w.+-]*+/[\w./+-]++", directives)]
    folders = {folder for folder in map(os.path.dirname, paths) if folder.strip("/")}
    pending = [os.path.join(directory, folder) for directory in directories for folder in {"", *folders}]
    seen = set()
    while pending:
        if (directory := os.path.realpath(pending.pop())) in seen:
            continue
        seen.add(directory)
        with tolerating(OSError), os.scandir(directory) as entries:
            for entry in entries:
                parts = re.findall(r"\w+", entry.name)
                if parts and all(_can_spell(words, part, pasting) for part in parts):
                    if entry.is_dir():
                        pending.append(entry.path)
                    elif entry.is_file():
                        yield entry.path


def check(request: Request) -> None:
    """Raise CompileError if the compiler may open a header in which it would take a line of code for a comment."""
    texts = [request.source, *(text for _, text in request.headers)]
    directives = "\n".join(["", *request.options, *(_directives(_without_plain_includes(text)) for text in texts)])
    folders = [*request.include_dirs, *(os.path.dirname(path) for path, _ in request.headers)]
    directories = {os.path.join(request.home, folder) for folder in folders}
    checked: set[str] = set()
    while found := set(_named_files(directories, directives)) - checked:
        checked |= found
        for path in sorted(found):
            with tolerating(OSError, ValueError):  # it is no header, or the compiler will complain of it
                if line := sources.swallowed_line(path):
                    raise CompileError(
                        f"{path} is not UTF-8, and its comment on line {line - 1} ends in the byte of a backslash. A "
                        "computed include (#include MACRO) may make the compiler open it undecoded, and skip line "
                        f"{line}. Save it as UTF-8."
                    )
                directives += "\n" + _directives(sources.read(path))
                directories.add(os.path.dirname(path))
