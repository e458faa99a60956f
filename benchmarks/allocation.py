"""Making and dropping device memory."""

import numpy as np

import cudrv
from benchmarks import peers
from benchmarks.harness import Row, Target, timed

REPEATS, NBYTES = 1000, 4096

array = Row(
    "array",
    "Make and drop a 4 KiB device array",
    rounds=60,
    targets=[Target("cudrv", ("CuPy",), 1 / 1.2), Target("cudrv", ("PyTorch",), 1, goal=True)],
)
block = Row("block", "Take and return a raw 4 KiB block", rounds=30)


def _repeating(make, size_of, first, second=None):
    """Each call is written out, since unpacking arguments would cost a tenth of what is measured."""

    def one_argument():
        for _ in range(REPEATS):
            make(first)

    def two_arguments():
        for _ in range(REPEATS):
            make(first, second)

    yield timed(one_argument if second is None else two_arguments, REPEATS)
    assert size_of(make(first) if second is None else make(first, second)) == NBYTES


@array.add("cudrv", "ours")
def _():
    yield from _repeating(cudrv.empty, lambda made: made.nbytes, 1024, np.float32)


@array.add("CuPy", "peer", "cupy")
def _():
    import cupy

    yield from _repeating(cupy.empty, lambda made: made.nbytes, 1024, np.float32)


@array.add("PyTorch", "peer", "torch")
def _():
    import torch

    empty, device, dtype = torch.empty, torch.device("cuda"), torch.float32

    def loop():
        for _ in range(REPEATS):
            empty(1024, dtype=dtype, device=device)

    yield timed(loop, REPEATS)
    assert empty(1024, dtype=dtype, device=device).nbytes == NBYTES


@array.add("Numba", "peer", "numba")
def _():
    yield from _repeating(peers.numba()[0].device_array, lambda made: made.nbytes, 1024, np.float32)


@array.add("PyCUDA", "peer", "pycuda")
def _():
    peers.pycuda()
    from pycuda import gpuarray, tools

    allocate = tools.DeviceMemoryPool().allocate
    yield from _repeating(lambda n: gpuarray.empty(n, np.float32, allocate), lambda made: made.nbytes, 1024)


@block.add("cudrv", "ours")  # it has nothing rawer than an array
def _():
    yield from _repeating(cudrv.empty, lambda made: made.nbytes, NBYTES, np.uint8)


@block.add("CuPy", "peer", "cupy")
def _():
    import cupy

    yield from _repeating(cupy.get_default_memory_pool().malloc, lambda made: made.mem.size, NBYTES)


@block.add("PyCUDA", "peer", "pycuda")
def _():
    peers.pycuda()
    from pycuda import tools

    yield from _repeating(tools.DeviceMemoryPool().allocate, len, NBYTES)


@block.add("cuda.core", "peer", "cuda.core")
def _():
    device, stream, _ = peers.core()
    allocate = device.memory_resource.allocate

    def loop():
        for _ in range(REPEATS):
            allocate(NBYTES, stream=stream).close()

    yield timed(loop, REPEATS, stream.sync)
    assert allocate(NBYTES, stream=stream).size == NBYTES


@block.add("RMM", "peer", "rmm")
def _():
    import rmm

    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 1 << 24))

    def loop():
        for _ in range(REPEATS):
            rmm.DeviceBuffer(size=NBYTES)

    yield timed(loop, REPEATS)
    assert rmm.DeviceBuffer(size=NBYTES).size == NBYTES


ROWS = [array, block]
