"""The description of one piece of work: a launch, a fill, a copy or the replay of a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from cudrv._driver.launch import Launch
from cudrv._foreign.device import Borrowed
from cudrv._residency.span import Span
from cudrv._streams.order import Used
from cudrv._streams.timeline import Timeline


class Queue(Protocol):
    """What takes commands: a timeline, or a graph in the making."""

    def submit(self, launch: Launch, packed: bytes) -> None: ...

    def memset(self, ptr: int, value: int, width: int, count: int) -> None: ...

    def copy(self, destination: int, source: int, nbytes: int) -> None: ...


Submit = Callable[[list[int], Queue], None]  # it takes each span's pointer
CHECKED = "kernels are checked"  # among a state's obstacles while a flag asks for that


class ModuleVariables(Protocol):
    @property
    def loaded(self) -> Used: ...

    def activate(self) -> tuple[Used, bool]:
        """Put their values on the device. Returns their memory, and whether a launch may write it."""


class Work(NamedTuple):
    name: str
    spans: list[Span]
    submit: Submit
    timeline: Timeline | None = None  # by default the stream of the first borrowed array, or else home
    launches: int = 0
    variables: Sequence[ModuleVariables] = ()
    borrowed: Sequence[tuple[Borrowed, int]] = ()  # each with its access
    check_addresses: Callable[[list[int]], None] | None = None  # may refuse the pointers, before any data has moved
    code: object = None  # keeps its kernel loaded
    promises: Mapping[Span, int] | None = None  # those to verify; see `PromiseCheck`
    # While kernels are checked, this gives what to use for `submit`, which then adds errors and warnings to the list.
    checked: Callable[[list[Exception]], Submit] | None = None
    has_textures: bool = False  # which `submit` keeps alive
