"""The part of `cudrv` that is imported late."""

import cudrv.nursery as nursery
import cudrv.remote as remote
import cudrv.table as table
from cudrv._api.holds import free, modify, peek, run, use
from cudrv._api.runtime import configure, device, reclaim, stats
from cudrv._api.streams import Stream, synchronize, timer
from cudrv._api.tracing import memory_summary, tracing
from cudrv._array import DeviceArray, asarray, empty, zeros
from cudrv._graph import capture
from cudrv._launch import bound  # noqa: F401 (the first launch needs it)
from cudrv._marshal.promises import packed, readonly, writeonly

__all__ = [
    "DeviceArray",
    "Stream",
    "asarray",
    "capture",
    "configure",
    "device",
    "empty",
    "free",
    "memory_summary",
    "modify",
    "nursery",
    "packed",
    "peek",
    "readonly",
    "reclaim",
    "remote",
    "run",
    "stats",
    "synchronize",
    "table",
    "timer",
    "tracing",
    "use",
    "writeonly",
    "zeros",
]
