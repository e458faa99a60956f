"""`cudrv trace summary`: where the time and the memory went, in one trace or in several together.

Each file is one process, and is analysed on its own clock. Only the results are added up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from cudrv._report.advice import advice_from
from cudrv._report.findings import Finders, combined
from cudrv._report.reader import Place, Trace
from cudrv._report.schema import Event
from cudrv._report.time_shares import PARTS
from cudrv._report.time_tracker import KernelTime, TimeTracker
from cudrv._report.tracker import MemoryTracker
from cudrv._report.wording import counted
from cudrv._trace import printable

Summary = dict[str, Any]  # what --json prints

_DIGITS = 9  # of a figure in seconds


class Analysis:
    """Reads one trace to its end. `watch` sees each event after `tracker` has."""

    def __init__(
        self, trace: Trace, tracker: MemoryTracker | None = None, watch: Callable[[Event], None] | None = None
    ) -> None:
        self.trace = trace
        self.tracker = tracker = tracker or MemoryTracker()
        self.times = TimeTracker(0.0)
        finders = Finders(tracker)
        for event in trace:
            if not tracker.events:
                self.times = TimeTracker(trace.start(event["time"]))
            finders.feed(event)
            tracker.feed(event)
            self.times.feed(event)
            if watch is not None:
                watch(event)
        self.times.finish()
        self.lacks_device_times = tracker.worked and not self.times.has_device_times
        self.findings = finders.findings(trace, self.times)

    def notes(self) -> list[str]:
        notes = list(self.trace.notes)
        if self.tracker.failures:
            notes.append(f"{counted(self.tracker.failures, 'call')} raised an error.")
        launches = self.tracker.during_trace("launches")
        untimed = launches - sum(each.launches for each in self.times.kernels.values())
        if self.times.has_device_times and untimed > 0:
            notes.append(f"{untimed:,} of the {launches:,} launches have no device time, as when a process is killed.")
        return notes


def _added(counters: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counters:
        total.update(each)
    return dict(total)


def _time(analyses: Sequence[Analysis], seconds: float) -> dict[str, float]:
    parts = {part: sum(each.times.shares.of_part(part) for each in analyses) for part in PARTS}
    parts["host"] = max(seconds - sum(parts.values()), 0.0)
    return {part: round(value, _DIGITS) for part, value in parts.items()}


def _kernels(analyses: Sequence[Analysis]) -> Summary:
    by_name: defaultdict[str, KernelTime] = defaultdict(KernelTime)
    by_line: defaultdict[tuple[str, Place], KernelTime] = defaultdict(KernelTime)
    for each in analyses:
        for (name, site), time in each.times.kernels.items():
            by_name[name].add(time.launches, time.seconds)
            by_line[name, each.trace.place(site)].add(time.launches, time.seconds)
    rows = {
        "kernels": [{"name": name, **asdict(time)} for name, time in by_name.items()],
        "kernel_lines": [{"name": name, **asdict(time), **place._asdict()} for (name, place), time in by_line.items()],
    }
    return {key: sorted(found, key=lambda row: -row["seconds"]) for key, found in rows.items()}


def _peak(analyses: Sequence[Analysis]) -> Summary:
    nbytes: Counter[Place] = Counter()
    blocks: Counter[Place] = Counter()
    for each in analyses:
        for site, size, count in each.tracker.sites_at_peak():
            nbytes[each.trace.place(site)] += size
            blocks[each.trace.place(site)] += count
    return {
        "live_bytes": sum(each.tracker.peak_live for each in analyses),
        "time": analyses[0].tracker.peak_time if len(analyses) == 1 else None,
        "lines": [{**place._asdict(), "bytes": size, "blocks": blocks[place]} for place, size in nbytes.most_common()],
    }


def _notes(analyses: Sequence[Analysis]) -> list[str]:
    if len(analyses) == 1:
        return analyses[0].notes()
    return [
        f"{printable(each.trace.path)}: {note}"
        for each in analyses
        for note in each.notes() + ["It holds no device times."] * each.lacks_device_times
    ]


def summary_of(analyses: Sequence[Analysis]) -> Summary:
    trackers = [each.tracker for each in analyses]
    limits = [tracker.limit for tracker in trackers if tracker.limit is not None]
    seconds = sum(each.tracker.end - each.trace.start(each.tracker.start) for each in analyses)
    time = _time(analyses, seconds)
    # Neither start-up nor builds, which the next run finds in the cache, should make a saving look trivial.
    working_seconds = sum(tracker.end - tracker.start for tracker in trackers) - time["builds"]
    untimed = sum(each.lacks_device_times for each in analyses)
    findings = combined(finding for each in analyses for finding in each.findings)
    kernels = _kernels(analyses)
    return {
        "program": ", ".join(dict.fromkeys(each.trace.title for each in analyses)),
        "traces": len(analyses),
        "events": sum(tracker.events for tracker in trackers),
        "seconds": round(seconds, _DIGITS),
        "time": {**time, "kernels": None} if untimed and not kernels["kernels"] else time,
        "traces_without_device_times": untimed,
        **kernels,
        **_added(tracker.totals() for tracker in trackers),
        "before_trace": _added(tracker.before for tracker in trackers),
        "limit": sum(limits) if len(limits) == len(trackers) else None,
        "peak": _peak(analyses),
        "cyclic_garbage": [
            {**each.place._asdict(), "arrays": each.times, "bytes": each.nbytes}
            for each in sorted(findings, key=lambda each: -each.nbytes)
            if each.kind == "cyclic-garbage"
        ],
        "advice": advice_from(findings, working_seconds, not untimed),
        "notes": _notes(analyses),
    }


def summarise(*traces: Trace) -> Summary:
    return summary_of([Analysis(trace) for trace in traces])
