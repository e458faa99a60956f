"""One device, through its primary context.

Any thread may call. The context is pushed for a call and popped after it, so whatever another library had
made current stays current. Calls that name one of our own streams or events need no context and skip that.
After a sticky error every call raises it again, and releasing does nothing. There are no locks here.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_size_t, c_uint64, c_void_p

from cudrv._driver import abi
from cudrv._driver.abi import Status
from cudrv._driver.api import FORKED, Api
from cudrv._driver.launch import Launch
from cudrv._errors import CudaError, Error
from cudrv._locks import Arguments
from cudrv._signals import reraise_if_signalled

_WRONG_CONTEXT = (Status.INVALID_CONTEXT, Status.INVALID_HANDLE, Status.CONTEXT_IS_DESTROYED)
_NOT_READY = int(Status.NOT_READY)
_CONTEXT_GONE = (Status.DEINITIALIZED, Status.CONTEXT_IS_DESTROYED)
_KERNELS_NAMED = 32
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


class Driver:
    def __init__(self, api: Api, ordinal: int) -> None:
        self.api = api
        self._recent_kernels: dict[str, None] = {}
        self._last_kernel = ""
        # The text and code rather than the exception, whose frames would keep the user's arrays alive.
        self.fault: tuple[str, int] | None = None
        self.prints = False  # some loaded kernel calls printf
        self.allocating_kernels: set[str] = set()  # those that call malloc or new
        self._functions = api.functions
        self._push = api.functions["cuCtxPushCurrent_v2"]
        self._pop = api.functions["cuCtxPopCurrent_v2"]
        self._popped = c_void_p()
        self._device = api.device(ordinal)
        self._launch = api.functions["cuLaunchKernelEx"]
        self.has_context_events = abi.OPTIONAL.issubset(api.functions)
        context = c_void_p()
        api.call("cuDevicePrimaryCtxRetain", context, self._device)
        self.context = context.value or 0

    def close(self) -> None:
        if self.fault is None:
            self.fault = ("This State is closed.", Status.DEINITIALIZED)
            self._functions["cuDevicePrimaryCtxRelease_v2"](self._device)

    def abandon(self) -> None:
        """Never call the driver again, not even to free, as a forked child must not."""
        self.fault = (FORKED, Status.NOT_INITIALIZED)

    # Statuses

    def check_alive(self) -> None:
        """Raise if the device has failed, or this driver has been closed or abandoned."""
        if self.fault is not None:
            raise CudaError(*self.fault, sticky=self.fault[1] in abi.STICKY)

    def error(self, symbol: str, status: int) -> Error:
        """Make the exception for a status. A sticky one also ends all use of the device."""
        error = self.api.error(symbol, status)
        if status not in abi.STICKY:
            return error
        if self.fault is None:
            kernels = ", ".join(self._recent_kernels.copy()) or "none by cudrv"
            self.fault = (
                f"The GPU reported {self.api.explain(status)}. The last kernels launched, newest last: "
                f"{kernels}. CUDA cannot recover from this: the process must restart. "
                f"{self._heap_advice()}To find the faulty line, run again with CUDRV_FLAGS=check.",
                status,
            )
        return CudaError(*self.fault, sticky=True)

    def _heap_advice(self) -> str:
        """Return advice about the heap if a recent kernel allocates from it. A graph's name lists its kernels."""
        recent = [name.removeprefix("a graph of ") for name in self._recent_kernels.copy()]
        names = [name for name in self.allocating_kernels.copy() if any(f", {name}," in f", {r}," for r in recent)]
        if not names:
            return ""
        return (
            f"In {', '.join(sorted(names))} there is a malloc or a new, which gives a null pointer once the heap is "
            "full. The heap has 8 MiB unless the setting heap_size (CUDRV_HEAP_SIZE) gives it more. "
        )

    def _status_of(self, symbol: str, *args: object) -> int:
        """Make a call in the context, and return its status."""
        return self.in_context(self._functions[symbol], *args)

    def in_context(self, function: Callable[..., int], *args: object) -> int:
        """Call `function` with the context pushed, and return the status that it returns."""
        if self.fault is not None:
            self.check_alive()
        refused = 0  # so that an interrupt just after the push still pops
        try:
            refused = self._push(self.context)
            return refused or function(*args)
        finally:
            if not refused:
                self._pop(self._popped)

    def call(self, symbol: str, *args: object) -> None:
        if status := self._status_of(symbol, *args):
            raise self.error(symbol, status)

    def _queue(self, symbol: str, stream: int, *args: object) -> None:
        """Make a call on a stream. The context is pushed only for the default streams, or if the driver asks for it."""
        if stream > abi.CU_STREAM_PER_THREAD and self.fault is None:
            if status := self._functions[symbol](*args):
                self._retry_in_context(symbol, status, *args)
        else:
            self.call(symbol, *args)

    def _retry_in_context(self, symbol: str, status: int, *args: object) -> None:
        """Repeat a call that failed for want of the context, or raise if it failed for another reason."""
        if status not in _WRONG_CONTEXT:
            raise self.error(symbol, status)
        self.call(symbol, *args)

    def _attempt(self, symbol: str, *args: object) -> bool:
        """Make a call whose refusal has a fallback, and return whether it succeeded. A sticky error still raises."""
        status = self._status_of(symbol, *args)
        if status in abi.STICKY:
            raise self.error(symbol, status)
        return not status

    def _ready(self, symbol: str, handle: int) -> bool:
        """Ask whether a stream or an event has completed."""
        without_push = handle > abi.CU_STREAM_PER_THREAD and self.fault is None
        status = self._functions[symbol](handle) if without_push else Status.INVALID_CONTEXT
        if status == _NOT_READY:
            return False
        if status and status in _WRONG_CONTEXT:
            status = self._status_of(symbol, handle)
        if status and status != _NOT_READY:
            raise self.error(symbol, status)
        return not status

    def release(self, symbol: str, handle: int) -> None:
        """Destroy or free something. It does nothing if the device has failed or the context has gone."""
        if self.fault is None and (status := self._status_of(symbol, handle)):
            error = self.error(symbol, status)
            if status not in abi.STICKY and status not in _CONTEXT_GONE:
                raise error

    def create(self, symbol: str, *args: object) -> int:
        """Make a call whose first parameter receives a new handle, and return that."""
        out = c_void_p()
        self.call(symbol, out, *args)
        return out.value or 0

    def _integer(self, symbol: str, *args: object) -> int:
        out = c_int()
        self.call(symbol, out, *args)
        return out.value

    # Memory

    def malloc(self, nbytes: int) -> int | None:
        """Allocate device memory, or return None if there is too little."""
        ptr = c_uint64()
        try:
            status = self._status_of("cuMemAlloc_v2", ptr, nbytes)
        except BaseException:
            if ptr.value:  # interrupted just after the driver answered
                self.free(ptr.value)
            raise
        if status and status != Status.OUT_OF_MEMORY:
            raise self.error("cuMemAlloc_v2", status)
        return None if status else ptr.value

    def free(self, ptr: int) -> None:
        self.release("cuMemFree_v2", ptr)

    def memory_info(self) -> tuple[int, int]:
        """Return the free and the total bytes."""
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", free, total)
        return free.value, total.value

    def heap_size(self) -> int:
        self.call("cuCtxGetLimit", size := c_size_t(), abi.CU_LIMIT_MALLOC_HEAP_SIZE)
        return size.value

    def set_heap_size(self, nbytes: int) -> None:
        self.call("cuCtxSetLimit", abi.CU_LIMIT_MALLOC_HEAP_SIZE, nbytes)

    def host_malloc(self, nbytes: int) -> int | None:
        """Allocate page-locked host memory, or return None if the driver refuses."""
        address = c_void_p()
        self._attempt("cuMemHostAlloc", address, nbytes, abi.CU_MEMHOSTALLOC_PORTABLE)
        return address.value

    def host_free(self, address: int) -> None:
        self.release("cuMemFreeHost", address)

    def host_register(self, address: int, nbytes: int) -> bool:
        return self._attempt("cuMemHostRegister_v2", address, nbytes, abi.CU_MEMHOSTREGISTER_PORTABLE)

    def host_unregister(self, address: int) -> None:
        """Undo `host_register`. It is harmless where the memory is not registered."""
        if self.fault is None:
            self._attempt("cuMemHostUnregister", address)

    def _pointer_attribute(self, ptr: int, attribute: int) -> int | None:
        value = c_uint64()
        return value.value if self._attempt("cuPointerGetAttribute", value, attribute, ptr) else None

    def device_of(self, ptr: int) -> int | None:
        """The ordinal of the device that `ptr` is on, or None if the driver does not know the address."""
        return self._pointer_attribute(ptr, abi.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)

    def allocation_at(self, ptr: int) -> tuple[int, int] | None:
        """The start and size of the allocation that `ptr` is in, whoever made it."""
        start = self._pointer_attribute(ptr, abi.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        return (start, self._pointer_attribute(ptr, abi.CU_POINTER_ATTRIBUTE_RANGE_SIZE) or 0) if start else None

    def in_other_context(self, ptr: int) -> bool:
        """Does `ptr` belong to another context? Memory from a pool, or from the virtual memory calls, is in none."""
        return self._pointer_attribute(ptr, abi.CU_POINTER_ATTRIBUTE_CONTEXT) not in (None, 0, self.context)

    def upload(self, ptr: int, address: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyHtoDAsync_v2", stream, ptr, address, nbytes, stream)

    def download(self, address: int, ptr: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyDtoHAsync_v2", stream, address, ptr, nbytes, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        self._queue("cuMemcpyDtoDAsync_v2", stream, destination, source, nbytes, stream)

    def copy_on_host(self, destination: int, source: int, nbytes: int, stream: int) -> bool:
        """Have the driver copy host memory after the stream's work, which the call may wait for.

        Return False if it refuses, as it does for memory that is partly page-locked.
        """
        try:
            self._queue("cuMemcpyAsync", stream, destination, source, nbytes, stream)
        except Error as error:
            reraise_if_signalled(error)
            self.check_alive()
            return False
        return True

    def memset(self, ptr: int, value: int, width: int, count: int, stream: int) -> None:
        self.call(_MEMSETS[width], ptr, value, count, stream)

    # Streams and events

    def create_stream(self) -> int:
        return self.create("cuStreamCreate", abi.CU_STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        self.release("cuStreamDestroy_v2", stream)

    def stream_done(self, stream: int) -> bool:
        return self._ready("cuStreamQuery", stream)

    def synchronize_stream(self, stream: int) -> None:
        """Wait for a stream. Ctrl-C cannot end this, so it is only for waits that are known to be short."""
        self._queue("cuStreamSynchronize", stream, stream)

    def flush_printf(self, idle_stream: int) -> None:
        """Print what kernels have printed. Polling does not empty the device's buffer, but a synchronisation does."""
        self.synchronize_stream(idle_stream)
        ctypes.CDLL(None).fflush(None)

    def stream_capturing(self, stream: int) -> bool:
        self._queue("cuStreamIsCapturing", stream, stream, status := c_int())
        return bool(status.value)

    def stream_wait(self, stream: int, event: int) -> None:
        self._queue("cuStreamWaitEvent", stream, stream, event, 0)

    def create_event(self, timed: bool = False) -> int:
        return self.create("cuEventCreate", abi.CU_EVENT_DEFAULT if timed else abi.CU_EVENT_DISABLE_TIMING)

    def destroy_event(self, event: int) -> None:
        self.release("cuEventDestroy_v2", event)

    def record(self, event: int, stream: int) -> None:
        self._queue("cuEventRecord", stream, event, stream)

    def event_done(self, event: int) -> bool:
        return self._ready("cuEventQuery", event)

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self.call("cuEventElapsedTime", milliseconds, start, end)
        return milliseconds.value / 1000

    def seconds_if_done(self, start: int, end: int) -> float | None:
        """`seconds_between`, inside `despite_captures`. None if either event has yet to complete."""
        if not (status := self._functions["cuEventElapsedTime"](milliseconds := c_float(), start, end)):
            return milliseconds.value / 1000
        if status != _NOT_READY:
            raise self.error("cuEventElapsedTime", status)
        return None

    def despite_captures(self, action: Callable[[*Arguments], object], *args: *Arguments) -> None:
        """Run `action` in the context, with this thread's capture mode relaxed.

        It may then ask about events, which would otherwise spoil a stream capture that another library has open in any
        thread.
        """
        symbol, mode = "cuThreadExchangeStreamCaptureMode", c_int(abi.CU_STREAM_CAPTURE_MODE_RELAXED)
        exchange = self._functions[symbol]

        def relaxed() -> int:
            try:
                if not (status := exchange(mode)):
                    action(*args)
                return status
            finally:
                if mode.value != abi.CU_STREAM_CAPTURE_MODE_RELAXED:
                    exchange(mode)

        if status := self.in_context(relaxed):
            raise self.error(symbol, status)

    def synchronize_context(self) -> None:
        self.call("cuCtxSynchronize")

    def record_context(self, event: int) -> None:
        self.call("cuCtxRecordEvent", self.context, event)

    def context_wait(self, event: int) -> None:
        self.call("cuCtxWaitEvent", self.context, event)

    # Modules and launches

    def load_module(self, image: bytes) -> int:
        return self.create("cuModuleLoadData", image)

    def unload_module(self, module: int) -> None:
        self.release("cuModuleUnload", module)

    def function(self, module: int, symbol: str) -> int:
        return self.create("cuModuleGetFunction", module, symbol.encode())

    def variable(self, module: int, symbol: str) -> tuple[int, int]:
        """Return the address and size of a module's variable."""
        ptr, nbytes = c_uint64(), c_size_t()
        self.call("cuModuleGetGlobal_v2", ptr, nbytes, module, symbol.encode())
        return ptr.value, nbytes.value

    def function_attribute(self, function: int, attribute: int) -> int:
        return self._integer("cuFuncGetAttribute", attribute, function)

    def allow_dynamic_shared(self, function: int, nbytes: int) -> None:
        self.call("cuFuncSetAttribute", function, abi.FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def best_block_size(self, function: int, shared: int) -> int:
        grid, block = c_int(), c_int()
        self.call("cuOccupancyMaxPotentialBlockSize", grid, block, function, None, shared, 0)
        return block.value

    def blocks_per_multiprocessor(self, function: int, threads: int, shared: int) -> int:
        return self._integer("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)

    def note_kernel(self, name: str) -> None:
        """Remember that a kernel was launched, for the message of a sticky error."""
        if self._last_kernel is not name:
            recent, self._last_kernel = self._recent_kernels, name
            recent[name] = recent.pop(name, None)
            if len(recent) > _KERNELS_NAMED:
                del recent[next(iter(recent))]

    def launch(self, launch: Launch, packed: bytes, stream: int) -> None:
        """Launch a kernel. Even a default stream is tried with no push, since a kernel refuses any other context."""
        if self._last_kernel is not launch.name:
            self.note_kernel(launch.name)
        if launch.stream != stream:
            launch.config.hStream = launch.stream = stream
        launch.memory[:] = packed
        if status := self._launch(launch.config_reference, launch.function_reference, launch.pointers_reference, None):
            arguments = launch.config_reference, launch.function_reference, launch.pointers_reference, None
            self._retry_in_context("cuLaunchKernelEx", status, *arguments)

    def send_first(self, pending: list[tuple[Launch, bytes]], stream: int) -> None:
        """Launch the first of `pending`, and take it out."""
        launch, packed = pending[0]
        self.note_kernel(launch.name)
        launch.config.hStream = launch.stream = stream
        launch.memory[:] = packed
        arguments = launch.config_reference, launch.function_reference, launch.pointers_reference, None
        self._send("cuLaunchKernelEx", pending, 1, arguments)

    def send_graph(self, executable: int, pending: list[tuple[Launch, bytes]], stream: int) -> None:
        """Launch the graph that holds all of `pending`, and empty that list."""
        self._send("cuGraphLaunch", pending, len(pending), (executable, stream))

    def _send(self, symbol: str, pending: list[tuple[Launch, bytes]], count: int, args: tuple[object, ...]) -> None:
        """Make the call that launches the first `count` of `pending`, and take them out if it succeeds."""
        function, taken = self._functions[symbol], pending[:count]

        def attempt() -> int:
            del pending[:count]  # Python looks for signals after a call, so none can come between this and the next
            if status := function(*args):
                pending[:0] = taken
            return status

        self.check_alive()
        if (status := attempt()) in _WRONG_CONTEXT:
            status = self.in_context(attempt)
        if status:
            raise self.error(symbol, status)

    def launch_graph(self, executable: int, stream: int) -> None:
        self._queue("cuGraphLaunch", stream, executable, stream)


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
