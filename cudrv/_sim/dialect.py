"""Lays a request out for the host compiler, translating the little that the prelude's macros cannot."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cudrv._compile import declarations, staging
from cudrv._compile.model import Request
from cudrv._compile.snapshot import COMMENT_OR_LITERAL
from cudrv._sim import headers

_NOT_HOST_CXX = re.compile(
    rf"""{COMMENT_OR_LITERAL}
    | (?P<launch> (?<!operator) <<< [^;]*? >>> (?=\s*\() )
    | (?P<shared> \b__shared__\s+ ) (?P<alignment> alignas\s*\( (?:[^()]|\([^()]*\))* \) )
    """,
    re.VERBOSE | re.DOTALL,
)
_BUILTIN_AS_A_WHOLE = re.compile(r"\b(threadIdx|blockIdx|blockDim|gridDim)\b(?!\s*\.)")


def _translate(match: re.Match[str]) -> str:
    """Keeps every line where it is."""
    if match["launch"]:  # host code is never run, so it need only compile
        return re.sub(r".", " ", match[0])
    if match["alignment"]:  # standard C++ wants it first
        return f"{match['alignment']} {match['shared']}"
    return match[0]


def _host_options(options: Sequence[str]) -> list[str]:
    """The macros among them, and the language standard. The prelude needs C++17 at least."""
    standards = re.findall(r"(?<!\S)--?std[= ]\s*(c\+\+2\w)", " ".join(options))
    macros = [option for option in options if option.startswith(("-D", "-U"))]
    return [*macros, f"-std={standards[-1] if standards else 'c++17'}"]


@contextmanager
def staged(request: Request, after: str) -> Iterator[staging.Stage]:
    text = "\n".join([request.source, *request.preincludes, *(header for _, header in request.headers)])
    given, macros = staging.macros(request.options)
    start = "#include <cuda_runtime.h>" if request.compiler == "nvcc" else "#define __CUDACC_RTC__ 1"
    differs = any(_translate(match) != match[0] for match in _NOT_HOST_CXX.finditer(text))
    rewrite = (lambda file: _NOT_HOST_CXX.sub(_translate, file)) if differs else None
    with staging.staged(request, f"{start}\n{macros}", after, rewrite) as stage:
        headers.write(text, stage.directory)
        options = [*stage.options, *_host_options(given)]
        if _BUILTIN_AS_A_WHOLE.search(declarations.code(request)):
            options.append("-DCUDRV_SIM_SHADOWED")
        yield stage._replace(options=tuple(options))
