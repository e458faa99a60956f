"""The state behind every call: a device, its context, a kernel table and a memory table (Accelerate's State).

The global one is made on first use. `with State(device=1):` puts another in its place for this thread.
`_making` guards the making of the global state, and is taken before any state's own lock.
"""

import contextlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeVar

from cudrv import _config, _device, _kernels, _process, _trace
from cudrv._compile import builds
from cudrv._driver import libcuda
from cudrv._driver.abi import Library
from cudrv._driver.api import FORKED, Api
from cudrv._driver.driver import Driver, DriverMemory
from cudrv._errors import CudaError, Error
from cudrv._residency import core, everyone, snapshot
from cudrv._residency.model import DIRTY
from cudrv._residency.residency import Residency
from cudrv._streams import Streams
from cudrv._trace import sinks
from cudrv._transfer import Transfer
from cudrv.remote import RemoteMemory
from cudrv.table import MemoryTable

__all__ = ["State", "eval_cuda", "get_state", "run_cuda", "run_cuda_with"]

T = TypeVar("T")

_EXIT_PATIENCE = 2.0  # seconds to wait at exit for a daemon thread to leave its call, unless results are due

_making = threading.RLock()
_global: "State | None" = None
_local: "ContextVar[State | None]" = ContextVar("cudrv_state", default=None)
_outer: "ContextVar[tuple[State | None, ...]]" = ContextVar("cudrv_outer_states", default=())
_open: "weakref.WeakSet[State]" = weakref.WeakSet()
_orphans: list[Callable[[], None]] = []  # closes the states that were dropped
_forked = False
_ever_entered = False  # until some `with State(...)`, a launch need not look at `_local`


def _library(simulated: bool) -> Library:
    if simulated:
        from cudrv import _sim

        return _sim.shared()
    return libcuda.load()


def _close(memory: Residency, kernels: _kernels.KernelTable) -> None:
    if memory not in everyone:
        return
    driver = memory.driver
    if driver.fault is None:
        memory.release_all()
    with memory.lock:
        everyone.remove(memory)
        kernels.close()
        memory.storage.transfer.close()
        memory.streams.close()
        driver.close()
        memory.update_quick()


class State:
    """One device's resources. `device` is an ordinal or "sim"; the default is the configured or best device.

    While the configured device is the simulator, an ordinal means one of the simulator's.
    """

    def __init__(self, device: int | str | None = None, *, _library_used: Library | None = None) -> None:
        if _forked:
            raise CudaError(FORKED)
        settings = _config.settings()
        choice = settings.device if device is None else _config.parse_device(device)
        self._simulated = choice.simulated or settings.device.simulated
        sinks.apply(settings)
        while _orphans:
            _orphans.pop()()
        library = _library_used or _library(self._simulated)
        api = Api(library)
        self.device = _device.select(api, choice.ordinal)
        target = library.target(self.device.compute_capability, api.version)
        _builds = _kernels.start_early(target)  # they run while the context is made
        driver = Driver(api, self.device.ordinal)
        streams = Streams(driver)
        self.context = driver.context
        self.remote: RemoteMemory = DriverMemory(driver)
        self._memory = Residency(self.remote, streams, Transfer(streams))
        self.memory_table: MemoryTable = self._memory.lru.table
        self.kernel_table = _kernels.KernelTable(target, self._memory)
        self._memory.sweep_kernels = self.kernel_table.sweep
        self._unique = itertools.count()
        everyone.append(self._memory)
        _open.add(self)
        memory, kernels = self._memory, self.kernel_table
        weakref.finalize(self, _orphans.append, lambda: _close(memory, kernels)).atexit = False
        self._memory.announce()
        self._apply(settings)
        _process.at_forked_exit(_deliver_all)
        if _process.is_ending():
            self._memory.flush()
        self.kernel_table.start_waiting()

    def _apply(self, settings: _config.Settings) -> None:
        limit = settings.memory_limit
        self._memory.set_limit(sys.maxsize if limit is None else limit.bytes_of(self.device.total_memory))
        self._memory.set_checking("check-host" in settings.flags)

    def _is_global(self) -> bool:
        return self is _global

    def fresh_var(self) -> int:
        """The next number of the unique supply."""
        return next(self._unique)

    def close(self) -> None:
        """Wait for all work, write back and thaw every held array, and free everything. Idempotent."""
        global _global
        _close(self._memory, self.kernel_table)
        _open.discard(self)
        if _global is self:
            _global = None

    def __enter__(self) -> Self:
        global _ever_entered
        _ever_entered = True
        _outer.set((*_outer.get(), _local.get()))
        _local.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, previous = _outer.get()
        _local.set(previous)
        _outer.set(tuple(outer))

    def __repr__(self) -> str:
        return f"<State on device {self.device.ordinal}, {self.device.name}>"


def get_state() -> State:
    """This thread's state if it is inside `with State(...)`, and otherwise the global one."""
    return _local.get() or _global or _initialise()


def _initialise() -> State:
    global _global
    with _making:
        if _global is None:
            _global = State()
        return _global


def _started() -> State | None:
    return _local.get() or _global


def _notice_definitions() -> None:
    sinks.apply(_config.settings())
    if (state := _started()) is not None and state._memory.driver.fault is None:
        state.kernel_table.start_waiting()


def eval_cuda(computation: Callable[[State], T]) -> T:
    """`computation(state)`, followed by the leak check."""
    return run_cuda(computation)[0]


def run_cuda(computation: Callable[[State], T]) -> tuple[T, State]:
    """`eval_cuda`, and the state too."""
    state = get_state()
    return _run(state, computation), state


def run_cuda_with(state: State, computation: Callable[[State], T]) -> tuple[T, State]:
    """`run_cuda` under `state`, which becomes the global state."""
    global _global
    if not isinstance(state, State):
        raise TypeError(f"run_cuda_with takes a State and then a function, but got {type(state).__name__} first.")
    _global = state
    with state:
        return _run(state, computation), state


def _run(state: State, computation: Callable[[State], T]) -> T:
    """Counted references last one computation: none that it took may be left at its end."""
    memory = state._memory
    leases, first_key = memory.exclusively(memory.checkpoint)
    result = computation(state)
    memory.exclusively(lambda: memory.lru.check_leases(leases))
    if leaked := memory.runs_since(first_key):
        memory.release(leaked)
        raise Error(f"Leak check failed: the run at {_trace.show_site(leaked[0].site)} was entered and never left.")
    return result


def _configure(settings: _config.Settings) -> None:
    with _making:
        before = _config.settings()
        if _global is not None and settings.device != before.device:
            ordinal = _global.device.ordinal
            if settings.device.simulated != _global._simulated or settings.device.ordinal not in (None, ordinal):
                raise Error(
                    f"The device cannot change once it has started ({_global!r}). Configure it before first use, "
                    "or use `with cudrv.state.State(device=...)`."
                )
        states = [state for state in list(_open) if state._memory.driver.fault is None]
        try:
            for state in states:
                state._apply(settings)
            sinks.apply(settings)
        except BaseException:
            for state in states:
                state._apply(before)
            raise
        _config.install(settings)


def _at_exit() -> None:
    """Deliver what is due, and leave the states usable: later exit hooks, and other libraries, may need them.

    Queued work is waited for only if results or printf output depend on it. The driver frees the rest.
    """
    try:
        _deliver_all()
    finally:
        sinks.finish([memory.counters() for memory in everyone])


def _deliver_all() -> None:
    with contextlib.ExitStack() as steps:  # so that one state's failure costs no other its results
        for memory in everyone:
            steps.callback(_deliver, memory)


def _deliver(memory: Residency) -> None:
    if memory.driver.fault is not None:
        return
    memory.begin_exit()  # for a call that another thread has begun
    while not memory.lock.acquire(timeout=_EXIT_PATIENCE):
        if not any(buffer.current is DIRTY for buffer in memory.outliving()):
            return
    memory.lock.release()
    memory.flush()
    with contextlib.suppress(CudaError):  # nothing that anybody waits for is lost
        pending = memory.exclusively(memory.streams.unfinished)
        if memory.driver.prints:
            memory.wait(pending)
        if not pending:
            memory.exclusively(memory.lru.table.purge)


def _after_fork() -> None:
    global _forked, _global, _making
    _making = threading.RLock()
    if everyone:
        _forked, _global = True, None
        _local.set(None)
        _orphans.clear()


def _introduce(sink: _trace.Sink) -> None:
    """Attach a trace file, after telling it what exists."""
    compiles, cache_hits = builds.counters()
    if compiles or cache_hits:
        sink("had/builds", {"compiles": compiles, "cache_hits": cache_hits}, _trace.now(), None, False)
    sinks.on_recording = core.watch_collector
    core.watch_collector(True)
    snapshot.introduce(sink)


sinks.introduce = _introduce
os.register_at_fork(after_in_child=_after_fork)
