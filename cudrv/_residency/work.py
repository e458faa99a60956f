"""Descriptions of work that is handed to `Residency.call`."""

from typing import NamedTuple

from cudrv._residency.calls import Guest, Submit, Vet
from cudrv._residency.model import Buffer, Pin, Span
from cudrv._streams import Timeline, Used


class Guests:
    """Other libraries' device arrays in one call."""

    __slots__ = ("arrays", "must_wait", "nbytes", "streams")

    def __init__(self) -> None:
        self.arrays: list[Guest] = []
        self.streams: dict[int, None] = {}  # where their producers work
        self.nbytes = 0
        self.must_wait = False  # some producer's stream is unknown

    def add(self, ptr: int, nbytes: int, access: int, keep: object) -> None:
        self.arrays.append((ptr, nbytes, access, keep))
        self.nbytes += nbytes


class Work(NamedTuple):
    name: str
    spans: list[Span]
    submit: Submit
    timeline: Timeline | None = None  # None: the first guest's stream, or else home
    launches: int = 0
    extras: tuple[tuple[Used, bool], ...] = ()
    guests: Guests | None = None
    vet: Vet | None = None


class Recording:
    """Work that was captured rather than submitted. Its buffers stay pinned for as long as it lives."""

    def __init__(self) -> None:
        self.steps: list[tuple[Work, list[int], list[Buffer]]] = []  # with each span's pointer and buffer
        self.pins: dict[Pin, None] = {}
