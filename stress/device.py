"""The device under test, with a meter between the runtime and the driver."""

import functools
import os

import cudrv
from cudrv._driver import libcuda
from cudrv._driver.abi import OPTIONAL, Status
from cudrv._sim import Simulator
from cudrv.state import State

UNBOUNDED = 1 << 62


def device_name():
    """Starts the GPU or, where there is none, the simulator."""
    try:
        return cudrv.device().name
    except cudrv.NoDeviceError as error:
        print(f"{str(error).partition('. ')[0]}. Using the simulator.")
        os.environ["CUDRV_DEVICE"] = "sim"
        cudrv.configure(device="sim")
        return cudrv.device().name


def on_simulator():
    """Is the current state simulated? Outside any other, this starts the global one, which keeps the context alive."""
    return cudrv.device().name == "cudrv simulator"


def dispose_of(state):
    """Close it even after a failure, which neither a second one may hide, nor later programs meet."""
    try:
        state.close()
    except Exception:
        state._runtime.memory.driver.abandon()
        state.close()


def memory_of(state):
    return state._runtime.memory


def set_limit(state, limit):
    """For this state alone, which `configure` cannot do."""
    memory = memory_of(state)
    memory.lock.run(memory.set_limit, limit)


class Meter:
    """A driver library that keeps its own account of the runtime's blocks.

    Allocations beyond `capacity` fail, as if another library held the rest. Those beyond `limit` are misuse.
    """

    def __init__(self, simulated, old_driver=False):
        self.simulator = Simulator(devices=1) if simulated else None
        self.driver = self.simulator or libcuda.load()
        self.target = self.driver.target
        self.blocks = {}
        self.limit = self.capacity = UNBOUNDED
        self.overhead = 0  # what must be free for a launch, or for a new stream or event
        self._missing = OPTIONAL if old_driver else ()
        self._misuse = []

    def open_state(self):
        return State("sim" if self.simulator else cudrv.device().ordinal, _library_used=self)

    def held(self):
        return sum(self.blocks.values())

    def misuse(self):
        return self._misuse + (self.simulator.violations if self.simulator else [])

    def function(self, symbol):
        if symbol in self._missing:
            return None
        real = self.driver.function(symbol)
        metered = {"cuMemAlloc_v2": self._malloc, "cuMemFree_v2": self._free, "cuMemGetInfo_v2": self._info}
        metered |= dict.fromkeys(["cuLaunchKernelEx", "cuStreamCreate", "cuEventCreate"], self._with_overhead)
        return functools.partial(metered[symbol], real) if symbol in metered else real

    def _malloc(self, real, ptr, nbytes):
        if self.held() + nbytes > self.capacity:
            return Status.OUT_OF_MEMORY
        status = real(ptr, nbytes)
        if not status:
            self.blocks[ptr.value] = nbytes
            if self.held() > self.limit:
                self._misuse.append(f"{self.held()} bytes are allocated under a limit of {self.limit}")
        return status

    def _with_overhead(self, real, *arguments):
        short = self.overhead and self.held() + self.overhead > self.capacity
        return Status.OUT_OF_MEMORY if short else real(*arguments)

    def _free(self, real, ptr):
        if self.blocks.pop(ptr, None) is None:
            self._misuse.append(f"{ptr:#x} was freed, but is not the runtime's")
            return Status.SUCCESS
        return real(ptr)

    def _info(self, real, free, total):
        status = real(free, total)
        free.value = min(free.value, self.capacity - self.held())
        return status
