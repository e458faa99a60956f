"""Streams, the reservoir, and the order of work across streams.

Each stream is a Timeline that counts the operations submitted to it, so a task is a timeline and a tick.
Events are recorded only where another stream may need one: work on the home stream alone records none.
Memory remembers the ticks of its last write and read (`Used`), and all ordering follows from those.

A user of these classes holds the state's lock, and goes: `begin`, submit, `finish`.
Stamping first means that an interrupt can only make work seem pending that was never submitted.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from cudrv import _trace
from cudrv._driver import abi
from cudrv._driver.driver import Driver
from cudrv._errors import CudaError, OutOfMemoryError

_SPINS = 300
_LONGEST_SLEEP = 0.002
_BUSY_STREAMS = 32
_MARKS_BEFORE_POLLING = 32


def poll(done: Callable[[int], bool], argument: int) -> None:
    """Wait in Python, where Ctrl-C works. Sleeping adds at most a fiftieth to the wait."""
    for _ in range(_SPINS):
        if done(argument):
            return
    start = time.perf_counter()
    while not done(argument):
        time.sleep(min((time.perf_counter() - start) / 50, _LONGEST_SLEEP))


class Timeline:
    __slots__ = ("_driver", "_followed", "_marks", "_streams", "completed", "foreign", "handle", "number", "tick")

    def __init__(self, streams: "Streams", handle: int, number: int, foreign: bool = False) -> None:
        self._streams = streams
        self._driver = streams.driver
        self._marks: deque[tuple[int, int]] = deque()  # ticks and their events, oldest first
        self._followed: dict[Timeline, int] = {}
        self.handle = handle
        self.number = number  # for traces
        self.foreign = foreign  # its owner may destroy it, so it is marked after every operation
        self.tick = 0
        self.completed = 0

    def advance(self) -> int:
        self.tick += 1
        return self.tick

    def mark(self) -> None:
        """Record an event that stands for all that was submitted so far, if one can be had."""
        marks = self._marks
        if self.tick <= (marks[-1][0] if marks else self.completed):
            return
        if len(marks) >= _MARKS_BEFORE_POLLING:
            self.done(marks[len(marks) // 2][0])
        if (event := self._streams.take_event()) is not None:
            self._driver.record(event, self.handle)
            marks.append((self.tick, event))

    def resume(self) -> None:
        """A foreign handle may by now name a new stream, which has waited for nothing that the old one did."""
        self._followed.clear()
        if self._marks:
            self._driver.stream_wait(self.handle, self._marks[-1][1])

    def recover(self) -> None:
        """After a failure, mark a foreign stream while its handle is still good, or else write the ticks off."""
        try:
            self.mark()
        except CudaError:
            if self._marks:
                self._marks[-1] = (self.tick, self._marks[-1][1])
            else:
                self.completed = self.tick

    def _mark_covering(self, tick: int) -> tuple[int, int] | None:
        if self._marks and self._marks[-1][0] >= tick:
            for mark in self._marks:
                if mark[0] >= tick:
                    return mark
        return None

    def done(self, tick: int) -> bool:
        if tick <= self.completed:
            return True
        mark = self._mark_covering(tick) if self._marks else None
        if not (self._driver.event_done(mark[1]) if mark else self._driver.stream_done(self.handle)):
            return False
        self._reached(mark[0] if mark else self.tick)
        return True

    def _reached(self, tick: int) -> None:
        self.completed = tick
        while self._marks and self._marks[0][0] <= self.completed:
            self._streams.spare_events.append(self._marks.popleft()[1])
        if self._driver.prints and self.completed == self.tick and not self.foreign:
            self._driver.flush_printf(self.handle)

    def wait(self, tick: int) -> None:
        if tick > self.completed:
            if _trace.on:
                _trace.emit("stream/wait", stream=self.number)
            if not self._marks and tick == self.tick:  # the usual wait, with less between the polls
                poll(self._driver.stream_done, self.handle)
                self._reached(tick)
            else:
                poll(self.done, tick)

    def follow(self, other: "Timeline", tick: int) -> None:
        """Make work submitted here from now on wait for `other` to reach `tick`."""
        if other is self or tick <= other.completed or tick <= self._followed.get(other, 0):
            return
        if other._mark_covering(tick) is None:
            other.mark()
        if (mark := other._mark_covering(tick)) is None:
            other.wait(tick)
            return
        self._driver.stream_wait(self.handle, mark[1])
        self._followed[other] = mark[0]
        if _trace.on:
            _trace.emit("stream/follow", stream=self.number, other=other.number)


Away = dict[Timeline, tuple[int, int]]  # the ticks of the last write and the last use


class Used(Protocol):
    """Device memory with its history. Work on the home stream has fields of its own, for speed."""

    ptr: int
    written_at: int
    read_at: int
    away: Away | None


class Streams:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.relieve: Callable[[], object] = lambda: None  # frees memory without needing an event
        self.spare_events: list[int] = []
        self._events: list[int] = []
        self._own: list[Timeline] = []
        self._foreign: dict[tuple[int, object], Timeline] = {}
        self._per_thread = threading.local()
        self.home = self.create()
        self._reservoir: deque[Timeline] = deque()
        self.lent: set[Timeline] = set()  # while there are any, home work is marked too, to keep waits exact

    def close(self) -> None:
        while self._events:
            self.driver.destroy_event(self._events.pop())
        while self._own:
            self.driver.destroy_stream(self._own.pop().handle)

    def recover(self) -> None:
        for timeline in list(self._foreign.values()):
            timeline.recover()

    def create(self) -> Timeline:
        timeline = Timeline(self, self.driver.create_stream(), len(self._own) + len(self._foreign))
        self._own.append(timeline)
        if _trace.on:
            _trace.emit("stream/new", stream=timeline.number)
        return timeline

    def acquire(self) -> Timeline:
        """The first idle stream in the reservoir, or else a new one; but the oldest if very many are busy."""
        timeline = next((timeline for timeline in self._reservoir if timeline.done(timeline.tick)), None)
        if timeline is None and len(self._reservoir) >= _BUSY_STREAMS:
            timeline = self._reservoir[0]
        if timeline is None:
            timeline = self.create()
        else:
            self._reservoir.remove(timeline)
        self.lent.add(timeline)
        return timeline

    def release(self, timeline: Timeline) -> None:
        if timeline in self.lent:
            self.lent.remove(timeline)
            self._reservoir.append(timeline)

    def foreign(self, handle: int) -> Timeline:
        """The timeline of another library's stream."""
        if handle == self.home.handle:
            return self.home
        handle = handle or abi.CU_STREAM_LEGACY
        # Each thread has its own stream under that handle, and a thread's number is reused after it.
        own = vars(self._per_thread).setdefault("token", object()) if handle == abi.CU_STREAM_PER_THREAD else None
        key = (handle, own)
        if key not in self._foreign:
            self._foreign.setdefault(key, Timeline(self, handle, len(self._own) + len(self._foreign), foreign=True))
        return self._foreign[key]

    def take_event(self) -> int | None:
        """None if memory is too short for one: the caller then waits on the host."""
        if self.spare_events:
            return self.spare_events.pop()
        for _ in range(2):
            try:
                event = self.driver.create_event()
            except OutOfMemoryError:
                self.relieve()
            else:
                self._events.append(event)
                return event
        return None

    def unfinished(self, besides: Timeline | None = None) -> list[tuple[Timeline, int]]:
        """Tasks that stand for everything submitted so far."""
        timelines = [*self._own, *self._foreign.values()]
        pending = [timeline for timeline in timelines if timeline is not besides and not timeline.done(timeline.tick)]
        for timeline in pending:
            timeline.mark()
        return [(timeline, timeline.tick) for timeline in pending]

    def _await(self, wait: Callable[[Timeline, int], None], used: Used, writes: bool) -> None:
        """Wait for the work that a read or write of `used` conflicts with."""
        wait(self.home, used.read_at if writes and used.read_at > used.written_at else used.written_at)
        if used.away:
            for timeline, ticks in used.away.items():
                wait(timeline, ticks[writes])

    def wait_for(self, used: Used, writes: bool) -> None:
        """On the host."""
        self._await(Timeline.wait, used, writes)

    def _stamp(self, timeline: Timeline, used: Used, writes: bool) -> None:
        """Note that `timeline`'s latest tick uses `used`. A write was ordered after all else, so it replaces it."""
        tick = timeline.tick
        if timeline is self.home:
            if writes:
                used.written_at = tick
                used.away = None
            else:
                used.read_at = tick
        elif writes:
            used.away = {timeline: (tick, tick)}
        else:
            away = used.away or {}
            used.away = away | {timeline: (away[timeline][0] if timeline in away else 0, tick)}

    def begin_all(self, timeline: Timeline, uses: list[tuple[Used, bool]]) -> bool:
        """Order and stamp an operation that is about to be submitted. True if other streams have used its memory."""
        contested = False
        for used, writes in uses:
            if used.away or timeline is not self.home:
                self._await(timeline.follow, used, writes)
                contested = True
        timeline.tick += 1
        for used, writes in uses:
            self._stamp(timeline, used, writes)
        return contested

    def begin(self, timeline: Timeline, used: Used, writes: bool) -> None:
        self.begin_all(timeline, [(used, writes)])

    def finish(self, timeline: Timeline, contested: bool = False) -> None:
        """Mark the operation just submitted, if another stream may come to wait for it and no more."""
        if contested or self.lent or timeline is not self.home:
            timeline.mark()

    # Memory that another library shares may be used on any of its streams, so these take in the whole context.

    def absorb(self, used: Used) -> None:
        """Count all the context's work so far as a write of `used`."""
        if self.driver.has_context_events and (event := self.take_event()) is not None:
            self.driver.record_context(event)
            self.driver.stream_wait(self.home.handle, event)
            self.spare_events.append(event)
        else:
            self.driver.synchronize_context()
        self.begin(self.home, used, writes=True)

    def publish(self, timeline: Timeline) -> None:
        """Make all the context's later work wait for `timeline`."""
        timeline.mark()
        if self.driver.has_context_events and (mark := timeline._mark_covering(timeline.tick)):
            self.driver.context_wait(mark[1])
        else:
            timeline.wait(timeline.tick)
