"""One state's memory: its parts, and the operations that take several of them.

Each part owns its own records, and is given the parts that it needs. The methods here take the state's lock, unless
they say otherwise. Finalizers only put items in the table's queue. The queue is drained when the next operation begins,
before any address is looked up, and again in the ladder's `clean`.
"""

import functools
import gc
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

from cudrv import _locks, _trace
from cudrv._driver.driver import Driver
from cudrv._errors import CudaError, Error
from cudrv._held import guards
from cudrv._residency import checks, describe
from cudrv._residency.arrays import Arrays
from cudrv._residency.buffer import DIRTY, Buffer, Hold, HoldKind, Pin, PinKind
from cudrv._residency.buffers import Buffers
from cudrv._residency.copies import Copies
from cudrv._residency.deferred import Deferred, Finalizer, Postponed
from cudrv._residency.edits import Edit, Edits
from cudrv._residency.holds import Holds
from cudrv._residency.journal import Journal
from cudrv._residency.lock import StateLock
from cudrv._residency.lru import LRU
from cudrv._residency.pins import EXPORTS, Pins
from cudrv._residency.span import Span
from cudrv._signals import tolerating
from cudrv._streams.events import poll
from cudrv._streams.order import Order
from cudrv._streams.pool import Streams
from cudrv._table import Table, next_key, remove_dead
from cudrv._transfer.routes import Transfer
from cudrv.remote import RemoteMemory

_COST_OF_A_READ = 16 << 10  # no download is counted as less than this

open_states: "list[Residency]" = []  # it is read without a lock


class Residency:
    """Makes and connects the parts of one state's memory."""

    def __init__(
        self,
        driver: Driver,
        remote: RemoteMemory,
        make_transfer: Callable[[Streams, Order], Transfer] = Transfer,
        collect: Callable[[int], object] = gc.collect,
    ) -> None:
        self.driver = driver
        self.lock = lock = StateLock(self._catch_up, self._recover)
        key = next_key()
        self.streams = streams = Streams(driver, lock.raw, free_memory=lambda: self.table.purge(), state=key)
        self.order = order = Order(streams)
        opened: dict[Edit, None] = {}
        self.copies = copies = Copies(streams.home, order, make_transfer(streams, order), opened)
        hooks: dict[str, Any] = {"release_others": self._release_others, "finalise": self._finalise, "collect": collect}
        self.lru = lru = LRU(remote, streams.home, spill=copies.spill, **hooks)
        self.table: Table = lru.table
        self.journal = journal = Journal(key, self.table.queue)
        self.deferred = Deferred(self.table.enqueue)
        self.buffers = buffers = Buffers(streams.home, order, lru, copies, journal)
        self.holds = Holds(buffers, lru, copies, journal)
        self.pins = Pins(order, lru, buffers, self.holds, copies, journal)
        self.edits = Edits(opened, lru, buffers, copies, journal)
        self.arrays = Arrays(lock, streams, order, lru, buffers, copies, self.edits, self.deferred, journal)
        self.obstacles: set[object] = set()  # while there are any, every launch takes the general path
        self.waiting_calls: dict[object, Callable[[], None]] = {}  # how to finish those that wait without the lock
        self.launches = 0
        self.lost: list[Hold] | None = None  # after a sticky error, the holds whose results were lost
        self._between_operations = False

    # Finalizers. The caller holds the lock.

    def _catch_up(self) -> None:
        """Begin an operation: raise if the device has failed, and run the finalizers and actions that are due."""
        if self.driver.fault is not None:
            self.driver.check_alive()
        while self.table.queue or (self.deferred.waiting and self.deferred.run_oldest(wait=False)):
            try:
                self._between_operations = True
                self.table.drain()
            finally:
                self._between_operations = False
            if self.table.queue:  # what is left belongs to a call that is waiting
                return

    def _finalise(self, table: Table, item: Any) -> bool:
        """Deal with one item of the table's queue, or return False to leave it for later.

        In the middle of an operation, its own buffers must keep their shape, and no other operation may start.
        """
        if isinstance(item, Postponed | Edit):
            if not self._between_operations:
                return False
            self._between_operations = False
            item.run() if isinstance(item, Postponed) else self.edits.end(item)
            self._between_operations = True
        elif type(item) is Finalizer:
            self.deferred.finalise(item)
        elif isinstance(item, Buffer | Hold | Pin):
            if (buffer := item if isinstance(item, Buffer) else item.buffer) and self.lru.leased(buffer):
                return False
            self.drop(item)
        else:
            remove_dead(table, item)
        return True

    def drop_all(self, items: Iterable[Buffer | Hold | Pin]) -> None:
        for item in list(items):
            self.drop(item)

    def drop(self, item: Buffer | Hold | Pin) -> None:
        """End a buffer, a hold or a pin as if its owner had died. It is idempotent."""
        if _trace.on and not (isinstance(item, Buffer) and item.current is None):
            self.journal.note_drop(item)
        if isinstance(item, Buffer):
            self.arrays.discard(item)
        elif isinstance(item, Hold):
            self.holds.release([item], noted=False)
        else:
            self.pins.unpin(item)

    def _release_others(self) -> None:
        """Finish the calls that other threads are waiting in, and the deferred actions, since both keep memory."""
        for finish in list(self.waiting_calls.values()):
            finish()
        while self.deferred.waiting:
            self.deferred.run_oldest(wait=True)
            self.table.drain()  # it may have dropped the last holder of an export

    def run_or_postpone(self, action: Callable[[], object]) -> None:
        """Run `action` as an operation or, in a finalizer that must not wait, queue it for the next one."""
        if _locks.may_wait():
            self.lock.run(action)
        else:
            self.table.enqueue(Postponed(action))

    def refresh(self) -> None:
        """Do only what begins any operation: run pending finalizers, or raise if the state has failed or closed."""
        self.lock.run(int)

    def report_times(self, patience: float = math.inf) -> None:
        """Wait, for at most `patience` seconds, until a trace has been told the time of all the work so far."""
        stopwatch = self.streams.stopwatch
        if self.driver.fault is None and _trace.files:
            with tolerating(Error):  # the next operation meets it again, and the program may not make one
                self.lock.run_aside(self.streams.send)
                now = _trace.now()
                poll(lambda: self.lock.run_aside(stopwatch.has_reported, now) or _trace.now() >= now + patience)

    # Failures

    def _recover(self, error: BaseException) -> None:
        """Put the records right after an exception has ended an operation."""
        if self.driver.fault is None:
            self.table.recover()
            if threading.get_ident() not in self.lock.waiting:  # or these belong to the call that was interrupted
                self.lru.release_leases()
                self.copies.transfer.slots.recover()
        elif isinstance(error, CudaError) and error.sticky:
            if self.lost is None:
                self._abandon_device(*self.driver.fault)
            error.args = (self.driver.fault[0],)

    def _abandon_device(self, message: str, code: int) -> None:
        """Thaw everything after a sticky error, and add to its message whose results were lost."""
        self.obstacles.add("fault")
        buffers = {**self.lru.order, **dict.fromkeys(self.lru.pinned), **self.copies.with_host}
        lost = [
            each for each in buffers if each.managed and (each.current is DIRTY or (each.host and each.host.in_flight))
        ]
        self.driver.fault = (message + describe.losses(lost), code)
        self.lost = [hold for buffer in lost for hold in buffer.holds]
        for hold in self.holds.all():
            self.holds.forget(hold)
        for buffer in self.buffers.ranges():
            self.table.index.discard(buffer)

    # Holding

    def concerns(self, span: Span) -> bool:
        """Is some of a host span resident here, or was it lost here?"""
        if not self.table.index.entries and not self.lost:
            return False
        return not _locks.may_wait() or _locks.under(self.lock.raw, self._concerns, span)  # the index may be mid-change

    def _concerns(self, span: Span) -> bool:
        lost = any(hold.low < span.high and span.low < hold.high and hold() is not None for hold in self.lost or ())
        return lost or bool(self.buffers.lookup(span.low, span.high))

    def use(self, span: Span, hold: Hold) -> Hold:
        """Acquire `hold` and fetch its memory. Return it, or the hold that an earlier `use` of that memory made.

        The caller holds the lock.
        """
        if (earlier := self.holds.existing_use(hold)) is not None:
            if earlier.weak:
                guards.freeze(earlier, span.array)
            self.buffers.fetch(span)
            return earlier
        try:
            self.holds.acquire({hold: span.array})
            self.buffers.fetch(span)
        except BaseException:
            if self.driver.fault is None:
                self.holds.release([hold])
            raise
        return hold

    def _wait_for_results(self, buffers: list[Buffer]) -> None:
        """Wait for the work that writes these buffers, letting other threads run. It must begin its operation."""
        if tasks := [task for each in buffers if each.current is DIRTY for task in self.order.conflicts(each, False)]:
            self.lock.wait(tasks)
            self._catch_up()

    def end_run(self, holds: list[Hold]) -> None:
        """Write back and release the holds of a `run`."""

        def end() -> None:
            if not self.table.queue:  # a postponed call is still in the queue, and must not let others run
                self._wait_for_results(list({hold.buffer: None for hold in holds if hold.buffer is not None}))
            self.holds.release(holds)

        self.run_or_postpone(end)

    def peek(self, span: Span) -> bool:
        """Bring a span up to date on the host. Return True if it will stay so until our next write.

        It may not if another library can write it.
        """
        return self.lock.run(self._peek, span)

    def _peek(self, span: Span) -> bool:
        self._wait_for_results(self.buffers.touched(span))
        self._write_back(span)
        return self._stays_current(span)

    def _stays_current(self, span: Span) -> bool:
        return not any(buffer.pinned_by(PinKind.EXPORT) for buffer in self.buffers.touched(span))

    def _write_back(self, span: Span, asked: bool = True) -> None:
        if _trace.on:
            self.journal.note("peek", span=span.record())
        for buffer in self.buffers.touched(span):
            self.copies.write_back(buffer, [self.buffers.host_extent(span)])
            if asked:
                self.copies.check_host(buffer)
            checks.report_stray_writes(buffer.holds, once=asked)

    def read(self, part: Span, array: Span) -> bool:
        """Fetch `part` of an array for a host read. True if all the array is now current, and will stay so."""
        return self.lock.run(self._read, part, array)

    def _read(self, part: Span, array: Span) -> bool:
        self._wait_for_results(self.buffers.touched(part))
        for buffer in self.buffers.touched(part):
            host, low, high = self.copies.host_of(buffer), buffer.address, buffer.end
            host.read_in_parts += max(part.nbytes, _COST_OF_A_READ)
            if host.read_in_parts < buffer.nbytes:  # all of it comes down once its parts have cost as much
                low, high = max(low, part.low), min(high, part.high)
            self._write_back(Span(None, low, high, high - low, True, None), asked=False)
        if part is array:
            return self._stays_current(array)
        return all(buffer.current is not DIRTY for buffer in self.buffers.touched(array))

    def free(self, span: Span) -> None:
        """Do `cudrv.free` for a span."""
        self.run_or_postpone(functools.partial(self._free, span))

    def _free(self, span: Span) -> None:
        if span.buffer is not None and span.buffer.current is None:
            return
        if any(buffer.exported for buffer in self.buffers.touched(span)):
            self._release_others()  # only our own queued work may be keeping the export alive
        buffers, holds = self.buffers.touched(span), [] if span.buffer else self.holds.uses_within(span)
        for buffer in buffers:
            if buffer.pinned_by(PinKind.GRAPH, *EXPORTS):
                holder = "an export" if buffer.pinned_by(*EXPORTS) else "a graph"
                raise Error(f"This array cannot be freed while {holder} holds it. Drop or close that first.")
        for buffer in buffers if span.buffer else {hold.buffer: None for hold in holds if hold.buffer is not None}:
            self.drop_all(self.pins.of(buffer))
        if span.buffer is not None:
            self.drop(span.buffer)
        else:
            self.holds.release(holds)
            self._write_back(span)  # what a `run` still holds

    def runs_since(self, first_key: int) -> list[Hold]:
        """Return the holds of the `run`s that this thread has entered since a key and not left, for the leak check."""
        runs = [hold for hold in self.lock.run(self.holds.all) if hold.kind is HoldKind.RUN]
        return [hold for hold in runs if hold.key > first_key and hold.thread == threading.get_ident()]

    # The state as a whole. The caller holds the lock.

    def counters(self) -> dict[str, int]:
        table, copies = self.table, self.copies
        return {
            "live_bytes": table.live_bytes,
            "nursery_bytes": table.held_bytes - table.live_bytes,
            **{name: getattr(table, name) for name in ("peak_bytes", "driver_allocs", "nursery_hits")},
            **{name: getattr(copies, name) for name in ("uploads", "downloads", "bytes_uploaded", "bytes_downloaded")},
            "evictions": self.lru.evictions,
            "launches": self.launches,
        }

    def synchronize(self) -> None:
        self.lock.wait(self.streams.unfinished())
        self._catch_up()

    def reclaim(self) -> None:
        if _trace.on:
            self.journal.note("reclaim")
        self.table.clean(self.lru.collect)
        self.table.purge()

    def set_limit(self, limit: int) -> None:
        if limit != self.table.limit:
            if _trace.on:
                self.journal.note("limit", limit=limit if limit < self.lru.total else None)
            self.journal.attempt(lambda: self.lru.set_limit(limit))

    def set_checking(self, checking: bool) -> None:
        if checking != self.copies.checking:
            (self.obstacles.add if checking else self.obstacles.discard)("check-host")
            self.copies.set_checking(checking)

    def release_all(self) -> None:
        """Write everything back, thaw it, and give all memory to the driver."""
        self._release_others()
        if any(buffer.exported for buffer in self.lru.pinned):
            self.lru.last_resort()
        if any(buffer.exported for buffer in self.lru.pinned):
            raise Error("This State cannot close while an export holds its memory. Drop the exported arrays first.")
        for edit in list(self.edits.open):
            self.edits.end(edit)
        self.drop_all(pin for buffer in self.lru.pinned for pin in self.pins.of(buffer))
        self.holds.release(self.holds.all())
        self.drop_all({*self.lru.order, *self.copies.with_host, *self.arrays.adopted})
        self.deferred.finalise_all()
        for timeline, tick in self.streams.unfinished():
            timeline.wait(tick)
        self._release_others()
        poll(lambda: self.streams.stopwatch.has_reported(math.inf))
        if _trace.on:
            self.journal.note("close")
        self.table.purge()


def holding(span: Span) -> list[Residency]:
    """Return the states in which some of a host span is resident, or was lost."""
    return [residency for residency in open_states if residency.concerns(span)]


def refuse_if_elsewhere(span: Span, here: Residency) -> None:
    """Raise if a span is resident in another state. The caller holds no lock, since this takes the others'."""
    for other in open_states:
        if other is not here and other.concerns(span):
            other.refresh()  # the holds of dead arrays do not count
            if other.concerns(span):
                raise ValueError(f"{span.name} is resident in another State. Free it there first, or pass a copy.")


def others_hold_ranges(here: Residency) -> bool:
    """Does any other state have resident or lost host memory?"""
    return any(other is not here and (other.table.index.entries or other.lost) for other in open_states)
