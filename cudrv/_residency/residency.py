"""One state's memory: every operation on it, and those that concern it as a whole or beside other states."""

import functools
import threading

from cudrv import _trace
from cudrv._errors import Error
from cudrv._locks import under
from cudrv._lru import Lease
from cudrv._residency import everyone
from cudrv._residency.core import operation
from cudrv._residency.model import DIRTY, Buffer, Hold, HoldKind, Span
from cudrv._residency.operations.arrays import ArrayOperations
from cudrv._residency.operations.holding import HoldOperations
from cudrv._residency.operations.work import WorkOperations
from cudrv._residency.storage import next_key
from cudrv._streams import Timeline, poll


def holding(span: Span) -> "list[Residency]":
    """The states in which some of a host span is resident, or was lost."""
    return [residency for residency in everyone if residency.concerns(span)]


class Residency(ArrayOperations, WorkOperations, HoldOperations):
    def concerns(self, span: Span) -> bool:
        if not self.holds.ranges.buffers and not self.lost:
            return False
        return self.must_defer() or under(self.lock, self._concerns, span)  # the ranges may be half changed

    def _concerns(self, span: Span) -> bool:
        lost = any(hold.low < span.high and span.low < hold.high and hold() is not None for hold in self.lost or ())
        return lost or bool(self.holds.ranges.overlapping(span.low, span.high))

    def still_concerns(self, span: Span) -> bool:
        """`concerns`, once the holds of dead arrays have been buried."""
        self.refresh()
        return self.concerns(span)

    def others_hold_ranges(self) -> bool:
        return any(other is not self and (other.holds.ranges.buffers or other.lost) for other in everyone)

    def refuse_if_elsewhere(self, span: Span) -> None:
        """Called without the lock, since it takes the other states'."""
        for other in everyone:
            if other is not self and other.concerns(span) and other.still_concerns(span):
                raise ValueError(f"{span.name} is resident in another State. Free it there first, or pass a copy.")

    def announce(self) -> None:
        """Tell a trace of this state."""
        if _trace.on:
            table = self.lru.table
            self._note("state", total=table._remote.total_memory(), chunk=table._chunk)

    def checkpoint(self) -> "tuple[set[Lease[Buffer]], int]":
        """For the leak check: the open leases, and a key that is below those of all later holds."""
        return set(self.lru.leases), next_key()

    @operation
    def runs_since(self, first_key: int) -> list[Hold]:
        """For the leak check: the holds of `run`s that this thread has entered since a checkpoint, and not left."""
        runs = [hold for hold in self.holds.all() if hold.kind is HoldKind.RUN]
        return [hold for hold in runs if hold.key > first_key and hold.thread == threading.get_ident()]

    def counters(self) -> dict[str, int]:
        table, storage = self.lru.table, self.storage
        return {
            "live_bytes": table._live_bytes,
            "nursery_bytes": table._held_bytes - table._live_bytes,
            "peak_bytes": table._peak_bytes,
            "driver_allocs": table._driver_allocs,
            "nursery_hits": table._nursery_hits,
            "uploads": storage.uploads,
            "downloads": storage.downloads,
            "bytes_uploaded": storage.bytes_uploaded,
            "bytes_downloaded": storage.bytes_downloaded,
            "evictions": self.lru.evictions,
            "launches": self.launches,
        }

    def wait(self, tasks: list[tuple[Timeline, int]]) -> None:
        """Without holding the lock, so that other threads can go on submitting."""
        for timeline, tick in tasks:
            poll(functools.partial(self._done, timeline), tick)
        if self.lingering:
            self.refresh()

    @operation
    def _done(self, timeline: Timeline, tick: int) -> bool:
        return timeline.done(tick)

    @operation
    def reclaim(self) -> None:
        if _trace.on:
            self._note("reclaim")
        self.lru.table._clean(self.lru.collect)
        self.lru.table.purge()

    @operation
    def set_limit(self, limit: int) -> None:
        if limit == self.lru.table._limit:
            return
        if _trace.on:
            self._note("limit", limit=limit if limit < self.lru.total else None)
        self._noting_failure(lambda: self.lru.set_limit(limit))

    @operation
    def set_checking(self, checking: bool) -> None:
        if checking == self.storage.checking:
            return
        self.storage.checking = checking
        self.update_quick()
        for buffer in self.holds.ranges.buffers.values():
            self.storage.host_of(buffer).checksums = {}
            if buffer.current is DIRTY:
                self.storage.mark_dirty(buffer)
            self.storage.seal(buffer)

    @operation
    def flush(self) -> None:
        """`begin_exit`, as the first of those operations."""
        if _trace.on:
            self._note("exit")
        self.begin_exit()

    @operation
    def release_all(self) -> None:
        """Write everything back, thaw it, and give all memory to the driver."""
        if any(buffer.exported for buffer in self.lru.pinned):
            self.lru.last_resort()
        if any(buffer.exported for buffer in self.lru.pinned):
            raise Error("This State cannot close while an export holds its memory. Drop the exported arrays first.")
        for timeline, tick in self.streams.unfinished():
            timeline.wait(tick)
        for buffer in list(self.lru.pinned):
            for pin in buffer.pins:
                self.bury(pin)
        self._release(self.holds.all())
        for buffer in {*self.lru.order, *self.lru.pinned, *self.storage.with_host, *self.guests}:
            self.bury(buffer)
        for timeline, tick in self.streams.unfinished():
            timeline.wait(tick)
        self.catch_up()
        if _trace.on:
            self._note("close")
        self.lru.table.purge()
