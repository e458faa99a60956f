"""The kernel table: for each module, a build in progress or the loaded code (Accelerate's KernelTable).

An entry lasts as long as its holder, and its code is unloaded once the work submitted until then has finished.
The state's lock guards loading and unloading; a build is waited for without it.
"""

import functools
import weakref
from typing import Any, NamedTuple

from cudrv import _timers, _trace
from cudrv._compile import embedded
from cudrv._compile.arch import show_driver
from cudrv._compile.builds import Build
from cudrv._compile.model import Binary, Entry, Target
from cudrv._compile.program import Program, waiting
from cudrv._driver.abi import FunctionAttribute, Status
from cudrv._driver.driver import Driver
from cudrv._errors import CompileError, CudaError
from cudrv._locks import may_wait
from cudrv._residency.lock import reentered
from cudrv._residency.residency import Residency
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._streams.order import History
from cudrv._streams.timeline import Timeline

_DROPS_BEFORE_DRAINING = 16
_UNLOADABLE = (Status.INVALID_IMAGE, Status.NO_BINARY_FOR_GPU, Status.UNSUPPORTED_PTX_VERSION)


def start_early(target: Target) -> list[Build]:
    """Start the waiting builds before there is a table. They go on for as long as the result is kept."""
    holders = [holder for reference in waiting.keyrefs() if (holder := reference()) is not None]
    return [program.start(target) for holder in holders if (program := waiting.get(holder)) is not None]


class _BuiltIn:
    """One of cudrv's own kernels. It is PTX, which the driver compiles, so it needs no compiler to be installed."""

    def __init__(self, name: str, ptx: str) -> None:
        binary = Binary(ptx.encode() + b"\0", {name: Entry(name, ())}, {}, False, False, False)
        self.program = embedded.EmbeddedProgram((name,), (11, 0), {"compute_50": embedded.pack_binary(binary)}, None)


_built_in = functools.cache(_BuiltIn)


class Attributes(NamedTuple):
    """What a kernel needs of the device, as `Kernel.attributes` gives it. Memory sizes are in bytes.

    Attributes:
        registers, local_memory: What each thread uses.
        shared_memory: What each block declares, apart from dynamic shared memory.
        constant_memory: The `__constant__` memory that it needs.
        max_threads_per_block: The largest block with which it can be launched.
    """

    registers: int
    shared_memory: int  # static
    local_memory: int
    constant_memory: int
    max_threads_per_block: int


class Function:
    """A loaded kernel, with the attributes that the driver reports for it."""

    def __init__(self, driver: Driver, handle: int, entry: Entry) -> None:
        self.handle = handle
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

    def __init__(self, handle: int, binary: Binary, home: Timeline) -> None:
        self.handle = handle
        self.binary = binary
        self.functions: dict[str, Function] = {}
        self.ptr = self.written_at = self.read_at = 0  # its variables are found by absolute address
        self.timeline = home
        self.others: History | None = None
        self.readable_on: Timeline | None = None
        self.writable_on: Timeline | None = None
        # Unpickled copies of a module share this code. These are the `Variables` whose values are on the device now,
        # and the values with which each copy starts.
        self.variables_owner: weakref.ref[Any] | None = None
        self.initial_values: dict[str, bytes] = {}


class KernelEntry:
    """A module's build and, once it has been used, its code on the device."""

    def __init__(self, name: str, build: Build) -> None:
        self.name = name
        self.build = build  # kept after loading, so that others with the same source share it
        self.loaded: Loaded | None = None

    def binary(self) -> Binary:
        """Wait for the build, and return its result."""
        if not (self.build.done() or may_wait()):  # a finalizer in the very thread that is building it, perhaps
            raise reentered()
        return self.build.wait()


class KernelTable:
    def __init__(self, target: Target, memory: Residency) -> None:
        self.target = target
        self._memory, self._driver = memory, memory.driver
        self._entries: dict[weakref.ref[object], KernelEntry] = {}

    def __len__(self) -> int:
        self._memory.refresh()
        return len(self._entries)

    def start_waiting(self) -> None:
        """Start the builds of the programs that were defined before there was a state."""
        while waiting:
            with tolerating(KeyError):  # another thread was quicker
                self.entry(*waiting.popitem())

    def entry(self, holder: object, program: Program) -> KernelEntry:
        """Return the entry of `holder`. The first request for it starts the build of `program`."""
        if (entry := self._entries.get(key := weakref.ref(holder))) is None:
            self._memory.deferred.when_dropped(holder, functools.partial(self._drop, key))
            entry = self._entries.setdefault(key, KernelEntry(", ".join(program.names), program.start(self.target)))
            if len(self._memory.table.queue) > _DROPS_BEFORE_DRAINING and may_wait():
                self._memory.refresh()  # definitions that are never launched must not pile up
        return entry

    def load(self, entry: KernelEntry) -> Loaded:
        """Wait for an entry's build, and load it on the device unless it is there already."""
        if entry.loaded is not None:
            return entry.loaded
        with _timers.paused():
            binary = entry.binary()
            return self._memory.lock.run_aside(lambda: entry.loaded or self._load(entry, binary))

    def _load(self, entry: KernelEntry, binary: Binary) -> Loaded:
        try:
            handle = self._memory.lru.retry(lambda: self._driver.load_module(binary.image))
        except CudaError as error:
            reraise_if_signalled(error)
            if error.code not in _UNLOADABLE:
                raise
            raise CompileError(
                f"The driver (CUDA {show_driver(self._driver.api.version)}) cannot load the code built for "
                f"{entry.name}: {error} Update the driver, or build with a compiler that is no newer than it."
            ) from None
        entry.loaded = Loaded(handle, binary, self._memory.streams.home)
        self._driver.prints |= binary.prints
        self._driver.allocating_kernels.update(name for name, each in binary.kernels.items() if each.usage.allocates)
        if _trace.on:
            _trace.emit("module/load", name=entry.name)
        return entry.loaded

    def function(self, loaded: Loaded, name: str) -> Function:
        """Return the kernel `name` of a loaded module."""

        def find() -> Function:
            entry = loaded.binary.kernels[name]
            return Function(self._driver, self._driver.function(loaded.handle, entry.symbol), entry)

        if name not in loaded.functions:  # the driver loads code lazily, so this too takes memory
            with _timers.paused():
                loaded.functions.setdefault(name, self._memory.lock.run_aside(self._memory.lru.retry, find))
        return loaded.functions[name]

    def built_in(self, name: str, ptx: str) -> int:
        """Return the handle of one of cudrv's own kernels, which then stays loaded."""
        holder = _built_in(name, ptx)
        return self.function(self.load(self.entry(holder, holder.program)), name).handle

    def _drop(self, key: weakref.ref[object]) -> None:
        """Forget an entry whose holder has died, and unload its code once the work so far has finished."""
        if (entry := self._entries.get(key)) is not None and entry.loaded is not None:
            self._memory.deferred.after(self._memory.streams.unfinished(), functools.partial(self._unload, entry))
        self._entries.pop(key, None)

    def _unload(self, entry: KernelEntry) -> None:
        loaded, entry.loaded = entry.loaded, None
        if loaded is not None:
            self._memory.streams.batches.clear()
            self._driver.unload_module(loaded.handle)
            if _trace.on:
                _trace.emit("module/unload", name=entry.name)

    def close(self) -> None:
        """Unload every module. No work may be pending."""
        while self._entries:
            self._unload(self._entries.popitem()[1])
