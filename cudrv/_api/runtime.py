"""Settings, counters and the device."""

import os
from collections.abc import Iterable
from typing import NamedTuple, TypedDict, Unpack

from cudrv import _config, _lifecycle, state
from cudrv._compile import builds
from cudrv._device import Device


class Stats(NamedTuple):
    """The current state's counters. `compiles` and `cache_hits` are those of the whole process."""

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
    """A snapshot, taken after pending finalizers have run."""
    memory = state.get_runtime().memory
    compiles, cache_hits = builds.counters()
    return Stats(**memory.lock.run(memory.counters), compiles=compiles, cache_hits=cache_hits)


def reclaim() -> None:
    """Collect garbage, and give all cached device memory back to the driver."""
    memory = state.get_runtime().memory
    memory.lock.run(memory.reclaim)
    memory.refresh()  # which unloads the kernels that the collection found dead


def device() -> Device:
    """The properties of the device in use. This starts it."""
    return state.get_state().device


class _Changes(TypedDict, total=False):
    device: int | str | None
    memory_limit: int | str | None
    cache_dir: str | os.PathLike[str] | None
    flags: str | Iterable[str] | None
    trace: str | os.PathLike[str] | None
    heap_size: int | str | None


def configure(**changes: Unpack[_Changes]) -> None:
    """Change `device`, `memory_limit`, `cache_dir`, `flags`, `trace` or `heap_size`. None restores the default.

    If any value is refused, nothing changes.
    """
    _lifecycle.configure(_config.changed(dict(changes)))
