"""Marks the ends of functions that should return a value, so that reaching one is a fault.

PTX keeps no trace of this mistake, and a GPU carries on with whatever a register held. But the compiler can be
asked to point out each such end. The source is then compiled again, with an instruction there that has no
effect on a GPU, and that the translator knows.
"""

import re
from itertools import pairwise

from cudrv._compile import diagnostics, staging
from cudrv._compile.request import Request
from cudrv._sim.translate import MISSING_RETURN

REPORT = "--diag-error=940"  # makes the compiler's warning an error
COMPLAINT = "missing return statement"
MARK = f' asm volatile("pmevent.mask {MISSING_RETURN};"); '


def mark(request: Request, log: str) -> Request:
    """The request, with a mark before each closing brace that the log points at in the user's files."""
    ends = [found for found in diagnostics.parse(log) if COMPLAINT in found.text]

    def marked(path: str, text: str) -> str:
        lines = text.split("\n")
        for end in ends:
            if end.file in (path, staging.spelling(path)) and 0 < end.line <= len(lines):
                lines[end.line - 1] = _mark_line(lines[end.line - 1], end.details)
        return "\n".join(lines)

    headers = tuple((path, marked(path, text)) for path, text in request.headers)
    return request._replace(source=marked(request.label, request.source), headers=headers)


def _mark_line(line: str, details: list[str]) -> str:
    """Put the mark before the brace that the compiler's caret points at, in the quotation among `details`.

    Macros may be expanded in the quotation, so the brace is found by counting braces, and not by its column.
    """
    pieces = line.split("}")
    for quoted, caret in pairwise(details):
        if (
            re.fullmatch(r"\s*\^", caret)
            and quoted.count("}") == len(pieces) - 1
            and quoted[len(caret) - 1 :][:1] == "}"
        ):
            pieces[quoted[: len(caret) - 1].count("}")] += MARK
            break
    return "}".join(pieces)
