"""The `Library` that the driver layer calls, and the controls that tests use.

One lock guards a simulator. It is re-entrant, because a finalizer may call in at any time, and it is
released between the slices of a blocking wait. The `Machine` never refers to its `Simulator`, so it
can be closed when that is collected.
"""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudrv._compile.model import Target
from cudrv._driver.abi import STICKY, Status
from cudrv._locks import under
from cudrv._sim import libc
from cudrv._sim.api import FUNCTIONS
from cudrv._sim.api.outcome import Then
from cudrv._sim.capture import ExecutableGraph, Graph
from cudrv._sim.devices import DeviceSpec
from cudrv._sim.machine import Event, Machine
from cudrv._sim.memory import Kind
from cudrv._sim.modules import Module
from cudrv._sim.status import Refusal
from cudrv._sim.target import HostTarget
from cudrv._sim.work import Operation, Stream, advance

_ERROR_SYMBOLS = frozenset({"cuGetErrorName", "cuGetErrorString"})
_NEED_NO_INIT = _ERROR_SYMBOLS | {"cuDriverGetVersion"}
_RESOURCE_NAMES = {
    Stream: "streams",
    Event: "events",
    Module: "modules",
    Graph: "graphs",
    ExecutableGraph: "graphs",
}


@dataclass
class _Failure:
    symbol: str | None
    status: int
    after: int
    times: int


class Simulator:
    """A machine with simulated GPUs. `devices` is their number, or a `DeviceSpec` for each."""

    def __init__(self, capacity: int = 4 << 30, devices: int | Sequence[DeviceSpec] = 4) -> None:
        self._machine = Machine([DeviceSpec()] * devices if isinstance(devices, int) else devices, capacity)
        self._lock = threading.RLock()
        self._failures: list[_Failure] = []
        self._ready = False
        self._inherited = False
        self.calls: Counter[str] = Counter()
        self.violations = self._machine.violations
        self._finalizer = weakref.finalize(self, self._machine.close)
        self._finalizer.atexit = False  # exit hooks may still have results to fetch
        _instances[id(self)] = self

    def function(self, symbol: str) -> Callable[..., int] | None:
        if symbol not in FUNCTIONS:
            return None
        implementation, machine, calls = FUNCTIONS[symbol], self._machine, self.calls
        needs_init, initializes = symbol not in _NEED_NO_INIT, symbol == "cuInit"

        def perform(arguments: tuple[Any, ...]) -> Any:
            calls[symbol] += 1
            if self._failures:
                self._inject_failure(symbol, arguments)
            if not self._ready and needs_init and (self._inherited or not initializes):
                raise Refusal(Status.NOT_INITIALIZED)
            outcome = implementation(machine, *arguments)
            if initializes:
                self._ready = True
            return outcome

        def call(*arguments: Any) -> int:
            try:
                outcome = under(self._lock, perform, arguments)
                if outcome is None:
                    return 0
                return outcome if isinstance(outcome, int) else self._block(outcome)
            except Refusal as refusal:
                return refusal.status

        call.__name__ = symbol
        return call

    def target(self, capability: tuple[int, int], driver_version: int) -> Target:
        return HostTarget()

    def fail(self, symbol: str | None, status: int, *, after: int = 0, times: int = 1) -> None:
        """Let `after` calls of `symbol` through, then fail `times` of them with `status` and no effect.

        None matches every symbol but cuGetError*. A sticky status also poisons the call's context.
        """
        if symbol is not None and symbol not in FUNCTIONS:
            raise ValueError(f"{symbol!r} is not a driver symbol; use a key of PROTOTYPES, with its suffix")
        with self._lock:
            if times > 0:
                self._failures.append(_Failure(symbol, int(status), after, times))

    def clear_failures(self) -> None:
        """Forget the failures still to come. A poisoned context stays poisoned."""
        with self._lock:
            self._failures = []

    def allocations(self, ordinal: int = 0) -> dict[int, int]:
        """A device's live allocations: bytes by pointer."""
        with self._lock:
            context, regions = self._machine.contexts[ordinal], self._machine.memory.live(Kind.DEVICE)
            return {region.start: region.size for region in regions if region.context is context}

    def peak_bytes(self, ordinal: int = 0) -> int:
        return self._machine.contexts[ordinal].peak_bytes

    def registered(self) -> dict[int, int]:
        """Host ranges under cuMemHostRegister: bytes by address."""
        with self._lock:
            return {region.start: region.size for region in self._machine.memory.live(Kind.REGISTERED)}

    def pinned_bytes(self) -> int:
        """Live memory from cuMemHostAlloc."""
        with self._lock:
            return sum(region.size for region in self._machine.memory.live(Kind.PINNED))

    def resources(self) -> dict[str, int]:
        """How many streams, events, modules and graphs (instantiated or not) are alive."""
        with self._lock:
            kinds = Counter(_RESOURCE_NAMES.get(type(thing)) for thing in list(self._machine.objects.values()))
        return {name: kinds[name] for name in _RESOURCE_NAMES.values()}

    def pending(self, events: bool = True) -> int:
        """Count the queued operations. Event records and waits count only with `events`."""
        with self._lock:
            streams = [stream for context in self._machine.contexts for stream in list(context.busy)]
            unfinished = [each for stream in streams for each in list(stream.queue) if not each.done]
            return sum(events or each.action is not None for each in unfinished)

    def _block(self, wait: Operation | Then) -> int:
        while not under(self._lock, _finished, wait):
            time.sleep(0)  # locks are not fair, so give other threads their turn
        return 0

    def _inject_failure(self, symbol: str, arguments: Sequence[object]) -> None:
        status = None
        for failure in self._failures:
            if failure.symbol == symbol or (failure.symbol is None and symbol not in _ERROR_SYMBOLS):
                if failure.after > 0:
                    failure.after -= 1
                elif status is None:
                    failure.times -= 1
                    status = failure.status
        if status is None:
            return
        self._failures = [failure for failure in self._failures if failure.times > 0]
        if status in STICKY:
            self._poison(status, arguments)
        raise Refusal(status)

    def _poison(self, status: int, arguments: Sequence[object]) -> None:
        """Poison the context of a handle among the arguments, else the current one, else all in use."""
        machine = self._machine
        configs = [libc.referent(first) for first in arguments[:1] if hasattr(first, "_obj")]  # a launch's
        values = [*(config.hStream for config in configs), *arguments]
        owners = [machine.objects[v].context for v in values if isinstance(v, int) and v in machine.objects]
        in_use = [context for context in machine.contexts if context.retains]
        for context in owners[:1] or machine.thread.stack[-1:] or in_use:
            context.poison(status)

    def enter_child(self) -> None:
        """Called in the new process after a fork."""
        self._lock = threading.RLock()  # its holder did not come along
        if self._ready:
            self._ready, self._inherited = False, True
            self._finalizer.detach()  # nor did the threads that run kernels


def _finished(wait: Operation | Then) -> bool:
    operation = wait.operation if isinstance(wait, Then) else wait
    if not advance(operation):
        return False
    operation.stream.context.check()
    if isinstance(wait, Then):
        wait.finish()
    return True


_instances: weakref.WeakValueDictionary[int, Simulator] = weakref.WeakValueDictionary()
_shared: dict[None, Simulator] = {}  # a dict, so that `setdefault` settles a race between two threads


def shared() -> Simulator:
    """The process-wide simulator behind CUDRV_DEVICE=sim."""
    return _shared.get(None) or _shared.setdefault(None, Simulator())


def _after_fork() -> None:
    for simulator in list(_instances.values()):
        simulator.enter_child()


os.register_at_fork(after_in_child=_after_fork)
