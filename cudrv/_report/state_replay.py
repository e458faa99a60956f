"""Makes one state's recorded calls again, on a `Residency` whose device holds no data.

Every decision about memory is the runtime's own, so a prediction cannot drift from what a real run would do.

A one-byte array stands in for each owner of host memory, and dies where the trace says that the owner did.
Nothing else is left to the garbage collector: buffers and pins are dropped where the trace dropped them.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudrv._call.execute import execute
from cudrv._call.placement import Placement
from cudrv._call.work import Queue, Work
from cudrv._errors import Error, OutOfMemoryError
from cudrv._host import Array
from cudrv._report.null_device import null_residency
from cudrv._report.operation_log import Step
from cudrv._report.schema import COUNTERS
from cudrv._residency.buffer import DIRTY, Buffer, Current, Hold, HoldKind, Pin, PinKind
from cudrv._residency.edits import Edit
from cudrv._residency.span import Span

Fields = dict[str, Any]

_NO_DATA = np.empty(1, np.uint8)


class _Holder:
    """A pin lasts as long as its holder, such as a graph or an export. This stands in for one."""


def _submit(_pointers: list[int], _queue: Queue) -> None:
    """No kernel runs."""


def _refuse(_pointers: list[int], _queue: Queue) -> None:
    raise Error("This call failed in the recording.")


class StateReplay:
    """A `limit` above the recorded device's memory means a device of that size."""

    def __init__(self, total: int, chunk: int, limit: int) -> None:
        self._memory = memory = null_residency(max(total, limit), chunk, self._collect)
        self._lru, self._table, self._locked = memory.lru, memory.table, memory.lock.run
        self._limit = limit
        self._objects: dict[int, Buffer | Hold | Pin] = {}  # by recorded key
        self._holders: dict[int, _Holder] = {}
        self._owners: dict[int, Array] = {}  # by recorded id
        self._owner_of: dict[int, int] = {}  # by the hold's recorded key
        self._holds_on: Counter[int] = Counter()
        self._edits: dict[tuple[int, ...], list[Edit]] = {}
        self._acquiring: dict[Hold, Array] = {}  # holds begin and end in batches
        self._releasing: list[int] = []
        self._garbage: Sequence[int] = ()
        self._counters_before = dict.fromkeys(COUNTERS, 0)
        self._begun = False
        # The calls that moved nothing last time, each with its buffers. Until memory changes, repeating one only
        # marks those buffers as recently used, as a launcher does.
        self._repeatable: dict[Step, list[Buffer]] = {}
        self._actions: dict[str, Callable[[Fields], object]] = {
            "op/allocate": self._allocate,
            "op/adopt": self._adopt,
            "op/read": lambda fields: self._locked(memory.arrays.read, self._span(fields["span"]), _NO_DATA),
            "op/write": self._write,
            "op/hold": self._hold,
            "op/release": self._release,
            "op/pin": self._pin,
            "op/fetch": lambda fields: self._locked(memory.buffers.fetch, self._span(fields["span"])),
            "op/peek": lambda fields: memory.peek(self._span(fields["span"])),
            "op/edit": lambda fields: self._locked(memory.edits.begin, self._make_edit(fields)),
            "op/edited": self._end_edit,
            "op/drop": lambda fields: self._drop(fields["key"]),
            "op/reclaim": lambda _: self._locked(memory.reclaim),
            "op/close": lambda _: self._locked(memory.release_all),
            "had/buffer": self._had_buffer,
            "had/edit": lambda fields: memory.edits.register(self._make_edit(fields)),
            "had/nursery": self._had_nursery,
            "had/counters": self._had_counters,
        }

    def counters(self) -> dict[str, int]:
        now = self._memory.counters()
        return {name: now[name] + self._counters_before[name] for name in COUNTERS}

    @property
    def evictions(self) -> int:
        return self._lru.evictions

    def run(self, step: Step) -> None:
        """Raises OutOfMemoryError where a call that ran in the recording no longer fits."""
        if (buffers := self._repeatable.get(step)) is not None:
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
        if self._garbage or self._table.queue:
            self._repeatable.clear()
            self._collect()
            self._memory.refresh()

    def close(self) -> None:
        """Ends the holds, since the record of frozen arrays belongs to the whole process and would keep them."""
        for hold in self._memory.holds.all():
            self._memory.holds.forget(hold)

    def _begin(self) -> None:
        self._begun = True
        self._locked(self._memory.set_limit, self._limit)

    def _act(self, step: Step) -> None:
        if step.kind == "op/call":
            self._call(step)
        elif (action := self._actions.get(step.kind)) is not None:
            self._repeatable.clear()
            action(step.fields)

    def _fail_again(self, step: Step) -> None:
        """The program caught this. If it fits now, what it makes is dropped at once: the program never had it."""
        with contextlib.suppress(Error, ValueError):
            if step.kind == "op/call" or step.error == OutOfMemoryError.__name__:
                self._act(step)
        self._repeatable.clear()
        if step.kind in ("op/allocate", "op/pin"):
            self._drop(step.fields["key"])

    def _span(self, record: Sequence[int]) -> Span:
        key, low, high, nbytes, dense, access, alignment = record
        buffer = self._objects.get(key) if key else None
        if key and not isinstance(buffer, Buffer):
            raise ValueError(f"array {key} does not exist here")
        assert buffer is None or isinstance(buffer, Buffer)
        return Span(buffer, low, high, nbytes, bool(dense), None, access, alignment)

    def _changes(self) -> int:
        """A count that grows whenever data moves or a block changes hands."""
        copies, table = self._memory.copies, self._table
        return copies.uploads + copies.downloads + self._lru.evictions + table.driver_allocs + table.nursery_hits

    def _call(self, step: Step) -> None:
        first: dict[int, Span] = {}  # a position that comes twice is one span, which two arguments share
        pairs = zip(step.fields["positions"], map(self._span, step.fields["spans"]), strict=True)
        spans = [span if position < 0 else first.setdefault(position, span) for position, span in pairs]
        before = self._changes()
        submit = _submit if step.error in (None, OutOfMemoryError.__name__) else _refuse
        execute(self._memory, Work("call", spans, submit, None, step.fields["launches"]))
        if self._changes() != before:
            self._repeatable.clear()
        else:
            self._repeatable[step] = list(Placement(spans, self._memory.buffers).resident)

    def _allocate(self, fields: Fields) -> None:
        self._objects[fields["key"]] = self._memory.arrays.allocate(self, fields["nbytes"], None)

    def _adopt(self, fields: Fields) -> None:
        ptr = -(fields["key"] + 1) << 64  # apart from all others, or it would pass for an alias
        self._objects[fields["key"]] = self._locked(self._memory.arrays.adopt, self, ptr, fields["nbytes"], None, None)

    def _write(self, fields: Fields) -> None:
        span = self._span(fields["span"])
        self._locked(self._memory.arrays.write, span, Span(None, 0, span.nbytes, span.nbytes, True, None))

    def _hold(self, fields: Fields) -> None:
        _, low, high, *_ = fields["span"]
        hold = self._make_hold(fields["key"], low, high, fields["owner"], fields["owned"], fields["how"])
        hold.write_through = fields.get("through", False)
        if not fields.get("more"):
            self._acquire()

    def _make_hold(self, key: int, low: int, high: int, owner: int, owned: bool, how: str) -> Hold:
        array = self._owners.setdefault(owner, np.empty(1, np.uint8))
        self._owner_of[key] = owner
        self._holds_on[owner] += 1
        hold = self._objects[key] = self._memory.holds.make(
            Span(None, low, high, high - low, True, array), HoldKind(how)
        )
        hold.owned = owned
        self._acquiring[hold] = array
        return hold

    def _acquire(self) -> None:
        holds, self._acquiring = self._acquiring, {}
        self._locked(self._memory.holds.acquire, holds)

    def _release(self, fields: Fields) -> None:
        self._releasing.append(fields["key"])
        if not fields.get("more"):
            keys, self._releasing = self._releasing, []
            self._memory.end_run([hold for key in keys if isinstance(hold := self._objects.get(key), Hold)])
            for key in keys:
                self._forget(key)

    def _forget(self, key: int) -> Buffer | Hold | Pin | None:
        if (owner := self._owner_of.pop(key, None)) is not None:
            self._holds_on[owner] -= 1
            if not self._holds_on[owner]:
                del self._holds_on[owner]
                self._owners.pop(owner, None)
        return self._objects.pop(key, None)

    def _pin(self, fields: Fields) -> None:
        span, holder = self._span(fields["span"]), _Holder()
        pin, _ = self._locked(self._memory.pins.pin, span, holder, PinKind(fields["how"]), fields.get("outlasts", True))
        self._holders[fields["key"]], self._objects[fields["key"]] = holder, pin

    def _queue_for_finalising(self, keys: Sequence[int]) -> None:
        """Leave exactly these waiting to be finalised. Other holds of the same owners have drops of their own."""
        queue = self._table.queue
        waiting = list(queue)
        for key in keys:
            self._holders.pop(key, None)
            if key in self._owner_of:
                self._owners.pop(self._owner_of[key], None)
            if (dropped := self._forget(key)) is not None:
                waiting.append(dropped)
        queue.clear()
        queue.extend(waiting)

    def _drop(self, key: int) -> None:
        self._queue_for_finalising([key])
        self._memory.refresh()

    def _collect(self, _generation: int = 2) -> None:
        garbage, self._garbage = self._garbage, ()
        self._queue_for_finalising(garbage)

    def _make_edit(self, fields: Fields) -> Edit:
        edit = self._memory.edits.make(self._span(fields["span"]), self)
        self._edits.setdefault(tuple(fields["span"][:3]), []).append(edit)
        return edit

    def _end_edit(self, fields: Fields) -> None:
        place = tuple(fields["span"][:3])
        if edits := self._edits.get(place):
            self._locked(self._memory.edits.end, edits.pop())
            if not edits:
                del self._edits[place]

    # What was there before the trace. It is rebuilt with no limit, which then arrives as `configure` would set it.

    def _had_buffer(self, fields: Fields) -> None:
        memory, key, size = self._memory, fields["key"], fields["size"]
        if not fields["managed"]:
            self._adopt(fields)
        holds = {hold[0]: self._make_hold(*hold) for hold in fields["holds"]}
        for hold_key in fields.get("through", ()):
            holds[hold_key].write_through = True
        self._acquire()
        buffer = next(iter(holds.values())).buffer if holds else self._objects.get(key)
        if not isinstance(buffer, Buffer):
            buffer = self._objects[key] = memory.buffers.new(self, fields["nbytes"], None)
        if size and not self._lru.malloc(buffer, exact=size != self._table.size_class(buffer.nbytes), evict=False):
            raise ValueError("its arrays are larger than its device")
        for pin_key, how in fields["pins"]:
            holder = self._holders[pin_key] = _Holder()
            self._objects[pin_key] = memory.pins.add(buffer, holder, PinKind(how), pin_key)
        for hold_key, hold in holds.items():
            if hold.kind is HoldKind.PIN:  # the new pins have one of their own
                self._release({"key": hold_key})
        buffer.current = Current(fields["current"])
        if buffer.current is not DIRTY or fields["evicted"] or fields["rent"]:  # it has been on the host
            host = memory.copies.host_of(buffer)
            # "rent" is the file format's name for the second of these.
            host.evicted, host.bytes_moved_since_eviction = fields["evicted"], fields["rent"]

    def _had_nursery(self, fields: Fields) -> None:
        if (ptr := self._table.new_block(fields["size"])) is None:
            raise ValueError("its nursery is larger than its device")
        self._table.nursery.insert(fields["size"], ptr)

    def _had_counters(self, fields: Fields) -> None:
        self._table.peak_bytes = fields["counters"]["peak_bytes"]
        now = self._memory.counters()
        self._counters_before = {name: fields["counters"][name] - now[name] for name in COUNTERS}
        self._begin()
