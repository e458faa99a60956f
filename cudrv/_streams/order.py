"""The order of work across streams, from what each operation reads and writes.

Device memory remembers its last write and its last read on each timeline. A read waits for the writes, and a write
for both. The ticks of the timeline that used it last have fields of their own, so that a launch which finds the memory
`readable_on` or `writable_on` its timeline has only to store its tick there. Clearing those two is always safe.

Any kernel may follow an address that was taken with `ptr`. So while there are such arrays, all launches and all other
work on those arrays form one sequence, whose latest timeline is `serial`. That costs nothing for each array. No
launch is gathered meanwhile, since the address may have gone to a library that waits for the device in its own way.

Callers hold the state's lock.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from cudrv._streams.pool import Streams
from cudrv._streams.timeline import Task, Timeline

History = dict[Timeline, tuple[int, int]]  # the ticks of the last write and of the last use


class Used(Protocol):
    """Device memory, with its history."""

    ptr: int
    timeline: Timeline
    written_at: int
    read_at: int
    others: History | None  # the other timelines'; it is replaced, and never changed
    readable_on: Timeline | None
    writable_on: Timeline | None


def history_of(used: Used) -> History:
    """Return the ticks of the last write and the last use of `used`, on each timeline that has used it."""
    return (used.others or {}) | {used.timeline: (used.written_at, max(used.written_at, used.read_at))}


class Order:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._driver = streams.driver
        self.addressable: set[Used] = set()  # the memory whose `ptr` was taken
        self.serial: Timeline | None = None

    def conflicts(self, used: Used, writes: bool) -> list[Task]:
        """Return the work that a read or a write of `used` must wait for."""
        tasks = [(timeline, ticks[writes]) for timeline, ticks in history_of(used).items()]
        if self.serial is not None and used in self.addressable:
            tasks.append((self.serial, self.serial.tick))
        return tasks

    def wait_for(self, used: Used, writes: bool) -> None:
        """Wait on the host for the work that conflicts with a read or a write of `used`."""
        for timeline, tick in self.conflicts(used, writes):
            timeline.wait(tick)

    def prepare(self, timeline: Timeline, used: Used, writes: bool) -> None:
        """Make `timeline` wait for the work that conflicts, and make it the timeline that `used` keeps ticks of."""
        if used.timeline is not timeline:
            others = history_of(used)
            written, last = others.pop(timeline, (0, 0))
            used.readable_on = used.writable_on = None
            used.others, used.timeline, used.written_at, used.read_at = others, timeline, written, last
        if used.others:
            for other, ticks in used.others.items():
                timeline.follow(other, ticks[writes])
            if writes:  # this tick comes after all of them, so it can stand for them
                used.written_at = timeline.advance()
                used.others = None
        if self.serial is not None and used in self.addressable:
            self.serialise(timeline)

    def serialise(self, timeline: Timeline) -> None:
        """Make `timeline` the latest in the one sequence of work, if an address taken with `ptr` calls for one."""
        if self.serial is not None and self.serial is not timeline:
            timeline.follow(self.serial, self.serial.tick)
            timeline.advance()
            self.serial = timeline

    def begin(self, timeline: Timeline, uses: Iterable[tuple[Used, bool]]) -> bool:
        """Order and stamp an operation that is about to be submitted. True if other streams have used its memory."""
        contested = False
        for used, writes in uses:
            if used.timeline is not timeline or used.others or self.serial:
                contested = contested or used.timeline is not timeline or bool(used.others)
                self.prepare(timeline, used, writes)
        tick = timeline.advance()
        for used, writes in uses:
            if writes:
                used.written_at = tick
            else:
                used.read_at = tick
        return contested

    def set_addressable(self, used: Used, addressable: bool) -> None:
        """Record whether kernels may reach `used` by its address.

        Its history joins the one sequence of work or, when it leaves, it takes the sequence's history with it.
        """
        change: Callable[[Used], None] = self.addressable.add if addressable else self.addressable.discard
        if self.serial is None:
            self._streams.set_gathering(False, "ptr")
            self.serial = self._streams.home
        self.addressable.add(used)
        self.begin(self._streams.home, [(used, True)])
        used.readable_on = used.writable_on = None
        change(used)
        if not self.addressable:
            self.serial = None
            self._streams.set_gathering(True, "ptr")

    # Memory that another library shares may be used on any of its streams, so these take in the whole context.

    def follow_context(self) -> None:
        """Make the home stream's later work wait for all the context's work so far."""
        home, events = self._streams.home, self._streams.events
        if self._driver.has_context_events and (event := events.take()) is not None:
            self._driver.record_context(event)
            self._driver.stream_wait(home.handle, event)
            events.give_back(event)
        else:
            self._driver.synchronize_context()

    def wait_for_context(self, used: Used) -> None:
        """Count all the context's work so far as a write of `used`."""
        self.follow_context()
        self.begin(self._streams.home, [(used, True)])

    def make_context_wait(self, timeline: Timeline) -> None:
        """Make all the context's later work wait for `timeline`."""
        timeline.mark(handle_is_good=True)
        if self._driver.has_context_events and (event := timeline.event_for(timeline.tick)):
            self._driver.context_wait(event)
        else:
            timeline.wait(timeline.tick)
