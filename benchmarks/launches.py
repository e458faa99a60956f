"""The host's time for one launch, and graphs."""

import ctypes

import numpy as np

import cudrv
from benchmarks import bare, peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, host_time, ours, same, synchronize, traced

N, GRID, LAUNCHES = 1024, 4, 500
X, Y = peers.random(N), peers.random(N)

launch = Row(
    "launch",
    "Launch, 3 device arrays and an int, host time",
    rounds=60,
    warm_up=2,
    targets=[
        Target("cudrv", ("CuPy",), 1 / 2),
        Target("cudrv, NumPy arrays in run", ("CuPy",), 1 / 1.5),
        Target("cudrv, on a Stream", ("CuPy",), 1),
        Target("cudrv, tracing to a file", ("cudrv",), 3),
        Target("cudrv", ("C loop",), 1, goal=True),
    ],
)


def _device_arrays():
    return cudrv.asarray(X), cudrv.asarray(Y), cudrv.zeros(N, np.float32)


def _blocks():
    return bare.Block(X), bare.Block(Y), bare.Block(np.zeros(N, np.float32))


def _our_loop(x, y, out):
    add = ours["add"]

    def loop():
        for _ in range(LAUNCHES):
            add[GRID, BLOCK](x, y, out, N)

    return host_time(loop, LAUNCHES)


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

            return host_time(loop, LAUNCHES)()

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
def _cupy_on_its_own():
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
    blocks = _blocks()
    x, y, out = (block.ptr for block in blocks)
    add, config, n = module.get_kernel("add"), LaunchConfig(grid=GRID, block=BLOCK), np.int32(N)
    synchronize()

    def loop():
        for _ in range(LAUNCHES):
            core_launch(stream, config, add, x, y, out, n)

    yield timed(loop, LAUNCHES, synchronize)
    same(blocks[2].get(), X + Y)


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


@launch.add("bare ctypes", "limit")
def _():
    call = bare.Call("add", GRID, *(blocks := _blocks()), ctypes.c_int(N))
    submit, (config, function, parameters) = bare.launch_function(), call.arguments

    def loop():
        for _ in range(LAUNCHES):
            submit(config, function, parameters, None)

    yield timed(loop, LAUNCHES, synchronize)
    same(blocks[2].get(), X + Y)


@launch.add("C loop", "limit")
def _c_loop():
    call = bare.Call("add", GRID, *(blocks := _blocks()), ctypes.c_int(N))
    yield timed(bare.c_loop([call] * LAUNCHES), LAUNCHES, synchronize)
    same(blocks[2].get(), X + Y)


OWN_ARRAYS = "CuPy, on its own arrays"
tensors = Row(
    "tensors",
    "Launch on 3 PyTorch tensors, host time",
    rounds=40,
    targets=[Target("cudrv", (OWN_ARRAYS,), 1 / 0.75), Target("cudrv", ("CuPy, from_dlpack in each call",), 1)],
)
tensors.add(OWN_ARRAYS, "peer", "cupy")(_cupy_on_its_own)
tensors.add("C loop", "limit")(_c_loop)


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


cupy_arrays = Row(
    "cupy", "Launch on 3 CuPy arrays, host time", rounds=40, targets=[Target("cudrv", ("CuPy",), 1 / 0.7)]
)
cupy_arrays.add("CuPy", "peer", "cupy")(_cupy_on_its_own)
cupy_arrays.add("C loop", "limit")(_c_loop)


@cupy_arrays.add("cudrv", "ours", "cupy")
def _():
    x, y, out = _cupy_arrays()
    yield _our_loop(x, y, out)
    same(out.get(), X + Y)


KERNELS, REPLAYS = 100, 20
graph = Row(
    "graph",
    "A kernel in a replayed graph of 100, until finished",
    rounds=20,
    targets=[Target("cudrv", ("CuPy, loop of launches",), 1 / 6), Target("cudrv", ("CuPy",), 1.1)],
)


def _replays(replay, wait=synchronize):
    def loop():
        for _ in range(REPLAYS):
            replay()
        wait()

    return timed(loop, KERNELS * REPLAYS)


@graph.add("cudrv", "ours")
def _():
    x, y, out = _device_arrays()
    with cudrv.capture() as captured:
        for _ in range(KERNELS):
            ours["add"][GRID, BLOCK](x, y, out, N)
    yield _replays(captured.launch, cudrv.synchronize)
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

    (device, stream, module), blocks = peers.core(), _blocks()
    add, config, pointers = module.get_kernel("add"), LaunchConfig(grid=GRID, block=BLOCK), [b.ptr for b in blocks]
    synchronize()
    builder = device.create_graph_builder().begin_building()
    for _ in range(KERNELS):
        core_launch(builder, config, add, *pointers, np.int32(N))
    captured = builder.end_building().complete()
    yield _replays(lambda: captured.launch(stream))
    same(blocks[2].get(), X + Y)


ROWS = [launch, tensors, cupy_arrays, graph]
