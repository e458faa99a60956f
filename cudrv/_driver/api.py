"""An initialised driver library: the calls that need no context, and the meaning of a status."""

from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, create_string_buffer

from cudrv._compile.arch import show_driver
from cudrv._driver.abi import OPTIONAL, PROTOTYPES, STICKY, Library, Status
from cudrv._errors import CudaError, Error, NoDeviceError, OutOfMemoryError

FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. Start workers with "
    'the spawn method: multiprocessing.get_context("spawn").'
)
_OLDEST_DRIVER = 12000


def no_device(cause: str, remedy: str) -> NoDeviceError:
    return NoDeviceError(f"No usable GPU: {cause}. {remedy}, or set CUDRV_DEVICE=sim to run kernels on the simulator.")


class Api:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.functions: dict[str, Callable[..., int]] = {}
        for symbol in PROTOTYPES:
            if (function := library.function(symbol)) is not None:
                self.functions[symbol] = function
            elif symbol not in OPTIONAL:
                raise no_device(f"the driver lacks {symbol}", "Install a driver for CUDA 12 or later")
        status = self.functions["cuInit"](0)
        if status == Status.NOT_INITIALIZED:
            raise CudaError(f"cuInit failed with {self.explain(status)}. The usual cause: {FORKED}", status)
        if status:
            raise no_device(f"cuInit failed with {self.explain(status)}", "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
        self.version = self._integer("cuDriverGetVersion")
        if self.version < _OLDEST_DRIVER:
            cause = f"the driver supports only CUDA {show_driver(self.version)}"
            raise no_device(cause, "Install a driver for CUDA 12 or later")

    def explain(self, status: int) -> str:
        """Return the driver's name and text for a status."""
        name, text = c_char_p(), c_char_p()
        self.functions["cuGetErrorName"](status, name)
        self.functions["cuGetErrorString"](status, text)
        return f"{(name.value or b'an unknown error').decode()} ({status}: {(text.value or b'no text').decode()})"

    def error(self, symbol: str, status: int) -> Error:
        """Make the exception for a status. This is the one place where a status becomes an exception."""
        message = f"{symbol} failed with {self.explain(status)}."
        if status == Status.OUT_OF_MEMORY:
            return OutOfMemoryError(f"{message} Free some device memory, in this process or another.")
        return CudaError(message, status, status in STICKY)

    def call(self, symbol: str, *args: object) -> None:
        if status := self.functions[symbol](*args):
            raise self.error(symbol, status)

    def _integer(self, symbol: str, *args: int) -> int:
        out = c_int()
        self.call(symbol, out, *args)
        return out.value

    def device_count(self) -> int:
        return self._integer("cuDeviceGetCount")

    def device(self, ordinal: int) -> int:
        return self._integer("cuDeviceGet", ordinal)

    def attribute(self, device: int, attribute: int) -> int:
        return self._integer("cuDeviceGetAttribute", attribute, device)

    def name(self, device: int) -> str:
        name = create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def uuid(self, device: int) -> bytes:
        """Return a device's UUID, which is the same in every process. Each MIG instance has its own."""
        uuid = create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", uuid, device)
        return uuid.raw

    def total_memory(self, device: int) -> int:
        total = c_size_t()
        self.call("cuDeviceTotalMem_v2", total, device)
        return total.value
