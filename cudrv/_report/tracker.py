"""The state of memory, followed through a trace. It keeps a record for each live array, and none for the past."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from cudrv._report.schema import COUNTERS, DEVICE_EVENTS, Event, interval_of

Key = int | str

ALL_COUNTERS = (*COUNTERS, "compiles", "cache_hits")  # a state's, and the process's


@dataclass(slots=True)
class TrackedArray:
    """A buffer, or else a block that lasts only as long as its table entry: a call's plain arrays, mostly."""

    site: int
    nbytes: int
    size: int = 0  # of its block
    address: int | None = None  # if it is the user's memory
    evicted: bool = False  # and about to lose its block
    spilled: bool = False
    transient: bool = False
    evictions: int = 0


class MemoryTracker:
    """Feed it every event. It calls `moved` for each array that has gained or lost a block, or has gone for good."""

    def __init__(self, moved: Callable[[Key, TrackedArray, Event], None] | None = None) -> None:
        self.counters = dict.fromkeys(ALL_COUNTERS, 0)
        self.before: dict[str, int] = {}  # the counters when the trace began, if that was in mid-program
        self.arrays: dict[Key, TrackedArray] = {}
        self.live = self.held = self.spilled = 0  # held is live plus nursery
        self.events = 0
        self.start = self.end = 0.0
        self.peak_live, self.peak_time = 0, 0.0
        self.failures = 0
        self._moved = moved
        self._limits: dict[int, int | None] = {}  # of each open state
        self._device_sizes: dict[int, int] = {}  # the memory of each state's device
        self._former_limits: dict[int, int | None] = {}  # before each one's latest change, which may yet fail
        self._closed_limit: int | None = None  # of the state that closed last
        self._bytes_by_site: Counter[int] = Counter()
        self._blocks_by_site: Counter[int] = Counter()
        # The bytes and blocks that a site had at the peak, noted when it first changes after it. A new peak then costs
        # no copy of every site's figures.
        self._at_peak: dict[int, tuple[int, int]] = {}
        self._last_operation: dict[int, Event] = {}  # by state
        self._exiting = False
        self._handlers: dict[str, Callable[[Event], None]] = {
            "op/allocate": self._allocate,
            "op/call": self._call,
            "op/failed": self._failed,
            "op/drop": self._end,
            "op/limit": self._limit,
            "op/state": self._open,
            "op/close": self._close,
            "range/new": self._allocate,
            "range/end": self._end,
            "insert": self._insert,
            "free/evict": self._free,
            "swap": self._swap,
            "evict": self._evict,
            "malloc/new": self._new_block,
            "malloc/nursery": self._nursery_hit,
            "nursery/release": self._release_block,
            "upload": self._transfer,
            "download": self._transfer,
            "build": self._build,
            "had/buffer": self._had_buffer,
            "had/nursery": self._had_block,
            "had/counters": self._had_counters,
            "had/builds": lambda event: self._carry({name: event[name] for name in ("compiles", "cache_hits")}),
        }

    def feed(self, event: Event) -> None:
        kind, time = event["event"], event["time"]
        if not self.events:
            self.start = time
        self.events += 1
        if kind in DEVICE_EVENTS:
            self.end = max(self.end, self.start, interval_of(event)[1])
            return
        if time > self.end:
            self.end = time
        if (handler := self._handlers.get(kind)) is not None:
            handler(event)
        if "state" in event and kind != "op/drop" and not kind.startswith("device/"):  # those come at any time
            self._last_operation[event["state"]] = event
            self._exiting = kind == "op/exit"

    @property
    def limit(self) -> int | None:
        if not self._limits:
            return self._closed_limit
        limits = [limit for limit in self._limits.values() if limit is not None]
        return sum(limits) if len(limits) == len(self._limits) else None

    @property
    def worked(self) -> bool:
        """Whether the device was given anything to do that has a time."""
        return any(self.during_trace(name) for name in ("launches", "uploads", "downloads"))

    def during_trace(self, counter: str) -> int:
        return self.counters[counter] - self.before.get(counter, 0)

    def room(self, state: int) -> int:
        """The most memory that a state may use now."""
        return self._limits.get(state) or self._device_sizes.get(state, 0)

    def totals(self) -> dict[str, int]:
        """As `stats()` would give them now."""
        return self.counters | {"live_bytes": self.live, "nursery_bytes": self.held - self.live}

    def sites_at_peak(self) -> list[tuple[int, int, int]]:
        """Each site with its bytes and blocks when most was live, largest first."""
        rows = [
            (site, *self._at_peak.get(site, (nbytes, self._blocks_by_site[site])))
            for site, nbytes in self._bytes_by_site.items()
        ]
        return sorted((row for row in rows if row[1]), key=lambda row: -row[1])

    # Arrays

    def _resize(self, key: Key, array: TrackedArray, size: int, event: Event) -> None:
        site = array.site
        if site not in self._at_peak:
            self._at_peak[site] = (self._bytes_by_site[site], self._blocks_by_site[site])
        self._bytes_by_site[site] += size - array.size
        self._blocks_by_site[site] += bool(size) - bool(array.size)
        self.live += size - array.size
        array.size = size
        if self.live > self.peak_live:
            self.peak_live, self.peak_time = self.live, event["time"]
            self._at_peak.clear()
        if self._moved is not None:
            self._moved(key, array, event)

    def _set_spilled(self, array: TrackedArray, spilled: bool) -> None:
        self.spilled += array.nbytes * (spilled - array.spilled)
        array.spilled = spilled

    def _allocate(self, event: Event) -> None:
        self.arrays[event["key"]] = TrackedArray(
            event.get("site", 0), event["nbytes"], address=event["address"] if event["event"] == "range/new" else None
        )

    def _insert(self, event: Event) -> None:
        key, size = event["key"], event["size"]
        if (array := self.arrays.get(key)) is None:
            array = self.arrays[key] = TrackedArray(event.get("site", 0), size, transient=True)
        self._set_spilled(array, False)
        self._resize(key, array, size, event)

    def _free(self, event: Event) -> None:
        key = event["key"]
        if (array := self.arrays.get(key)) is not None:
            if array.transient:
                del self.arrays[key]
            elif array.evicted:
                array.evicted = False
                self._set_spilled(array, True)
            self._resize(key, array, 0, event)

    def _end(self, event: Event) -> None:
        self._forget(event["key"], event)

    def _forget(self, key: Key, event: Event) -> None:
        if (array := self.arrays.pop(key, None)) is not None:
            self._set_spilled(array, False)
            self._resize(key, array, 0, event)

    def _swap(self, event: Event) -> None:
        array, other = self.arrays.get(event["key"]), self.arrays.get(event["other"])
        if array is not None and other is not None:
            former = array.size
            self._resize(event["key"], array, other.size, event)
            self._resize(event["other"], other, former, event)

    def _evict(self, event: Event) -> None:
        self.counters["evictions"] += 1
        if (array := self.arrays.get(event["key"])) is not None:
            array.evictions += 1
            array.evicted = True

    # Blocks

    def _had_block(self, event: Event) -> None:
        self.held += event["size"]

    def _new_block(self, event: Event) -> None:
        self.held += event["size"]
        self.counters["driver_allocs"] += 1
        self.counters["peak_bytes"] = max(self.counters["peak_bytes"], self.held)

    def _nursery_hit(self, _event: Event) -> None:
        self.counters["nursery_hits"] += 1

    def _release_block(self, event: Event) -> None:
        if not self._exiting:  # that purge comes after the program's last `stats()`
            self.held -= event["size"]

    # Work

    def _call(self, event: Event) -> None:
        self.counters["launches"] += event["launches"]

    def _failed(self, event: Event) -> None:
        self.failures += 1
        operation = self._last_operation.get(event["state"], event)
        if operation["event"] == "op/call":
            self.counters["launches"] -= operation["launches"]
        elif operation["event"] == "op/allocate":
            self._forget(operation["key"], event)
        elif operation["event"] == "op/limit":
            self._limits[event["state"]] = self._former_limits[event["state"]]

    def _transfer(self, event: Event) -> None:
        kind, sizes = event["event"], event["sizes"]
        self.counters[f"{kind}s"] += len(sizes)
        self.counters[f"bytes_{kind}ed"] += sum(sizes)

    def _build(self, event: Event) -> None:
        self.counters["cache_hits" if event["cached"] else "compiles"] += 1

    # States

    def _open(self, event: Event) -> None:
        self._limits.setdefault(event["state"], None)
        self._device_sizes[event["state"]] = event["total"]

    def _limit(self, event: Event) -> None:
        self._former_limits[event["state"]] = self._limits.get(event["state"])
        self._limits[event["state"]] = event["limit"]

    def _close(self, event: Event) -> None:
        self._closed_limit = self._limits.pop(event["state"], self._closed_limit)

    # What was there before the trace

    def _had_buffer(self, event: Event) -> None:
        if event["managed"]:
            address = min((hold[1] for hold in event["holds"]), default=None)
            array = self.arrays[event["key"]] = TrackedArray(event.get("site", 0), event["nbytes"], address=address)
            self._set_spilled(array, event["evicted"] and not event["size"])
            self._had_block(event)
            self._resize(event["key"], array, event["size"], event)

    def _had_counters(self, event: Event) -> None:
        self._limit(event)
        self._carry({name: event["counters"][name] for name in COUNTERS})

    def _carry(self, counters: dict[str, int]) -> None:
        for name, value in counters.items():
            self.counters[name] += value
            self.before[name] = self.before.get(name, 0) + value
