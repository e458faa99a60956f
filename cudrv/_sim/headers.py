"""Stand-ins for CUDA headers that only lead elsewhere. Those with content are in include/."""

from pathlib import Path

_LIKE_STD = """
    array bit cassert cfloat climits cmath concepts cstddef cstdint cstdlib cstring functional
    initializer_list limits numbers optional tuple type_traits utility
"""
_BUILT_IN = """
    builtin_types.h device_functions.h device_launch_parameters.h math_functions.h vector_functions.h
    vector_types.h
"""
_STD_AS_CUDA_STD = "namespace std {}\nnamespace cuda::std { using namespace ::std; }"
_FORWARDS = {
    **{f"cuda/std/{name}": f"#include <{name}>\n{_STD_AS_CUDA_STD}" for name in _LIKE_STD.split()},
    **dict.fromkeys(_BUILT_IN.split(), ""),
    **dict.fromkeys(("cuda.h", "cuda_runtime_api.h"), "#include <cuda_runtime.h>"),
    "cooperative_groups/reduce.h": "#include <cooperative_groups.h>",
    "cooperative_groups/scan.h": "#include <cooperative_groups.h>",
    "cuda/std/complex": "#include <cudrv_sim_complex.h>",
}


def write(code: str, directory: str) -> None:
    """Write those that `code` mentions."""
    for name, text in _FORWARDS.items():
        if name in code:
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
