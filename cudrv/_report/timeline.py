"""What the page draws, reduced as it is read so that its size does not follow the trace's.

Time is cut into cells, and whatever is alike and starts in one cell is merged. Each time a collection grows
too large its cells double. A short trace is therefore drawn exactly, and a long one keeps its peaks and totals.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from cudrv._report.activity import DeviceStream, activity_of
from cudrv._report.schema import Event
from cudrv._report.tracker import Key, MemoryTracker, TrackedArray

G = TypeVar("G", bound=Hashable)

_FINEST_CELL = 1e-6  # seconds, as in the file
_MOST_SAMPLES = 3_000  # cells, of three samples each
_MOST_BARS = 10_000
_MOST_GROUPS = 2_000  # of bars that can never merge; later ones lose their name and line
_MOST_ROWS = 24  # for one line's arrays; more share them

OTHER_SITES = -1
OTHER_STREAMS = DeviceStream(-1, -1)


class Sample(NamedTuple):
    time: float
    live: int
    nursery: int
    spilled: int
    limit: int | None


class Samples:
    """The memory gauges over time. A cell keeps the sample with most live, the one with most in all, and its last."""

    def __init__(self) -> None:
        self._width = _FINEST_CELL
        self._cells: dict[int, list[Sample]] = {}

    def add(self, sample: Sample) -> None:
        self._merge(sample)
        while len(self._cells) > _MOST_SAMPLES:
            samples, self._cells = self.all(), {}
            self._width *= 2
            for earlier in samples:
                self._merge(earlier)

    def _merge(self, sample: Sample) -> None:
        cell = self._cells.setdefault(int(sample.time / self._width), [sample] * 3)
        if sample.live > cell[0].live:
            cell[0] = sample
        if sum(sample[1:4]) > sum(cell[1][1:4]):
            cell[1] = sample
        cell[2] = sample

    def all(self) -> list[Sample]:
        distinct = (sample for cell in self._cells.values() for sample in reversed(dict.fromkeys(reversed(cell))))
        return sorted(distinct, key=lambda sample: sample.time)


@dataclass(slots=True)
class Bar:
    start: float
    end: float
    nbytes: int
    count: int = 1
    seconds: float = 0.0  # without the gaps between the bars that were merged into it


class Bars(Generic[G]):
    def __init__(self) -> None:
        self._width = _FINEST_CELL
        self._cells: dict[tuple[G, int], Bar] = {}
        self._groups: set[G] = set()

    @property
    def merged(self) -> bool:
        return self._width > _FINEST_CELL

    def admits(self, group: G) -> bool:
        return group in self._groups or len(self._groups) < _MOST_GROUPS

    def add(self, group: G, bar: Bar) -> None:
        self._groups.add(group)
        self._merge(group, bar)
        while len(self._cells) > _MOST_BARS:
            bars, self._cells = self.all(), {}
            self._width *= 2
            for earlier in bars:
                self._merge(*earlier)

    def _merge(self, group: G, bar: Bar) -> None:
        known = self._cells.setdefault((group, int(bar.start / self._width)), bar)
        if known is not bar:
            known.start, known.end = min(known.start, bar.start), max(known.end, bar.end)
            known.nbytes += bar.nbytes
            known.count += bar.count
            known.seconds += bar.seconds

    def all(self) -> list[tuple[G, Bar]]:
        return [(group, bar) for (group, _), bar in self._cells.items()]


class ArrayGroup(NamedTuple):
    """The bars of one row that show arrays in one place: on the device, spilled, or there for one call."""

    site: int
    row: int
    place: str


class ActivityGroup(NamedTuple):
    """The bars of one kind and stream that have the same name and source line."""

    kind: str
    stream: DeviceStream | None
    name: str
    site: int


class Timeline:
    def __init__(self) -> None:
        self.tracker = MemoryTracker(self._moved)
        self.samples = Samples()
        self.arrays: Bars[ArrayGroup] = Bars()
        self.activities: Bars[ActivityGroup] = Bars()
        self._gauges: tuple[int, int, int, int | None] | None = None
        self._open: dict[Key, tuple[ArrayGroup, float, int]] = {}
        self._rows: dict[Key, int] = {}  # an array keeps its row for life
        self._row_count: defaultdict[int, int] = defaultdict(int)
        self._free_rows: defaultdict[int, list[int]] = defaultdict(list)

    def watch(self, event: Event) -> None:
        tracker = self.tracker
        gauges = (tracker.live, tracker.held - tracker.live, tracker.spilled, tracker.limit)
        if gauges != self._gauges:
            self._gauges = gauges
            self.samples.add(Sample(tracker.end, *gauges))
        if (activity := activity_of(event)) is not None:
            start, end = activity.start, activity.end
            group = ActivityGroup(activity.kind, activity.stream, activity.name, event.get("site", 0))
            if not self.activities.admits(group):
                group = ActivityGroup(activity.kind, activity.stream and OTHER_STREAMS, "others", OTHER_SITES)
            self.activities.add(group, Bar(start, end, activity.nbytes, activity.times, end - start))

    def finish(self) -> None:
        for key in list(self._open):
            self._end_bar(key, self.tracker.end)
        self.samples.add(Sample(self.tracker.end, *(self._gauges or (0, 0, 0, None))))

    def _moved(self, key: Key, array: TrackedArray, event: Event) -> None:
        site = array.site
        self._end_bar(key, event["time"])
        if array.size or array.spilled:
            if key not in self._rows:
                if not self._free_rows[site]:
                    self._free_rows[site].append(self._row_count[site])
                    self._row_count[site] += 1
                self._rows[key] = heapq.heappop(self._free_rows[site])
            place = "spilled" if not array.size else "one call" if array.transient else "on device"
            self._open[key] = ArrayGroup(site, self._rows[key] % _MOST_ROWS, place), event["time"], array.nbytes
        elif key in self._rows:
            heapq.heappush(self._free_rows[site], self._rows.pop(key))

    def _end_bar(self, key: Key, time: float) -> None:
        if key in self._open:
            group, start, nbytes = self._open.pop(key)
            if not self.arrays.admits(group):
                group = ArrayGroup(OTHER_SITES, 0, group.place)
            self.arrays.add(group, Bar(start, time, nbytes, 1, time - start))
