"""One stream, with a count of the operations that were submitted to it.

Each operation has a number, its tick. A timeline and a tick on it name a piece of work, which can be polled or waited
for. A mark is an event that stands for all the ticks up to some point. An event costs a fifth of a launch, so marks
are made only where another stream may need one.

Launches that arrive back to back are gathered in a list, and sent together. Their ticks advance as usual. Whatever else
is done with the stream asks for its `handle`, which sends the list first, and the alarm sends what a program leaves.
While launches are timed, a list holds only those of one kernel from one line, since it is timed as a whole.

Callers hold the state's lock. They advance the tick before they submit the work, so an interrupt can only make work
seem pending that was never submitted.
"""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from cudrv import _trace
from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._driver.driver import Driver
from cudrv._driver.launch import Launch
from cudrv._errors import Error, OutOfMemoryError
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._streams import alarm
from cudrv._streams.batches import LENGTHS, Batches, Pending
from cudrv._streams.events import Events, poll
from cudrv._streams.stopwatch import Stopwatch
from cudrv._trace import Label

_SPINS = 300  # polls in `spin`
_MARKS_BEFORE_POLLING = 32
# Gathering begins after this many launches in a row, with no longer than this between one and the next.
_STREAK, _LONGEST_GAP = 8, 10e-6


class Resources(NamedTuple):
    """What all of a state's timelines use."""

    driver: Driver
    events: Events
    batches: Batches
    stopwatch: Stopwatch
    lock: Any  # the state's, which only the alarm takes here


class Timeline:
    def __init__(self, resources: Resources, handle: int, number: int, foreign: bool = False) -> None:
        self.driver, self._events, self._batches, self._stopwatch, self._lock = resources
        self._handle = handle
        self.number = number  # for traces
        self._wait_event = [("stream/wait", {"stream": number})]
        self.foreign = foreign  # it is another library's
        # Its owner may destroy it, so its handle is good only during a call that names it.
        self.transient = foreign and handle != CU_STREAM_LEGACY
        self.precise = False  # every operation is marked, so that another stream waits for no more than it must
        self.may_gather = False
        self.label: Label | None = None  # under which launches are timed, both those in the list and those to come
        self._list_label: tuple[Any, ...] = ()  # a label, a number of launches, and the label for so many
        self.tick = self.completed = 0
        self._marks: deque[tuple[int, int]] = deque()  # ticks and their events, oldest first
        self._followed: dict[Timeline, int] = {}  # the tick of each other timeline that this one has waited for
        self._pending: Pending = []
        self._length = 0  # at which the list is sent; 0 while it is not gathering
        self._gathered_to = 0  # the tick of the list's last launch
        self._streak = 0  # how many launches have come back to back
        self._lists_sent = self._lists_seen = 0  # the alarm has seen the second, and so can tell a quiet interval
        self._launched_at = 0.0

    @property
    def handle(self) -> int:
        """The driver's stream. Asking for it sends any gathered launches, so that other work comes after them."""
        if self._streak:
            self.send()
        return self._handle

    def advance(self) -> int:
        """Return the tick of an operation that is about to be submitted."""
        self.tick += 1
        return self.tick

    # Commands

    def submit(self, launch: Launch, packed: bytes) -> None:
        """Launch a kernel, or add it to the gathered list. OutOfMemoryError means that this launch was not made."""
        if self._length and launch.accepted:
            if len(self._pending) >= self._length:
                self._send_list()
                self._length = min(2 * self._length, LENGTHS[-1])
            self._gathered_to = self.tick
            self._pending.append((launch, packed))
            return
        if self._length:  # a shape's first launch goes by itself, so that the driver can refuse it in its own call
            self.send()
        if self.may_gather:
            self._streak = self._streak + 1 if perf_counter() - self._launched_at < _LONGEST_GAP else 1
        if self.label is None:
            self.driver.launch(launch, packed, self._handle)
        else:
            self._launch(1, self.driver.launch, launch, packed, self._handle)
        launch.accepted = launch.suits_graphs
        if self.precise:
            self._mark_launches(self.tick)
        if self.may_gather:
            if self._streak >= _STREAK and alarm.watch(self._send_if_quiet):
                self._length, self._lists_seen = LENGTHS[0], -1
            self._launched_at = perf_counter()

    def submit_alone(self, launch: Launch, packed: bytes) -> None:
        """Launch a kernel at once, with no gathering and no mark."""
        self._launch(1, self.driver.launch, launch, packed, self.handle)

    def submit_graph(self, executable: int, launches: int) -> None:
        self._launch(launches, self.driver.launch_graph, executable, self.handle)

    def set_label(self, label: Label | None) -> None:
        """Time the launches that follow under `label`. Those gathered under another label are sent first."""
        if label != self.label:
            self.send()
        self.label = label

    def time_as(self, name: str | None) -> None:
        """Have the launches that follow timed, as those of `name` from the user's present line; or else not timed."""
        if name is not None and _trace.files:
            self.set_label(self._stopwatch.kernel_label(name, self.number, _trace.user_site()))
        elif self.label is not None:
            self.set_label(None)

    def _launch(self, launches: int, call: Callable[..., None], *arguments: object) -> None:
        """Make a driver call that launches so many kernels."""
        if not _trace.files:  # a launcher sets no label once the trace has ended, and so leaves the last one here
            self.label = None
        if (label := self.label) is None:
            call(*arguments)
            return
        if launches > 1:
            if self._list_label[:2] != (label, launches):  # a loop's lists are alike, and a file remembers their text
                self._list_label = label, launches, label._replace(fields=label.fields | {"launches": launches})
            label = self._list_label[2]
        self._stopwatch.measure(self._handle, (label, call, arguments))

    def submit_as_one(self, slot: int, launches: tuple[tuple[Launch, bytes], ...]) -> bool:
        """Send the launches as the graph that is kept for a page-locked slot. Return False if none was sent."""
        return self._batches.send_whole(("slot", slot), launches, self.handle)

    def _send_list(self) -> None:
        self._batches.send(self._pending, self._handle, self._launch)
        self._lists_sent += 1
        if self.precise:
            self._mark_launches(self._gathered_to)

    def _mark_launches(self, tick: int) -> None:
        """Mark the launches up to `tick`, unless memory is too short for an event.

        They have been made, so this must not seem to be their failure, and a later mark will cover them. No memory is
        freed for the event, since the call may be using a block that is still in the nursery.
        """
        try:
            if self._events.ensure_spare():
                self._mark(tick, by_stream=True)
        except OutOfMemoryError as error:
            reraise_if_signalled(error)
            return

    def send(self) -> None:
        """Send what was gathered. The next launches are made at once, until they too come back to back."""
        if self._length:
            if self._pending:
                self._send_list()
            self._length = 0
            alarm.unwatch(self._send_if_quiet)
        self._streak = 0

    def abandon(self) -> int:
        """Drop any unsent launches, which only a failed driver leaves, and return the handle for destroying it."""
        self._pending.clear()
        return self.handle

    def _send_if_quiet(self) -> None:
        """Send the gathered list if none has been sent since the last call. The alarm's thread calls this."""
        if self._lists_seen != self._lists_sent:
            self._lists_seen = self._lists_sent
        elif self._lock.acquire(False):
            try:
                alarm.unwatch(self._send_if_quiet)
                if self.driver.fault is None:
                    with tolerating(Error):  # the next operation meets it again, and has a caller to tell
                        self.send()
            finally:
                self._lock.release()

    def memset(self, ptr: int, value: int, width: int, count: int) -> None:
        self.driver.memset(ptr, value, width, count, self.handle)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self.driver.copy(destination, source, nbytes, self.handle)

    def resume(self) -> None:
        """Order a foreign stream after our earlier work on its handle, at the start of a call that names it.

        The handle may by now name a new stream, which has waited for nothing that the old one did.
        """
        self._followed.clear()
        if self._marks:
            self.driver.stream_wait(self.handle, self._marks[-1][1])

    def finish(self, contested: bool = False) -> None:
        """End an operation. It is marked if another stream may come to wait for it, or has been using its memory."""
        if contested or self.precise or self.foreign:
            self.mark(handle_is_good=True)

    # Marks

    def mark(self, handle_is_good: bool = False) -> None:
        """Record an event that stands for all that was submitted so far, if one can be had."""
        if self._pending:
            self.send()
        self._mark(self.tick, handle_is_good or not self.transient)

    def _mark(self, tick: int, by_stream: bool) -> None:
        """Record a mark for `tick`: on the stream if `by_stream`, and otherwise for all the context's work."""
        marks = self._marks
        if tick <= (marks[-1][0] if marks else self.completed):
            return
        if len(marks) >= _MARKS_BEFORE_POLLING:
            self.done(marks[len(marks) // 2][0])
        if (by_stream or self.driver.has_context_events) and (event := self._events.take()) is not None:
            self.driver.record(event, self._handle) if by_stream else self.driver.record_context(event)
            marks.append((tick, event))
        elif self.transient:
            self.driver.synchronize_context()
            self._note_completed(tick)

    def _mark_for(self, tick: int) -> tuple[int, int] | None:
        """Return the earliest mark that covers `tick`, if there is one."""
        if self._marks and self._marks[-1][0] >= tick:
            for mark in self._marks:
                if mark[0] >= tick:
                    return mark
        return None

    def event_for(self, tick: int) -> int | None:
        """Return an event that completes no earlier than `tick`, or None if that has completed or none can be had."""
        if tick > self.completed and self._mark_for(tick) is None:
            self.mark()
        mark = self._mark_for(tick) if tick > self.completed else None
        return mark and mark[1]

    # Waiting

    def done(self, tick: int) -> bool:
        """Has the work up to `tick` finished? It asks the driver, and does not wait."""
        if self.transient:
            self.event_for(tick)
        if tick <= self.completed:
            return True
        mark = self._mark_for(tick) if self._marks else None
        if not (self.driver.event_done(mark[1]) if mark else self.driver.stream_done(self.handle)):
            return False
        self._note_completed(mark[0] if mark else self.tick)
        return True

    def _note_completed(self, tick: int) -> None:
        """Record that `tick` has completed, take back its marks' events, and flush printf output and device times."""
        self.completed = tick
        while self._marks and self._marks[0][0] <= tick:
            self._events.give_back(self._marks.popleft()[1])
        if self.driver.prints and tick == self.tick and not self.foreign:
            self.driver.flush_printf(self.handle)
        if self._stopwatch.outstanding:
            self._stopwatch.collect_if_due()

    def spin(self, tick: int) -> bool:
        """Wait for about as long as a small kernel takes, and return whether that was enough."""
        if self._streak:
            self.send()
        if tick <= self.completed:
            return True
        if _trace.on:
            _trace.repeat(self._wait_event, _trace.user_site())
        if self._marks or self.transient:
            return any(self.done(tick) for _ in range(_SPINS))
        handle, stream_done = self._handle, self.driver.stream_done  # the usual wait, with less between the polls
        for _ in range(_SPINS):
            if stream_done(handle):
                self._note_completed(self.tick)
                return True
        return False

    def wait(self, tick: int) -> None:
        if not self.spin(tick):
            poll(lambda: self.done(tick))

    def follow(self, other: "Timeline", tick: int) -> None:
        """Make work that is submitted here from now on wait for `other` to reach `tick`."""
        if other is self or tick <= other.completed or tick <= self._followed.get(other, 0):
            return
        if (event := other.event_for(tick)) is None:
            other.wait(tick)
            return
        self.driver.stream_wait(self.handle, event)
        self._followed[other] = tick
        if _trace.on:
            _trace.emit("stream/follow", stream=self.number, other=other.number)


Task = tuple[Timeline, int]
