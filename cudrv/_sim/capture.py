"""Graphs, and the calls that a stream capture forbids.

A graph is its actions in the order captured, which respects every dependency.
"""

from typing import Any, NamedTuple

from cudrv._driver.abi import Status
from cudrv._sim.status import OtherStatus
from cudrv._sim.work import Action, Scheduler


class Graph(NamedTuple):
    context: Scheduler
    actions: tuple[Action, ...]  # if it was captured
    nodes: dict[int, Any]  # by handle, if it was built


class ExecutableGraph(NamedTuple):
    context: Scheduler
    actions: tuple[Action, ...]  # if it was captured
    nodes: dict[int, Any]  # by handle, if it was built


def check_may_allocate(context: Scheduler) -> None:
    for capture in context.captures:
        if capture.bans_allocation:
            capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_no_capture(context: Scheduler) -> None:
    for capture in context.captures:
        capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_legacy_usable(context: Scheduler) -> None:
    for capture in context.captures:
        if capture.origin.blocking:
            capture.refuse(OtherStatus.STREAM_CAPTURE_IMPLICIT)
