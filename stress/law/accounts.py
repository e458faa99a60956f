"""The device's times in a traced program, which must account for all of its work, once."""

from collections import Counter

from stress.machine import count_event, reached


class Accounts:
    """It stands in for a trace file, and so is told the times."""

    def __init__(self):
        self._launches = 0
        self._submitted, self._timed = Counter(), Counter()  # bytes in each direction
        self._impossible = []

    def __call__(self, kind, fields, *_):
        count_event(kind, fields)
        if kind in ("upload", "download"):
            self._submitted[kind] += sum(fields["sizes"])

    def note_all(self, events, *_):
        for kind, fields in events:
            self(kind, fields)

    def note_times(self, labels, start, seconds):
        reached["traced plain call"] += len(labels) > 1
        for (kind, fields, *_), duration in zip(labels, seconds, strict=True):
            if kind == "device/kernel":
                self._launches += fields["launches"]
                reached["traced list of launches"] += fields["launches"] > 1 and "graph" not in fields["name"]
            else:
                self._timed[fields["direction"]] += fields["nbytes"]
            if start < 0 or duration < 0:
                self._impossible.append((fields, start, duration))

    def check(self, memory):
        """Each of the stopwatch's events is in exactly one place."""
        stopwatch = memory.streams.stopwatch
        places = [*stopwatch._events.spare, *(anchor.event for anchor in stopwatch._anchors)]
        places += [event for queue in stopwatch.outstanding.values() for each in queue for event in each.events]
        assert sorted(places) == sorted(stopwatch._events._all), "a timed event has leaked, or is used twice"
        assert not self._impossible, f"impossible times: {self._impossible}"

    def finish(self, memory, cancels_copies):
        """Once the state has closed. A loop over tiles cancels the copies that it turns out not to need."""
        assert self._launches == memory.launches, f"{self._launches} of {memory.launches} launches were timed"
        agree = self._timed <= self._submitted if cancels_copies else self._timed == self._submitted
        assert agree, f"the bytes timed are {self._timed}, but those moved are {self._submitted}"
