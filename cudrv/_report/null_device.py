"""A device that counts its memory but holds no data, so that replay can run the real residency code without a GPU."""

import itertools
from collections.abc import Callable
from typing import cast

from cudrv._driver.driver import Driver
from cudrv._host import Array, bytes_at
from cudrv._residency.residency import Residency
from cudrv._transfer.routes import Transfer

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


class _AlwaysDone:
    """Every method does nothing and returns True, which also answers "has it finished?"."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def done(*_args: object, **_kwargs: object) -> bool:
            return True

        setattr(self, name, done)
        return done


class _NullDriver(_AlwaysDone):
    fault = None
    prints = has_context_events = False


class _NullTransfer(_AlwaysDone):
    def __init__(self) -> None:
        self._address = _SPILL_ADDRESSES
        self.slots = _AlwaysDone()

    def host_storage(self, nbytes: int) -> Array:
        """Never read or written. Its addresses are its own, since open edits are found by address."""
        self._address += nbytes
        return bytes_at(self._address - nbytes, nbytes)

    def new_checksums(self, *_args: object) -> None:
        """There is nothing to sum."""

    def begin_download(self, *_args: object) -> None:
        """There is no slot to wait for."""

    def is_page_locked(self, _holder: object) -> bool:
        return False


def null_residency(total: int, chunk_size: int, collect: Callable[[int], object]) -> Residency:
    remote = _CountingMemory(total, chunk_size)
    return Residency(cast(Driver, _NullDriver()), remote, lambda *_: cast(Transfer, _NullTransfer()), collect)
