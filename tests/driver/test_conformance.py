"""What the runtime relies on, asked of both the simulator and the real driver."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudrv
from cudrv import _device
from cudrv._compile.inputs import from_source
from cudrv._driver import abi, libcuda
from cudrv._driver.api import Api
from cudrv._driver.driver import Driver
from cudrv._driver.graphs import Chain, Executable
from cudrv._driver.launch import Launch, ParameterBuffer
from cudrv._host import address_of, bytes_at
from cudrv._shape import Shape
from cudrv._sim import Simulator
from cudrv._streams.events import poll

SOURCE = r"""
__device__ int counter = 7;
extern "C" __global__ void add(int* data, int amount, long long delay) {
    for (long long start = clock64(); clock64() - start < delay;) {}
    data[blockIdx.x * blockDim.x + threadIdx.x] += amount;
}
extern "C" __global__ void shared(int* out) {
    __shared__ int fixed[256];
    extern __shared__ int dynamic[];
    fixed[threadIdx.x] = dynamic[threadIdx.x] = counter;
    __syncthreads();
    out[threadIdx.x] = fixed[31 - threadIdx.x] + dynamic[31 - threadIdx.x];
}
"""
DELAY = 2_000_000


class Rig:
    def __init__(self, library):
        self.api = Api(library)
        self.device = _device.describe(self.api, 0)
        self.driver = Driver(self.api, 0)
        self.stream = self.driver.create_stream()
        target = library.target(self.device.compute_capability, self.api.version)
        self.build = from_source(SOURCE, ["add", "shared"]).start(target)
        self.binary = self.build.wait()
        self.module = self.driver.load_module(self.binary.image)

    def function(self, name):
        return self.driver.function(self.module, self.binary.kernels[name].symbol)

    def launch(self, name, values, stream=None, shared=0, threads=32):
        stream = stream or self.stream
        offsets = [8 * index for index in range(len(values))]
        buffer, shape = ParameterBuffer(offsets, 8 * len(values)), Shape((1, 1, 1), (threads, 1, 1), shared)
        packed = b"".join(bytes(value).ljust(8, b"\0") for value in values)
        if isinstance(stream, Chain):
            stream.submit(Launch(name, self.function(name), buffer, shape), packed)
        else:
            self.driver.launch(Launch(name, self.function(name), buffer, shape), packed, stream)

    def add(self, ptr, amount, stream=None, delay=0, threads=32):
        self.launch("add", [ctypes.c_uint64(ptr), ctypes.c_int(amount), ctypes.c_longlong(delay)], stream, 0, threads)

    def zeros(self):
        ptr = self.driver.malloc(4096)
        self.driver.memset(ptr, 0, 1, 4096, self.stream)
        self.driver.synchronize_stream(self.stream)
        return ptr

    def read(self, ptr, count=32, dtype=np.int32, stream=None):
        out = np.empty(count, dtype)
        self.driver.download(address_of(out), ptr, out.nbytes, stream or self.stream)
        self.driver.synchronize_stream(stream or self.stream)
        return out

    def current_context(self):
        context = ctypes.c_void_p()
        self.api.call("cuCtxGetCurrent", context)
        return context.value


@pytest.fixture(scope="module", params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request):
    return Rig(Simulator() if request.param == "simulator" else libcuda.load())


def in_new_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def test_properties_are_plausible(rig):
    device = rig.device
    assert (device.warp_size, device.max_threads_per_block) == (32, 1024)
    assert device.max_grid == (2**31 - 1, 65535, 65535)
    assert device.max_shared_per_block >= device.default_shared_per_block == 48 << 10
    free, total = rig.driver.memory_info()
    assert 0 < free <= total == device.total_memory


def test_blocks_are_aligned_and_apart(rig):
    pointers = sorted(rig.driver.malloc(4096) for _ in range(8))
    assert all(ptr % 256 == 0 for ptr in pointers)
    assert min(np.diff(pointers)) >= 4096
    assert rig.driver.device_of(pointers[0] + 100) == 0
    for ptr in pointers:
        rig.driver.free(ptr)


def test_exhaustion_is_an_answer_and_not_an_error(rig):
    assert rig.driver.malloc(rig.device.total_memory * 2) is None
    assert rig.read(rig.zeros()).tolist() == [0] * 32


def test_a_failure_names_the_call_and_the_status(rig):
    with pytest.raises(cudrv.CudaError, match=r"cuMemAlloc_v2 failed with CUDA_ERROR_INVALID_VALUE") as raised:
        rig.driver.malloc(0)
    assert (raised.value.code, raised.value.sticky) == (1, False)


def test_host_memory_is_on_no_device(rig):
    assert rig.driver.device_of(address_of(np.zeros(8))) is None


@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_memset_repeats_its_value_and_stops_at_the_end(rig, width):
    ptr, pattern = rig.zeros(), b"abcd"[:width]
    rig.driver.memset(ptr + 8, int.from_bytes(pattern, "little"), width, 37, rig.stream)
    assert rig.read(ptr, 1000, np.uint8).tobytes() == (bytes(8) + pattern * 37).ljust(1000, b"\0")


def test_pinned_copies_are_ordered_on_their_stream(rig):
    driver, ptr, pinned = rig.driver, rig.zeros(), rig.driver.host_malloc(256)
    host = bytes_at(pinned, 256).view(np.int32)
    host[:32] = range(32)
    driver.upload(ptr, pinned, 128, rig.stream)
    rig.add(ptr, 5, delay=DELAY)
    driver.copy(ptr + 128, ptr, 128, rig.stream)
    driver.download(pinned + 128, ptr + 128, 128, rig.stream)
    poll(lambda: driver.stream_done(rig.stream))
    assert host[32:].tolist() == list(range(5, 37))
    driver.host_free(pinned)


def test_memory_is_registered_once(rig):
    array = np.zeros(1 << 20, np.uint8)
    assert rig.driver.host_register(address_of(array), array.nbytes)
    assert not rig.driver.host_register(address_of(array), array.nbytes)
    rig.driver.host_unregister(address_of(array))
    rig.driver.host_unregister(address_of(array))
    assert rig.driver.host_register(address_of(array), array.nbytes)
    rig.driver.host_unregister(address_of(array))


def test_an_event_orders_two_streams_and_can_be_reused_at_once(rig):
    driver, ptr = rig.driver, rig.zeros()
    other, event = driver.create_stream(), driver.create_event()
    assert driver.event_done(event)
    rig.add(ptr, 3, delay=DELAY)
    driver.record(event, rig.stream)
    driver.stream_wait(other, event)
    driver.record(event, driver.create_stream())
    assert rig.read(ptr, stream=other).tolist() == [3] * 32


def test_context_events_order_every_stream(rig):
    driver, ptr = rig.driver, rig.zeros()
    if not driver.has_context_events:
        pytest.skip("this driver is older than CUDA 12.5")
    other, event = driver.create_stream(), driver.create_event()
    rig.add(ptr, 1, stream=other, delay=DELAY)
    driver.record_context(event)
    driver.stream_wait(rig.stream, event)
    assert rig.read(ptr).tolist() == [1] * 32
    for amount, stream in enumerate([other, abi.CU_STREAM_LEGACY, None], 2):
        rig.add(ptr, 1, delay=DELAY)
        driver.record(event, rig.stream)
        driver.context_wait(event)
        assert rig.read(ptr, stream=stream or driver.create_stream()).tolist() == [amount] * 32


def test_events_time_work(rig):
    driver = rig.driver
    start, end, ptr = driver.create_event(timed=True), driver.create_event(timed=True), rig.zeros()
    driver.record(start, rig.stream)
    rig.add(ptr, 1, delay=DELAY)
    driver.record(end, rig.stream)
    poll(lambda: driver.event_done(end))
    assert driver.seconds_between(start, end) > 1e-4  # the delay, at any clock below 20 GHz


def test_arguments_are_copied_at_the_launch(rig):
    ptr, amount = rig.zeros(), ctypes.c_int(1)
    for amount.value in (1, 20, 300):
        rig.launch("add", [ctypes.c_uint64(ptr), amount, ctypes.c_longlong(DELAY // 10)])
    assert rig.read(ptr).tolist() == [321] * 32


def test_a_bad_launch_is_refused_and_not_sticky(rig):
    ptr = rig.zeros()
    with pytest.raises(cudrv.CudaError) as raised:
        rig.add(ptr, 1, threads=2048)
    assert not raised.value.sticky
    assert rig.read(ptr).tolist() == [0] * 32


def test_variables_and_shared_memory(rig):
    driver, function, ptr = rig.driver, rig.function("shared"), rig.zeros()
    address, nbytes = driver.variable(rig.module, rig.binary.variables["counter"].symbol)
    assert (nbytes, rig.read(address, 1).item()) == (4, 7)
    assert driver.function_attribute(function, abi.FunctionAttribute.SHARED_SIZE_BYTES) == 1024
    with pytest.raises(cudrv.CudaError):
        rig.launch("shared", [ctypes.c_uint64(ptr)], shared=48 << 10)
    driver.allow_dynamic_shared(function, 48 << 10)
    rig.launch("shared", [ctypes.c_uint64(ptr)], shared=48 << 10)
    assert rig.read(ptr).tolist() == [14] * 32


def test_occupancy(rig):
    threads = rig.driver.best_block_size(rig.function("add"), 0)
    assert threads % 32 == 0
    assert rig.driver.blocks_per_multiprocessor(rig.function("add"), threads, 0) >= 1


def test_a_graph_runs_only_when_launched(rig):
    driver, ptr = rig.driver, rig.zeros()

    def build(chain):
        chain.memset(ptr + 256, 7, 4, 2)
        rig.add(ptr, 2, chain)
        chain.copy(ptr + 128, ptr, 128)

    executable = Executable(driver, build)
    assert rig.read(ptr, 67).tolist() == [0] * 67
    driver.launch_graph(executable.handle, rig.stream)
    driver.launch_graph(executable.handle, rig.stream)
    executable.destroy()
    assert rig.read(ptr, 67).tolist() == [4] * 64 + [7, 7, 0]


def test_any_thread_may_call_and_is_left_without_a_context(rig):
    def work():
        ptr = rig.zeros()
        rig.add(ptr, 9)
        rig.add(ptr, 1, stream=rig.stream)
        return rig.read(ptr).tolist(), rig.current_context(), threading.get_ident()

    result, context, thread = in_new_thread(work)
    assert (result, context) == ([10] * 32, None)
    assert thread != threading.get_ident()


def test_calls_on_our_own_streams_need_no_context(rig):
    ptr, pinned, event, stream = rig.zeros(), rig.driver.host_malloc(64), rig.driver.create_event(), rig.stream
    calls = {
        "cuMemcpyHtoDAsync_v2": (ptr, pinned, 64, stream),
        "cuMemcpyDtoDAsync_v2": (ptr + 64, ptr, 64, stream),
        "cuMemcpyDtoHAsync_v2": (pinned, ptr, 64, stream),
        "cuEventRecord": (event, stream),
        "cuStreamWaitEvent": (stream, event, 0),
        "cuEventSynchronize": (event,),
        "cuStreamSynchronize": (stream,),
        "cuStreamQuery": (stream,),
        "cuMemAlloc_v2": (ctypes.c_uint64(), 64),
    }
    statuses = in_new_thread(lambda: {symbol: rig.api.functions[symbol](*args) for symbol, args in calls.items()})
    assert statuses == dict.fromkeys(calls, 0) | {"cuMemAlloc_v2": abi.Status.INVALID_CONTEXT}


def test_another_context_stays_current(rig):
    def work():
        other = ctypes.c_void_p()
        if isinstance(rig.api.library, Simulator):
            rig.api.call("cuDevicePrimaryCtxRetain", other, 1)
            rig.api.call("cuCtxPushCurrent_v2", other.value)
        else:
            assert ctypes.CDLL(libcuda.SONAME).cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
        ptr, event = rig.zeros(), rig.driver.create_event()
        rig.add(ptr, 4)
        rig.driver.record(event, rig.stream)
        poll(lambda: rig.driver.event_done(event))
        assert rig.read(ptr).tolist() == [4] * 32
        rig.add(ptr, 1, stream=abi.CU_STREAM_LEGACY)
        return rig.read(ptr, stream=abi.CU_STREAM_LEGACY).tolist(), rig.current_context() == other.value

    assert in_new_thread(work) == ([5] * 32, True)
