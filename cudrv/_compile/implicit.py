"""The names that people use with no include, mostly because nvcc declares them unasked, and the header of each."""

import re

from cudrv._compile import declarations
from cudrv._compile.request import Request

_HEADERS = {
    "cmath": r"M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_[24]|[12]_PI|2_SQRTPI|SQRT2|SQRT1_2)|INFINITY|NAN|HUGE_VALF?",
    "cstdint": r"u?int((_least|_fast)?(8|16|32|64)|ptr|max)_t|U?INT(8|16|32|64)_(MIN|MAX|C)|SIZE_MAX",
    "cstdlib": r"uint|ushort|NULL|offsetof",
    "climits": r"CHAR_BIT|(S?CHAR|SHRT|INT|L?LONG)_(MIN|MAX)|U(CHAR|SHRT|INT|L?LONG)_MAX",
    "cfloat": r"(FLT|DBL)_(MIN|MAX|EPSILON)",
    "cuda_fp16.h": r"(__)?half2?|__half2\w+|__\w+2half(_r[nzud])?",
    "cuda_bf16.h": r"(__)?nv_bfloat162?|__bfloat162\w+|__\w+2bfloat16(_r[nzud])?",
    "cudrv.h": "cudrv",
}


def headers_for(request: Request, log: str) -> list[str]:
    """List the headers that would define the names which a failed compile lacked."""
    names = set(re.findall(r'identifier "(\w+)" is undefined', log))
    if re.search("incomplete|complete object type", log):  # the probe declares these, so they are never undefined
        names.update(re.findall(r"\b(?:__half2?|__nv_bfloat162?)\b", declarations.code(request)))
    if "must be a class or namespace name" in log:  # this error does not say which name
        names.update(re.findall(r"\bcudrv(?=\s*::)", declarations.code(request)))
    return [header for header, pattern in _HEADERS.items() if any(re.fullmatch(pattern, name) for name in names)]


def clashes(log: str) -> bool:
    """Whether a header that was added may be at odds with the source's own use of one of its names."""
    return bool(re.search("invalid redeclaration|already been (declared|defined)|type name is not allowed", log))
