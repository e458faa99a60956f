"""A trace's operations, in a compact form that replay can run many times."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any

from cudrv._report.reader import Trace
from cudrv._report.schema import Event
from cudrv._report.tracker import MemoryTracker

_CALLS_REMEMBERED = 1 << 16
_NOT_REPLAYED = ("event", "time", "thread", "site", "state", "name", "stream", "cyclic")


@dataclass(slots=True, eq=False)
class Step:
    """One `op/` or `had/` event. A call that is made again is the same object again."""

    kind: str
    state: int
    site: int
    fields: dict[str, Any]
    garbage: tuple[int, ...] = ()  # the keys of what a collection freed in the middle of it
    error: str | None = None  # what it raised in the recording


@dataclass
class OperationLog:
    trace: Trace
    memory: MemoryTracker = field(default_factory=MemoryTracker)
    steps: list[Step] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("Q"))  # of each step, in the file


def _step_of(event: Event) -> Step:
    fields = {name: value for name, value in event.items() if name not in _NOT_REPLAYED}
    return Step(event["event"], event["state"], event.get("site", 0), fields)


def read_log(trace: Trace) -> OperationLog:
    log = OperationLog(trace)
    steps = log.steps
    calls: dict[tuple[object, ...], Step] = {}
    latest: dict[int, int] = {}  # by thread, the index of its last step that is not a drop
    # Each thread's drops since a collection, with their lines, until its `clean` ends.
    collecting: dict[int, list[tuple[Event, int]]] = {}

    def own_latest(thread: int) -> Step:
        """A copy of the thread's latest step takes its place, so that changing it changes no repeat of the call."""
        step = steps[latest[thread]] = replace(steps[latest[thread]])
        return step

    def add(step: Step, line: int) -> None:
        steps.append(step)
        log.lines.append(line)

    def end_without_clean(thread: int) -> None:
        """Closing a state collects outside any operation, so those drops are steps of their own."""
        for drop, line in collecting.pop(thread, ()):
            add(_step_of(drop), line)

    for event in trace:
        log.memory.feed(event)
        kind, thread = event["event"], event["thread"]
        if kind == "collect" and thread in latest:
            collecting.setdefault(thread, [])
        elif kind == "op/drop" and thread in collecting and event["state"] == steps[latest[thread]].state:
            collecting[thread].append((event, trace.line))
        elif kind == "clean":
            if garbage := collecting.pop(thread, None):
                own_latest(thread).garbage += tuple(drop["key"] for drop, _ in garbage)
        elif kind == "op/failed":
            if thread in latest:
                own_latest(thread).error = event["error"]
        elif kind.startswith(("op/", "had/")) and "state" in event:
            if kind == "op/call":
                arguments = (*event["positions"], *map(tuple, event["spans"]))
                identity = (event["state"], event.get("site"), event["launches"], arguments)
                if len(calls) >= _CALLS_REMEMBERED:
                    calls.clear()
                step = calls.get(identity) or calls.setdefault(identity, _step_of(event))
            else:
                step = _step_of(event)
            if kind != "op/drop":
                end_without_clean(thread)
                latest[thread] = len(steps)
            add(step, trace.line)
    for thread in list(collecting):
        end_without_clean(thread)
    return log
