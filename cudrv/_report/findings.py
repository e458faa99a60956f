"""Patterns in a trace that waste time, each with its source line and the seconds that it cost. `advice` words them.

Each finder is fed every event before the tracker is, since the tracker forgets an array at its end.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudrv._report.reader import Place, Trace
from cudrv._report.schema import Event
from cudrv._report.time_tracker import FIXED_COST, CopySite, TimeTracker
from cudrv._report.tracker import MemoryTracker, TrackedArray
from cudrv._residency.span import READ, WRITE

Handlers = dict[str, Callable[[Event], None]]

_OFTEN = 3  # repeats, before they are a pattern
_ARRAYS_REMEMBERED = 64  # for each parameter at each line
# A smaller array is taken for a result or a few settings, which the host reads or sets around each call. Holding it
# would only move its copy.
_SMALLEST_WORTH_HOLDING = 1024  # bytes
_DIRECTIONS = {"upload": READ, "download": WRITE}


class Finding(NamedTuple):
    kind: str
    place: Place
    seconds: float  # that the job would be shorter without it
    times: int
    nbytes: int
    kernel: str = ""
    positions: frozenset[int] = frozenset()  # of the kernel's parameters
    remarks: frozenset[str] = frozenset()  # circumstances that change the advice


def combined(findings: Iterable[Finding]) -> list[Finding]:
    """Findings about the same line, as a pool's workers have, count as one."""
    found: dict[tuple[str, Place, str], Finding] = {}
    for each in findings:
        subject = each.kind, each.place, each.kernel
        if (known := found.setdefault(subject, each)) is not each:
            found[subject] = known._replace(
                seconds=known.seconds + each.seconds,
                times=known.times + each.times,
                nbytes=known.nbytes + each.nbytes,
                positions=known.positions | each.positions,
                remarks=known.remarks | each.remarks,
            )
    return list(found.values())


class _PlainArgument(NamedTuple):
    low: int
    position: int
    high: int
    nbytes: int
    dense: bool
    access: int


def _as_copied(arguments: list[_PlainArgument]) -> list[_PlainArgument]:
    """Dense arguments that overlap travel as one copy, which counts against the lowest of them."""
    merged: list[_PlainArgument] = []
    for each in sorted(each for each in arguments if each.dense):
        if merged and each.low < (last := merged[-1]).high:
            high = max(last.high, each.high)
            merged[-1] = last._replace(high=high, nbytes=high - last.low, access=last.access | each.access)
        else:
            merged.append(each)
    return merged + [each for each in arguments if not each.dense]


@dataclass(slots=True)
class _Parameter:
    """The plain arrays that one line passed for one parameter."""

    seen: dict[tuple[int, int], bool] = field(default_factory=dict)  # by address and size: has it come again?
    repeats: int = 0
    repeated_bytes: Counter[str] = field(default_factory=Counter)  # by direction
    strided: bool = False

    def is_repeat(self, argument: _PlainArgument) -> bool:
        memory = argument.low, argument.nbytes
        repeat = self.seen[memory] = memory in self.seen
        if len(self.seen) > _ARRAYS_REMEMBERED:
            del self.seen[next(iter(self.seen))]
        return repeat


@dataclass(slots=True)
class _CallSite:
    parameters: defaultdict[int, _Parameter] = field(default_factory=lambda: defaultdict(_Parameter))
    only_repeats: int = 0  # calls that would have copied nothing at all, had the repeated arrays been held
    room: int = 0  # the most memory that any of its calls could use


class RepeatedCopies:
    """A line passes the same plain memory again and again."""

    def __init__(self, tracker: MemoryTracker) -> None:
        self._tracker = tracker
        self._calls: dict[int, Event] = {}  # each thread's latest
        self._sites: defaultdict[tuple[int, str], _CallSite] = defaultdict(_CallSite)
        self.handlers: Handlers = {"op/call": self._call, "lookup": self._lookup}

    def _call(self, event: Event) -> None:
        self._calls[event["thread"]] = event

    def _lookup(self, event: Event) -> None:
        call = self._calls.pop(event["thread"], None)
        if call is None or not event["plain"]:
            return
        site = self._sites[call.get("site", 0), call["name"]]
        site.room = max(site.room, self._tracker.room(call["state"]))
        copies = _as_copied(self._plain_arguments(call, event))
        repeats = [
            each
            for each in copies
            if each.nbytes >= _SMALLEST_WORTH_HOLDING and site.parameters[each.position].is_repeat(each)
        ]
        site.only_repeats += 0 < len(repeats) == len(copies)
        for each in repeats:
            parameter = site.parameters[each.position]
            parameter.repeats += 1
            parameter.strided |= not each.dense
            for direction, access in _DIRECTIONS.items():
                if each.access & access:
                    parameter.repeated_bytes[direction] += each.nbytes

    def _plain_arguments(self, call: Event, lookup: Event) -> list[_PlainArgument]:
        """A view of an evicted array travels like a plain one, but it is held already."""
        plain = set(lookup["plain"])
        evicted = [
            (array.address, array.address + array.nbytes)
            for array in map(self._tracker.arrays.get, lookup["missing"])
            if array is not None and array.address is not None
        ]
        spans = {at: span for at, span in zip(call["positions"], call["spans"], strict=False) if at >= 0}
        return [
            _PlainArgument(low, position, high, nbytes, bool(dense), access)
            for position, (key, low, high, nbytes, dense, access, _) in spans.items()
            if not key and low in plain and not any(start < high and low < end for start, end in evicted)
        ]

    def findings(self, trace: Trace, times: TimeTracker) -> Iterator[Finding]:
        for (site, kernel), calls in self._sites.items():
            frequent = {position: each for position, each in calls.parameters.items() if each.repeats >= _OFTEN}
            to_hold = {memory for each in frequent.values() for memory, again in each.seen.items() if again}
            if not frequent or sum(nbytes for _, nbytes in to_hold) > calls.room:  # holding them would only thrash
                continue
            moved: Counter[str] = sum((each.repeated_bytes for each in frequent.values()), Counter())
            fixed = FIXED_COST * calls.only_repeats
            remarks = {"strided": any(each.strided for each in frequent.values()), "written": "download" in moved}
            yield Finding(
                "repeated-upload",
                trace.place(site),
                sum(times.cost((site, direction), nbytes + fixed) for direction, nbytes in moved.items()),
                sum(each.repeats for each in frequent.values()),
                moved.total(),
                kernel,
                frozenset(frequent),
                frozenset(remark for remark, holds in remarks.items() if holds),
            )


@dataclass(slots=True)
class _Spills:
    """Those of the arrays that one line made."""

    returns: int = 0
    later_returns: int = 0  # beyond each array's first: one trip is spilling, not thrashing
    reasons: Counter[str] = field(default_factory=Counter)
    copies: Counter[CopySite] = field(default_factory=Counter)
    moved: Counter[CopySite] = field(default_factory=Counter)

    def add_copy(self, event: Event) -> None:
        copy_site = event.get("site", 0), event["event"]
        self.copies[copy_site] += 1
        self.moved[copy_site] += sum(event["sizes"])


class Thrashing:
    """A line's arrays are evicted and brought back again and again."""

    def __init__(self, tracker: MemoryTracker) -> None:
        self._arrays = tracker.arrays
        self._sites: defaultdict[int, _Spills] = defaultdict(_Spills)
        self._download: Event | None = None  # the latest, which is a spill if its array's eviction follows
        self._returning: dict[int | str, TrackedArray] = {}  # they have a block again, and are yet to be uploaded
        self.handlers: Handlers = {
            "op/call": self._begin_call,
            "download": self._note_download,
            "evict": self._evict,
            "insert": self._insert,
            "upload": self._upload,
        }

    def _begin_call(self, _event: Event) -> None:
        self._download = None
        self._returning.clear()

    def _note_download(self, event: Event) -> None:
        self._download = event

    def _evict(self, event: Event) -> None:
        if (array := self._arrays.get(event["key"])) is not None:
            spills = self._sites[array.site]
            spills.reasons[event["reason"]] += 1
            if self._download is not None and self._download["key"] == event["key"]:
                spills.add_copy(self._download)
        self._download = None

    def _insert(self, event: Event) -> None:
        if (array := self._arrays.get(event["key"])) is not None and array.spilled:
            self._returning[event["key"]] = array
            self._sites[array.site].returns += 1
            self._sites[array.site].later_returns += array.evictions > 1

    def _upload(self, event: Event) -> None:
        if (array := self._returning.pop(event["key"], None)) is not None:
            self._sites[array.site].add_copy(event)

    def findings(self, trace: Trace, times: TimeTracker) -> Iterator[Finding]:
        for site, spills in self._sites.items():
            if spills.later_returns >= _OFTEN:
                costs = (times.cost(at, spills.moved[at] + FIXED_COST * spills.copies[at]) for at in spills.copies)
                by_overlap = spills.reasons["overlap"] * 2 > spills.reasons.total()
                remarks = frozenset(["overlap"] if by_overlap else [])
                yield Finding(
                    "thrashing", trace.place(site), sum(costs), spills.returns, spills.moved.total(), remarks=remarks
                )


@dataclass(slots=True)
class _Garbage:
    arrays: int = 0
    nbytes: int = 0
    seconds: float = 0.0


class CyclicGarbage:
    """Only the cycle collector freed a line's arrays. That costs time when cudrv has to run it for want of memory."""

    def __init__(self, tracker: MemoryTracker) -> None:
        self._arrays = tracker.arrays
        self._sites: defaultdict[int, _Garbage] = defaultdict(_Garbage)
        self._collection = 0.0  # the seconds of cudrv's latest one, which the first array that it frees is charged with
        self._dying_hold = False  # a hold has a key of its own; its array is the range that ends next
        self.handlers: Handlers = {
            "collect": self._collect,
            "clean": self._end_collection,
            "op/drop": self._drop,
            "op/release": self._release,
            "range/end": self._range_end,
        }

    def _collect(self, event: Event) -> None:
        self._collection = event["seconds"]

    def _end_collection(self, _event: Event) -> None:
        self._collection = 0.0

    def _drop(self, event: Event) -> None:
        self._dying_hold = event["cyclic"] and event["key"] not in self._arrays
        if event["cyclic"]:
            self._count(event["key"])

    def _release(self, _event: Event) -> None:
        self._dying_hold = False

    def _range_end(self, event: Event) -> None:
        if self._dying_hold:
            self._count(event["key"])
        self._dying_hold = False

    def _count(self, key: int) -> None:
        if (array := self._arrays.get(key)) is not None:
            garbage = self._sites[array.site]
            garbage.arrays += 1
            garbage.nbytes += array.nbytes
            garbage.seconds += self._collection
            self._collection = 0.0

    def findings(self, trace: Trace, _times: TimeTracker) -> Iterator[Finding]:
        for site, garbage in self._sites.items():
            yield Finding("cyclic-garbage", trace.place(site), garbage.seconds, garbage.arrays, garbage.nbytes)


class Finders:
    def __init__(self, tracker: MemoryTracker) -> None:
        self._finders = (RepeatedCopies(tracker), Thrashing(tracker), CyclicGarbage(tracker))
        self._handlers: defaultdict[str, list[Callable[[Event], None]]] = defaultdict(list)
        for finder in self._finders:
            for kind, handler in finder.handlers.items():
                self._handlers[kind].append(handler)

    def feed(self, event: Event) -> None:
        for handler in self._handlers.get(event["event"], ()):
            handler(event)

    def findings(self, trace: Trace, times: TimeTracker) -> list[Finding]:
        return [finding for finder in self._finders for finding in finder.findings(trace, times)]
