"""One device, through its primary context.

Any thread may call. The context is pushed for a call and popped after it, so whatever another library had
made current stays current. Calls that name one of our own streams or events need no context and skip that.
After a sticky error every call raises it again, and releasing does nothing. There are no locks here.
"""

import ctypes
from collections import deque
from ctypes import c_float, c_int, c_size_t, c_uint64, c_void_p

from cudrv._driver import abi
from cudrv._driver.abi import Status
from cudrv._driver.api import FORKED, Api
from cudrv._errors import CudaError, Error

_WRONG_CONTEXT = (Status.INVALID_CONTEXT, Status.INVALID_HANDLE, Status.CONTEXT_IS_DESTROYED)
_NOT_READY = int(Status.NOT_READY)
_CONTEXT_GONE = (Status.DEINITIALIZED, Status.CONTEXT_IS_DESTROYED)
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


class Driver:
    def __init__(self, api: Api, ordinal: int) -> None:
        self.api = api
        self._recent_kernels: deque[str] = deque(maxlen=5)
        self.last_kernel = ""
        # The text and code rather than the exception, whose frames would keep the user's arrays alive.
        self.fault: tuple[str, int] | None = None
        self.prints = False  # some loaded kernel calls printf
        self._functions = api.functions
        self._push = api.functions["cuCtxPushCurrent_v2"]
        self._pop = api.functions["cuCtxPopCurrent_v2"]
        self._popped = c_void_p()
        self._device = api.device(ordinal)
        self.launch_unbound = api.functions["cuLaunchKernelEx"]
        self.has_context_events = abi.OPTIONAL.issubset(api.functions)
        context = c_void_p()
        api.call("cuDevicePrimaryCtxRetain", context, self._device)
        self.context = context.value or 0

    def close(self) -> None:
        if self.fault is None:
            self.fault = ("This State is closed.", Status.DEINITIALIZED)
            self._functions["cuDevicePrimaryCtxRelease_v2"](self._device)

    def abandon(self) -> None:
        """In a forked child: never call the driver again, not even to free."""
        self.fault = (FORKED, Status.NOT_INITIALIZED)

    # Statuses

    def check_alive(self) -> None:
        if self.fault is not None:
            raise CudaError(*self.fault, sticky=self.fault[1] in abi.STICKY)

    def _error(self, symbol: str, status: int) -> Error:
        error = self.api.error(symbol, status)
        if status not in abi.STICKY:
            return error
        if self.fault is None:
            kernels = ", ".join(self._recent_kernels.copy()) or "none by cudrv"
            self.fault = (
                f"The GPU reported {self.api.explain(status)}. The last kernels launched, newest last: "
                f"{kernels}. CUDA cannot recover from this: the process must restart. "
                "compute-sanitizer finds the faulty line.",
                status,
            )
        return CudaError(*self.fault, sticky=True)

    def _bound(self, symbol: str, *args: object) -> int:
        if self.fault is not None:
            self.check_alive()
        refused = 0  # so that an interrupt just after the push still pops
        try:
            refused = self._push(self.context)
            return refused or self._functions[symbol](*args)
        finally:
            if not refused:
                self._pop(self._popped)

    def _call(self, symbol: str, *args: object) -> None:
        if status := self._bound(symbol, *args):
            raise self._error(symbol, status)

    def _queue(self, symbol: str, stream: int, *args: object) -> None:
        """For a call on a stream. Only the default streams, and a driver that asks for it, get a context."""
        if stream > abi.CU_STREAM_PER_THREAD and self.fault is None:
            status = self._functions[symbol](*args)
            if not status:
                return
            if status not in _WRONG_CONTEXT:
                raise self._error(symbol, status)
        self._call(symbol, *args)

    def _attempt(self, symbol: str, *args: object) -> bool:
        """For calls whose refusal has a fallback."""
        status = self._bound(symbol, *args)
        if status in abi.STICKY:
            raise self._error(symbol, status)
        return not status

    def _ready(self, symbol: str, handle: int) -> bool:
        unbound = handle > abi.CU_STREAM_PER_THREAD and self.fault is None
        status = self._functions[symbol](handle) if unbound else Status.INVALID_CONTEXT
        if status == _NOT_READY:
            return False
        if status and status in _WRONG_CONTEXT:
            status = self._bound(symbol, handle)
        if status and status != _NOT_READY:
            raise self._error(symbol, status)
        return not status

    def _release(self, symbol: str, handle: int) -> None:
        if self.fault is None and (status := self._bound(symbol, handle)):
            error = self._error(symbol, status)
            if status not in abi.STICKY and status not in _CONTEXT_GONE:
                raise error

    def _handle(self, symbol: str, *args: object) -> int:
        out = c_void_p()
        self._call(symbol, out, *args)
        return out.value or 0

    def _integer(self, symbol: str, *args: object) -> int:
        out = c_int()
        self._call(symbol, out, *args)
        return out.value

    # Memory

    def malloc(self, nbytes: int) -> int | None:
        ptr = c_uint64()
        try:
            status = self._bound("cuMemAlloc_v2", ptr, nbytes)
        except BaseException:
            if ptr.value:  # interrupted just after the driver answered
                self.free(ptr.value)
            raise
        if status and status != Status.OUT_OF_MEMORY:
            raise self._error("cuMemAlloc_v2", status)
        return None if status else ptr.value

    def free(self, ptr: int) -> None:
        self._release("cuMemFree_v2", ptr)

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", free, total)
        return free.value, total.value

    def host_malloc(self, nbytes: int) -> int | None:
        address = c_void_p()
        self._attempt("cuMemHostAlloc", address, nbytes, abi.CU_MEMHOSTALLOC_PORTABLE)
        return address.value

    def host_free(self, address: int) -> None:
        self._release("cuMemFreeHost", address)

    def host_register(self, address: int, nbytes: int) -> bool:
        return self._attempt("cuMemHostRegister_v2", address, nbytes, abi.CU_MEMHOSTREGISTER_PORTABLE)

    def host_unregister(self, address: int) -> None:
        """Harmless where the memory is not registered."""
        if self.fault is None:
            self._attempt("cuMemHostUnregister", address)

    def device_of(self, ptr: int) -> int | None:
        """The ordinal of the device that `ptr` is on, or None if the driver does not know the address."""
        ordinal = c_int()
        known = self._attempt("cuPointerGetAttribute", ordinal, abi.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ptr)
        return ordinal.value if known else None

    def upload(self, ptr: int, address: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyHtoDAsync_v2", stream, ptr, address, nbytes, stream)

    def download(self, address: int, ptr: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyDtoHAsync_v2", stream, address, ptr, nbytes, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyDtoDAsync_v2", stream, destination, source, nbytes, stream)

    def copy_on_host(self, destination: int, source: int, nbytes: int, stream: int) -> bool:
        """After the stream's work, which it may wait for. False if refused, as memory that is partly locked is."""
        try:
            self._queue("cuMemcpyAsync", stream, destination, source, nbytes, stream)
        except Error:
            self.check_alive()
            return False
        return True

    def fill(self, ptr: int, pattern: bytes, nbytes: int, stream: int) -> None:
        """Repeat `pattern` over `nbytes`, a multiple of its length."""
        for width, symbol in _MEMSETS.items():
            if ptr % width == 0 and pattern == pattern[:width] * (len(pattern) // width):
                self._call(symbol, ptr, int.from_bytes(pattern[:width], "little"), nbytes // width, stream)
                return
        # No memset is wide enough: write one element in pieces, then keep doubling it.
        width = 4 if ptr % 4 == len(pattern) % 4 == 0 else 1
        for offset in range(0, len(pattern), width):
            self.fill(ptr + offset, pattern[offset : offset + width], width, stream)
        filled = len(pattern)
        while filled < nbytes:
            self.copy(ptr + filled, ptr, min(filled, nbytes - filled), stream)
            filled *= 2

    # Streams and events

    def create_stream(self) -> int:
        return self._handle("cuStreamCreate", abi.CU_STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        self._release("cuStreamDestroy_v2", stream)

    def stream_done(self, stream: int) -> bool:
        return self._ready("cuStreamQuery", stream)

    def synchronize_stream(self, stream: int) -> None:
        """Blocks Ctrl-C, so only for waits that are known to be short."""
        self._queue("cuStreamSynchronize", stream, stream)

    def flush_printf(self, idle_stream: int) -> None:
        """Polling does not empty the device's printf buffer; a synchronisation does."""
        self.synchronize_stream(idle_stream)
        ctypes.CDLL(None).fflush(None)

    def stream_capturing(self, stream: int) -> bool:
        status = c_int()
        self._call("cuStreamIsCapturing", stream, status)
        return bool(status.value)

    def stream_wait(self, stream: int, event: int) -> None:
        self._queue("cuStreamWaitEvent", stream, stream, event, 0)

    def create_event(self, timed: bool = False) -> int:
        return self._handle("cuEventCreate", abi.CU_EVENT_DEFAULT if timed else abi.CU_EVENT_DISABLE_TIMING)

    def destroy_event(self, event: int) -> None:
        self._release("cuEventDestroy_v2", event)

    def record(self, event: int, stream: int) -> None:
        self._queue("cuEventRecord", stream, event, stream)

    def event_done(self, event: int) -> bool:
        return self._ready("cuEventQuery", event)

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self._call("cuEventElapsedTime", milliseconds, start, end)
        return milliseconds.value / 1000

    def synchronize_context(self) -> None:
        self._call("cuCtxSynchronize")

    def record_context(self, event: int) -> None:
        self._call("cuCtxRecordEvent", self.context, event)

    def context_wait(self, event: int) -> None:
        self._call("cuCtxWaitEvent", self.context, event)

    # Modules and launches

    def load_module(self, image: bytes) -> int:
        return self._handle("cuModuleLoadData", image)

    def unload_module(self, module: int) -> None:
        self._release("cuModuleUnload", module)

    def function(self, module: int, symbol: str) -> int:
        return self._handle("cuModuleGetFunction", module, symbol.encode())

    def variable(self, module: int, symbol: str) -> tuple[int, int]:
        """Its address and size."""
        ptr, nbytes = c_uint64(), c_size_t()
        self._call("cuModuleGetGlobal_v2", ptr, nbytes, module, symbol.encode())
        return ptr.value, nbytes.value

    def function_attribute(self, function: int, attribute: int) -> int:
        return self._integer("cuFuncGetAttribute", attribute, function)

    def allow_dynamic_shared(self, function: int, nbytes: int) -> None:
        self._call("cuFuncSetAttribute", function, abi.FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def best_block_size(self, function: int, shared: int) -> int:
        grid, block = c_int(), c_int()
        self._call("cuOccupancyMaxPotentialBlockSize", grid, block, function, None, shared, 0)
        return block.value

    def blocks_per_multiprocessor(self, function: int, threads: int, shared: int) -> int:
        return self._integer("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)

    def note_kernel(self, name: str) -> None:
        """For the message of a sticky error."""
        if self.last_kernel is not name:
            self._recent_kernels.append(name)
            self.last_kernel = name

    def launch(self, name: str, config: object, function: object, parameters: object, stream: int) -> None:
        self.note_kernel(name)
        self._queue("cuLaunchKernelEx", stream, config, function, parameters, None)

    def check_unbound_launch(self, status: int) -> None:
        """Raise for a failed `launch_unbound`, unless a context or more free memory could cure it."""
        if status not in _WRONG_CONTEXT and status != Status.OUT_OF_MEMORY:
            raise self._error("cuLaunchKernelEx", status)

    # Graphs

    def begin_capture(self, stream: int) -> None:
        self._call("cuStreamBeginCapture_v2", stream, abi.CU_STREAM_CAPTURE_MODE_RELAXED)

    def end_capture(self, stream: int) -> int | None:
        """The captured graph; None if the capture had failed or never began."""
        graph = c_void_p()
        self._attempt("cuStreamEndCapture", stream, graph)
        return graph.value

    def instantiate(self, graph: int) -> int:
        return self._handle("cuGraphInstantiateWithFlags", graph, 0)

    def destroy_graph(self, graph: int) -> None:
        self._release("cuGraphDestroy", graph)

    def launch_graph(self, executable: int, stream: int) -> None:
        self._call("cuGraphLaunch", executable, stream)

    def destroy_executable(self, executable: int) -> None:
        self._release("cuGraphExecDestroy", executable)


class DriverMemory:
    """The `RemoteMemory` of a Driver."""

    chunk_size = 4096

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def malloc(self, nbytes: int) -> int | None:
        return self._driver.malloc(nbytes)

    def free(self, ptr: int) -> None:
        self._driver.free(ptr)

    def available_memory(self) -> int:
        return self._driver.memory_info()[0]

    def total_memory(self) -> int:
        return self._driver.memory_info()[1]
