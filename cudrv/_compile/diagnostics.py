"""Turns a compiler's log into a CompileError, or warnings, about the user's own files.

It reads the two common forms, `file(3): error: ...` and `file:3:7: error: ...`, from a unit that `staging`
made. Whatever is located in our own text is dropped, or restated in the user's terms.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from cudrv._compile import declarations, hints, probe, staging
from cudrv._compile.request import Request
from cudrv._errors import CompileError

_HEADING = re.compile(
    r"(?P<file>\S.*?)(?:\((?P<line>\d+)\)|:(?P<gnu>\d+)(?::\d+)?): "
    r"(?P<severity>(?:[a-z-]+ )?error|warning|note|remark)(?: #(?P<number>\d+)?[\w-]*)?: (?P<text>.*)"
)
_OURS = re.compile(rf"{staging.OURS}|{probe.PREFIX}|cudrv_source|cudrv_header_|__nv_name_map")
_NOISE = re.compile(
    r"\s*\d* \| |\s*\d* \|$|\d+ .*errors? (detected|generated)"
    r"|[Cc]ompilation terminated|Error limit reached|Remark: The warnings"
    r"|In file included from|\s+from .*[:,]$|.*: (In|At) .*:$|\s*$"
)
_MOST_SHOWN = 10
_LIKELY_BUGS = {
    *(39, 179),  # a division by zero
    *(62, 63),  # a shift that is negative or too large
    175,  # a subscript out of range
    *(181, 224),  # printf's arguments do not match its format
    187,  # = where == was meant
    549,  # a variable that is used before it is set
    940,  # a missing return
    1056,  # a pointer to a local variable is returned
}


class Diagnostic(NamedTuple):
    file: str  # empty where the compiler gave no place
    line: int
    severity: str
    text: str
    details: list[str]
    number: int = 0  # as --diag-suppress takes it

    @property
    def ours(self) -> bool:
        return bool(_OURS.search(self.file))

    @property
    def fatal(self) -> bool:
        return "error" in self.severity


def parse(log: str) -> list[Diagnostic]:
    found: list[Diagnostic] = []
    for line in log.split("\n"):
        if match := _HEADING.fullmatch(line):
            at, number = int(match["line"] or match["gnu"]), int(match["number"] or 0)
            found.append(Diagnostic(match["file"], at, match["severity"], match["text"], [], number))
        elif _NOISE.match(line):
            continue
        elif found and line[0].isspace():
            found[-1].details.append(line)
        else:
            severity = "error" if re.search(r"\b(error|fatal)\b", line, re.IGNORECASE) else "note"
            found.append(Diagnostic("", 0, severity, line, []))
    return found


def blames_user(log: str) -> bool:
    """Whether some error lies outside our own text."""
    errors = [diagnostic for diagnostic in parse(log) if diagnostic.fatal]
    # Errors with no place, such as "at end of source", can follow from those in our text.
    return any(not d.ours and (d.file or not any(other.ours for other in errors)) for d in errors)


def _files(request: Request) -> dict[str, tuple[str, list[str]]]:
    """The path and lines of each of the user's files, by the name that the log gives it. The source comes last."""
    texts = [*(header for header in request.headers if header[0] != request.path), (request.label, request.source)]
    return {staging.spelling(path): (path, text.rstrip().split("\n")) for path, text in texts}


def _show(diagnostic: Diagnostic, files: dict[str, tuple[str, list[str]]]) -> list[str]:
    """Write one diagnostic in the user's terms, with the line of source that it is about."""
    file, line, severity, text, details, _ = diagnostic
    details = [detail for detail in details if not _OURS.search(detail) and "cudrv_" not in detail]
    if text.startswith("At end of source: "):
        file = next(reversed(files))  # the source itself
        line = len(files[file][1])
        text = f"the source ends too early: {text.split(': ', 2)[-1]}"
    if not file:
        return [re.sub(r"\S*cudrv_source\S*", "the generated code", text), *details]
    if file in files:
        file, lines = files[file]
        quoted = "".join(lines[line - 1 : line]).strip()
        if quoted and not any(quoted in detail for detail in details):
            details = [f"    {quoted}", *details]
    return [f"{file}:{line}: {severity}: {text}", *details]


def likely_bugs(request: Request, log: str) -> list[str]:
    """A message for each warning about the user's own files that usually means a bug."""
    files = _files(request)
    return [
        "\n".join(_show(found._replace(details=[]), files))
        + f'\nIf that is intended, pass options=["--diag-suppress={found.number}"].'
        for found in {each[:4]: each for each in parse(log)}.values()  # a template repeats its own for each instance
        if found.number in _LIKELY_BUGS and found.severity == "warning" and found.file in files
    ]


def _bad_name(request: Request, name: str, reason: str, known: Iterable[str]) -> str:
    """Write the message for a name that selects no kernel, or several."""
    import difflib

    kernels = list(known)
    qualified = {declarations.base_name(kernel) for kernel in kernels}
    kernels += [kernel for kernel in declarations.kernel_names(request) if kernel not in qualified]
    listing = f"Its kernels are: {', '.join(sorted(kernels))}." if kernels else "It has no __global__ function."
    if declarations.base_name(name) in map(declarations.base_name, kernels):
        return (
            f"{name!r} does not select one kernel of {request.label}: {reason}. {listing} Give the namespace "
            "and every template argument (ns::k<float, 4>), or a cast for an overload ((void(*)(int*))k)."
        )
    near = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(name, kernels, 1))
    return f"{request.label} has no kernel named {name!r}.{near} {listing}"


def compile_error(request: Request, log: str, compiler: str, known: Iterable[str] = ()) -> CompileError:
    """The error for a failed compile. `known` adds kernels that the compiler is known to have found."""
    found = parse(log)
    files = _files(request)
    theirs = [diagnostic for diagnostic in found if not diagnostic.ours]
    cleaned = "\n".join(line for diagnostic in theirs for line in _show(diagnostic, files))
    title = f"{compiler} could not compile {request.label}:"
    if blames_user(log):
        errors, lines, wanted = 0, [title], False
        for diagnostic in theirs:
            errors += diagnostic.fatal
            wanted = diagnostic.fatal or (wanted and diagnostic.severity == "note")
            if wanted and errors <= _MOST_SHOWN:
                lines += _show(diagnostic, files)
        if errors > _MOST_SHOWN:
            lines.append(f"... and {errors - _MOST_SHOWN} more errors, in this exception's `log`.")
        return CompileError("\n".join([*lines, hints.for_log(request, log)]).rstrip(), cleaned)
    first = next((diagnostic for diagnostic in found if diagnostic.fatal), None)
    if first is None:
        return CompileError(f"{title} it stopped without naming an error.\n{cleaned}".rstrip(), cleaned)
    if row := re.search(rf"{probe.PREFIX}kernel_(\d+)", first.file):
        return CompileError(_bad_name(request, request.names[int(row[1])], first.text, known), cleaned)
    if "__nv_name_map" in first.file:
        name = request.names[min(first.line, len(request.names)) - 1]
        return CompileError(f"{probe.not_a_kernel(name)} ({first.text})", cleaned)
    if re.search("open source file|No such file|file not found", first.text):
        return CompileError(f"{title} {first.text}\n{hints.for_log(request, first.text)}", cleaned)
    last = request.source.rstrip().split("\n")
    return CompileError(
        f"{title}\n{request.label}:{len(last)}: error: the source ends too early\n    {last[-1].strip()}\n"
        "Look for a missing closing brace, parenthesis or semicolon.",
        cleaned,
    )
