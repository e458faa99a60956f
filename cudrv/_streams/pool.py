"""A state's streams: the home stream, Accelerate's reservoir of others, and those of other libraries.

Callers hold the state's lock, except for `foreign`, whose changes are single dictionary operations.
"""

import threading
from collections import deque
from collections.abc import Callable

from cudrv import _trace
from cudrv._driver import abi
from cudrv._driver.driver import Driver
from cudrv._streams.batches import Batches
from cudrv._streams.events import Events
from cudrv._streams.stopwatch import Stopwatch
from cudrv._streams.timeline import Resources, Task, Timeline

_BUSY_STREAMS = 32


class Streams:
    """All of a state's timelines, and the events, graphs and stopwatch that they share."""

    def __init__(self, driver: Driver, lock: object, free_memory: Callable[[], object], state: int) -> None:
        self.driver = driver
        self.events, self.batches = Events(driver, free_memory), Batches(driver)
        self.stopwatch = Stopwatch(driver, state)
        self.resources = Resources(driver, self.events, self.batches, self.stopwatch, lock)
        self._gathering = False
        self._gathering_allowed = {"settings": False}  # by reason; see `set_gathering`
        self._own: list[Timeline] = []
        self._foreign: dict[object, Timeline] = {}
        self._per_thread = threading.local()
        self._reservoir: deque[Timeline] = deque()
        self._lent: dict[Timeline, bool] = {}  # with whether another library has been given its handle
        self.home = self.create()
        self.home_handle = self.home.handle
        self.home.precise = False  # until there is another stream that could wait for it

    def close(self) -> None:
        self.set_gathering(False)
        self.batches.clear()
        self.events.close()
        self.stopwatch.close()
        while self._own:
            self.driver.destroy_stream(self._own.pop().abandon())

    def _timeline(self, handle: int, foreign: bool) -> Timeline:
        return Timeline(self.resources, handle, len(self._own) + len(self._foreign), foreign)

    def create(self) -> Timeline:
        self._own.append(timeline := self._timeline(self.driver.create_stream(), foreign=False))
        timeline.precise = True
        if _trace.on:
            _trace.emit("stream/new", stream=timeline.number)
        return timeline

    def acquire(self) -> Timeline:
        """Lend the first idle stream in the reservoir, or else a new one; but the oldest if very many are busy."""
        timeline = next((timeline for timeline in self._reservoir if timeline.done(timeline.tick)), None)
        if timeline is None and len(self._reservoir) >= _BUSY_STREAMS:
            timeline = self._reservoir[0]
        if timeline is None:
            timeline = self.create()
        else:
            self._reservoir.remove(timeline)
        self._lent[timeline] = False
        timeline.may_gather = self._gathering
        self.home.precise = True
        return timeline

    def release(self, timeline: Timeline) -> None:
        """Put a lent stream back in the reservoir. Its work may be unfinished."""
        if timeline in self._lent:
            del self._lent[timeline]
            self._reservoir.append(timeline)
        self.home.precise = bool(self._lent)

    def set_gathering(self, gathering: bool, reason: str = "settings") -> None:
        """Allow or forbid gathering for one `reason`. Launches are gathered only while no reason forbids it."""
        self._gathering_allowed[reason] = gathering
        self._gathering = gathering = all(self._gathering_allowed.values())
        for timeline, exposed in {self.home: False, **self._lent}.items():
            timeline.may_gather = gathering and not exposed
        self.send()

    def send(self) -> None:
        """Give the driver every gathered launch."""
        for timeline in self._own if self.driver.fault is None else ():
            timeline.send()

    def expose(self, timeline: Timeline) -> int:
        """Return a stream's handle for another library. Gathering stops there, since that may add work at any time."""
        self._lent[timeline], timeline.may_gather = True, False
        return timeline.handle

    def foreign(self, handle: int) -> Timeline:
        """Return the timeline of another library's stream."""
        if (known := self._foreign.get(handle := handle or abi.CU_STREAM_LEGACY)) is not None:
            return known
        if handle == self.home_handle:
            return self.home
        key: object = handle
        if handle == abi.CU_STREAM_PER_THREAD:  # each thread has its own, and a thread's number is reused after it
            key = vars(self._per_thread).setdefault("key", object())
        return self._foreign.get(key) or self._foreign.setdefault(key, self._timeline(handle, foreign=True))

    def unfinished(self, besides: Timeline | None = None) -> list[Task]:
        """Return tasks that stand for everything submitted so far."""
        timelines = [*self._own, *self._foreign.values()]
        return [(each, each.tick) for each in timelines if each is not besides and not each.done(each.tick)]
