"""The true cause of a failed compile, where the compiler's own words do not give it, and what to do about it."""

import re

from cudrv._compile import implicit, symbols, toolkit
from cudrv._compile.request import AUTOMATIC, Request

HOST_CODE = r"host (functions|variables) are not allowed|considered (a )?host (function|variable)|__host__ function is"

_CUDAS = r"(cuda|cub|thrust|nv|crt|cooperative_groups)[/_.]|curand|cuComplex\.h|mma\.h|vector_types\.h"
_HOSTS = r"[a-z_]+|sys/.*|(ctype|dirent|errno|fcntl|fenv|malloc|memory|omp|pthread|signal|stdarg|time|unistd)\.h"
# By how the names of their headers begin.
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cufft": "cuFFT",
    "cufile": "cuFile",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cutensor": "cuTENSOR",
    "cutlass/": "CUTLASS",
    "cute/": "CUTLASS",
    "nccl": "NCCL",
    "npp": "NPP",
    "nvjpeg": "nvJPEG",
    "nvml": "NVML",
    "nvtx3/": "NVTX",
    "mpi.h": "MPI",
    "GL/": "OpenGL",
    "torch/": "PyTorch",
    "ATen/": "PyTorch",
}
_COMPLEX = "For complex numbers, include <cuda/std/complex> and use cuda::std::complex."


def _use_nvcc(request: Request) -> str:
    """Write the end of a sentence that advises nvcc. An automatic request comes here only if there is no nvcc."""
    if request.compiler == AUTOMATIC:
        return f"nvcc, which was not found. {toolkit.GET_NVCC}"
    return 'nvcc: pass compiler="nvcc".'


def _missing_header(request: Request, name: str) -> str:
    if re.match(r"cupy/complex|pycuda-complex", name):
        return f"{name} is a part of {'CuPy' if name.startswith('cupy') else 'PyCUDA'}. {_COMPLEX}"
    if library := next((title for start, title in _LIBRARIES.items() if name.startswith(start)), None):
        return (
            f"{name} belongs to {library}, whose headers were not found. Install it and add its directory to "
            "include_dirs, or remove the include if only host code needs it."
        )
    if request.compiler != "nvcc" and re.fullmatch(_HOSTS, name):
        return (
            f"NVRTC has no host library, so no <{name}>. Use its counterpart in <cuda/std/...> if it has one. "
            f"Host headers need {_use_nvcc(request)}"
        )
    if re.match(_CUDAS, name):
        return (
            f"Check the spelling of {name}. `cudrv info` shows which of CUDA's headers were found. "
            f"To get the others, run: {toolkit.headers_command()}"
        )
    return f"Check the spelling of {name}, or add its directory to include_dirs."


def undefined(names: list[str]) -> str:
    """Write the advice for symbols that are used, but that none of the files defines."""
    return (
        f"Nothing defines {', '.join(dict.fromkeys(map(symbols.demangle, names)))}. Pass the source, PTX, object or "
        "static library that does in link=[...]. Build an object with `nvcc -rdc=true`, for this GPU's architecture."
    )


def for_log(request: Request, log: str) -> str:
    """Return advice for the errors in `log`, or "" if there is nothing to add."""
    missing = re.search(r'open source file "(.+?)"|(?:^|error: )([^:\n]+): No such file|\'(.+?)\' file not found', log)
    in_thrust = re.search(r"thrust/\S*(\(\d+\)|:\d+): .*error|thrust/complex", log)
    if in_thrust and request.compiler != "nvcc" and "thrust/complex.h" in request.source:
        return f"{_COMPLEX} Thrust's own needs {_use_nvcc(request)}"
    if missing:
        return _missing_header(request, missing[1] or missing[2] or missing[3])
    if request.path is None and re.search("missing closing quote|missing terminating", log):
        return 'If the source has \\n in a literal, Python has made it a line break. Use a raw string: r"""...""".'
    if re.search(HOST_CODE, log):
        return f"NVRTC takes device code only. Mark it `__device__` if it is that. Host code needs {_use_nvcc(request)}"
    if re.search(r"device-side kernel launch|kernel launch from __device__", log):
        return 'A launch from a kernel is dynamic parallelism, which needs options=["-rdc=true"] and a GPU.'
    if unresolved := re.findall(r"Unresolved extern function '(.+?)'", log):
        return undefined(unresolved)
    return " ".join(f"Add `#include <{header}>`." for header in implicit.headers_for(request, log))
