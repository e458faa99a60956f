"""Starting each peer on the primary context, and giving it a kernel as its own manual does."""

import atexit
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import cudrv
from benchmarks.harness import Round, timed

SOURCE = r"""
#define INDEX (blockIdx.x * (long long)blockDim.x + threadIdx.x)
extern "C" __global__ void add(const float* x, const float* y, float* out, int n) {
    if (INDEX < n) out[INDEX] = x[INDEX] + y[INDEX];
}
extern "C" __global__ void add_if_given(const float* x, const float* y, float* out, int n) {
    if (INDEX < n) out[INDEX] = x[INDEX] + (y ? y[INDEX] : 0);
}
struct Size { int n, step; };
extern "C" __global__ void add_sized(const float* x, const float* y, float* out, Size size) {
    if (INDEX < size.n) out[INDEX * size.step] = x[INDEX] + y[INDEX];
}
extern "C" __global__ void shift(const unsigned* x, unsigned* values, unsigned k) { values[INDEX] += x[INDEX] + k; }
extern "C" __global__ void scale(const unsigned* x, unsigned* values, unsigned k) {
    values[INDEX] *= (x[INDEX] + k) | 1;
}
extern "C" __global__ void axpy(float a, const float* x, const float* y, float* out, int n) {
    if (INDEX < n) out[INDEX] = a * x[INDEX] + y[INDEX];
}
extern "C" __global__ void increment(float* x, int n) {
    if (INDEX < n) x[INDEX] += 1;
}
extern "C" __global__ void diffuse(const float* u, float* next, int n) {
    int row = INDEX / n, column = INDEX % n, i = INDEX;
    if (row > 0 && row < n - 1 && column > 0 && column < n - 1)
        next[i] = u[i] + 0.2f * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n] - 4 * u[i]);
}
extern "C" __global__ void calibrate(const unsigned short* raw, const float* dark, const float* gain,
                                     float* out, int n) {
    if (INDEX < n) out[INDEX] = (raw[INDEX] - dark[INDEX]) * gain[INDEX];
}
"""
NAMES = ["add", "add_if_given", "add_sized", "shift", "scale", "axpy", "increment", "diffuse", "calibrate"]
BLOCK = 256
ours = cudrv.module(SOURCE, NAMES)


def blocks(n: int) -> int:
    return -(-n // BLOCK)


def random(n: int) -> np.ndarray[Any, Any]:
    """Not zeros, which hide unwritten results. A prime period keeps it quick at a gibibyte."""
    return np.resize(np.random.default_rng().random(min(n, 1_000_003), np.float32), n).copy()


def same(found: Any, expected: Any) -> None:
    if not np.array_equal(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def driver() -> Any:
    state = cudrv.state.get_state()
    return (state._runtime.memory if hasattr(state, "_runtime") else state._memory).driver  # in an older checkout


def synchronize() -> None:
    """Every library's work, since all share the primary context."""
    cudrv.synchronize()
    driver().synchronize_context()


def host_time(loop: Callable[[], None], launches: int) -> Round:
    """For one of our contenders. The clock runs until the driver has been given the last gathered launch."""
    runtime = getattr(cudrv.state.get_state(), "_runtime", None)  # a checkout without one gathers nothing

    def loop_and_send() -> None:
        loop()
        if runtime is not None:
            runtime.memory.lock.run(runtime.memory.streams.send)

    return timed(loop_and_send, launches, cudrv.synchronize)


def traced(session: Iterator[Round]) -> Iterator[Round]:
    """One of our contenders, with each round written to a trace file."""
    with tempfile.TemporaryDirectory() as directory:
        for untraced in session:

            def one_round(untraced: Round = untraced) -> float:
                with cudrv.tracing(Path(directory, "trace.jsonl")):
                    return untraced()

            yield one_round


@functools.cache
def cupy_kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE, name)


@functools.cache
def core() -> Any:
    """cuda.core's device, a stream, and the module."""
    from cuda.core import Device, Program, ProgramOptions

    device = Device()
    device.set_current()
    options = ProgramOptions(arch="sm_{}{}".format(*device.compute_capability))
    return device, device.create_stream(), Program(SOURCE, code_type="c++", options=options).compile("cubin")


@functools.cache
def pycuda() -> Any:
    """PyCUDA's driver module, and the module of kernels."""
    from pycuda import driver
    from pycuda.compiler import SourceModule

    driver.init()
    context = driver.Device(0).retain_primary_context()
    context.push()
    atexit.register(context.pop)
    return driver, SourceModule(SOURCE, no_extern_c=True)


@functools.cache
def numba() -> Any:
    """numba.cuda, and its versions of the kernels."""
    import warnings

    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 needs what NumPy 2.5 removed
        np.row_stack = np.vstack
    from numba import cuda

    warnings.filterwarnings("ignore", message=".*(Grid size|Host array used).*")

    @cuda.jit
    def add(x, y, out, n):
        i = cuda.grid(1)
        if i < n:
            out[i] = x[i] + y[i]

    @cuda.jit
    def axpy(a, x, y, out, n):
        i = cuda.grid(1)
        if i < n:
            out[i] = a * x[i] + y[i]

    @cuda.jit
    def diffuse(u, following, n):
        i = cuda.grid(1)
        if 0 < i // n < n - 1 and 0 < i % n < n - 1:
            following[i] = u[i] + np.float32(0.2) * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n] - np.float32(4) * u[i])

    @cuda.jit
    def increment(x, n):
        i = cuda.grid(1)
        if i < n:
            x[i] += np.float32(1)

    @cuda.jit
    def calibrate(raw, dark, gain, out, n):
        i = cuda.grid(1)
        if i < n:
            out[i] = (np.float32(raw[i]) - dark[i]) * gain[i]

    return cuda, {"add": add, "axpy": axpy, "diffuse": diffuse, "increment": increment, "calibrate": calibrate}
