"""Call CUDA C++ kernels with plain NumPy arrays.

    twice = cudrv.kernel("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }")
    a = np.ones(4, np.float32)
    twice[1, 4](a)  # a is now all twos

Start with `kernel`. `run` and `use` keep NumPy arrays on the device between calls, `empty` and `asarray` make arrays
that live there, and `tiles` cuts up arrays that do not fit.

The names in `__all__` are public, here and in `cudrv.state`, `table`, `nursery`, `remote`, `embed`, `dask` and
`testing`. Whatever starts with an underscore is private. Importing touches no driver.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from cudrv._errors import (
    BoundsError,
    CompileError,
    CompileWarning,
    CudaError,
    Error,
    NoDeviceError,
    OutOfMemoryError,
    RaceError,
)
from cudrv._launch.kernel import Kernel
from cudrv._launch.module import Module, kernel, module
from cudrv._version import __version__

if TYPE_CHECKING:
    from cudrv import nursery, remote, state, table
    from cudrv._api.holds import free, peek, run, use
    from cudrv._api.modify import modify
    from cudrv._api.runtime import configure, device, reclaim, stats
    from cudrv._api.streams import Stream, synchronize
    from cudrv._api.timing import bench, timer
    from cudrv._api.tracing import memory_summary, tracing
    from cudrv._array.device_array import DeviceArray, asarray, empty, zeros
    from cudrv._array.like import empty_like, zeros_like
    from cudrv._array.texture import Texture
    from cudrv._graph import capture
    from cudrv._marshal.promises import packed, readonly, writeonly
    from cudrv._tiles.api import tiles

__all__ = [
    "BoundsError",
    "CompileError",
    "CompileWarning",
    "CudaError",
    "DeviceArray",
    "Error",
    "Kernel",
    "Module",
    "NoDeviceError",
    "OutOfMemoryError",
    "RaceError",
    "Stream",
    "Texture",
    "__version__",
    "asarray",
    "bench",
    "capture",
    "configure",
    "device",
    "empty",
    "empty_like",
    "free",
    "kernel",
    "memory_summary",
    "modify",
    "module",
    "nursery",
    "packed",
    "peek",
    "readonly",
    "reclaim",
    "remote",
    "run",
    "state",
    "stats",
    "synchronize",
    "table",
    "tiles",
    "timer",
    "tracing",
    "use",
    "writeonly",
    "zeros",
    "zeros_like",
]

_LATE = (
    "_api.holds",
    "_api.modify",
    "_api.runtime",
    "_api.streams",
    "_api.timing",
    "_api.tracing",
    "_array.device_array",
    "_array.like",
    "_array.texture",
    "_graph",
    "_marshal.promises",
    "_tiles.api",
)


def _import_the_rest() -> None:
    for late in _LATE:
        found = vars(_import_module(f"cudrv.{late}"))
        globals().update({name: found[name] for name in __all__ if getattr(found.get(name), "__name__", None) == name})
    globals().pop("__getattr__", None)  # Python looks attributes up faster without one


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cudrv' has no attribute {name!r}")
        if name in ("nursery", "remote", "state", "table"):
            return _import_module(f"cudrv.{name}")
        _import_the_rest()
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
