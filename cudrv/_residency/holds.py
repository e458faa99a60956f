"""Holds: why host memory is resident.

Invariant: each resident range is exactly one connected group of overlapping holds. Holds are acquired and released
in batches, so that a `run` of many windows reshapes each range once. Whatever can fail or wait, such as a write-back,
comes before the bookkeeping, and the bookkeeping is finished in spite of an interrupt.

Callers hold the state's lock.
"""

import functools
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable

from cudrv import _trace
from cudrv._held import guards
from cudrv._host import Array
from cudrv._residency.buffer import DIRTY, Buffer, Hold, HoldKind
from cudrv._residency.buffers import Buffers
from cudrv._residency.checks import report_stray_writes
from cudrv._residency.copies import Copies
from cudrv._residency.journal import Journal
from cudrv._residency.lru import LRU
from cudrv._residency.span import Interval, Span, union
from cudrv._signals import tolerating
from cudrv._table import next_key


def run_to_end(step: Callable[[], None]) -> None:
    """Run an idempotent step to its end, even if it is interrupted once."""
    try:
        step()
    except BaseException:
        step()
        raise


def refuse_if_pinned(buffer: Buffer, name: object) -> None:
    """Raise if a buffer that `name` overlaps, and cannot share, is pinned and so cannot be evicted."""
    if buffer.pins is not None:
        kinds = ", ".join(kind.value for kind in +buffer.pins.counts)
        raise ValueError(
            f"{name} overlaps resident memory that it cannot share, and that memory cannot move while it is pinned "
            f"({kinds}). Pass a contiguous, aligned view that lies inside it, or a copy."
        )


def _export_under(owner: Array) -> object:
    """Take a buffer export of the owner's base, which ends when the result is dropped or the owner dies."""
    with tolerating(TypeError, ValueError, BufferError):
        export = {0: memoryview(owner.base)}  # type: ignore[arg-type]
        return weakref.ref(owner, functools.partial(export.pop, 0))
    return None


def _grouped(extents: list[Interval], holds: Iterable[Hold]) -> list[tuple[Interval, list[Hold]]]:
    """Pair each of some sorted extents with the holds that lie in it."""
    groups: list[tuple[Interval, list[Hold]]] = [(extent, []) for extent in extents]
    starts = [low for low, _ in extents]
    for hold in holds:
        groups[bisect_right(starts, hold.low) - 1][1].append(hold)
    return groups


class Holds:
    def __init__(self, buffers: Buffers, lru: LRU, copies: Copies, journal: Journal) -> None:
        self._buffers, self._lru, self._copies, self._journal = buffers, lru, copies, journal
        self._uses: dict[tuple[int, int, int], Hold] = {}  # by the owner's id and the extent

    def all(self) -> list[Hold]:
        return [hold for buffer in self._buffers.ranges() for hold in buffer.holds]

    def make(self, span: Span, kind: HoldKind, source: object = None) -> Hold:
        """Make a hold that is not yet acquired, so that its maker can keep it before an interrupt could orphan it.

        `source` is the user's own object, such as a tensor, if `span.array` is only our view of that.
        """
        owner = guards.owner_of(span.array)
        lives_with = source if type(source).__weakrefoffset__ else owner
        hold = Hold(lives_with, self._lru.table.enqueue)
        hold.key, hold.kind, hold.low, hold.high = next_key(), kind, span.low, span.high
        hold.owner_id, hold.array = id(lives_with), weakref.ref(span.array)
        hold.thread, hold.site = threading.get_ident(), _trace.user_site()
        hold.entire = owner.nbytes == span.nbytes
        hold.weak = kind is HoldKind.USE and source is None
        hold.keep = None if hold.weak else span.array
        base: object = owner.base
        if not (owner.flags.owndata or type(base) is bytes):  # an unpickled array has its bytes to itself
            hold.owned, hold.export = False, _export_under(owner)
        hold.write_through = source is not None or (hold.weak and not hold.owned)
        if kind is HoldKind.RUN and source is not None:
            hold.keep = span.array, source
        return hold

    def existing_use(self, like: Hold) -> Hold | None:
        """Return the hold of an earlier `use` of the same memory, if it still stands."""
        hold = self._uses.get((like.owner_id, like.low, like.high))
        return hold if hold is not None and hold() is like() and hold.buffer is not None else None

    def acquire(self, holds: dict[Hold, Array]) -> None:
        """Freeze each hold's array, and merge the holds into ranges. If this fails, the caller releases them all."""
        if _trace.on:
            for number, hold in enumerate(holds, 1 - len(holds)):
                span = Span(None, hold.low, hold.high, hold.high - hold.low, True, None).record()
                facts = {"owned": hold.owned, "owner": hold.owner_id, "through": hold.write_through}
                self._journal.note("hold", key=hold.key, span=span, how=hold.kind.value, **facts, more=-number)
        self._journal.attempt(lambda: self._acquire(holds))

    def _acquire(self, holds: dict[Hold, Array]) -> None:
        lookup = self._buffers.lookup
        for array in holds.values():
            guards.check_freezable(array)
        wanted = union([(hold.low, hold.high) for hold in holds])
        extents = union(wanted + [(buffer.address, buffer.end) for extent in wanted for buffer in lookup(*extent)])
        for low, high in extents:
            for buffer in lookup(low, high):
                if buffer.nbytes < high - low:
                    refuse_if_pinned(buffer, "This array")
        for hold, array in holds.items():
            guards.freeze(hold, array)
        for (low, high), members in _grouped(extents, holds):
            old = lookup(low, high)
            if old and old[0].nbytes == high - low:
                new, old = old[0], []
                if any(hold.write_through for hold in members):
                    self._copies.write_back(new)
            else:
                for buffer in old:
                    self._lru.evict(buffer, "overlap")
                    self._copies.page_unlock(buffer)
                new = self._buffers.new_range(low, high, members[0].site)
                members = [*(hold for buffer in old for hold in buffer.holds), *members]
            run_to_end(functools.partial(self._replace, old, [(new, members)]))

    def _replace(self, old: list[Buffer], new: list[tuple[Buffer, list[Hold]]]) -> None:
        """Discard the `old` ranges, and insert the `new` ones with their holds. It is idempotent."""
        for buffer in old:
            if _trace.on and buffer.current is not None:
                _trace.emit("range/end", key=buffer.key)
            self._buffers.discard(buffer)
        for buffer, members in new:
            self._buffers.insert(buffer)
            for hold in members:
                self.attach(hold, buffer)

    def attach(self, hold: Hold, buffer: Buffer) -> None:
        """Add a hold to a range. It is idempotent."""
        host = self._copies.host_of(buffer)
        if not host.guards.keys() >= (claimed := guards.claimed_by(hold)).keys():
            host.guards |= claimed
            if buffer.current is DIRTY:
                buffer.writable_on = None
                self._copies.invalidate(buffer)
        if hold not in host.holds:
            host.weak_holds += hold.weak
            host.holds[hold], hold.buffer = None, buffer
            if hold.high - hold.low == buffer.nbytes:
                host.whole_holds[hold] = None
            if hold.write_through:
                host.write_through[hold] = buffer.writable_on = None
            if hold.kind is HoldKind.USE:
                self._uses[hold.owner_id, hold.low, hold.high] = hold

    def release(self, holds: list[Hold], noted: bool = True) -> None:
        """Write back and end holds. Those that are not acquired are only thawed.

        `noted` is False where the user did not ask for this. It then writes no event, and reports no stray write.
        """
        by_buffer: dict[Buffer, dict[Hold, None]] = {}
        for hold in holds:
            if hold.buffer is None:
                self.forget(hold)
            else:
                by_buffer.setdefault(hold.buffer, {})[hold] = None
        for buffer, ending in by_buffer.items():
            if _trace.on and noted:
                for number, hold in enumerate(ending, 1 - len(ending)):
                    self._journal.note("release", key=hold.key, more=-number)
            self._release(buffer, ending)
        if noted:  # otherwise a finalizer has ended them, in a call that has nothing to do with them
            report_stray_writes(holds)

    def _release(self, buffer: Buffer, ending: dict[Hold, None]) -> None:
        """End some of one range's holds, and split or discard the range if the others no longer cover it."""
        copies, host = self._copies, self._copies.host_of(buffer)
        remaining = whole = [(buffer.address, buffer.end)]
        if all(hold in ending for hold in host.whole_holds):
            staying = [hold for hold in host.holds if hold not in ending]
            remaining = union([(hold.low, hold.high) for hold in staying])
        old, new = [], []
        if remaining == whole:
            copies.write_back(buffer, union([(hold.low, hold.high) for hold in ending if hold() is not None]))
        else:
            copies.write_back(buffer, leaving=True)
            groups = _grouped(remaining, staying)
            old = [buffer]
            new = [(self._buffers.new_range(*extent, members[0].site), members) for extent, members in groups]
        if old or (copies.transfer.is_page_locked(host) and not copies.may_page_lock(buffer, ending)):
            copies.page_unlock(buffer)

        def commit() -> None:
            self._replace(old, new)
            for hold in ending:
                self.forget(hold)

        run_to_end(commit)

    def forget(self, hold: Hold) -> None:
        """Thaw a hold and take it out of its range, with no regard for the data. It is idempotent."""
        guards.thaw(hold)
        if hold.buffer is not None and (host := hold.buffer.host) is not None and hold in host.holds:
            host.whole_holds.pop(hold, None)
            host.write_through.pop(hold, None)
            host.weak_holds -= hold.weak
            del host.holds[hold]
        if self._uses.get((hold.owner_id, hold.low, hold.high)) is hold:
            del self._uses[hold.owner_id, hold.low, hold.high]
        hold.buffer = hold.keep = hold.export = hold.on_write = None

    def uses_within(self, span: Span) -> list[Hold]:
        """Return the holds that `free` of a span ends. A `run` that vanished without ending counts as a `use`."""
        return [
            hold
            for buffer in self._buffers.lookup(span.low, span.high)
            for hold in buffer.holds
            if hold.low < span.high and span.low < hold.high
            if hold.kind is HoldKind.USE or (hold.block is not None and hold.block() is None)
        ]
