"""Kernels and small tools that the runtime tests share, so that few builds are needed."""

import contextlib
from unittest import mock

import numpy as np

import cudrv
from cudrv._launch.plan import Target

CHUNK = 4096
SHAPE = (2, 32)

SOURCE = r"""
#define EACH(i) for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)

__global__ void inc(float* y, long long n) { EACH(i) y[i] += 1; }
__global__ void iota(float* y, long long n) { EACH(i) y[i] = i; }
__global__ void copy(const float* x, float* y, long long n) { EACH(i) y[i] = x[i]; }
__global__ void axpy(float a, const float* x, float* y, long long n) { EACH(i) y[i] += a * x[i]; }
__global__ void add(const float* x, const float* y, float* out, long long n) { EACH(i) out[i] = x[i] + y[i]; }
__global__ void inc_both(float* x, float* y, long long n) { EACH(i) { x[i] += 1; y[i] += 10; } }
__global__ void inc4(float4* y, long long n) { EACH(i) y[i].w += 1; }
__global__ void mix4(const float4* x, const float4* y, float* out) { *out = x->x + y->x; }
__global__ void move4(const float4* x, float4* y) { *y = *x; }
__global__ void inc_rows(float** rows, long long n) { EACH(i) rows[i][0] += 1; }
__global__ void cheat(const float* x) { *const_cast<float*>(x) = -1; }
__global__ void glance(float* y, long long n) { EACH(i) if (y[i] < 0) __nanosleep(1); }

__global__ void copy_bytes(const void* x, void* y, long long n) { EACH(i) ((char*)y)[i] = ((const char*)x)[i]; }
__global__ void inc_byte(unsigned char* y, long long index) { y[index] += 1; }

__global__ void addresses(const void* x, const void* y, unsigned long long* out) {
    out[0] = (unsigned long long)x;
    out[1] = (unsigned long long)y;
}

// Slow on a GPU, so that work which fails to wait for it goes first. The simulator defers all work anyway.
__global__ void late_copy(const float* x, float* y, long long n) {
#ifndef __CUDRV_SIM__
    for (long long start = clock64(); clock64() - start < 5000000;) {}
#endif
    EACH(i) y[i] = x[i];
}
"""
NAMES = [line.split()[2].partition("(")[0] for line in SOURCE.splitlines() if line.startswith("__global__")]
kernels = cudrv.module(SOURCE, NAMES)


def inc(y, n=None, stream=None):
    kernels["inc"].configure(*SHAPE, stream=stream)(y, y.size if n is None else n)


def copy(x, y, n=None, stream=None):
    kernels["copy"].configure(*SHAPE, stream=stream)(x, y, x.size if n is None else n)


def late_copy(x, y, stream=None):
    kernels["late_copy"].configure(*SHAPE, stream=stream)(x, y, x.size)


def seen(x, n=None):
    """The elements that a kernel finds in `x`."""
    out = np.empty(x.size if n is None else n, np.float32)
    copy(x, cudrv.writeonly(out), out.size)
    return out


def addresses(x, y=None):
    out = np.empty(2, np.uint64)
    kernels["addresses"][1, 1](x, y, cudrv.writeonly(out))
    return out.tolist()


def ramp(n=16):
    return np.arange(n, dtype=np.float32)


def chunks(count, value=0):
    """An array of exactly `count` allocation chunks."""
    return np.full(count * CHUNK // 4, value, np.float32)


class Change:
    """How much each counter grew."""


@contextlib.contextmanager
def counting():
    change, before = Change(), cudrv.stats()
    yield change
    after = cudrv.stats()
    for name in after._fields:
        setattr(change, name, getattr(after, name) - getattr(before, name))


@contextlib.contextmanager
def nothing_happens():
    with counting() as change:
        yield
    assert (change.uploads, change.downloads, change.launches) == (0, 0, 0)
    assert change.live_bytes <= 0  # a collection may free earlier garbage


def is_repeated(launch):
    """Call `launch` four times. Did the last take the generated launcher?"""
    for _ in range(3):
        launch()
    with mock.patch.object(Target, "call", autospec=True, side_effect=Target.call) as general:
        launch()
    return not general.called
