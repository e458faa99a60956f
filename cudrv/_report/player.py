"""Makes one state's recorded calls again, on a hollow `Residency`. It decides nothing about memory itself.

A one-byte array stands in for each owner of host memory, and dies where the trace says that the owner did.
Nothing else dies by itself: buffers and pins are buried by hand.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudrv._errors import Error, OutOfMemoryError
from cudrv._host import Array
from cudrv._report.hollow import hollow_residency
from cudrv._report.schema import COUNTERS
from cudrv._report.script import Step
from cudrv._residency.model import Buffer, Current, Hold, HoldKind, Pin, PinKind, Span
from cudrv._residency.plan import Plan
from cudrv._residency.work import Work

Fields = dict[str, Any]

_NO_DATA = np.empty(1, np.uint8)


class _Holder:
    """Stands in for what a pin lasts as long as."""


def _submit(_pointers: list[int], _stream: int) -> None:
    """No kernel runs."""


def _refuse(_pointers: list[int], _stream: int) -> None:
    raise Error("This call failed in the recording.")


class Player:
    """A `limit` above the recorded device's memory means a device of that size."""

    def __init__(self, total: int, chunk: int, limit: int) -> None:
        self._memory = memory = hollow_residency(max(total, limit), chunk)
        self._lru, self._table = memory.lru, memory.lru.table
        self._lru.collect = self._table._collect = self._collect  # type: ignore[method-assign]
        self._limit = limit
        self._things: dict[int, Buffer | Hold | Pin] = {}  # by recorded key
        self._holders: dict[int, _Holder] = {}
        self._owners: dict[int, Array] = {}  # by recorded id
        self._owner_of: dict[int, int] = {}  # by the hold's recorded key
        self._holds_on: Counter[int] = Counter()
        self._edits: dict[tuple[int, ...], list[tuple[Span, list[tuple[int, int]]]]] = {}
        self._garbage: Sequence[int] = ()
        self._carried = dict.fromkeys(COUNTERS, 0)
        self._begun = False
        # Calls that moved nothing, and so will not until something else does; each with its buffers. Repeating one
        # only renews them, as on the quick path.
        self._settled: dict[Step, list[Buffer]] = {}
        self._actions: dict[str, Callable[[Fields], object]] = {
            "op/allocate": self._allocate,
            "op/adopt": self._adopt,
            "op/read": lambda fields: memory.read(self._span(fields["span"]), _NO_DATA),
            "op/write": self._write,
            "op/hold": self._hold,
            "op/release": lambda fields: self._release(fields["key"]),
            "op/pin": self._pin,
            "op/fetch": lambda fields: memory.fetch(self._span(fields["span"])),
            "op/peek": lambda fields: memory.peek(self._span(fields["span"])),
            "op/edit": self._begin_edit,
            "op/edited": self._end_edit,
            "op/drop": lambda fields: self._drop(fields["key"]),
            "op/reclaim": lambda _: memory.reclaim(),
            "op/close": lambda _: memory.release_all(),
            "op/exit": lambda _: memory.flush(),
            "had/buffer": self._had_buffer,
            "had/edit": self._had_edit,
            "had/nursery": self._had_nursery,
            "had/counters": self._had_counters,
        }

    def counters(self) -> dict[str, int]:
        now = self._memory.counters()
        return {name: now[name] + self._carried[name] for name in COUNTERS}

    @property
    def evictions(self) -> int:
        return self._lru.evictions

    def play(self, step: Step) -> None:
        """Raises OutOfMemoryError where a call that ran in the recording no longer fits."""
        if (buffers := self._settled.get(step)) is not None:
            for buffer in buffers:
                self._lru.touch(buffer)
            self._memory.launches += step.fields["launches"]
            return
        if not self._begun and step.kind.startswith("op/"):
            self._begin()
        self._garbage = step.garbage
        if step.error is None:
            self._act(step)
        else:
            self._fail_again(step)
        if self._garbage or self._memory.dead:
            self._settled.clear()
            self._collect()

    def close(self) -> None:
        """The freezer is the whole process's, and would keep the holds."""
        for hold in self._memory.holds.all():
            self._memory.holds.forget(hold)

    def _begin(self) -> None:
        self._begun = True
        self._memory.set_limit(self._limit)

    def _act(self, step: Step) -> None:
        if step.kind == "op/call":
            self._call(step)
        elif (action := self._actions.get(step.kind)) is not None:
            self._settled.clear()
            action(step.fields)

    def _fail_again(self, step: Step) -> None:
        """The program caught this. If it fits now, what it makes is dropped at once: the program never had it."""
        with contextlib.suppress(Error, ValueError):
            if step.kind == "op/call" or step.error == OutOfMemoryError.__name__:
                self._act(step)
        self._settled.clear()
        if step.kind in ("op/allocate", "op/pin"):
            self._drop(step.fields["key"])

    def _span(self, record: Sequence[int]) -> Span:
        key, low, high, nbytes, dense, access, alignment = record
        buffer = self._things.get(key) if key else None
        if key and not isinstance(buffer, Buffer):
            raise ValueError(f"array {key} does not exist here")
        assert buffer is None or isinstance(buffer, Buffer)
        return Span(buffer, low, high, nbytes, bool(dense), None, access, alignment)

    def _activity(self) -> int:
        storage, table = self._memory.storage, self._table
        return storage.uploads + storage.downloads + self._lru.evictions + table._driver_allocs + table._nursery_hits

    def _call(self, step: Step) -> None:
        first: dict[int, Span] = {}  # a position that comes twice is one span, which two arguments share
        pairs = zip(step.fields["positions"], map(self._span, step.fields["spans"]), strict=True)
        spans = [span if position < 0 else first.setdefault(position, span) for position, span in pairs]
        before = self._activity()
        submit = _submit if step.error in (None, OutOfMemoryError.__name__) else _refuse
        self._memory.call(Work("call", spans, submit, None, step.fields["launches"]))
        if self._activity() != before:
            self._settled.clear()
        else:
            self._settled[step] = list(Plan(spans, self._memory.holds.ranges).shared)

    def _allocate(self, fields: Fields) -> None:
        self._things[fields["key"]] = self._memory.allocate(self, fields["nbytes"], None)

    def _adopt(self, fields: Fields) -> None:
        ptr = -(fields["key"] + 1) << 64  # apart from all others, or it would pass for an alias
        self._things[fields["key"]] = self._memory.adopt(self, ptr, fields["nbytes"], None)

    def _write(self, fields: Fields) -> None:
        span = self._span(fields["span"])
        self._memory.write(span, Span(None, 0, span.nbytes, span.nbytes, True, None))

    def _hold(self, fields: Fields) -> None:
        _, low, high, *_ = fields["span"]
        self._acquire(fields["key"], low, high, fields["owner"], fields["owned"], fields["how"])

    def _acquire(self, key: int, low: int, high: int, owner: int, owned: bool, how: str) -> Hold:
        array = self._owners.setdefault(owner, np.empty(1, np.uint8))
        self._owner_of[key] = owner
        self._holds_on[owner] += 1
        holds = self._memory.holds
        hold = self._things[key] = holds.make(Span(None, low, high, high - low, True, array), HoldKind(how))
        hold.owned = owned
        holds.acquire(hold, array)
        return hold

    def _release(self, key: int) -> None:
        if isinstance(hold := self._things.get(key), Hold):
            self._memory.release([hold])
            self._forget(key)

    def _forget(self, key: int) -> Buffer | Hold | Pin | None:
        if (owner := self._owner_of.pop(key, None)) is not None:
            self._holds_on[owner] -= 1
            if not self._holds_on[owner]:
                del self._holds_on[owner]
                self._owners.pop(owner, None)
        return self._things.pop(key, None)

    def _pin(self, fields: Fields) -> None:
        span, holder = self._span(fields["span"]), _Holder()
        self._memory.pin(span, holder, PinKind(fields["how"]))
        self._holders[fields["key"]] = holder
        self._things[fields["key"]] = self._memory._locate(span)[0].pins[-1]

    def _kill(self, keys: Sequence[int]) -> None:
        """Leave exactly these waiting to be buried. Other holds of the same owners have drops of their own."""
        dead = self._memory.dead
        waiting = list(dead)
        for key in keys:
            self._holders.pop(key, None)
            if key in self._owner_of:
                self._owners.pop(self._owner_of[key], None)
            if (thing := self._forget(key)) is not None:
                waiting.append(thing)
        dead.clear()
        dead.extend(waiting)

    def _drop(self, key: int) -> None:
        self._kill([key])
        self._memory.catch_up()

    def _collect(self) -> None:
        garbage, self._garbage = self._garbage, ()
        self._kill(garbage)
        self._lru._drain()

    def _begin_edit(self, fields: Fields) -> None:
        span, opened = self._span(fields["span"]), list[tuple[int, int]]()
        self._edits.setdefault(tuple(fields["span"][:3]), []).append((span, opened))
        self._memory.begin_edit(span, opened)

    def _end_edit(self, fields: Fields) -> None:
        place = tuple(fields["span"][:3])
        if edits := self._edits.get(place):
            self._memory.end_edit(*edits.pop())
            if not edits:
                del self._edits[place]

    # What was there before the trace. It is rebuilt with no limit, which then arrives as `configure` would set it.

    def _had_buffer(self, fields: Fields) -> None:
        memory, key, size = self._memory, fields["key"], fields["size"]
        if not fields["managed"]:
            self._adopt(fields)
        holds = [(hold[0], self._acquire(*hold)) for hold in fields["holds"]]
        buffer = holds[-1][1]._buffer if holds else self._things.get(key)
        if not isinstance(buffer, Buffer):
            buffer = self._things[key] = memory.storage.new_buffer(self, fields["nbytes"], None)
        if size and not self._lru.place(buffer, exact=size != self._table._class_of(buffer.nbytes), evict=False):
            raise ValueError("its arrays are larger than its device")
        for pin_key, how in fields["pins"]:
            holder = self._holders[pin_key] = _Holder()
            self._things[pin_key] = memory.holds.pin(buffer, holder, PinKind(how), pin_key)
        for hold_key, hold in holds:
            if hold.kind is HoldKind.PIN:  # the new pins have copies of it
                self._release(hold_key)
        buffer.current = Current(fields["current"])
        if fields["evicted"] or fields["rent"]:
            host = memory.storage.host_of(buffer)
            host.evicted, host.rent = fields["evicted"], fields["rent"]

    def _had_edit(self, fields: Fields) -> None:
        span, storage = self._span(fields["span"]), self._memory.storage
        start = 0 if span.buffer is None else storage.host_of(span.buffer).address
        extent = (start + span.low, start + span.high)
        storage.edits.append(extent)
        self._edits.setdefault(tuple(fields["span"][:3]), []).append((span, [extent]))

    def _had_nursery(self, fields: Fields) -> None:
        if (ptr := self._table._new_block(fields["size"])) is None:
            raise ValueError("its nursery is larger than its device")
        self._table._nursery.insert(fields["size"], ptr)

    def _had_counters(self, fields: Fields) -> None:
        self._table._peak_bytes = fields["counters"]["peak_bytes"]
        now = self._memory.counters()
        self._carried = {name: fields["counters"][name] - now[name] for name in COUNTERS}
        self._begin()
