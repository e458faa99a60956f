"""The state behind every call: a device, its context, a kernel table and a memory table (Accelerate's State).

The global one is made on first use. `with State(device=1):` puts another in its place for this thread.
`global_lock` guards the making of the global state, and is taken before any state's own lock.
"""

import itertools
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeVar

from cudrv import _config, _current, _locks, _runtime, _trace
from cudrv._driver.abi import Library
from cudrv._driver.api import FORKED
from cudrv._errors import CudaError, Error
from cudrv._residency.lock import reentered
from cudrv._residency.public_table import StateTable
from cudrv._residency.residency import open_states
from cudrv._runtime import Runtime
from cudrv._table import next_key
from cudrv.remote import RemoteMemory
from cudrv.table import MemoryTable

__all__ = ["State", "eval_cuda", "get_state", "run_cuda", "run_cuda_with"]

T = TypeVar("T")

global_lock = threading.RLock()
_outer: "ContextVar[tuple[State | None, ...]]" = ContextVar("cudrv_outer_states", default=())
_forked = False


class State:
    """One device's context, memory and kernels. Most programs need only the global one, which is made for them.

        with State(device=1):  # this thread's calls go to device 1
            k[grid, block](a)

    `device` is an ordinal or "sim". The default is the configured device, or else the best one. While the configured
    device is the simulator, an ordinal means one of the simulator's. Leaving a `with` block does not close the state.

    Attributes:
        device: Its properties, as `cudrv.device()` gives them.
        context: The handle of its CUDA context, which is the device's primary one.
        remote: Its `cudrv.remote.RemoteMemory`.
        memory_table: Its `cudrv.table.MemoryTable`, which shares the nursery and the limit with its arrays.
        kernel_table: Its kernels' builds and loaded code. Only its `len` is public.

    Raises:
        NoDeviceError: There is no such device, or it is busy.
    """

    def __init__(self, device: int | str | None = None, *, _library_used: Library | None = None) -> None:
        if _forked:
            raise CudaError(FORKED)
        choice = _config.settings().device if device is None else _config.parse_device(device)
        self._runtime = runtime = Runtime(choice, _library_used)
        self.device, self.context, self.kernel_table = runtime.device, runtime.driver.context, runtime.kernels
        self.remote: RemoteMemory = runtime.memory.table.remote
        self.memory_table: MemoryTable = StateTable(runtime.memory)
        self._unique = itertools.count()

    def fresh_var(self) -> int:
        """Return a number that this state has not given out before, counting from 0."""
        return next(self._unique)

    def close(self) -> None:
        """Wait for all work, write back and thaw every held array, and free everything. Closing again does nothing."""
        self._runtime.close()
        if _current.default is self:
            _current.default = None

    def __enter__(self) -> Self:
        _current.ever_entered = True
        _outer.set((*_outer.get(), _current.local.get()))
        _current.local.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, previous = _outer.get()
        _current.local.set(previous)
        _outer.set(tuple(outer))

    def __repr__(self) -> str:
        return repr(self._runtime)


def get_state() -> State:
    """Return the state of this thread's innermost `with State(...)`, or else the global one, making it if needed."""
    state: State = _current.local.get() or _current.default or _initialise()
    return state


def runtime_of(state: State) -> Runtime:
    return state._runtime  # noqa: SLF001 (the one way in, since a State shows only its documented parts)


def get_runtime() -> Runtime:
    runtime: Runtime = (_current.local.get() or _current.default or _initialise())._runtime  # noqa: SLF001 (for speed)
    return runtime


def started() -> Runtime | None:
    """The current state's runtime, if there is one yet."""
    state = _current.local.get() or _current.default
    return None if state is None else runtime_of(state)


def _initialise() -> State:
    if not _locks.may_wait():
        raise reentered()
    with global_lock:
        if _current.default is None:
            _current.default = State()
        state: State = _current.default
        return state


def eval_cuda(computation: Callable[[State], T]) -> T:
    """Call `computation` with the current state, run the leak check, and return its result.

    Raises:
        Error: The computation entered a `cudrv.run` and never left it, or left a call's arrays in use.
    """
    return run_cuda(computation)[0]


def run_cuda(computation: Callable[[State], T]) -> tuple[T, State]:
    """Do as `eval_cuda(computation)` does, and return the pair of its result and the state."""
    state = get_state()
    return _run(state, computation), state


def run_cuda_with(state: State, computation: Callable[[State], T]) -> tuple[T, State]:
    """Do as `run_cuda(computation)` does, under `state`, which also becomes the global state."""
    if not isinstance(state, State):
        raise TypeError(f"run_cuda_with takes a State and then a function, but got {type(state).__name__} first.")
    _current.default = state
    with state:
        return _run(state, computation), state


def _run(state: State, computation: Callable[[State], T]) -> T:
    check = leak_check(state)
    result = computation(state)
    check()
    return result


def leak_check(state: State) -> Callable[[], None]:
    """Return a function that raises if any lease or `run` that begins from now on is still there when it is called."""
    memory = runtime_of(state).memory
    leases, first_key = memory.lock.run(memory.lru.leases.copy), next_key()

    def check() -> None:
        memory.lock.run(memory.lru.check_leases, leases)
        if leaked := memory.runs_since(first_key):
            memory.end_run(leaked)
            raise Error(f"Leak check failed: the run at {_trace.show_site(leaked[0].site)} was entered and never left.")

    return check


def _after_fork() -> None:
    """A forked child must never call the driver again, not even to free."""
    global _forked, global_lock
    global_lock = threading.RLock()
    if open_states:
        _forked, _current.default = True, None
        _current.local.set(None)
        _runtime.pending_closes.clear()
    for memory in open_states:
        memory.obstacles.add("forked")
        memory.driver.abandon()


os.register_at_fork(after_in_child=_after_fork)
