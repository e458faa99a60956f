"""Spilling the least recently used buffer when the table's ladder fails (Accelerate's Remote.LRU).

Invariants: every buffer with a block is in `order`, oldest first, unless it is pinned. A victim is never pinned,
leased or unmanaged. A freed block keeps its unfinished work, which passes to the next buffer that gets the block, and
is waited for before the block goes back to the device. So a lease need only last until its work is submitted.

Callers hold the state's lock.
"""

import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from cudrv import _trace
from cudrv._errors import Error, OutOfMemoryError
from cudrv._messages import show_bytes
from cudrv._residency.buffer import DIRTY, ON_HOST, Buffer
from cudrv._signals import reraise_if_signalled
from cudrv._streams.order import History, history_of
from cudrv._streams.timeline import Task, Timeline
from cudrv._table import Table
from cudrv.remote import RemoteMemory

T = TypeVar("T")

_DRIVER_PAGE = 2 << 20  # a block can keep this much more than its size from others
_COLLECTION_SHARE = 0.03  # of the time, under steady spilling


class Lease:
    """Keeps buffers from being evicted, and owns at most one scratch buffer. Open it inside a `try`."""

    __slots__ = ("__weakref__", "_lru", "buffers", "scratch", "thread")

    def __init__(self, lru: "LRU", buffers: Collection[Buffer]) -> None:
        self._lru = lru
        self.buffers = buffers
        self.scratch: Buffer | None = None
        self.thread = threading.get_ident()
        lru.leases.add(self)

    def drop_scratch(self) -> None:
        if self.scratch is not None:
            self._lru.free(self.scratch)
            self.scratch = None

    def release(self) -> None:
        """Free the scratch buffer, and let the others be evicted again. It is idempotent."""
        self.drop_scratch()
        self._lru.leases.discard(self)


class LRU:
    """Allocates blocks, and evicts the oldest buffers to make room.

    `spill` saves a victim's contents. `release_others` gives up whatever only waits for work to finish. `finalise` is
    the table's, and `collect` takes the number of a generation.
    """

    def __init__(
        self,
        remote: RemoteMemory,
        home: Timeline,
        *,
        spill: Callable[[Buffer], None],
        release_others: Callable[[], None],
        finalise: Callable[[Table, Any], bool],
        collect: Callable[[int], object],
    ) -> None:
        self.table = Table(remote, remote.free, collect=self._collect_some, wait_for=self._wait_for, finalise=finalise)
        self.order: OrderedDict[Buffer, None] = OrderedDict()
        self.leases: set[Lease] = set()
        self.pinned: set[Buffer] = set()
        self.pinned_bytes = self.evictions = 0
        self.total = remote.total_memory()
        self._home, self._spill, self._release_others, self._collect = home, spill, release_others, collect
        self._freed_at: dict[int, int] = {}  # by pointer: the home timeline's last use of a block when it was freed
        self._spare_block = 0  # the pointer that `spare_block` last found
        self._histories: dict[int, History] = {}  # by pointer: those of the freed blocks that other timelines used
        self._next_collection = 0.0

    def malloc(self, buffer: Buffer, exact: bool = False, evict: bool = True) -> bool:
        """Give `buffer` a block, evicting as needed. False if that cannot be done."""
        try:
            while not self.table.malloc(buffer, exact):
                if not (evict and self._worth_evicting(buffer.nbytes) and self._evict_oldest("pressure")):
                    return False
            if buffer.timeline is self._home and not (buffer.others or self._histories):
                buffer.written_at = max(buffer.written_at, self._freed_at.get(buffer.ptr, 0))
            else:
                self._inherit(buffer)
            self.order[buffer] = None
            return True
        except BaseException:
            if buffer.ptr:
                self.order.pop(buffer, None)
                self.table.free(buffer)
            raise

    def _inherit(self, buffer: Buffer) -> None:
        """Count whatever work still uses a buffer's new block as writing that buffer."""
        history = history_of(buffer)  # a copy to or from its host side may be unfinished
        for timeline, used in self._last_uses(buffer.ptr):
            last = max(used, history.get(timeline, (0, 0))[1])
            history[timeline] = (last, last)
        written_at, read_at = history.pop(self._home)
        buffer.timeline, buffer.written_at, buffer.read_at, buffer.others = self._home, written_at, read_at, history
        self._histories.pop(buffer.ptr, None)

    def _last_uses(self, ptr: int) -> list[Task]:
        others = [(timeline, used) for timeline, (_, used) in self._histories.get(ptr, {}).items()]
        return [(self._home, self._freed_at.get(ptr, 0)), *others]

    def recycle(self, old: Buffer, owner: object, site: _trace.Site) -> Buffer:
        """`free(old)`, `Buffers.new` and `malloc` in one step, which is most of the cost of a loop's `empty`.

        `old` is at the head of the queue, and is writable on the home stream.
        """
        new = Buffer(owner, self.table.enqueue)
        new.nbytes, new.site = old.nbytes, site
        new.timeline, new.managed, new.current = self._home, True, ON_HOST
        new.written_at = old.written_at if old.written_at > old.read_at else old.read_at
        new.key = new.ptr = new.size = new.read_at = 0
        new.others = new.host = new.pins = new.readable_on = new.writable_on = None
        self.order[new] = None
        self.table.recycle(new)
        old.readable_on = old.writable_on = old.current = None
        del self.order[old]
        new.readable_on, new.writable_on, new.current = self._home, self._home, DIRTY
        return new

    def spare_block(self, nbytes: int) -> int | None:
        """Return a nursery block for work on the home stream, or None. It stays in the nursery.

        The caller submits the work and calls `stamp_spare_block` before it releases the lock.
        """
        self._spare_block = ptr = self.table.spare_block(nbytes) or 0
        return ptr if ptr and ptr not in self._histories else None

    def stamp_spare_block(self, tick: int) -> None:
        """Record that the home stream uses the latest `spare_block` until `tick`."""
        self._freed_at[self._spare_block] = tick

    def free(self, buffer: Buffer) -> None:
        """Take `buffer`'s block, if it has one, without saving it."""
        buffer.mark_unready()
        if buffer.key in self.table.entries:
            if buffer.managed and buffer.timeline is self._home and not buffer.others:
                self._freed_at[buffer.ptr] = max(buffer.written_at, buffer.read_at)
            elif buffer.managed:
                self._histories[buffer.ptr] = history_of(buffer)
            self.table.free(buffer)
        self.order.pop(buffer, None)

    def evict(self, buffer: Buffer, reason: str) -> None:
        """Save a buffer's contents and take its block, if it has one."""
        if buffer.ptr:
            buffer.mark_unready()
            self._spill(buffer)
            self.evictions += 1
            if _trace.on:
                _trace.emit("evict", key=buffer.key, size=buffer.size, reason=reason)
            self.free(buffer)

    def touch(self, buffer: Buffer) -> None:
        self.order[buffer] = None
        self.order.move_to_end(buffer)

    def pin(self, buffer: Buffer) -> None:
        if buffer not in self.pinned:
            self.pinned_bytes += buffer.size
            self.pinned.add(buffer)

    def unpin(self, buffer: Buffer) -> None:
        if buffer in self.pinned:
            self.order.setdefault(buffer)
            self.pinned_bytes -= buffer.size
            self.pinned.remove(buffer)

    def reserve(self, owner: object, nbytes: int) -> None:
        """Make room under the limit for memory that is no block, such as a texture's. It counts as pinned."""
        table, size = self.table, self.table.whole_chunks(nbytes)

        def make_room() -> bool:
            if table.held_bytes + size > table.limit:
                table.clean(self._collect_some)
            while size <= self.room() and table.live_bytes + size > table.limit and self._evict_oldest("pressure"):
                pass
            return size <= self.room() and table.live_bytes + size <= table.limit

        self.require(make_room, nbytes)
        if table.held_bytes + size > table.limit:
            table.purge()
        try:
            table.reserve(owner, size)
        finally:
            self.pinned_bytes += size if owner in table.reserved else 0

    def unreserve(self, owner: object) -> None:
        """Undo `reserve`. It is idempotent."""
        if size := self.table.reserved.get(owner):
            try:
                self.table.unreserve(owner)
            finally:
                self.pinned_bytes -= 0 if owner in self.table.reserved else size

    def leased(self, buffer: Buffer) -> bool:
        return any(buffer in lease.buffers or buffer is lease.scratch for lease in self.leases)

    def _evict_oldest(self, reason: str) -> bool:
        """Evict the least recently used buffer that can go. Return False if none can."""
        passed = []
        victim = None
        for buffer in self.order:
            if buffer in self.pinned or not (buffer.managed and buffer.ptr):
                passed.append(buffer)
            elif not self.leased(buffer):
                victim = buffer
                break
        for buffer in passed:  # so that no later search meets them, until they are used again
            buffer.mark_unready()
            del self.order[buffer]
        if victim is not None:
            self.evict(victim, reason)
        return victim is not None

    def _wait_for(self, ptr: int) -> None:
        """Wait for the work on a freed block, before it goes anywhere that knows nothing of its history."""
        for timeline, used in self._last_uses(ptr):
            timeline.wait(used)
        self._freed_at.pop(ptr, None)
        self._histories.pop(ptr, None)

    # Room

    @property
    def limited(self) -> bool:
        return self.table.limit < self.total

    def room(self) -> int:
        """Return the most bytes that a call's unpinned arguments could have."""
        return min(self.table.limit, self.total) - self.pinned_bytes

    def _worth_evicting(self, nbytes: int) -> bool:
        """Would `nbytes` fit if all were evicted that can be? Other libraries may hold most of the device."""
        table = self.table
        leased = {buffer for lease in self.leases for buffer in (*lease.buffers, lease.scratch) if buffer is not None}
        needed = table.whole_chunks(nbytes) + sum(buffer.size for buffer in leased - self.pinned)
        if needed > self.room():
            return False
        shortfall = needed + self.pinned_bytes - table.held_bytes - len(table.blocks) * _DRIVER_PAGE  # at the least
        if table.held_bytes + table.whole_chunks(nbytes) > table.limit or shortfall <= table.remote.available_memory():
            return True
        # Where the GPU shares the host's memory, the driver counts the page cache as used, but can allocate it.
        if (probe := table.remote.malloc(shortfall)) is not None:
            table.remote.free(probe)
        return probe is not None

    def require(self, attempt: Callable[[], bool], requested: int) -> None:
        """Call `attempt`, and again after `last_resort` if it returns False. Raise OutOfMemoryError if both do."""
        if not attempt():
            self.table.clean(self.last_resort)
            if not attempt():
                raise self._out_of_memory(requested)

    def retry(self, create: Callable[[], T]) -> T:
        """Make a driver call that takes device memory of its own, making room for as long as it asks."""
        reclaimed = False
        while True:
            try:
                return create()
            except OutOfMemoryError as error:
                reraise_if_signalled(error)
                if reclaimed and not self._evict_oldest("driver"):
                    raise
            if not reclaimed:
                self.table.clean(self.last_resort)
            reclaimed = True
            self.table.purge()

    def set_limit(self, limit: int) -> None:
        self.require(lambda: self.pinned_bytes <= limit, 0)
        if self.table.live_bytes > limit:
            self.table.clean(self._collect_some)
        while self.table.live_bytes > limit and self._evict_oldest("limit"):
            pass
        self.table.set_limit(limit)

    def collect(self) -> None:
        """Make a full garbage collection, and put the next off in proportion to how long it took."""
        start = time.perf_counter()
        self._collect(2)
        seconds = time.perf_counter() - start
        self._next_collection = start + seconds / _COLLECTION_SHARE
        if _trace.on:
            _trace.emit("collect", seconds=seconds)

    def last_resort(self) -> None:
        """Free all that can be freed without evicting: garbage, and whatever only waits for work to finish."""
        self.collect()
        self.table.drain()
        self._release_others()

    def _collect_some(self) -> None:
        """Collect the young generations, or all if that is due. A full collection is too slow for each victim."""
        if time.perf_counter() >= self._next_collection:
            self.collect()
        else:
            self._collect(1)

    def _out_of_memory(self, requested: int) -> OutOfMemoryError:
        table = self.table
        largest = heapq.nlargest(5, {*self.order, *self.pinned}, key=lambda buffer: buffer.nbytes)
        limit = f"the limit is {show_bytes(table.limit)}" if self.limited else "there is no limit"
        lines = [
            f"Out of device memory: {show_bytes(requested)} requested ({requested} bytes), "
            f"{show_bytes(table.live_bytes)} live, {show_bytes(self.pinned_bytes)} pinned down (exported, "
            f"captured, textures or by ptr), {show_bytes(table.held_bytes - table.live_bytes)} cached, "
            f"{show_bytes(table.remote.available_memory())} free on the device; {limit}.",
            "Cut large arrays up with cudrv.tiles, drop exports, graphs and textures, or raise memory_limit.",
        ]
        if largest:
            lines.append("The largest arrays on the device:")
            lines += [
                f"  {show_bytes(each.nbytes)}{' (pinned)' * (each in self.pinned)}, {_trace.show_site(each.site)}"
                for each in largest
            ]
        return OutOfMemoryError("\n".join(lines))

    # After a computation, and after an exception

    def release_leases(self, besides: Iterable[Lease] = ()) -> int:
        """Release this thread's leases, and return their number. Another thread may be waiting under its own."""
        leases = [lease for lease in self.leases.difference(besides) if lease.thread == threading.get_ident()]
        for lease in leases:
            lease.release()
        return len(leases)

    def check_leases(self, before: Iterable[Lease]) -> None:
        """The leak check: this thread has released each lease that it opened since `before`."""
        if leaked := self.release_leases(besides=before):
            raise Error(f"Leak check failed: {leaked} lease(s) on device memory were never released.")
