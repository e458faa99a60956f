"""The device's time for each kernel and transfer, while a trace is written.

Work is submitted between timed events of its own. The first is recorded just before the work, and so after any wait for
another stream or for the host. The events are read later, once they have completed, and are then used again.

An event's time is known only relative to another's. An anchor is an event on a stream that has no other work, so that
it completes as it is recorded, at a known time on the trace's clock.

Timing never makes work fail. Work whose events the driver refuses is reported with no seconds, and an interrupt can
lose one measurement. Callers hold the state's lock.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudrv import _trace
from cudrv._driver.driver import Driver
from cudrv._errors import Error
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._streams.events import Events, poll
from cudrv._trace import Label

# The driver's own queue holds about a thousand launches for each stream, so it usually makes the host wait first.
_MOST_OUTSTANDING = 4096
_ANCHOR_LIFE = 0.5  # seconds; the two clocks drift apart, and the driver gives a difference in single precision


Step = tuple[Label, Callable[..., object], tuple[Any, ...]]  # a call that submits work, and its arguments


@dataclass(slots=True, eq=False)
class _Anchor:
    event: int
    time: float


@dataclass(slots=True, eq=False)
class _Measurement:
    labels: list[Label]
    events: list[int]  # one before each label's work, and one after the last
    anchor: _Anchor
    submitted: float


class Stopwatch:
    """Times one state's work on the device. `state` is the key by which a trace knows that state."""

    def __init__(self, driver: Driver, state: int) -> None:
        self._driver, self._state = driver, state
        self._events = Events(driver, timed=True)
        self._anchor_stream = 0
        self._anchors: list[_Anchor] = []  # the newest last
        self._anchor_expires = self._due = 0.0
        # By the stream's handle, oldest first. A stream's events complete in order.
        self.outstanding: defaultdict[int, deque[_Measurement]] = defaultdict(deque)

    def close(self) -> None:
        self.outstanding.clear()
        self._anchors.clear()
        self._events.close()
        if stream := self._anchor_stream:
            self._anchor_stream = 0
            self._driver.destroy_stream(stream)

    # Labels, for while a trace is written

    def kernel_label(self, name: str, stream: int, site: _trace.Site) -> Label:
        fields = {"state": self._state, "stream": stream, "name": name, "launches": 1}
        return Label("device/kernel", fields, site, _trace.files)

    def transfer_label(self, upload: bool, nbytes: int, stream: int, site: _trace.Site) -> Label:
        direction = "upload" if upload else "download"
        fields = {"state": self._state, "stream": stream, "direction": direction, "nbytes": nbytes}
        return Label("device/transfer", fields, site, _trace.files)

    # Recording

    def measure(self, stream: int, *steps: Step) -> None:
        """Make the steps' calls, which submit to `stream`, between timed events. If one raises, none is reported."""
        now, spare, count = _trace.now(), self._events.spare, len(steps) + 1
        if now >= self._due:
            self.collect()
        timed = (len(spare) >= count and now < self._anchor_expires) or self._prepare(count)
        events = spare[-count:]  # they stay in the pool until all has gone well
        now = _trace.now()
        timed = timed and self._record(events[0], stream)
        labels = []
        for label, submit, arguments in steps:
            submit(*arguments)
            labels.append(label)
            timed = timed and self._record(events[len(labels)], stream)
        if timed:
            del spare[-count:]
            self.outstanding[stream].append(_Measurement(labels, events, self._anchors[-1], now))
        else:
            report(labels, now, [0.0] * len(labels))

    def _record(self, event: int, stream: int) -> bool:
        """Record an event, and return False if the driver refuses."""
        try:
            self._driver.record(event, stream)
        except Error as error:
            reraise_if_signalled(error)
            self._driver.check_alive()
            return False
        return True

    def _prepare(self, count: int) -> bool:
        """Make sure of a recent anchor and `count` spare events. Return False if the driver refuses."""

        def has_room() -> bool:
            return sum(map(len, self.outstanding.values())) < _MOST_OUTSTANDING

        poll(lambda: has_room() or self.has_reported(_trace.now()))
        with tolerating(Error):
            if _trace.now() >= self._anchor_expires:
                self._renew_anchor()
            self._events.make_spares(count)
            return True
        self._driver.check_alive()
        return False

    def _renew_anchor(self) -> None:
        """Record a new anchor, and put the events of those that no measurement needs back in the pool."""
        self._anchor_stream = self._anchor_stream or self._driver.create_stream()
        self._events.make_spares(1)
        anchor = _Anchor(self._events.spare[-1], _trace.now())
        self._driver.record(anchor.event, self._anchor_stream)
        del self._events.spare[-1]
        needed = {each.anchor for queue in self.outstanding.values() for each in queue}
        old, self._anchors = self._anchors, [*(each for each in self._anchors if each in needed), anchor]
        self._anchor_expires = anchor.time + _ANCHOR_LIFE
        self._events.spare += [each.event for each in old if each not in needed]

    # Reading

    def collect_if_due(self) -> None:
        if _trace.now() >= self._due:
            self.collect()

    def collect(self, waiting: bool = False) -> None:
        """Report the work that has finished. `waiting` means that the caller will ask again until there is some."""
        self._due = _trace.now() + _trace.reading_interval
        if not self.outstanding:
            return
        try:
            self._driver.despite_captures(self._read_finished, waiting)
        except Error as error:
            reraise_if_signalled(error)
            self._driver.check_alive()
            while self.outstanding:  # or whoever waits for them might never end
                for measurement in self.outstanding.popitem()[1]:
                    self._retire(measurement, measurement.submitted, [0.0] * len(measurement.labels))

    def has_reported(self, time: float) -> bool:
        """Collect, and say whether that leaves none of the work that had been submitted by `time`."""
        self.collect(waiting=True)
        return all(queue[0].submitted > time for queue in self.outstanding.values() if queue)

    def _read_finished(self, waiting: bool) -> None:
        elapsed = self._driver.seconds_if_done
        for stream, queue in list(self.outstanding.items()):
            while queue:
                measurement = queue[0]
                events, anchor = measurement.events, measurement.anchor
                if waiting and not self._driver.event_done(events[-1]):
                    break
                if (last := elapsed(events[-2], events[-1])) is None:
                    break
                seconds: list[Any] = [*map(elapsed, events[:-2], events[1:-1]), last]  # the earlier ones are done too
                start = measurement.submitted
                if (offset := elapsed(anchor.event, events[0])) is not None:
                    # Work cannot begin before it is submitted. If it seems to, the anchor was held up.
                    anchor.time = max(anchor.time, start - offset)
                    start = anchor.time + offset
                del queue[0]
                self._retire(measurement, start, seconds)
            else:
                del self.outstanding[stream]

    def _retire(self, measurement: _Measurement, start: float, seconds: Sequence[float]) -> None:
        """Report a measurement, and put its events back in the pool."""
        self._events.spare += measurement.events
        report(measurement.labels, start, seconds)


def report(labels: list[Label], start: float, seconds: Sequence[float]) -> None:
    """Write the times of steps that ran one after another from `start`."""
    for file in labels[0].files:
        file.note_times(labels, start, seconds)
