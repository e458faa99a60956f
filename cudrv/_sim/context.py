"""A device's primary context: its streams, its share of memory and its sticky error."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from cudrv._driver.abi import Status
from cudrv._sim.devices import DeviceSpec
from cudrv._sim.status import Refusal
from cudrv._sim.work import Operation, Stream

if TYPE_CHECKING:
    from cudrv._sim.capture import Capture


class Context:
    def __init__(self, ordinal: int, spec: DeviceSpec, capacity: int, violations: list[str]) -> None:
        self.ordinal = ordinal
        self.spec = spec
        self.capacity = capacity
        self.handle = 0  # given at the first retain
        self.retains = 0
        self.sticky = 0
        self.cause: str | None = None  # of the sticky error, where it is known
        self.used_bytes = 0
        self.peak_bytes = 0
        self.busy: dict[Stream, None] = {}  # every stream with queued work, destroyed or not, oldest first
        self.captures: list[Capture] = []
        self.legacy = Stream(self)
        self.gate = Stream(self)  # holds what cuCtxWaitEvent makes all later work wait for
        self._per_thread = threading.local()
        self._violations = violations

    def check(self) -> None:
        if self.sticky:
            raise Refusal(self.sticky)
        if not self.retains:
            raise Refusal(Status.CONTEXT_IS_DESTROYED)

    def per_thread_stream(self) -> Stream:
        stream: Stream | None = getattr(self._per_thread, "stream", None)
        if stream is None:
            stream = self._per_thread.stream = Stream(self, blocking=True)
        return stream

    def mark_all(self) -> Operation:
        """An operation that finishes with all the work queued so far."""
        return Stream(self).mark([last for stream in list(self.busy) for last in stream.tail()])

    def poison(self, status: int, violation: str | None = None) -> None:
        if violation:
            self._violations.append(violation)
        if not self.sticky:
            self.cause, self.sticky = violation, status
        self.abandon_work()

    def abandon_work(self) -> None:
        for stream in list(self.busy):
            for operation in list(stream.queue):
                if operation.job:
                    operation.job.cancel()
                operation.finish()
            stream.queue.clear()
        self.busy.clear()
