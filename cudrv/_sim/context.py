"""A device's primary context: its streams, and its share of memory."""

from cudrv._sim.devices import HEAP_BYTES, DeviceSpec
from cudrv._sim.native import Heap
from cudrv._sim.work import Scheduler


class Context(Scheduler):
    def __init__(self, ordinal: int, spec: DeviceSpec, capacity: int, violations: list[str]) -> None:
        super().__init__(violations)
        self.ordinal = ordinal
        self.spec = spec
        self.capacity = capacity
        self.handle = 0  # given at the first retain
        self.used_bytes = 0
        self.peak_bytes = 0
        self.heap_bytes = HEAP_BYTES
        self.heap: Heap | None = None  # made when a kernel first needs it
