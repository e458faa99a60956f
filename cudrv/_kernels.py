"""The kernel table: for each module, a build in progress or the loaded code (Accelerate's KernelTable).

An entry lasts as long as its holder, and its code is unloaded once the work submitted until then has finished.
The state's lock guards loading and unloading; a build is waited for without it.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from cudrv import _trace
from cudrv._compile.arch import show_driver
from cudrv._compile.builds import Build
from cudrv._compile.model import Binary, Entry, Target
from cudrv._compile.program import Program, waiting
from cudrv._driver.abi import FunctionAttribute, Status, handle_reference
from cudrv._driver.driver import Driver
from cudrv._errors import CompileError, CudaError
from cudrv._streams import Away, Streams, Timeline

T = TypeVar("T")

_UNLOADABLE = (Status.INVALID_IMAGE, Status.NO_BINARY_FOR_GPU, Status.UNSUPPORTED_PTX_VERSION)


def start_early(target: Target) -> list[Build]:
    """Start the waiting builds before there is a table. They go on for as long as the result is kept."""
    holders = [holder for reference in waiting.keyrefs() if (holder := reference()) is not None]
    return [program.start(target) for holder in holders if (program := waiting.get(holder)) is not None]


class Attributes(NamedTuple):
    """What a kernel needs of the device. Memory sizes are in bytes."""

    registers: int
    shared_memory: int  # static
    local_memory: int
    constant_memory: int
    max_threads_per_block: int


class Function:
    def __init__(self, driver: Driver, handle: int, entry: Entry) -> None:
        self.handle = handle
        self.reference = handle_reference(handle)
        self.signature = entry.signature
        self.grid_of_clusters = entry.grid_of_clusters
        self.attributes = Attributes(
            registers=driver.function_attribute(handle, FunctionAttribute.NUM_REGS),
            shared_memory=driver.function_attribute(handle, FunctionAttribute.SHARED_SIZE_BYTES),
            local_memory=driver.function_attribute(handle, FunctionAttribute.LOCAL_SIZE_BYTES),
            constant_memory=driver.function_attribute(handle, FunctionAttribute.CONST_SIZE_BYTES),
            max_threads_per_block=driver.function_attribute(handle, FunctionAttribute.MAX_THREADS_PER_BLOCK),
        )
        self.dynamic_shared_allowed = 0  # beyond the default


class Loaded:
    """A module on the device. Its variables, taken together, are one `Used` memory."""

    def __init__(self, handle: int, binary: Binary) -> None:
        self.handle = handle
        self.binary = binary
        self.functions: dict[str, Function] = {}
        self.ptr = self.written_at = self.read_at = 0  # its variables are found by absolute address
        self.away: Away | None = None

    def uses(self) -> "tuple[tuple[Loaded, bool], ...]":
        """What a launch does to the variables, if there are any: it reads them, and may write them."""
        return ((self, self.binary.stateful),) if self.binary.variables or self.binary.stateful else ()


class KernelEntry:
    def __init__(self, name: str, build: Build) -> None:
        self.name = name
        self.build = build  # kept after loading, so that others with the same source share it
        self.loaded: Loaded | None = None

    @property
    def status(self) -> Build | Loaded:
        return self.loaded or self.build


class Host(Protocol):
    """What the table needs of the memory side."""

    streams: Streams

    def exclusively(self, action: Callable[[], T], /) -> T: ...

    def making_room(self, create: Callable[[], T], /) -> T: ...

    def after(self, tasks: list[tuple[Timeline, int]], action: Callable[[], object], /) -> None: ...


class KernelTable:
    def __init__(self, target: Target, host: Host) -> None:
        self.target = target
        self._host = host
        self._driver = host.streams.driver
        self._entries: dict[weakref.ref[object], KernelEntry] = {}
        self._dead: deque[weakref.ref[object]] = deque()

    def __len__(self) -> int:
        self._host.exclusively(self.sweep)
        return len(self._entries)

    def start_waiting(self) -> None:
        while True:
            try:
                holder, program = waiting.popitem()
            except KeyError:
                return
            self.entry(holder, program)

    def entry(self, holder: object, program: Program) -> KernelEntry:
        """`holder`'s entry. The first request starts its build."""
        entry = self._entries.get(weakref.ref(holder))
        if entry is None:
            entry = KernelEntry(", ".join(program.names), program.start(self.target))
            entry = self._entries.setdefault(weakref.ref(holder, self._dead.append), entry)
            if len(self._dead) > 16:  # definitions that are never launched must not pile up
                self._host.exclusively(self.sweep)
        return entry

    def load(self, entry: KernelEntry) -> Loaded:
        if entry.loaded is not None:
            return entry.loaded
        binary = entry.build.wait()
        return self._host.exclusively(lambda: entry.loaded or self._load(entry, binary))

    def _load(self, entry: KernelEntry, binary: Binary) -> Loaded:
        self.sweep()
        try:
            handle = self._host.making_room(lambda: self._driver.load_module(binary.image))
        except CudaError as error:
            if error.code not in _UNLOADABLE:
                raise
            raise CompileError(
                f"The driver (CUDA {show_driver(self._driver.api.version)}) cannot load the code built for "
                f"{entry.name}: {error} Update the driver, or build with a compiler that is no newer than it."
            ) from None
        entry.loaded = Loaded(handle, binary)
        self._driver.prints |= binary.prints
        if _trace.on:
            _trace.emit("module/load", name=entry.name)
        return entry.loaded

    def function(self, loaded: Loaded, name: str) -> Function:
        def find() -> Function:
            entry = loaded.binary.kernels[name]
            return Function(self._driver, self._driver.function(loaded.handle, entry.symbol), entry)

        if name not in loaded.functions:  # the driver loads code lazily, so this too takes memory
            loaded.functions.setdefault(name, self._host.exclusively(lambda: self._host.making_room(find)))
        return loaded.functions[name]

    def sweep(self) -> None:
        """Drop the entries whose holders have died. The caller holds the state's lock."""
        while self._dead:
            entry = self._entries.pop(self._dead.popleft(), None)
            if entry is not None and entry.loaded is not None:
                if tasks := self._host.streams.unfinished():
                    self._host.after(tasks, functools.partial(self._unload, entry))
                else:
                    self._unload(entry)

    def _unload(self, entry: KernelEntry) -> None:
        loaded, entry.loaded = entry.loaded, None
        if loaded is not None:
            self._driver.unload_module(loaded.handle)
            if _trace.on:
                _trace.emit("module/unload", name=entry.name)

    def close(self) -> None:
        """No work is pending."""
        while self._entries:
            self._unload(self._entries.popitem()[1])
