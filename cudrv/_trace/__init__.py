"""Structured events, and the sinks that receive them.

Callers write `if _trace.on: _trace.emit(...)`, so that an event costs one test while nobody listens.
`emit` takes no lock: the tuple of sinks is replaced, never changed. A sink is called from any thread, under any
lock, and again from a finalizer that interrupts it; so it must neither raise nor wait, nor change the fields.
"""

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from cudrv._signals import reraise_if_signalled
from cudrv._trace.ownership import PACKAGE as PACKAGE
from cudrv._trace.ownership import our_files
from cudrv._trace.ownership import warn_user as warn_user

Fields = dict[str, Any]  # JSON values
Site = tuple[CodeType, int] | None  # a code object and an instruction: finding the line can wait
Sink = Callable[[str, Fields, float, Site], None]  # kind, fields, time, site
Events = Sequence[tuple[str, Fields]]  # each with its kind


class Label(NamedTuple):
    """The event that some of the device's work will get, but for its times."""

    kind: str
    fields: Fields
    site: Site
    files: "tuple[File, ...]"  # a trace that begins while the work is queued does not hear of it

    def report(self, start: float, seconds: float) -> None:
        for file in self.files:
            file.note_times((self,), start, (seconds,))


@runtime_checkable
class File(Protocol):
    """A sink that writes a trace. It alone is told the device's times, which cost much more than events.

    What these methods are given never changes, and may come again, so a file can remember its text.
    """

    def note_all(self, events: Events, time: float, site: Site) -> None: ...

    def note_times(self, labels: Sequence[Label], start: float, seconds: Sequence[float]) -> None:
        """Record the times of some work. Each label's work began as that of the one before it ended."""


on = False
files: tuple[File, ...] = ()
reading_interval = 0.001  # seconds between two looks for the device's finished work; 0 if the process may end unseen
_sinks: tuple[Sink, ...] = ()
_other_sinks: tuple[Sink, ...] = ()  # those that are not files
_START = perf_counter()


def now() -> float:
    """Seconds since cudrv was imported."""
    return perf_counter() - _START


def emit(kind: str, **fields: Any) -> None:
    """Hand one event to every sink. Its site is the user's calling line, unless a `site` is given."""
    site = fields.pop("site") if "site" in fields else user_site()
    time = perf_counter() - _START
    for sink in _sinks:
        sink(kind, fields, time, site)


def repeat(events: Events, site: Site) -> None:
    """`emit`, for a sequence of events that the caller keeps, never changes and sends again."""
    time = perf_counter() - _START
    for file in files:
        file.note_all(events, time, site)
    for sink in _other_sinks:
        for kind, fields in events:
            sink(kind, fields, time, site)


def _set_sinks(sinks: tuple[Any, ...]) -> None:
    global _sinks, _other_sinks, on, files
    writing = tuple(sink for sink in sinks if isinstance(sink, File))
    others = tuple(sink for sink in sinks if sink not in writing)
    _sinks, _other_sinks, on, files = sinks, others, bool(sinks), writing


def attach(sink: Sink) -> None:
    _set_sinks((*_sinks, sink))


def detach(sink: Sink) -> None:
    _set_sinks(tuple(other for other in _sinks if other != sink))


def silence() -> tuple[Sink, ...]:
    """Detach every sink, and return them."""
    before = _sinks
    _set_sinks(())
    return before


def user_site(skip: int = 1) -> Site:
    """The innermost caller that is not cudrv. The search passes over `skip` frames, this function's among them."""
    try:
        frame: FrameType | None = sys._getframe(skip)  # noqa: SLF001 (`inspect` is too slow for this)
    except ValueError as error:  # no Python code called, as with an exit hook that is a launcher
        reraise_if_signalled(error)
        return None
    while frame is not None:
        code = frame.f_code
        if not our_files[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def locate(site: Site) -> tuple[str, int]:
    """Return a site's file and line."""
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
