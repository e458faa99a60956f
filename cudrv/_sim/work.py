"""Streams of deferred work, and the scheduler that runs only what a wait depends on.

Everything here runs under the simulator's lock. An operation is finished by setting `done`, and leaves
its queue in a later step; running an action again is harmless. So an interrupt between any two steps
loses nothing.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import NamedTuple, NoReturn

from cudrv._driver.abi import CU_STREAM_CAPTURE_MODE_RELAXED, Status
from cudrv._sim.native import Job
from cudrv._sim.status import Fault, OtherStatus, Refusal, require

QUEUE_DEPTH = 1024
_BUSY_STREAMS = 1024
_SLICE_SECONDS = 0.005  # the longest that one call holds the lock for a running kernel
_USES_KEPT = 16
_MODE_GLOBAL = 0


class Resource:
    """Something that queued work depends on, and that can be taken away under it."""

    __slots__ = ("_last_uses", "alive")

    def __init__(self) -> None:
        self.alive = True
        self._last_uses: dict[Stream, Operation] = {}

    def note_use(self, operation: Operation) -> None:
        if len(self._last_uses) > _USES_KEPT:
            self._last_uses = {use.stream: use for use in self.unfinished_uses()}
        self._last_uses[operation.stream] = operation

    def unfinished_uses(self) -> list[Operation]:
        return [use for use in list(self._last_uses.values()) if not use.done]


class Action:
    """What an operation does. It holds no progress, so a graph can queue it many times."""

    __slots__ = ("needs",)
    weight = 1  # its share of the queue's depth

    def __init__(self, needs: Sequence[Resource]) -> None:
        self.needs = needs

    def run(self, operation: Operation, timeout: float) -> float | None:
        """Start or carry on. Returns the seconds that it took, or None if unfinished. Raises Fault."""
        raise NotImplementedError


class Operation:
    """One place in a stream. Without an action it only marks that place, or waits there."""

    __slots__ = ("action", "after", "done", "job", "polled", "position", "stream", "time")

    def __init__(self, stream: Stream, action: Action | None, after: Sequence[Operation], position: int):
        self.stream = stream
        self.action = action
        self.after = after
        self.position = position
        self.done = False
        self.polled = False
        self.job: Job | None = None
        # When it was queued; once done, when a device that never deferred would have finished it.
        self.time = perf_counter()

    def finish(self) -> None:
        self.done = True
        self.action, self.after, self.job = None, (), None


class Stream:
    __slots__ = ("blocking", "capture", "context", "queue", "time")

    def __init__(self, context: Scheduler, blocking: bool = False) -> None:
        self.context = context
        self.blocking = blocking  # ordered with the legacy stream
        self.queue: deque[Operation] = deque()
        self.capture: Capture | None = None
        self.time = 0.0

    def tail(self) -> list[Operation]:
        """The last operation, if it is unfinished."""
        return [self.queue[-1]] if self.queue and not self.queue[-1].done else []

    def implicit_waits(self) -> list[Operation]:
        """What the next operation must follow without having asked to."""
        context = self.context
        waits = context.gate.tail()
        if self is context.legacy:
            waits += [last for other in list(context.busy) if other.blocking for last in other.tail()]
        elif self.blocking:
            waits += context.legacy.tail()
        return waits

    def submit(self, actions: Iterable[Action | None], after: Sequence[Operation] = ()) -> Operation:
        """Queue one or more operations, all or none, and return the last."""
        after = [*after, *self.implicit_waits()]
        position = self.queue[-1].position if self.queue else 0
        operations = []
        for action in actions:
            position += action.weight if action else 1
            operations.append(Operation(self, action, after, position))
            after = ()
        self.context.busy[self] = None
        self.queue.extend(operations)
        for operation in operations:
            if operation.action:
                for resource in operation.action.needs:
                    resource.note_use(operation)
        return operations[-1]

    def mark(self, after: Sequence[Operation] = ()) -> Operation:
        """An operation that finishes with all earlier work: at once, if there is none."""
        if self.tail() or self.implicit_waits() or not all(other.done for other in after):
            return self.submit((None,), after)
        marker = Operation(self, None, (), 0)
        marker.time = self.time = max(marker.time, self.time, *(other.time for other in after))
        marker.finish()
        return marker

    def overflow(self) -> Operation | None:
        """What has to finish for the queues to be within their bounds again."""
        queue = self.queue
        if queue and queue[-1].position - queue[0].position >= QUEUE_DEPTH:
            oldest_allowed = queue[-1].position - QUEUE_DEPTH
            index = 0
            while queue[index + 1].position <= oldest_allowed:
                index += 1
            return queue[index]
        if len(self.context.busy) > _BUSY_STREAMS:
            return next((last for stream in list(self.context.busy) for last in stream.tail()), None)
        return None


class CapturedPoint(NamedTuple):
    """What an event that was recorded during a capture stands for."""

    capture: Capture
    follows: frozenset[int]  # indexes of the last actions before it


class Capture:
    """Where the work of some streams goes in place of their queues."""

    def __init__(self, origin: Stream, mode: int) -> None:
        self.origin = origin
        self.invalidated = False
        self._mode = mode
        self._thread = threading.get_ident()
        self._actions: list[Action] = []
        self._tips: dict[Stream, frozenset[int]] = {origin: frozenset()}
        self._followed: set[int] = set()

    def add(self, stream: Stream, action: Action) -> None:
        self._check_valid()
        self._followed |= self._tips[stream]
        self._tips[stream] = frozenset({len(self._actions)})
        self._actions.append(action)

    def point(self, stream: Stream) -> CapturedPoint:
        self._check_valid()
        return CapturedPoint(self, self._tips[stream])

    def join(self, stream: Stream, point: CapturedPoint) -> None:
        self._check_valid()
        self._tips[stream] = self._tips.get(stream, frozenset()) | point.follows
        stream.capture = self

    def refuse(self, status: int) -> NoReturn:
        """Fail a call that is not allowed now, which also spoils the capture."""
        self.invalidated = True
        raise Refusal(status)

    @property
    def active(self) -> bool:
        return self.origin.capture is self

    @property
    def bans_unsafe_calls(self) -> bool:
        if self._mode == CU_STREAM_CAPTURE_MODE_RELAXED:
            return False
        return self._mode == _MODE_GLOBAL or self._thread == threading.get_ident()

    def close(self) -> None:
        context = self.origin.context
        context.captures = [other for other in context.captures if other is not self]
        for stream in reversed(self._tips):  # the origin last, so that an interrupted end can be repeated
            stream.capture = None

    def end(self) -> tuple[Action, ...]:
        self.close()
        require(
            self._mode == CU_STREAM_CAPTURE_MODE_RELAXED or self._thread == threading.get_ident(),
            OtherStatus.STREAM_CAPTURE_WRONG_THREAD,
        )
        self._check_valid()
        joined = self._followed | self._tips[self.origin]
        require(len(joined) == len(self._actions), OtherStatus.STREAM_CAPTURE_UNJOINED)
        return tuple(self._actions)

    def _check_valid(self) -> None:
        require(not self.invalidated, Status.STREAM_CAPTURE_INVALIDATED)


class Scheduler:
    """The part of a context that its streams share: their order, their captures and the sticky error."""

    def __init__(self, violations: list[str]) -> None:
        self.retains = 0
        self.sticky = 0
        self.cause: str | None = None  # of the sticky error, where it is known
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


def advance(goal: Operation) -> bool:
    """Run what `goal` depends on, and nothing else, for one slice of time. True once it is done."""
    deadline = perf_counter() + _SLICE_SECONDS
    goals = [goal]
    while goals:
        stream = goals[-1].stream
        _discard_finished(stream)
        if goals[-1].done:
            goals.pop()
            continue
        head = stream.queue[0]
        for other in head.after:
            if not other.done:
                goals.append(other)
                break
        else:
            if not _execute(head) or perf_counter() > deadline:
                _discard_finished(stream)
                break
    return goal.done


def _discard_finished(stream: Stream) -> None:
    queue = stream.queue
    while queue and queue[0].done:
        queue.popleft()
    if not queue:
        stream.context.busy.pop(stream, None)


def _execute(operation: Operation) -> bool:
    stream, action = operation.stream, operation.action
    seconds: float | None = 0.0
    if action:
        try:
            for resource in action.needs:
                if not resource.alive:
                    raise Fault(Status.ILLEGAL_ADDRESS, f"use after free: {action} uses {resource}")
            seconds = action.run(operation, _SLICE_SECONDS)
        except Fault as fault:
            stream.context.poison(fault.status, fault.violation)
            return True
    if seconds is None:
        return False
    start = max(operation.time, stream.time)
    for other in operation.after:
        start = max(start, other.time)
    operation.time = stream.time = start + seconds
    operation.finish()
    return True
