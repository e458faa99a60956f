"""`cudrv trace perfetto`: the Trace Event JSON that Perfetto and chrome://tracing open, written as it is read."""

import json
from typing import Any, TextIO

from cudrv._messages import show_bytes
from cudrv._report.activity import Activity, DeviceStream, activity_of
from cudrv._report.reader import Trace
from cudrv._report.schema import Event
from cudrv._report.tracker import Key, MemoryTracker, TrackedArray
from cudrv._report.wording import WHY_NO_TIMES
from cudrv._trace import printable

_HOST, _DEVICE = 1, 2  # Perfetto shows each as a process


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


class _Converter:
    def __init__(self, trace: Trace, out: TextIO) -> None:
        self._trace, self._out = trace, out
        self._tracker = MemoryTracker(self._moved)
        self._open: dict[Key, tuple[str, str]] = {}  # the category and name of each array's unfinished slice
        self._gauges: dict[str, int] = {}
        # The device's tracks, by stream and kind of work. The copies of a loop over tiles run beside its kernels.
        self._tracks: dict[tuple[DeviceStream, str], int] = {}
        self._busy_until: dict[tuple[int, int], float] = {}  # by process and track

    def convert(self) -> list[str]:
        self._out.write('{"traceEvents":[\n')
        for event in self._trace:
            self._tracker.feed(event)
            self._activity(event)
            self._memory(event["time"])
        for key in list(self._open):
            self._end_slice(key, self._tracker.end)
        self._name_device_tracks()
        name = {"ph": "M", "pid": _HOST, "name": "process_name", "args": {"name": f"cudrv: {self._trace.title}"}}
        self._out.write(json.dumps(name) + '\n],"displayTimeUnit":"ms"}\n')
        untimed = f"This trace holds no device times: {WHY_NO_TIMES}. Only the host's are shown."
        return self._trace.notes + [untimed] * (self._tracker.worked and not self._tracks)

    def _write(self, phase: str, name: str, time: float, **fields: Any) -> None:
        record = {"ph": phase, "pid": _HOST, "name": printable(name), "ts": _microseconds(time), **fields}
        self._out.write(json.dumps(record, separators=(",", ":")) + ",\n")

    def _where(self, site: int) -> dict[str, str]:
        place = self._trace.place(site)
        return {"line": str(place), "source": printable(place.source)}

    def _activity(self, event: Event) -> None:
        if (activity := activity_of(event)) is None:
            return
        details: dict[str, object] = (
            {"launches": activity.times} if activity.kind == "kernels" else {"bytes": activity.nbytes}
        )
        details |= self._where(event.get("site", 0))
        if type(stream := event.get("stream")) is int:
            details["stream"] = stream
        if activity.stream is None:
            self._slice(activity, _HOST, event["thread"], details)
        else:
            track = self._tracks.setdefault((activity.stream, activity.kind), len(self._tracks) + 1)
            self._slice(activity, _DEVICE, track, details)

    def _slice(self, activity: Activity, process: int, track: int, details: dict[str, object]) -> None:
        start, end, fields = (
            activity.start,
            activity.end,
            {"pid": process, "tid": track, "cat": activity.kind, "args": details},
        )
        if start == end:
            self._write("i", activity.name, end, s="t", **fields)
            return
        # Perfetto drops a slice that begins inside another of its track and ends after it, as rounding can make it.
        busy_until = self._busy_until.get((process, track), 0.0)
        if end >= busy_until:
            start, self._busy_until[process, track] = max(start, busy_until), end
        self._write("X", activity.name, start, dur=round(_microseconds(end) - _microseconds(start), 3), **fields)

    def _name_device_tracks(self) -> None:
        several_states = len({stream.state for stream, _ in self._tracks}) > 1
        for (stream, kind), track in self._tracks.items():
            name = f"{stream.label(several_states)}: {kind}"
            self._write("M", "thread_name", 0, pid=_DEVICE, tid=track, args={"name": name})
        if self._tracks:
            self._write("M", "process_name", 0, pid=_DEVICE, args={"name": "device"})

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


def write_perfetto(trace: Trace, out: TextIO) -> list[str]:
    """Returns the notes for the terminal."""
    return _Converter(trace, out).convert()
