"""A pool of the driver's events, and the way to wait for one. Callers of the pool hold the state's lock."""

import os
import time
from collections.abc import Callable

from cudrv._driver.driver import Driver
from cudrv._errors import OutOfMemoryError
from cudrv._signals import tolerating

_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.002  # a shorter one would last about as long anyway


def poll(done: Callable[[], bool]) -> None:
    """Wait in Python, where Ctrl-C works. Sleeping adds at most a fiftieth to the wait."""
    start = time.perf_counter()
    while not done():
        pause = (time.perf_counter() - start) / 50
        os.sched_yield() if pause < _SHORTEST_SLEEP else time.sleep(min(pause, _LONGEST_SLEEP))


class Events:
    """Events that are made on demand and used again. `free_memory` frees device memory without needing an event."""

    def __init__(self, driver: Driver, free_memory: Callable[[], object] = lambda: None, timed: bool = False) -> None:
        self._driver, self._free_memory, self._timed = driver, free_memory, timed
        self._all: list[int] = []
        self.spare: list[int] = []
        self.give_back = self.spare.append

    def take(self) -> int | None:
        """Take an event from the pool, or return None if memory is too short. The caller then waits on the host."""
        if not (self.spare or self.ensure_spare()):
            self._free_memory()
        return self.spare.pop() if self.spare or self.ensure_spare() else None

    def ensure_spare(self) -> bool:
        """Make an event if the pool has none, without freeing memory for it. Return whether it now has one."""
        if not self.spare:
            with tolerating(OutOfMemoryError):
                self.make_spares(1)
        return bool(self.spare)

    def make_spares(self, count: int) -> None:
        """Make events until the pool has at least `count`."""
        while len(self.spare) < count:
            self._all.append(self._driver.create_event(self._timed))
            self.spare.append(self._all[-1])

    def close(self) -> None:
        self.spare.clear()
        while self._all:
            self._driver.destroy_event(self._all.pop())
