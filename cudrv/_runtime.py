"""What a `State` is made of: a device, its driver, its memory and its kernels.

Arrays, streams and kernels that belong to a state keep its runtime alive. One that is dropped without being closed is
closed when the next is made, since a finalizer must not call the driver.
"""

import functools
import sys
import weakref
from collections.abc import Callable

from cudrv import _config, _device, _kernels, _process, _trace
from cudrv._call.work import CHECKED
from cudrv._driver import libcuda
from cudrv._driver.abi import Library
from cudrv._driver.api import Api
from cudrv._driver.driver import DriverMemory
from cudrv._exit import finish_all
from cudrv._heap import Heap
from cudrv._residency.residency import Residency, open_states
from cudrv._trace_files import apply_to_sinks

runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
pending_closes: list[Callable[[], None]] = []  # each closes a runtime that was dropped


def load_library(simulated: bool) -> Library:
    if simulated:
        from cudrv import _sim

        return _sim.shared()
    return libcuda.load()


class Runtime:
    """The parts of one state. Making it opens the device, and starts the builds of the kernels defined so far."""

    def __init__(self, choice: _config.DeviceChoice, library: Library | None) -> None:
        settings = _config.settings()
        self.simulated = choice.simulated or settings.device.simulated
        apply_to_sinks(settings)
        while pending_closes:
            pending_closes.pop()()
        api = Api(library := library or load_library(self.simulated))
        devices = _device.candidates(api, choice.ordinal)
        # The builds run while the context is made.
        _builds = _kernels.start_early(library.target(devices[0].compute_capability, api.version))
        self.device, self.driver = _device.open_first(api, devices)
        self.memory = memory = Residency(self.driver, DriverMemory(self.driver))
        self.kernels = _kernels.KernelTable(library.target(self.device.compute_capability, api.version), memory)
        self.close = functools.partial(_close, memory, self.kernels)
        open_states.append(memory)
        runtimes.add(self)
        weakref.finalize(self, pending_closes.append, self.close).atexit = False
        if _trace.on:
            memory.journal.note("state", total=memory.lru.total, chunk=memory.table.chunk)
        self._heap = Heap(self.driver, memory.lru, self.device.total_memory)
        self.apply(settings)
        _process.at_forked_exit(finish_all)
        self.kernels.start_waiting()

    def apply(self, settings: _config.Settings) -> None:
        """Put the settings in force in this state."""
        memory, limit = self.memory, settings.memory_limit
        memory.lock.run(memory.set_limit, sys.maxsize if limit is None else limit.bytes_of(self.device.total_memory))
        memory.lock.run(self._heap.resize, settings.heap_size)
        memory.lock.run(memory.set_checking, not settings.flags.isdisjoint(("check", "check-host")))
        self.checks = settings.flags & _config.KERNEL_CHECKS
        (memory.obstacles.add if self.checks else memory.obstacles.discard)(CHECKED)
        memory.lock.run(memory.streams.set_gathering, "eager" not in settings.flags and not _process.is_watched())

    def __repr__(self) -> str:
        return f"<State on device {self.device.ordinal}, {self.device.name}>"


def _close(memory: Residency, kernels: _kernels.KernelTable) -> None:
    """Write everything back and give up the device. It is idempotent, and does not need the `Runtime` to be alive."""
    if memory not in open_states:
        return
    if memory.driver.fault is None:
        memory.lock.run(memory.release_all)
    with memory.lock.raw:
        open_states.remove(memory)
        memory.obstacles.add("closed")
        kernels.close()
        memory.copies.transfer.close()
        memory.streams.close()
        memory.driver.close()
