"""NumPy in and out: out = 2 x + y, into an array that exists."""

import ctypes
import functools

import numpy as np

import cudrv
from benchmarks import bare, peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, blocks, ours, same, traced
from cudrv._host import bytes_at


def _cudrv(x, y, out):
    axpy, grid = ours["axpy"], blocks(x.size)
    return lambda: axpy[grid, BLOCK](2.0, x, y, cudrv.writeonly(out), x.size)


def _cupy(x, y, out):
    import cupy

    axpy, grid, a, n = peers.cupy_kernel("axpy"), (blocks(x.size),), np.float32(2), np.int32(x.size)

    def call():
        result = cupy.empty(x.size, np.float32)
        axpy(grid, (BLOCK,), (a, cupy.asarray(x), cupy.asarray(y), result, n))
        result.get(out=out)

    return call


def _torch(x, y, out):
    from torch import add, from_numpy

    return lambda: from_numpy(out).copy_(add(from_numpy(y).cuda(), from_numpy(x).cuda(), alpha=2))


def _numba(x, y, out):
    cuda, kernels = peers.numba()

    def call():
        result = cuda.device_array_like(out)
        kernels["axpy"][blocks(x.size), BLOCK](np.float32(2), cuda.to_device(x), cuda.to_device(y), result, x.size)
        result.copy_to_host(out)

    return call


def _pycuda(x, y, out):
    from pycuda.tools import DeviceMemoryPool

    driver, module = peers.pycuda()
    axpy, pool, grid = module.get_function("axpy").prepare("fPPPi"), DeviceMemoryPool(), (blocks(x.size), 1)

    def call():
        on_x, on_y, result = pool.allocate(x.nbytes), pool.allocate(x.nbytes), pool.allocate(x.nbytes)
        driver.memcpy_htod(on_x, x)
        driver.memcpy_htod(on_y, y)
        axpy.prepared_call(grid, (BLOCK, 1, 1), 2.0, on_x, on_y, result, x.size)
        driver.memcpy_dtoh(out, result)

    return call


def _core(x, y, out):
    from cuda.core import Buffer, LaunchConfig, launch

    device, stream, module = peers.core()
    axpy, config = module.get_kernel("axpy"), LaunchConfig(grid=blocks(x.size), block=BLOCK)
    allocate, a, n = device.memory_resource.allocate, np.float32(2), np.int32(x.size)

    def call():
        on_x, on_y, result = (allocate(x.nbytes, stream=stream) for _ in range(3))
        on_x.copy_from(Buffer.from_handle(x.ctypes.data, x.nbytes), stream=stream)
        on_y.copy_from(Buffer.from_handle(y.ctypes.data, y.nbytes), stream=stream)
        launch(stream, config, axpy, a, on_x, on_y, result, n)
        result.copy_to(Buffer.from_handle(out.ctypes.data, out.nbytes), stream=stream)
        stream.sync()

    return call


def _row(key, size, n, calls, rounds, targets):
    row = Row(key, f"NumPy in and out, axpy on 3 x {size}", rounds, targets)
    inputs = functools.cache(lambda: (peers.random(n), peers.random(n)))

    def session(make_call):
        (x, y), out = inputs(), np.full(n, np.nan, np.float32)
        call = make_call(x, y, out)

        def loop():
            for _ in range(calls):
                call()

        yield timed(loop, calls)
        same(out, 2 * x + y)
        inputs.cache_clear()

    row.add("cudrv", "ours")(functools.partial(session, _cudrv))
    for name, make_call in {"CuPy": _cupy, "PyTorch": _torch, "Numba": _numba, "PyCUDA": _pycuda}.items():
        row.add(name, "peer", make_call.__name__[1:])(functools.partial(session, make_call))
    row.add("cuda.core", "peer", "cuda.core")(functools.partial(session, _core))
    if calls > 1:
        row.add("cudrv, tracing to a file", "ours")(lambda: traced(session(_cudrv)))
        row.add("bare ctypes", "limit")(functools.partial(session, _bare))
    return row


def _bare(x, y, out):
    """One copy each way through pinned memory, with no checks and nothing to look up."""
    functions, stream = peers.driver().api.functions, bare.stream()
    upload, download = functions["cuMemcpyHtoDAsync_v2"], functions["cuMemcpyDtoHAsync_v2"]
    block, staged, nbytes = bare.Block(np.tile(x, 3)), peers.driver().host_malloc(3 * x.nbytes), x.nbytes
    ptr, (to_x, to_y, result) = block.ptr, bytes_at(staged, 3 * nbytes).view(np.float32).reshape(3, -1)
    values = [ctypes.c_float(2), *(ctypes.c_uint64(ptr + i * nbytes) for i in range(3)), ctypes.c_int(x.size)]
    launch, kernel = bare.launch_function(), bare.Call("axpy", blocks(x.size), *values)

    def call():
        to_x[...], to_y[...] = x, y
        upload(ptr, staged, 2 * nbytes, stream)
        launch(*kernel.arguments, None)
        download(staged + 2 * nbytes, ptr + 2 * nbytes, nbytes, stream)
        functions["cuStreamSynchronize"](stream)
        out[...] = result

    return call


_SMALL_TARGETS = [
    Target("cudrv", None, 1 / 1.5),
    Target("cudrv, tracing to a file", ("cudrv",), 3),
    Target("cudrv", None, 1 / 2, goal=True),
]
ROWS = [
    _row("small", "4 KiB", 1024, 100, 40, _SMALL_TARGETS),
    _row("large", "256 MiB", 1 << 26, 1, 7, [Target("cudrv", ("CuPy",), 0.4), Target("cudrv", None, 0.2, goal=True)]),
]
