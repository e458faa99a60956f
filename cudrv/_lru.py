"""Spilling the least recently used array when the table's ladder fails (Accelerate's Remote.LRU).

Invariants: every entry with a block is in `order`, oldest first, unless it is pinned. A victim is never
pinned, leased or unmanaged. A freed block keeps its unfinished tasks: they pass to the next entry that gets it, and are
waited for before it goes back to the device. So a lease need only last until its work is submitted.

The table's lock guards everything here; callers hold it.
"""

import gc
import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic, Protocol, TypeVar

from cudrv import _trace
from cudrv._config import show_bytes
from cudrv._errors import Error, OutOfMemoryError
from cudrv._host import Array
from cudrv.remote import RemoteMemory
from cudrv.table import MemoryTable, _RemoteArray

_DRIVER_PAGE = 2 << 20  # a block can keep this much more than its size from others
_COLLECTION_SHARE = 0.03  # of the time, under steady spilling

CLOSED, READABLE, WRITEABLE = range(3)


class Clock(Protocol):
    """With a tick, a task."""

    def wait(self, tick: int) -> None: ...


class Entry(_RemoteArray):
    __slots__ = ("away", "gate", "read_at", "site", "written_at")

    key: int
    site: _trace.Site
    written_at: int  # ticks of the home clock
    read_at: int
    away: dict[Any, tuple[int, int]] | None  # other clocks, with their last write and last use
    # What a launch on the home stream may do with no more ado than `order.move_to_end` and a stamp.
    # Closing it is always safe.
    gate: int


E = TypeVar("E", bound=Entry)
T = TypeVar("T")


class Lease(Generic[E]):
    """Keeps entries from being evicted, and owns at most one scratch entry. Open it inside a `try`."""

    __slots__ = ("__weakref__", "_lru", "entries", "scratch", "thread")

    def __init__(self, lru: "LRU[E]", entries: Collection[E]) -> None:
        self._lru = lru
        self.entries = entries
        self.scratch: E | None = None
        self.thread = threading.get_ident()
        lru.leases.add(self)

    def drop_scratch(self) -> None:
        if self.scratch is not None:
            self._lru.vacate(self.scratch)
            self.scratch = None

    def release(self) -> None:
        """Idempotent."""
        self.drop_scratch()
        self._lru.leases.discard(self)


class _Table(MemoryTable):
    """Waits for a block's tasks before it goes anywhere that knows nothing of them."""

    settle: Callable[[int], None]

    def malloc(self, array: Array, n: int | None = None) -> int | None:
        with self._lock:
            if ptr := super().malloc(array, n):
                self.settle(ptr)
            return ptr

    def _release_block(self, ptr: int) -> None:
        self.settle(ptr)
        super()._release_block(ptr)


class LRU(Generic[E]):
    """`spill` saves a victim's contents; `drain` buries the entries whose hosts have died."""

    def __init__(
        self, remote: RemoteMemory, home: Clock, spill: Callable[[E], None], drain: Callable[[], None]
    ) -> None:
        self.table = _Table(remote)
        self.table.settle = self._settle
        self.table._collect = self._collect_if_due
        self.order: OrderedDict[E, None] = OrderedDict()
        self.leases: set[Lease[E]] = set()
        self.pinned: set[E] = set()
        self.evictions = 0
        self.release_others: Callable[[], None] = lambda: None  # device memory that is in no block, such as code
        self._home = home
        self._spill = spill
        self._drain = drain
        self.total = remote.total_memory()
        self._pinned_bytes = 0
        self._freed_at = 0  # the home clock's last use of any freed block
        self._tasks: dict[int, dict[Any, tuple[int, int]]] = {}  # other clocks', by freed block
        self._next_collection = 0.0

    def place(self, entry: E, exact: bool = False, evict: bool = True) -> bool:
        """Give `entry` a block, evicting as needed. False if that cannot be done."""
        try:
            while not self.table._malloc(entry, exact):
                if not (evict and self._worth_evicting(entry.nbytes) and self._evict_oldest("pressure")):
                    return False
            if self._freed_at > entry.written_at:
                entry.written_at = self._freed_at
            self.order[entry] = None
            if self._tasks and entry.ptr in self._tasks:
                self._inherit(entry)
            return True
        except BaseException:
            if entry.ptr:
                self.order.pop(entry, None)
                self.table._free(entry)
            raise

    def hand_over(self, old: E, new: E) -> None:
        """`vacate(old)` and `place(new)`, for entries of one size with work on the home clock alone.

        It calls nothing, so no interrupt can divide it.
        """
        table = self.table
        new.ptr, new.size, new.gate = old.ptr, old.size, old.gate
        new.written_at = old.written_at if old.written_at > old.read_at else old.read_at
        old.ptr = old.size = old.gate = 0
        del table._entries[old.key], self.order[old]
        table._entries[new.key] = new
        self.order[new] = None
        table._nursery_hits += 1

    def _inherit(self, entry: E) -> None:
        """Whatever still uses the block counts as writing the new entry."""
        away = entry.away.copy() if entry.away else {}
        for clock, (_, used) in self._tasks[entry.ptr].items():
            last = max(used, away[clock][1]) if clock in away else used
            away[clock] = (last, last)
        entry.away = away
        del self._tasks[entry.ptr]

    def spare_block(self, nbytes: int) -> int | None:
        """A block for work on the home clock that is submitted before the lock is released. It stays in the nursery."""
        ptr = self.table._nursery._peek(self.table._class_of(nbytes))
        return None if ptr in self._tasks else ptr

    def used_spare_block(self, tick: int) -> None:
        self._freed_at = tick
        self.table._nursery_hits += 1

    def vacate(self, entry: E) -> None:
        """Take `entry`'s block, if it has one, without saving it."""
        entry.gate = CLOSED
        if entry.ptr:
            if entry.written_at > self._freed_at:
                self._freed_at = entry.written_at
            if entry.read_at > self._freed_at:
                self._freed_at = entry.read_at
            if entry.away and entry.managed:
                self._tasks[entry.ptr] = entry.away
            self.table._free(entry)
        self.order.pop(entry, None)

    def evict(self, entry: E, reason: str) -> None:
        if entry.ptr:
            entry.gate = CLOSED
            self._spill(entry)
            self.evictions += 1
            if _trace.on:
                _trace.emit("evict", key=entry.key, size=entry.size, reason=reason)
            self.vacate(entry)

    def touch(self, entry: E) -> None:
        self.order[entry] = None
        self.order.move_to_end(entry)

    def pin(self, entry: E) -> None:
        if entry not in self.pinned:
            self._pinned_bytes += entry.size
            self.pinned.add(entry)

    def unpin(self, entry: E) -> None:
        if entry in self.pinned:
            self.order.setdefault(entry)
            self._pinned_bytes -= entry.size
            self.pinned.remove(entry)

    def leased(self, entry: E) -> bool:
        return any(entry in lease.entries or entry is lease.scratch for lease in self.leases)

    def _evict_oldest(self, reason: str) -> bool:
        passed = []
        victim = None
        for entry in self.order:
            if entry in self.pinned or not (entry.managed and entry.ptr):
                passed.append(entry)
            elif not self.leased(entry):
                victim = entry
                break
        for entry in passed:  # so that no later search meets them, until they are used again
            entry.gate = CLOSED
            del self.order[entry]
        if victim is not None:
            self.evict(victim, reason)
        return victim is not None

    def _settle(self, ptr: int) -> None:
        self._home.wait(self._freed_at)
        for clock, (_, used) in self._tasks.get(ptr, {}).items():
            clock.wait(used)
        self._tasks.pop(ptr, None)

    # Room

    @property
    def limited(self) -> bool:
        return self.table._limit < self.total

    def room(self) -> int:
        """The most that a call's unpinned arguments could have."""
        return min(self.table._limit, self.total) - self._pinned_bytes

    def _worth_evicting(self, nbytes: int) -> bool:
        """Would `nbytes` fit if all were evicted that can be? Other libraries may hold most of the device."""
        table = self.table
        leased = {entry for lease in self.leases for entry in (*lease.entries, lease.scratch) if entry is not None}
        needed = table._round(nbytes) + sum(entry.size for entry in leased - self.pinned)
        if needed > self.room():
            return False
        if table._held_bytes + table._round(nbytes) > table._limit:
            return True
        freeable = table._held_bytes + len(table._blocks) * _DRIVER_PAGE  # at the very most
        return needed + self._pinned_bytes <= freeable + table._remote.available_memory()

    def insist(self, attempt: Callable[[], bool], requested: int) -> None:
        """Never fail for want of a collection: try again after one, then raise."""
        if not attempt():
            self.table._clean(self.last_resort)
            if not attempt():
                raise self._out_of_memory(requested)

    def retry(self, create: Callable[[], T]) -> T:
        """Run a driver call that takes device memory of its own, making room for as long as it asks."""
        reclaimed = False
        while True:
            try:
                return create()
            except OutOfMemoryError:
                if reclaimed and not self._evict_oldest("driver"):
                    raise
            if not reclaimed:
                self.table._clean(self.last_resort)
            reclaimed = True
            self.table.purge()

    def set_limit(self, limit: int) -> None:
        self.insist(lambda: self._pinned_bytes <= limit, 0)
        while self.table._live_bytes > limit and self._evict_oldest("limit"):
            pass
        self.table._nursery.cleanup(keep=limit - self.table._live_bytes)
        self.table._limit = limit

    def collect(self) -> None:
        start = time.perf_counter()
        gc.collect()
        seconds = time.perf_counter() - start
        self._next_collection = start + seconds / _COLLECTION_SHARE
        if _trace.on:
            _trace.emit("collect", seconds=seconds)
        self._drain()

    def last_resort(self) -> None:
        self.collect()
        self.release_others()

    def _collect_if_due(self) -> None:
        if time.perf_counter() >= self._next_collection:
            self.collect()
        else:
            self._drain()

    def _out_of_memory(self, requested: int) -> OutOfMemoryError:
        table = self.table
        largest = heapq.nlargest(5, {*self.order, *self.pinned}, key=lambda entry: entry.nbytes)
        limit = f"the limit is {show_bytes(table._limit)}" if self.limited else "there is no limit"
        lines = [
            f"Out of device memory: {show_bytes(requested)} requested ({requested} bytes), "
            f"{show_bytes(table._live_bytes)} live, {show_bytes(self._pinned_bytes)} pinned down (exported, "
            f"captured or by ptr), {show_bytes(table._held_bytes - table._live_bytes)} cached, "
            f"{show_bytes(table._remote.available_memory())} free on the device; {limit}.",
            "Pass smaller slices, drop exports and graphs, or raise memory_limit.",
        ]
        if largest:
            lines.append("The largest arrays on the device:")
            lines += [
                f"  {show_bytes(entry.nbytes)}{' (pinned)' * (entry in self.pinned)}, {_trace.show_site(entry.site)}"
                for entry in largest
            ]
        return OutOfMemoryError("\n".join(lines))

    # After a computation, and after an exception

    def check_leases(self, before: Iterable[Lease[E]]) -> None:
        """The leak check: this thread has released each lease that it opened since `before`."""
        leaked = [lease for lease in self.leases.difference(before) if lease.thread == threading.get_ident()]
        for lease in leaked:
            lease.release()
        if leaked:
            raise Error(f"Leak check failed: {len(leaked)} lease(s) on device memory were never released.")

    def recover(self) -> None:
        self.table._recover()
        for lease in list(self.leases):
            lease.release()
