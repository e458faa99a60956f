"""What views, dicts, keywords and templates cost, in a launch and in a build."""

import os

import numpy as np

import cudrv
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, host_time, random, same, synchronize

SIDE, LAUNCHES = 32, 500
N, GRID = SIDE * SIDE, SIDE * SIDE // BLOCK
X = random(N).reshape(SIDE, SIDE)

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
BODY = f"{{ {INDEX} if (i < n) out[i] = 2 * x[i]; }}"
POINTERS = f'extern "C" __global__ void twice(const float* x, float* out, int n) {BODY}'
TEMPLATE = f"template <class T> __global__ void twice(const T* x, T* out, int n) {BODY}"
VIEWS = f"""#include <cudrv.h>
__global__ void twice(cudrv::view<const float, 2> x, cudrv::view<float, 2> out) {{
    {INDEX} int row = i / {SIDE}, column = i % {SIDE};
    if (out.contains(row, column)) out(row, column) = 2 * x(row, column);
}}"""
STRUCT = f"""struct Job {{ const float* x; float* out; int n; }};
__global__ void twice(Job job) {{ {INDEX} if (i < job.n) job.out[i] = 2 * job.x[i]; }}"""

launch = Row(
    "arguments",
    "Launch with each kind of argument, host time",
    rounds=60,
    warm_up=2,
    targets=[
        Target("cudrv, two views", ("CuPy, bare pointers",), 1),
        Target("cudrv, a dict for a struct", ("CuPy, bare pointers",), 1),
        Target("cudrv, a deduced template", ("cudrv, bare pointers",), 1, slack=100e-9),
        Target("cudrv, keywords", ("cudrv, bare pointers",), 1, slack=100e-9),
    ],
)


def _ours(name, source, loop, window=lambda array: array):
    @launch.add(f"cudrv, {name}", "ours")
    def _():
        k, x, out = cudrv.kernel(source), cudrv.asarray(X), cudrv.zeros_like(X)
        arrays = window(x), window(out)
        yield host_time(lambda: loop(k, *arrays), LAUNCHES)
        same(out, 2 * X)


def _positional(k, x, out):
    for _ in range(LAUNCHES):
        k[GRID, BLOCK](x, out, N)


def _keywords(k, x, out):
    for _ in range(LAUNCHES):
        k[GRID, BLOCK](x=x, out=out, n=N)


def _views(k, x, out):
    for _ in range(LAUNCHES):
        k[GRID, BLOCK](x, out)


def _dict(k, x, out):
    for _ in range(LAUNCHES):
        k[GRID, BLOCK]({"x": x, "out": out, "n": N})


_ours("bare pointers", POINTERS, _positional)
_ours("two views", VIEWS, _views, lambda array: array.T)
_ours("a dict for a struct", STRUCT, _dict)
_ours("a deduced template", TEMPLATE, _positional)
_ours("keywords", POINTERS, _keywords)


@launch.add("CuPy, bare pointers", "peer", "cupy")
def _():
    import cupy

    k, x, out, n = cupy.RawKernel(POINTERS, "twice"), cupy.asarray(X), cupy.zeros(X.shape, X.dtype), np.int32(N)

    def loop():
        for _ in range(LAUNCHES):
            k((GRID,), (BLOCK,), (x, out, n))

    yield timed(loop, LAUNCHES, synchronize)
    same(out.get(), 2 * X)


build = Row(
    "argument-builds",
    "Build of a small kernel, with an empty cache",
    rounds=10,
    targets=[Target("cudrv, including cudrv.h", ("cudrv, bare pointers",), 1.1)],
)


def _builds(name, source):
    @build.add(f"cudrv, {name}", "ours")
    def _():
        yield timed(lambda: cudrv.kernel(f"// {os.urandom(8).hex()}\n{source}", "twice").compile())


_builds("bare pointers", POINTERS)
_builds("including cudrv.h", f"#include <cudrv.h>\n{POINTERS}")
_builds("two views", VIEWS)
_builds("a struct", STRUCT)

WIDE = 4096
copy = Row("strided-copy", "Copy of every other column of a 4096 x 4096 float array", 20, nbytes=WIDE * WIDE * 2)


def _copies(module, fetch):
    whole = random(WIDE * WIDE).reshape(WIDE, WIDE)
    source = module.asarray(whole)[:, ::2]
    target = module.zeros_like(source)

    def work():
        for _ in range(10):
            target[...] = source
        synchronize()

    yield timed(work, 10)
    same(fetch(target), whole[:, ::2])


@copy.add("cudrv", "ours")
def _():
    yield from _copies(cudrv, np.asarray)


@copy.add("CuPy", "peer", "cupy")
def _():
    import cupy

    yield from _copies(cupy, cupy.asnumpy)


ROWS = [launch, build, copy]
