"""A device with no contents, for the real residency code to run over."""

import itertools
from collections.abc import Callable
from typing import cast

from cudrv._driver.driver import Driver
from cudrv._host import Array, bytes_at
from cudrv._residency.residency import Residency
from cudrv._streams import Streams
from cudrv._transfer import Transfer

_SPILL_ADDRESSES = 1 << 60  # above any recorded address


class _CountingMemory:
    def __init__(self, total: int, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._total = self._available = total
        self._sizes: dict[int, int] = {}
        self._pointers = itertools.count(1 << 64, 1 << 64)  # blocks that overlapped would pass for aliases

    def malloc(self, nbytes: int) -> int | None:
        if nbytes > self._available:
            return None
        ptr = next(self._pointers)
        self._sizes[ptr] = nbytes
        self._available -= nbytes
        return ptr

    def free(self, ptr: int) -> None:
        self._available += self._sizes.pop(ptr)

    def available_memory(self) -> int:
        return self._available

    def total_memory(self) -> int:
        return self._total


class _Instant:
    """Whatever is asked of it has been done already."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def done(*_args: object, **_kwargs: object) -> bool:
            return True

        setattr(self, name, done)
        return done


class _NullDriver(_Instant):
    fault = None
    prints = has_context_events = False


class _NullTransfer(_Instant):
    def __init__(self) -> None:
        self._address = _SPILL_ADDRESSES

    def host_storage(self, nbytes: int) -> Array:
        """Never read or written. Its addresses are its own, since open edits are found by address."""
        self._address += nbytes
        return bytes_at(self._address - nbytes, nbytes)

    def locked(self, _address: int) -> bool:
        return False


def hollow_residency(total: int, chunk_size: int) -> Residency:
    streams = Streams(cast(Driver, _NullDriver()))
    return Residency(_CountingMemory(total, chunk_size), streams, cast(Transfer, _NullTransfer()))
