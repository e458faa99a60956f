"""Sending a small plain call as one graph: a kernel that copies its arrays up, its own, and one that copies back.

That takes two thirds of the time of two copies and a launch. The copying kernel must first be loaded, which takes as
long as many calls, so this begins only in a long loop. It is off wherever gathering is.

For a trace, the copying kernels leave the device's clock in the slot. Timed events would take longer than the call.
"""

import struct
from collections.abc import Hashable

from cudrv._array.strided import WordCopier
from cudrv._driver.launch import Launch
from cudrv._errors import Error
from cudrv._launch.memo import remember
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._runtime import Runtime
from cudrv._signals import tolerating

_CALLS_BEFORE_LOADING = 1000
_MOST_BYTES = 256 << 10  # in the slot, the times come after these
_TIMES = struct.Struct("=4Q")


class RoundTrips:
    """Sends one kernel's small plain calls as graphs, once it has made enough of them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._home = runtime, runtime.memory.streams.home
        self._calls = 0
        self._copier: WordCopier | None = None
        self._copies: dict[Hashable, tuple[tuple[Launch, bytes], tuple[Launch, bytes]]] = {}

    def count(self) -> None:
        """Count a call that was sent in the usual way, and load the copying kernel when that is due.

        The caller does not hold the state's lock.
        """
        self._calls += self._home.may_gather
        if self._calls == _CALLS_BEFORE_LOADING and self._home.may_gather:
            with tolerating(Error):  # the call has succeeded, and the next can go as it did
                self._copier = WordCopier(self._runtime)

    def send(self, launch: Launch, packed: bytes, block: int, slot: int, nbytes: int, first: int, timed: bool) -> bool:
        """Upload the `slot`, launch, and download what lies from `first` on. Return False if nothing was sent."""
        if self._copier is None or nbytes > _MOST_BYTES or not (launch.accepted and self._home.may_gather):
            return False
        if (copies := self._copies.get(key := (block, slot, nbytes, first, timed))) is None:
            first -= first % BLOCK_ALIGNMENT
            up, down = (slot + _MOST_BYTES, slot + _MOST_BYTES + _TIMES.size // 2) if timed else (0, 0)
            copy = self._copier.launch
            copies = copy(block, slot, nbytes, up), copy(slot + first, block + first, nbytes - first, down)
            remember(self._copies, key, copies)
        return self._home.submit_as_one(slot, (copies[0], (launch, packed), copies[1]))

    @staticmethod
    def seconds(slot: memoryview) -> list[float]:
        """Return how long the upload, the kernel and the download took, in a timed call that has finished."""
        began, uploaded, computed, ended = _TIMES.unpack_from(slot, _MOST_BYTES)
        return [(uploaded - began) * 1e-9, (computed - uploaded) * 1e-9, (ended - computed) * 1e-9]
