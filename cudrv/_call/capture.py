"""Recording work for a graph, where it would otherwise be made.

A recording belongs to the thread or asyncio task that opened it, and to one state. The driver sees nothing until it
has ended, so nothing that happens meanwhile can spoil it. Its buffers stay pinned for as long as it lives.
"""

import functools
import sys
import threading
import weakref

from cudrv._call.work import ModuleVariables, Work
from cudrv._errors import Error
from cudrv._residency.buffer import Buffer, Hold, HoldKind, Pin, PinKind
from cudrv._residency.residency import Residency
from cudrv._residency.span import READ, WRITE
from cudrv._signals import tolerating

# The open ones, by thread and task. One whose block was abandoned leaves when it dies, or else it would never stop.
recordings: "dict[tuple[int, object], weakref.ref[Recording]]" = {}


def _caller() -> tuple[int, object]:
    task = None
    if (asyncio := sys.modules.get("asyncio")) is not None:
        with tolerating(RuntimeError, AttributeError):  # no loop is running, or asyncio is still being imported
            task = asyncio.current_task()
    return threading.get_ident(), task


def current() -> "Recording | None":
    """Return the recording that this task or thread has open, if any."""
    thread, task = _caller()
    reference = recordings.get((thread, task)) or recordings.get((thread, None))
    return None if reference is None else reference()


def refuse_if_capturing(call: str) -> None:
    if recordings and current() is not None:
        raise Error(f"{call} cannot be captured, since it involves the host. Move it out of the capture block.")


class Recording:
    """The work of one `capture` block, with the pins that keep its buffers in place."""

    def __init__(self, memory: Residency) -> None:
        self._memory, self._owner = memory, _caller()
        self.steps: list[tuple[Work, list[int]]] = []  # each with its pointers
        self.accesses: dict[Buffer, int] = {}
        self.variables: dict[object, ModuleVariables] = {}  # by their memory
        self.pins: dict[Pin, None] = {}

    def open(self) -> None:
        recordings[self._owner] = weakref.ref(self, functools.partial(recordings.pop, self._owner))

    def close(self) -> None:
        """Stop recording. It is idempotent."""
        if (reference := recordings.get(self._owner)) is not None and reference() is self:
            del recordings[self._owner]

    def record(self, memory: Residency, work: Work) -> None:
        """Pin the buffers of `work` and add it to the steps, or raise if it cannot be captured."""
        if memory is not self._memory:
            raise Error(f"{work.name} is work for another State than the capture's. Move it out of the capture block.")
        if work.borrowed:
            raise Error(f"{work.name} cannot be captured with another library's array. Pass cudrv.asarray(array).")
        if any(self.variables.get(each.loaded, each) is not each for each in work.variables):
            raise Error(f"{work.name} cannot be captured beside another unpickled copy of its module. Use one copy.")
        memory.lock.run(self._record, work)

    def _record(self, work: Work) -> None:
        memory = self._memory
        for span in work.spans:
            if memory.buffers.find(span) is None:
                raise Error(
                    f"{work.name} cannot be captured: {span.name} is not resident, or is not a contiguous, aligned "
                    "part of what is. Hold it with cudrv.use or cudrv.run, or pass a DeviceArray."
                )
        pointers, buffers, new = [], [], []
        try:
            for span in work.spans:
                pin, pointer = memory.pins.pin(span, self, PinKind.GRAPH)
                if pin not in self.pins:
                    new.append(pin)
                    self.pins[pin] = None
                pointers.append(pointer)
                buffers.append(pin.buffer)
            if work.check_addresses is not None:
                work.check_addresses(pointers)
        except BaseException:
            for pin in new:
                memory.drop(pin)
                self.pins.pop(pin, None)
            raise
        for span, buffer in zip(work.spans, buffers, strict=True):
            self.accesses[buffer] = self.accesses.get(buffer, READ) | span.access
        self.variables |= {each.loaded: each for each in work.variables}
        self.steps.append((work, pointers))

    def writes_only_holders(self, holds: list[Hold]) -> bool:
        """Has it recorded a write to memory that nothing but these holds and its own pins keep resident?"""
        ending = set(holds)
        return any(
            self.accesses.get(buffer, 0) & WRITE
            and all(other in ending or other.kind is HoldKind.PIN for other in list(buffer.holds))
            for buffer in {hold.buffer for hold in holds if hold.buffer is not None}
        )
