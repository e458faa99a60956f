"""Advice: patterns in a trace that cost traffic or memory, each with its numbers and its source line."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudrv._config import show_bytes
from cudrv._report.schema import Event
from cudrv._report.tracker import MemoryTracker
from cudrv._residency.span import READ, WRITE

_OFTEN = 3  # repeats, before a pattern is worth a remark
_ARRAYS_REMEMBERED = 64  # for each parameter at each line


class Advice(NamedTuple):
    kind: str
    site: int
    times: int
    nbytes: int  # moved for nothing, or held for too long
    text: str


@dataclass(slots=True)
class _Tally:
    times: int = 0
    nbytes: int = 0

    def add(self, nbytes: int) -> None:
        self.times += 1
        self.nbytes += nbytes


@dataclass(slots=True)
class _Parameter:
    """What the plain arrays cost that one line passed for one parameter."""

    seen: dict[tuple[int, int], None] = field(default_factory=dict)
    repeats: _Tally = field(default_factory=_Tally)
    downloads: _Tally = field(default_factory=_Tally)
    dense: bool = True


class _Traveller(NamedTuple):
    """A plain argument."""

    low: int
    position: int
    high: int
    nbytes: int
    dense: bool
    access: int


def _copies(travellers: list[_Traveller]) -> list[_Traveller]:
    """Dense arguments that overlap travel as one copy, which counts against the lowest of them."""
    merged: list[_Traveller] = []
    for each in sorted(each for each in travellers if each.dense):
        if merged and each.low < merged[-1].high:
            high = max(merged[-1].high, each.high)
            merged[-1] = merged[-1]._replace(high=high, nbytes=high - merged[-1].low)
        else:
            merged.append(each)
    return merged + [each for each in travellers if not each.dense]


def _listed(positions: list[int]) -> str:
    *most, last = map(str, sorted(positions))
    return f"parameters {', '.join(most)} and {last}" if most else f"parameter {last}"


class Adviser:
    """Feed it each event before the tracker, which forgets an array at its end."""

    def __init__(self, tracker: MemoryTracker) -> None:
        self._tracker = tracker
        self._calls: dict[int, Event] = {}  # each thread's latest
        self._parameters: defaultdict[tuple[int, str], defaultdict[int, _Parameter]]
        self._parameters = defaultdict(lambda: defaultdict(_Parameter))
        self._reloads: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._reasons: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._cyclic: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._dying_hold: Event | None = None
        self._handlers = {
            "op/call": self._call,
            "lookup": self._lookup,
            "evict": self._evict,
            "insert": self._insert,
            "op/drop": self._drop,
            "op/release": self._release,
            "range/end": self._range_end,
        }

    def feed(self, event: Event) -> None:
        if (handler := self._handlers.get(event["event"])) is not None:
            handler(event)

    def _call(self, event: Event) -> None:
        self._calls[event["thread"]] = event

    def _lookup(self, event: Event) -> None:
        call = self._calls.pop(event["thread"], None)
        if call is None or not event["plain"]:
            return
        plain, arrays = set(event["plain"]), self._tracker.arrays
        evicted = [
            (array.address, array.address + array.nbytes)
            for array in map(arrays.get, event["missing"])
            if array is not None and array.address is not None
        ]
        spans = {at: span for at, span in zip(call["positions"], call["spans"], strict=False) if at >= 0}
        travellers = [
            _Traveller(low, position, high, nbytes, bool(dense), access)
            for position, (key, low, high, nbytes, dense, access, _) in spans.items()
            if not key and low in plain and not any(start < high and low < end for start, end in evicted)
        ]
        parameters = self._parameters[call.get("site", 0), call["name"]]
        for each in _copies([each for each in travellers if each.access & READ]):
            parameter = parameters[each.position]
            if (each.low, each.nbytes) in parameter.seen:
                parameter.repeats.add(each.nbytes)
                parameter.dense &= each.dense
            else:
                if len(parameter.seen) >= _ARRAYS_REMEMBERED:
                    del parameter.seen[next(iter(parameter.seen))]
                parameter.seen[each.low, each.nbytes] = None
        # A kernel's only non-const pointer is surely its output.
        if sum(span[5] >= WRITE for span in spans.values()) > 1:
            for each in _copies([each for each in travellers if each.access == READ | WRITE]):
                parameters[each.position].downloads.add(each.nbytes)

    def _evict(self, event: Event) -> None:
        if (array := self._tracker.arrays.get(event["key"])) is not None:
            self._reasons[array.site][event["reason"]] += 1

    def _insert(self, event: Event) -> None:
        array = self._tracker.arrays.get(event["key"])
        if array is not None and array.spilled and array.evictions > 1:  # one trip is spilling, not thrashing
            self._reloads[array.site].add(array.nbytes)

    def _drop(self, event: Event) -> None:
        array = self._tracker.arrays.get(event["key"])
        self._dying_hold = event if event["cyclic"] and array is None else None
        if event["cyclic"] and array is not None:
            self._cyclic[array.site].add(array.nbytes)

    def _release(self, _event: Event) -> None:
        self._dying_hold = None

    def _range_end(self, event: Event) -> None:
        if self._dying_hold is not None and (array := self._tracker.arrays.get(event["key"])) is not None:
            self._cyclic[array.site].add(array.nbytes)
        self._dying_hold = None

    def advice(self) -> list[Advice]:
        """The costliest first."""
        found = [*self._repeated_uploads(), *self._maybe_const(), *self._thrashing(), *self._cyclic_garbage()]
        return sorted(found, key=lambda advice: -advice.nbytes)

    def _frequent(self, tally_of: Callable[[_Parameter], _Tally]) -> Iterator[tuple[int, str, list[int], _Tally]]:
        """Each site and kernel with the positions whose tallies are worth a remark, and the sum of those."""
        for (site, name), parameters in self._parameters.items():
            tallies = {position: tally_of(each) for position, each in parameters.items()}
            if positions := [position for position, tally in tallies.items() if tally.times >= _OFTEN]:
                total = _Tally(sum(tallies[at].times for at in positions), sum(tallies[at].nbytes for at in positions))
                yield site, name, positions, total

    def _repeated_uploads(self) -> Iterator[Advice]:
        for site, name, positions, tally in self._frequent(lambda parameter: parameter.repeats):
            text = (
                f"The same host memory was uploaded again {tally.times} times ({show_bytes(tally.nbytes)}) for "
                f"{_listed(positions)} of {name}. Unless the host changes it between calls, put the loop "
                "inside `with cudrv.run(...)` and name it there."
            )
            if not all(self._parameters[site, name][position].dense for position in positions):
                text += " It must be contiguous: copy it once, before the loop, and use only the copy from then on."
            yield Advice("repeated-upload", site, tally.times, tally.nbytes, text)

    def _maybe_const(self) -> Iterator[Advice]:
        for site, name, positions, tally in self._frequent(lambda parameter: parameter.downloads):
            text = (
                f"{name} has several pointers that are not const, so {_listed(positions)} came back after every "
                f"call: {tally.times} downloads ({show_bytes(tally.nbytes)}). Declare any that it only reads `const`."
            )
            yield Advice("maybe-const", site, tally.times, tally.nbytes, text)

    def _thrashing(self) -> Iterator[Advice]:
        for site, tally in self._reloads.items():
            if tally.times >= _OFTEN:
                reasons = self._reasons[site]
                fix = (
                    "Pass only contiguous, aligned views of them: any other view evicts the array."
                    if reasons["overlap"] * 2 > reasons.total()
                    else "Finish with some arrays before starting on others, or raise the limit: "
                    "`cudrv trace replay` finds the smallest that never spills."
                )
                text = (
                    f"Thrashing: arrays from this line were evicted {reasons.total()} times. Beyond each one's first "
                    f"return, they were brought back {tally.times} times ({show_bytes(tally.nbytes)}). {fix}"
                )
                yield Advice("thrashing", site, tally.times, tally.nbytes, text)

    def _cyclic_garbage(self) -> Iterator[Advice]:
        for site, tally in self._cyclic.items():
            text = (
                f"{tally.times} array(s) from this line ({show_bytes(tally.nbytes)}) were freed only by Python's cycle "
                "collector, which may run much later. Break the reference cycle, or call cudrv.free."
            )
            yield Advice("cyclic-garbage", site, tally.times, tally.nbytes, text)
