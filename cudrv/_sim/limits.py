"""Recognises, in a failed host compile, the CUDA features that the simulator does not have."""

import re

from cudrv._compile import diagnostics
from cudrv._compile.model import Request
from cudrv._errors import CompileError

_CONSTRUCTS = {
    "inline PTX (asm)": r"\b(__)?asm(__)?\b|: Error: ",  # only the assembler writes it with a capital
    "tensor cores (wmma)": r"\bmma\.h|\bwmma\b",
    "textures and surfaces": r"\b(tex|surf)(1D|2D|3D|Cubemap)|cuda(Texture|Surface)Object_t",
    "CUB": r"\bcub(/|::)",
    "Thrust": r"\bthrust(/|::)",
    "cuRAND": r"\bcurand",
    "8-bit and smaller floats": r"\bcuda_fp[468]\.h",
    "atomics on vectors and 16-byte types": r"Exactly<float[24]>|\b__atomic_\w+_16\b",
    "cooperation within a cluster": r"\bthis_cluster\b|\bcluster_group\b|\b__cluster",
    "asynchronous copies and barriers": r"\bmemcpy_async|\bcuda(/|::|_)(pipeline|barrier)|\b__pipeline_",
    "this part of libcu++": r"\bcuda/\w+",
}


def _errors(log: str) -> str:
    """Each error with the source line that it quotes, but none of the notes."""
    return "\n".join(re.findall(r"^.*(?:[Ee]rror|undefined reference).*(?:\n +\d* \|.*)?", log, re.MULTILINE))


def explain(request: Request, log: str, valid: bool) -> CompileError:
    """The error for a failed host compile. `valid` says that a CUDA compiler accepted the source."""
    errors = _errors(log)
    words = re.sub(r"^\S.*?:\d+(?=:)", "", errors, flags=re.MULTILINE)  # a path may have a folder called cuda
    construct = next((name for name, pattern in _CONSTRUCTS.items() if re.search(pattern, words)), None)
    if construct is None and not valid:
        return diagnostics.compile_error(request, log, "The simulator's C++ compiler")
    shown = "\n".join(errors.split("\n")[:6])
    return CompileError(
        f"The simulator cannot run {construct or 'the feature named below'}, which {request.label} uses. "
        "This is the simulator's limit: run the kernel on a GPU, or put a plain version under "
        f"`#ifdef __CUDRV_SIM__`.\n{shown}",
        log,
    )
