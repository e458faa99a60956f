"""Stream capture. A graph is its actions in the order captured, which respects every dependency."""

from __future__ import annotations

import threading
from typing import NamedTuple, NoReturn

from cudrv._driver.abi import CU_STREAM_CAPTURE_MODE_RELAXED, Status
from cudrv._sim.context import Context
from cudrv._sim.status import OtherStatus, Refusal, require
from cudrv._sim.work import Action, Stream

_MODE_GLOBAL = 0


class Graph(NamedTuple):
    context: Context
    actions: tuple[Action, ...]


class ExecutableGraph(NamedTuple):
    context: Context
    actions: tuple[Action, ...]


class CapturedPoint(NamedTuple):
    """What an event that was recorded during a capture stands for."""

    capture: Capture
    follows: frozenset[int]  # indexes of the last actions before it


class Capture:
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
    def bans_allocation(self) -> bool:
        if self._mode == CU_STREAM_CAPTURE_MODE_RELAXED:
            return False
        return self._mode == _MODE_GLOBAL or self._thread == threading.get_ident()

    def close(self) -> None:
        context = self.origin.context
        context.captures = [other for other in context.captures if other is not self]
        for stream in reversed(self._tips):  # the origin last, so that an interrupted end can be repeated
            stream.capture = None

    def end(self) -> Graph:
        self.close()
        require(
            self._mode == CU_STREAM_CAPTURE_MODE_RELAXED or self._thread == threading.get_ident(),
            OtherStatus.STREAM_CAPTURE_WRONG_THREAD,
        )
        self._check_valid()
        joined = self._followed | self._tips[self.origin]
        require(len(joined) == len(self._actions), OtherStatus.STREAM_CAPTURE_UNJOINED)
        return Graph(self.origin.context, tuple(self._actions))

    def _check_valid(self) -> None:
        require(not self.invalidated, Status.STREAM_CAPTURE_INVALIDATED)


def check_may_allocate(context: Context) -> None:
    for capture in context.captures:
        if capture.bans_allocation:
            capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_no_capture(context: Context) -> None:
    for capture in context.captures:
        capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_legacy_usable(context: Context) -> None:
    for capture in context.captures:
        if capture.origin.blocking:
            capture.refuse(OtherStatus.STREAM_CAPTURE_IMPLICIT)
