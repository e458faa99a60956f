"""The host's time for one launch, and graphs."""

import ctypes
import subprocess
import tempfile

import numpy as np

import cudrv
from benchmarks import peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, ours, same, synchronize, traced

N, GRID, LAUNCHES = 1024, 4, 500
X, Y = peers.random(N), peers.random(N)

launch = Row(
    "launch",
    "Launch, 3 device arrays and an int, host time",
    rounds=60,
    warm_up=2,
    targets=[
        Target("cudrv", ("CuPy",), 0.9),
        Target("cudrv, NumPy arrays in run", ("CuPy",), 1.1),
        Target("cudrv, tracing to a file", ("cudrv",), 3),
        Target("cudrv", None, 1, goal=True),
        Target("cudrv", ("bare ctypes",), 1, slack=1.5e-6, goal=True),
    ],
)


def _device_arrays():
    return cudrv.asarray(X), cudrv.asarray(Y), cudrv.zeros(N, np.float32)


def _our_loop(x, y, out):
    add = ours["add"]

    def loop():
        for _ in range(LAUNCHES):
            add[GRID, BLOCK](x, y, out, N)

    return timed(loop, LAUNCHES, synchronize)


@launch.add("cudrv", "ours")
def _on_device_arrays():
    x, y, out = _device_arrays()
    yield _our_loop(x, y, out)
    same(out, X + Y)


@launch.add("cudrv, NumPy arrays in run", "ours")
def _():
    x, y, out = X.copy(), Y.copy(), np.zeros(N, np.float32)
    with cudrv.run(x, y, out):
        yield _our_loop(x, y, out)
    same(out, X + Y)


@launch.add("cudrv, on a Stream", "ours")
def _():
    (x, y, out), add = _device_arrays(), ours["add"]

    def one_round():
        with cudrv.Stream() as stream:

            def loop():
                for _ in range(LAUNCHES):
                    add.configure(GRID, BLOCK, stream=stream)(x, y, out, N)

            seconds = timed(loop, LAUNCHES)()
        cudrv.synchronize()
        return seconds

    yield one_round
    same(out, X + Y)


@launch.add("cudrv, tracing to a file", "ours")
def _():
    yield from traced(_on_device_arrays())


def _cupy_loop(x, y, out, count):
    add, n = peers.cupy_kernel("add"), np.int32(N)

    def loop():
        for _ in range(count):
            add((GRID,), (BLOCK,), (x, y, out, n))

    return loop


def _cupy_arrays():
    import cupy

    return cupy.asarray(X), cupy.asarray(Y), cupy.zeros(N, np.float32)


def _tensors():
    import torch

    return torch.tensor(X).cuda(), torch.tensor(Y).cuda(), torch.zeros(N, device="cuda")


@launch.add("CuPy", "peer", "cupy")
def _():
    x, y, out = _cupy_arrays()
    yield timed(_cupy_loop(x, y, out, LAUNCHES), LAUNCHES, synchronize)
    same(out.get(), X + Y)


@launch.add("PyTorch", "peer", "torch")
def _():
    import torch

    x, y, out = _tensors()

    def loop():
        for _ in range(LAUNCHES):
            torch.add(x, y, out=out)

    yield timed(loop, LAUNCHES, synchronize)
    same(out.cpu(), X + Y)


@launch.add("Numba", "peer", "numba")
def _():
    cuda, kernels = peers.numba()
    add, x, y, out = kernels["add"], cuda.to_device(X), cuda.to_device(Y), cuda.device_array(N, np.float32)

    def loop():
        for _ in range(LAUNCHES // 5):
            add[GRID, BLOCK](x, y, out, N)

    yield timed(loop, LAUNCHES // 5, synchronize)
    same(out.copy_to_host(), X + Y)


@launch.add("cuda.core", "peer", "cuda.core")
def _():
    from cuda.core import LaunchConfig
    from cuda.core import launch as core_launch

    _, stream, module = peers.core()
    arrays = _device_arrays()
    x, y, out = (array.ptr for array in arrays)
    add, config, n = module.get_kernel("add"), LaunchConfig(grid=GRID, block=BLOCK), np.int32(N)
    synchronize()

    def loop():
        for _ in range(LAUNCHES):
            core_launch(stream, config, add, x, y, out, n)

    yield timed(loop, LAUNCHES, synchronize)
    same(arrays[2], X + Y)


@launch.add("PyCUDA", "peer", "pycuda")
def _():
    driver, module = peers.pycuda()
    add = module.get_function("add").prepare("PPPi")
    x, y, out = driver.to_device(X), driver.to_device(Y), driver.mem_alloc(X.nbytes)

    def loop():
        for _ in range(LAUNCHES):
            add.prepared_call((GRID, 1), (BLOCK, 1, 1), x, y, out, N)

    yield timed(loop, LAUNCHES, synchronize)
    same(driver.from_device_like(out, X), X + Y)


def _raw_launch():
    """The driver's function with its arguments prebuilt, and what keeps them alive."""
    arrays = _device_arrays()
    values = [*(ctypes.c_uint64(array.ptr) for array in arrays), ctypes.c_int(N)]
    return *peers.bare_launch("add", GRID, values), (arrays, values)


@launch.add("bare ctypes", "limit")
def _():
    submit, (config, function, parameters), (arrays, _values) = _raw_launch()

    def loop():
        for _ in range(LAUNCHES):
            submit(config, function, parameters, None)

    yield timed(loop, LAUNCHES, synchronize)
    same(arrays[2], X + Y)


_C_LOOP = """
void loop(int (*launch)(void*, void*, void*, void*), void* config, void* function, void* parameters, int count) {
    while (count--) launch(config, function, parameters, 0);
}
"""


@launch.add("C loop", "limit")
def _():
    submit, arguments, (arrays, _values) = _raw_launch()
    with tempfile.TemporaryDirectory() as directory:
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{directory}/loop.so"]
        subprocess.run(command, input=_C_LOOP, text=True, check=True)
        loop = ctypes.CDLL(f"{directory}/loop.so").loop
    yield timed(lambda: loop(submit, *arguments, LAUNCHES), LAUNCHES, synchronize)
    same(arrays[2], X + Y)


tensors = Row(
    "tensors",
    "Launch on 3 PyTorch tensors, host time",
    rounds=20,
    targets=[Target("cudrv", ("CuPy, from_dlpack in each call",), 1)],
)


@tensors.add("cudrv", "ours", "torch")
def _():
    x, y, out = _tensors()
    yield _our_loop(x, y, out)
    same(out.cpu(), X + Y)


@tensors.add("CuPy, from_dlpack in each call", "peer", "cupy")
def _():
    from cupy import from_dlpack

    (x, y, out), add, n = _tensors(), peers.cupy_kernel("add"), np.int32(N)

    def loop():
        for _ in range(LAUNCHES):
            add((GRID,), (BLOCK,), (from_dlpack(x), from_dlpack(y), from_dlpack(out), n))

    yield timed(loop, LAUNCHES, synchronize)
    same(out.cpu(), X + Y)


@tensors.add("CuPy, from_dlpack once", "peer", "cupy")
def _():
    from cupy import from_dlpack

    x, y, out = _tensors()
    yield timed(_cupy_loop(*map(from_dlpack, (x, y, out)), LAUNCHES), LAUNCHES, synchronize)
    same(out.cpu(), X + Y)


KERNELS, REPLAYS = 100, 20
graph = Row(
    "graph",
    "A kernel in a replayed graph of 100, until finished",
    rounds=20,
    targets=[Target("cudrv", ("CuPy, loop of launches",), 1 / 6), Target("cudrv", ("CuPy",), 1.1)],
)


def _replays(replay):
    def loop():
        for _ in range(REPLAYS):
            replay()
        synchronize()

    return timed(loop, KERNELS * REPLAYS)


@graph.add("cudrv", "ours")
def _():
    x, y, out = _device_arrays()
    with cudrv.capture() as captured:
        for _ in range(KERNELS):
            ours["add"][GRID, BLOCK](x, y, out, N)
    yield _replays(captured.launch)
    same(out, X + Y)


@graph.add("CuPy", "peer", "cupy")
def _():
    import cupy

    x, y, out = _cupy_arrays()
    peers.cupy_kernel("add").compile()
    synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        _cupy_loop(x, y, out, KERNELS)()
        captured = stream.end_capture()
    yield _replays(lambda: captured.launch(stream))
    same(out.get(), X + Y)


@graph.add("CuPy, loop of launches", "peer", "cupy")
def _():
    x, y, out = _cupy_arrays()
    yield _replays(_cupy_loop(x, y, out, KERNELS))
    same(out.get(), X + Y)


@graph.add("PyTorch", "peer", "torch")
def _():
    import torch

    x, y, out = _tensors()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        for _ in range(KERNELS):
            torch.add(x, y, out=out)
    yield _replays(captured.replay)
    same(out.cpu(), X + Y)


@graph.add("cuda.core", "peer", "cuda.core")
def _():
    from cuda.core import LaunchConfig
    from cuda.core import launch as core_launch

    (device, stream, module), arrays = peers.core(), _device_arrays()
    add, config, pointers = module.get_kernel("add"), LaunchConfig(grid=GRID, block=BLOCK), [a.ptr for a in arrays]
    synchronize()
    builder = device.create_graph_builder().begin_building()
    for _ in range(KERNELS):
        core_launch(builder, config, add, *pointers, np.int32(N))
    captured = builder.end_building().complete()
    yield _replays(lambda: captured.launch(stream))
    same(arrays[2], X + Y)


ROWS = [launch, tensors, graph]
