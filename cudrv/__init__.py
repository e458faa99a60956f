"""Call CUDA C++ kernels with plain NumPy arrays.

The names in `__all__` are public, here and in `cudrv.state`, `table`, `nursery`, `remote`, `embed` and `dask`.
Whatever starts with an underscore is private. Importing touches no driver.

Only what defines a kernel is imported at once. The rest follows on first need, or while the driver starts.
"""

from typing import TYPE_CHECKING

from cudrv import state
from cudrv._errors import CompileError, CudaError, Error, LayoutWarning, NoDeviceError, OutOfMemoryError
from cudrv._launch.kernel import Kernel, Module, kernel, module
from cudrv._version import __version__

if TYPE_CHECKING:
    from cudrv._rest import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "CompileError",
    "CudaError",
    "DeviceArray",
    "Error",
    "Kernel",
    "LayoutWarning",
    "Module",
    "NoDeviceError",
    "OutOfMemoryError",
    "Stream",
    "__version__",
    "asarray",
    "capture",
    "configure",
    "device",
    "empty",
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
    "timer",
    "tracing",
    "use",
    "writeonly",
    "zeros",
]


def _import_the_rest() -> None:
    import cudrv._rest as rest

    globals().update({name: getattr(rest, name) for name in rest.__all__})
    globals().pop("__getattr__", None)  # Python looks attributes up faster without one


state._meanwhile = _import_the_rest

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cudrv' has no attribute {name!r}")
        _import_the_rest()
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
