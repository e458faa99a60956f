"""Graphs, and the calls that a stream capture forbids.

A graph is its actions in the order captured, which respects every dependency.
"""

from typing import Any, NamedTuple

from cudrv._driver.abi import CU_STREAM_CAPTURE_MODE_RELAXED, Status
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


def check_unsafe_call(context: Scheduler, thread_mode: int) -> None:
    """For the calls that CUDA deems unsafe during a capture, such as allocations."""
    for capture in context.captures if thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED else ():
        if capture.bans_unsafe_calls:
            capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_no_capture(context: Scheduler) -> None:
    for capture in context.captures:
        capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)


def check_legacy_usable(context: Scheduler) -> None:
    for capture in context.captures:
        if capture.origin.blocking:
            capture.refuse(OtherStatus.STREAM_CAPTURE_IMPLICIT)
