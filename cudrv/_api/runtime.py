"""Settings, counters and the device."""

import os
from collections.abc import Iterable
from typing import NamedTuple, TypedDict, Unpack

from cudrv import _config, _lifecycle, state
from cudrv._compile import builds
from cudrv._device import Device


class Stats(NamedTuple):
    """The current state's counters, as `cudrv.stats()` gives them.

    Attributes:
        live_bytes, nursery_bytes: The device memory that is in use, and that is kept for reuse.
        peak_bytes: The most that those two have come to together.
        driver_allocs, nursery_hits: The blocks that came from the driver, and those that were reused.
        uploads, downloads, bytes_uploaded, bytes_downloaded: The copies to and from the device.
        evictions: How often an array lost its block.
        launches: The kernels that were launched.
        compiles, cache_hits: The builds that ran a compiler, and those found on disk, in the whole process.
    """

    live_bytes: int
    nursery_bytes: int
    peak_bytes: int
    driver_allocs: int
    nursery_hits: int
    uploads: int
    downloads: int
    bytes_uploaded: int
    bytes_downloaded: int
    evictions: int
    launches: int
    compiles: int
    cache_hits: int


def stats() -> Stats:
    """Return a named tuple of counters: bytes in use, copies, evictions, launches and builds.

    Arrays that have died are freed first, so they are not counted. `help(cudrv.stats())` explains each field.
    """
    memory = state.get_runtime().memory
    compiles, cache_hits = builds.counters()
    return Stats(**memory.lock.run(memory.counters), compiles=compiles, cache_hits=cache_hits)


def reclaim() -> None:
    """Collect garbage, and give the device memory that is kept for reuse back to the driver, for other libraries."""
    memory = state.get_runtime().memory
    memory.lock.run(memory.reclaim)
    memory.refresh()  # which unloads the kernels that the collection found dead


def device() -> Device:
    """Return the properties of the device in use, such as `name` and `total_memory`, as a named tuple.

    Raises:
        NoDeviceError: There is no usable GPU. This call starts the device if nothing has yet.
    """
    return state.get_state().device


class _Changes(TypedDict, total=False):
    device: int | str | None
    memory_limit: int | str | None
    cache_dir: str | os.PathLike[str] | None
    flags: str | Iterable[str] | None
    trace: str | os.PathLike[str] | None
    heap_size: int | str | None


def configure(**changes: Unpack[_Changes]) -> None:
    """Change settings, as in `cudrv.configure(memory_limit="8GiB")`. None restores a setting's default.

    Each of `changes` overrides a variable of the environment, as `device` does CUDRV_DEVICE.

    Args:
        device: An ordinal, "sim" or "sim:N". It cannot change once the device has started.
        memory_limit: Bytes, or text such as "8GiB" or "50%". Arrays are spilled to the host to stay within it.
        cache_dir: The directory in which builds are kept.
        flags: Names such as "check", "check-bounds" or "eager", in a list or with commas between.
        trace: A file in which to record a trace, for `cudrv trace`.
        heap_size: The memory for `malloc` and `new` in kernels. Set it before the first launch that uses them.

    If any value is refused, this raises and nothing changes.
    """
    _lifecycle.configure(_config.changed(dict(changes)))
