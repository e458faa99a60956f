"""Loaded modules, their kernels, and launches as they wait in a queue."""

import ctypes
from collections.abc import Sequence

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
        self.layout = image.layout
        self.constant_bytes = image.constant_bytes
        self.executor = native.executor(image.executor)
        self._library = libc.open_library(image.code)
        # `Table` in the prelude.
        table = libc.find_symbol(self._library, "cudrv_sim_table")
        words = iter((ctypes.c_uint64 * (1 + len(image.kernels) + 3 * len(image.variables))).from_address(table))
        self.builtins = next(words)
        self.functions = {info.symbol: Function(self, info, next(words)) for info in image.kernels}
        self.variables: dict[str, Region] = {}
        for symbol in image.variables:
            address, size, const = next(words), next(words), next(words)
            read_only = bool(const) and not libc.allow_writes(address, size)
            self.variables[symbol] = Region(Kind.VARIABLE, context, address, size, read_only)

    def close(self) -> None:
        """None of its kernels may be running."""
        if self.alive:
            self.alive = False
            libc.close_library(self._library)

    def __str__(self) -> str:
        return f"the module of {', '.join(function.info.name for function in self.functions.values())}"


class Function:
    def __init__(self, module: Module, info: KernelInfo, entry: int) -> None:
        self.module = module
        self.context = module.context
        self.info = info
        self.footprint = info.footprint
        self.entry = entry
        self.handle = 0  # given when first asked for
        self.max_dynamic_shared = devices.DEFAULT_SHARED - info.footprint.shared_bytes

    def resident_blocks(self, threads: int, dynamic_shared: int) -> int:
        needs = self.footprint
        if threads > needs.max_threads or dynamic_shared > self.max_dynamic_shared:
            return 0
        return devices.resident_blocks(threads, needs.shared_bytes + dynamic_shared, needs.registers)


class Launch(Action):
    __slots__ = ("_function", "_packed")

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
        anchor, static_end, dynamic = module.layout
        flags = native.HAS_DYNAMIC_SHARED * dynamic | native.COOPERATIVE * cooperative
        clock = module.context.spec.clock_khz
        self._function = function
        self._packed = (
            native.LAUNCH.pack(function.entry, module.builtins, anchor, static_end, *shape, flags, clock) + parameters
        )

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
