"""The host memory of our own that staged copies pass through."""

from typing import NamedTuple

import numpy as np

from cudrv._driver.driver import Driver
from cudrv._host import address_of

SKEW = 2048  # large arrays start near a page boundary, and a copy between like page offsets is slower


class StagingMemory:
    """Page-locked memory or, where the driver refuses that, ordinary memory, which is only slower."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self._driver = driver
        locked = driver.host_malloc(nbytes)
        self._pageable = None if locked else np.empty(nbytes, np.uint8)
        self.address = address_of(self._pageable) if self._pageable is not None else locked or 0

    def close(self) -> None:
        if self._pageable is None:
            self._driver.host_free(self.address)


class LaneSlot(NamedTuple):
    """A place for one chunk of a large copy, with the stream on which it crosses the bus."""

    address: int
    stream: int
