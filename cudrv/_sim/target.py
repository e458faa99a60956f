"""The simulator as something to build for.

The builder is imported by the first build that misses the cache, on that build's own thread.
"""

from dataclasses import dataclass

from cudrv._compile import embedded, process
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.model import Binary
from cudrv._compile.request import Request
from cudrv._errors import CompileError
from cudrv._sim import toolchain

_REFERENCE = CudaTarget("sm_90")


@dataclass(frozen=True)
class HostTarget:
    environment = ("CXX",)

    @property
    def arch(self) -> str:
        return "host"

    def identity(self, request: Request) -> str:
        host = f"host {toolchain.identity()}"
        if embedded.holds_ptx(request):
            return host
        try:
            return f"{host} {_REFERENCE.identity(request)}"
        except CompileError as error:
            raise CompileError(
                "The simulator runs the PTX that a CUDA compiler makes, so it needs one, though no GPU, for any "
                f"kernel that is not in an embedded module. {error}",
                error.log,
            ) from None

    def build(self, request: Request) -> Binary:
        self.identity(request)  # a missing compiler is reported there
        with process.undisturbed():
            from cudrv._sim import builder

        return builder.build(request)

    def to_ptx(self, request: Request) -> Binary:
        with process.undisturbed():
            from cudrv._sim import builder

        return _REFERENCE.to_ptx(builder.for_simulator(request))

    def from_ptx(self, binary: Binary) -> Binary:
        return self.build(embedded.request_for_ptx(embedded.pack_binary(binary), tuple(binary.kernels)))
