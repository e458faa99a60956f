"""Structured events, and the sinks that receive them.

Callers write `if _trace.on: _trace.emit(...)`, so that an event costs one test while nobody listens.
`emit` takes no lock: the tuple of sinks is replaced, never changed. A sink is called from any thread, under any
lock, and again from a finalizer that interrupts it; so it must neither raise nor wait, nor change the fields.
"""

import sys
from collections.abc import Callable
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from cudrv._trace.ownership import PACKAGE as PACKAGE
from cudrv._trace.ownership import our_files
from cudrv._trace.ownership import warn_user as warn_user

Fields = dict[str, Any]  # JSON values
Site = tuple[CodeType, int] | None  # a code object and an instruction: finding the line can wait
Sink = Callable[[str, Fields, float, Site, bool], None]  # kind, fields, time, site; will these fields come again?

on = False
_sinks: tuple[Sink, ...] = ()
_START = perf_counter()


def now() -> float:
    """Seconds since cudrv was imported."""
    return perf_counter() - _START


def emit(kind: str, **fields: Any) -> None:
    """Hand one event to every sink. Its site is the user's calling line, unless a `site` is given."""
    site = fields.pop("site") if "site" in fields else user_site()
    time = perf_counter() - _START
    for sink in _sinks:
        sink(kind, fields, time, site, False)


def repeat(kind: str, fields: Fields) -> None:
    """`emit`, for fields that the caller keeps, never changes and sends again: sinks may remember their text."""
    site, time = user_site(), perf_counter() - _START
    for sink in _sinks:
        sink(kind, fields, time, site, True)


def attach(sink: Sink) -> None:
    global _sinks, on
    _sinks = (*_sinks, sink)
    on = True


def detach(sink: Sink) -> None:
    global _sinks, on
    _sinks = tuple(other for other in _sinks if other != sink)
    on = bool(_sinks)


def silence() -> tuple[Sink, ...]:
    """Detach every sink, and return them."""
    global _sinks, on
    before, _sinks, on = _sinks, (), False
    return before


def user_site() -> Site:
    """The innermost caller that is not cudrv."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (`inspect` is too slow for this)
    while frame is not None:
        code = frame.f_code
        if not our_files[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def locate(site: Site) -> tuple[str, int]:
    """The file and line."""
    if site is None:
        return "<unknown>", 0
    code, instruction = site
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return code.co_filename, line or code.co_firstlineno


def show_site(site: Site) -> str:
    return "{}:{}".format(*locate(site))


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that a terminal cannot act on them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
