"""`cudrv trace perfetto`: the Trace Event JSON that Perfetto and chrome://tracing open, written as it is read."""

import json
from typing import Any, TextIO

from cudrv._config import show_bytes
from cudrv._report.activity import activity_of
from cudrv._report.reader import Trace
from cudrv._report.schema import Event
from cudrv._report.tracker import Key, MemoryTracker, TrackedArray
from cudrv._trace import printable


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


class _Converter:
    def __init__(self, trace: Trace, out: TextIO) -> None:
        self._trace, self._out = trace, out
        self._tracker = MemoryTracker(self._moved)
        self._open: dict[Key, tuple[str, str]] = {}  # the category and name of each array's unfinished slice
        self._gauges: dict[str, int] = {}
        self._busy_until: dict[int, float] = {}  # by thread

    def convert(self) -> None:
        self._out.write('{"traceEvents":[\n')
        for event in self._trace:
            self._tracker.feed(event)
            self._activity(event)
            self._memory(event["time"])
        for key in list(self._open):
            self._end_slice(key, self._tracker.end)
        name = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"cudrv: {self._trace.title}"}}
        self._out.write(json.dumps(name) + '\n],"displayTimeUnit":"ms"}\n')

    def _write(self, phase: str, name: str, time: float, **fields: Any) -> None:
        record = {"ph": phase, "pid": 1, "name": printable(name), "ts": _microseconds(time), **fields}
        self._out.write(json.dumps(record, separators=(",", ":")) + ",\n")

    def _where(self, site: int) -> dict[str, str]:
        place = self._trace.place(site)
        return {"line": str(place), "source": printable(place.source)}

    def _activity(self, event: Event) -> None:
        if (activity := activity_of(event)) is None:
            return
        lane, name, start, end, nbytes = activity
        details = {"bytes": nbytes, **self._where(event.get("site", 0))}
        if type(stream := event.get("stream")) is int:
            details["stream"] = stream
        thread = event["thread"]
        if start == end:
            self._write("i", name, end, tid=thread, cat=lane, s="t", args=details)
        else:  # Perfetto drops slices of one thread that overlap, as rounding can make them
            start = min(max(start, self._busy_until.get(thread, 0.0)), end)
            self._write("X", name, start, tid=thread, cat=lane, dur=_microseconds(end - start), args=details)
        self._busy_until[thread] = end

    def _memory(self, time: float) -> None:
        tracker = self._tracker
        gauges = {"live": tracker.live, "nursery": tracker.held - tracker.live, "spilled": tracker.spilled}
        gauges["limit"] = tracker.limit or 0
        # chrome://tracing takes a counter's series from its first event, and reads a missing value as zero.
        if gauges != self._gauges:
            self._write("C", "bytes", time, args=gauges)
            self._gauges = gauges

    def _moved(self, key: Key, array: TrackedArray, event: Event) -> None:
        self._end_slice(key, event["time"])
        if array.size or array.spilled:
            category = "on device" if array.size else "spilled"
            name = f"{category}: {self._trace.place(array.site).brief}"
            details = {"size": show_bytes(array.nbytes), "bytes": array.nbytes, **self._where(array.site)}
            self._open[key] = category, name
            self._write("b", name, event["time"], cat=category, id2={"local": str(key)}, args=details)

    def _end_slice(self, key: Key, time: float) -> None:
        if key in self._open:
            category, name = self._open.pop(key)
            self._write("e", name, time, cat=category, id2={"local": str(key)})


def write_perfetto(trace: Trace, out: TextIO) -> None:
    _Converter(trace, out).convert()
