"""Loaded modules, their kernels, and launches as they wait in a queue."""

import ctypes
import struct
from collections.abc import Sequence
from math import prod

from cudrv._driver.abi import Status
from cudrv._sim import devices, libc, native
from cudrv._sim.context import Context
from cudrv._sim.image import Image, KernelInfo
from cudrv._sim.memory import Kind, Region
from cudrv._sim.status import Fault
from cudrv._sim.work import Action, Operation, Resource


class Module(Resource):
    """A private copy of the image's shared object, and so of its variables."""

    def __init__(self, context: Context, image: Image) -> None:
        super().__init__()
        self.context = context
        self.constant_bytes = image.constant_bytes
        self.executor = native.executor(image.executor)
        self._library = libc.open_library(image.code)
        table = (ctypes.c_uint64 * (len(image.kernels) + len(image.variables))).in_dll(self._library, "cudrv_sim_table")
        addresses = iter(table)
        self.functions = {info.symbol: Function(self, info, next(addresses)) for info in image.kernels}
        self.variables = {
            symbol: Region(Kind.VARIABLE, context, next(addresses), size) for symbol, size in image.variables.items()
        }

    def close(self) -> None:
        """Unload the shared object. None of its kernels may be running."""
        if self.alive:
            self.alive = False
            self._library.close()

    def __str__(self) -> str:
        return f"the module of {', '.join(function.info.name for function in self.functions.values())}"


class Function:
    def __init__(self, module: Module, info: KernelInfo, entry: int) -> None:
        self.module = module
        self.context = module.context
        self.info = info
        self.footprint = info.footprint
        self.entry = entry
        self.parameters = struct.Struct(info.parameter_format)
        self.handle = 0  # given when first asked for
        self.max_dynamic_shared = devices.DEFAULT_SHARED - info.footprint.shared_bytes

    def resident_blocks(self, threads: int, dynamic_shared: int) -> int:
        needs = self.footprint
        if threads > needs.max_threads or dynamic_shared > self.max_dynamic_shared:
            return 0
        return devices.resident_blocks(threads, needs.shared_bytes + dynamic_shared, needs.registers)


class Launch(Action):
    __slots__ = ("_function", "_heap", "_packed")

    def __init__(
        self,
        function: Function,
        shape: Sequence[int],  # grid, block and dynamic shared bytes
        cooperative: bool,
        parameters: bytes,
        regions: Sequence[Region],
    ) -> None:
        module = function.module
        super().__init__((module, *regions))
        context, info = module.context, function.info
        if info.uses_heap and context.heap is None:
            context.heap = native.Heap(context.heap_bytes)
        self._function = function
        self._heap = heap = context.heap
        multiprocessors = context.spec.multiprocessors
        head = native.LAUNCH.pack(
            function.entry,
            *((heap.address, heap.size) if heap else (0, 0)),
            info.dynamic_start,
            function.resident_blocks(prod(shape[3:6]), shape[6]) * multiprocessors,
            multiprocessors,
            context.spec.clock_khz,
            cooperative,
            *shape,
        )
        self._packed = head + parameters

    def run(self, operation: Operation, timeout: float) -> float | None:
        job = operation.job = operation.job or native.Job(self._function.module.executor, self._packed)
        if not job.run(timeout):
            return None
        progress = job.progress
        if progress.status:
            asked_for = progress.status == Status.ASSERT or not progress.message
            raise Fault(progress.status, None if asked_for else f"{self} {progress.message.decode()}")
        return float(progress.seconds)

    def __str__(self) -> str:
        return f"kernel {self._function.info.name}"
