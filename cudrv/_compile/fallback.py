"""With no compiler named, NVRTC goes first, and nvcc gets the sources that it may do better with.

nvcc takes seconds where NVRTC takes milliseconds, so it is spared the errors that are plainly the user's. Any
doubt goes to nvcc. Whichever compilers ran, the user gets the error of one.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from cudrv._compile import declarations, diagnostics, hints, toolkit
from cudrv._compile.diagnostics import Diagnostic
from cudrv._compile.request import AUTOMATIC, Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

_Built = TypeVar("_Built")

_LACKING_IN_NVRTC = rf'{hints.HOST_CODE}|JIT mode|open source file|unrecognized option|namespace "[\w:]+" has no member'
_SIMPLE_ERROR = (
    r'expected |missing closing quote|missing return|unrecognized token|identifier "(\w+)" is undefined'
    r'|expression must (?!have a constant)|too (?:few|many) arguments|class "\w+" has no member'
)
# What nvcc declares without being asked, and device code can use: CUDA's names, and the C library's macros and types.
_MAY_BE_DECLARED = r"_\w+|(cu|CU|u_|make_|is|atomic|tex|surf)\w+|[A-Z][A-Z0-9]*_\w+|[A-Z]{3,}|\w+_t|u(int|long|short)"
# Code with one of these may read differently to the two compilers.
_DIALECT = r"__CUDACC_RTC__|__NVCC__|__GNUC__|__linux__|__attribute__|typeof|namespace\s+(std|thrust|cub)\b"


def _errors(error: CompileError) -> list[Diagnostic]:
    return [diagnostic for diagnostic in diagnostics.parse(error.log) if diagnostic.fatal]


def _beyond_nvrtc(request: Request, errors: list[Diagnostic]) -> bool:
    """Whether the source asks for what NVRTC lacks, or trips over a header that is not the user's."""
    files = {"", request.label, *(path for path, _ in request.headers)}
    return any(re.search(_LACKING_IN_NVRTC, error.text) for error in errors) or errors[0].file not in files


def _plain_mistake(request: Request, first: Diagnostic) -> bool:
    """Would nvcc report the same? Only the first error is judged, since the others may merely follow from it."""
    if not first.file:  # from the assembler, which the two share, or from the end of the source
        return True
    simple = re.match(_SIMPLE_ERROR, first.text)
    if simple is None or re.fullmatch(_MAY_BE_DECLARED, simple[1] or ""):
        return False
    return request.certain and not re.search(_DIALECT, declarations.code(request))


def build_with_either_compiler(request: Request, build: Callable[[Request], _Built]) -> _Built:
    """Call `build(request)`. If NVRTC fails, and the request names no compiler, call it again for nvcc."""
    try:
        return build(request)
    except CompileError as error:
        reraise_if_signalled(error)
        if request.compiler != AUTOMATIC or not (errors := _errors(error)):
            raise
        beyond = _beyond_nvrtc(request, errors)
        if (not beyond and _plain_mistake(request, errors[0])) or toolkit.find_nvcc() is None:
            raise
        from_nvrtc = error
    try:
        return build(request.for_nvcc())
    except CompileError as error:
        reraise_if_signalled(error)
        # Where nvcc got past NVRTC's first error, that one was no mistake, and nvcc has found the real one.
        places = {(each.file, each.line) for each in _errors(error) if each.file}
        if beyond or (places and (errors[0].file, errors[0].line) not in places):
            raise
    raise from_nvrtc
