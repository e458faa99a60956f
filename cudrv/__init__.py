"""Call CUDA C++ kernels with plain NumPy arrays.

The names in `__all__` are public, here and in `cudrv.state`, `table`, `nursery`, `remote`, `embed` and `dask`.
Whatever starts with an underscore is private. Importing touches no driver.
"""

from cudrv import nursery, remote, state, table
from cudrv._api.holds import free, modify, peek, run, use
from cudrv._api.runtime import configure, device, reclaim, stats
from cudrv._api.streams import Stream, synchronize, timer
from cudrv._api.tracing import memory_summary, tracing
from cudrv._array import DeviceArray, asarray, empty, zeros
from cudrv._errors import CompileError, CudaError, Error, LayoutWarning, NoDeviceError, OutOfMemoryError
from cudrv._graph import capture
from cudrv._launch.kernel import Kernel, Module, kernel, module
from cudrv._marshal.promises import packed, readonly, writeonly
from cudrv._version import __version__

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
