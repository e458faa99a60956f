"""Structured events, and the sinks that receive them.

Callers write `if _trace.on: _trace.emit(...)`, so that an event costs one test while nobody listens.
`emit` takes no lock: the tuple of sinks is replaced, never changed.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

Event = dict[str, Any]
Sink = Callable[[Event], None]
Site = tuple[CodeType, int] | None  # a code object and an instruction: finding the line can wait

on = False
_sinks: tuple[Sink, ...] = ()
_START = time.perf_counter()
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def emit(kind: str, **fields: Any) -> None:
    """Hand one event to every sink. Fields are JSON values."""
    event = {"event": kind, "time": time.perf_counter() - _START, "thread": threading.get_native_id(), **fields}
    for sink in _sinks:
        sink(event)


def attach(sink: Sink) -> None:
    global _sinks, on
    _sinks = (*_sinks, sink)
    on = True


def detach(sink: Sink) -> None:
    global _sinks, on
    _sinks = tuple(other for other in _sinks if other != sink)
    on = bool(_sinks)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE) or frame.f_globals.get("__name__") == "contextlib"


def user_site() -> Site:
    """The innermost caller that is not cudrv."""
    frame = sys._getframe(1)
    while is_ours(frame):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def locate(site: Site) -> tuple[str, int]:
    """The file and line."""
    if site is None:
        return "<unknown>", 0
    code, instruction = site
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return code.co_filename, line or code.co_firstlineno


def show_site(site: Site) -> str:
    return "{}:{}".format(*locate(site))
