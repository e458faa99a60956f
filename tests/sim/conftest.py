"""A thin handle on a simulator, for tests that call its Library functions directly."""

import ctypes
import functools
import re
from ctypes import c_int, c_uint64, c_void_p

import numpy as np
import pytest

from cudrv._compile import inputs
from cudrv._driver.abi import CU_STREAM_NON_BLOCKING, PROTOTYPES, LaunchAttribute, LaunchConfig, handle_reference
from cudrv._sim import Simulator

BASICS = r"""
#include <cooperative_groups.h>
__device__ int counter = 5;
extern "C" {
__global__ void add(int* x, int amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }
__global__ void count(int* out) { *out = ++counter; }
__global__ void follow(int** table) { **table = 1; }
__global__ void poke(int* x, long long index) { __syncthreads(); x[index] = 1; }
__global__ void wide(float4* x) { *x = make_float4(1, 2, 3, 4); }
__global__ void bump(int* x) { atomicAdd(x, 1); }
__global__ void trap() { __trap(); }
__global__ void check(int value) { assert(value > 0); }
__global__ void wait_for(volatile int* flag) { flag[1] = 1; while (!flag[0]) {} flag[1] = 2; }
__global__ void nap(int milliseconds) { while (milliseconds--) __nanosleep(1000000); }
__global__ void stage(int* out, int index) {
    extern __shared__ int dynamic[];
    if (threadIdx.x == 0) dynamic[index] = 7;
    __syncthreads();
    *out = dynamic[index];
}
__global__ void mismatched() { if (threadIdx.x) __syncthreads(); else __syncwarp(); }
__global__ void meet() { cooperative_groups::this_grid().sync(); }
}
"""
BASIC_NAMES = re.findall(r"__global__ void (\w+)", BASICS)


def build(source, names, **settings):
    request = inputs.from_source(source, names, **settings).request
    return Simulator().target((9, 0), 13000).build(request)


@functools.cache
def basics():
    return build(BASICS, BASIC_NAMES)


class Raw:
    """A started simulator with device 0 current. The driver's functions are attributes."""

    build = staticmethod(build)
    basics = staticmethod(basics)

    def __init__(self, **settings):
        self.sim = Simulator(**settings)
        vars(self).update({symbol: self.sim.function(symbol) for symbol in PROTOTYPES})
        assert self.cuInit(0) == 0
        self.context = self.make("cuDevicePrimaryCtxRetain", 0)
        assert self.cuCtxPushCurrent_v2(self.context) == 0
        self.module = self.binary = None

    def make(self, symbol, *arguments, kind=c_void_p):
        out = kind()
        assert getattr(self, symbol)(out, *arguments) == 0
        return out.value

    def stream(self, flags=CU_STREAM_NON_BLOCKING):
        return self.make("cuStreamCreate", flags)

    def recorded(self, stream):
        event = self.make("cuEventCreate", 0)
        assert self.cuEventRecord(event, stream) == 0
        return event

    def ints(self, count=1, value=0):
        """Device memory's address, and a view of it."""
        pointer = self.make("cuMemAlloc_v2", 4 * count, kind=c_uint64)
        view = self.view(pointer, count)
        view[:] = value
        return pointer, view

    def view(self, address, count):
        return np.ctypeslib.as_array((c_int * count).from_address(address))

    def load(self, binary=None):
        self.binary = binary or basics()
        self.module = self.make("cuModuleLoadData", self.binary.image)
        return self.module

    def kernel(self, name):
        module = self.module or self.load()
        return self.make("cuModuleGetFunction", module, self.binary.kernels[name].symbol.encode())

    def launch(self, name, *arguments, stream=0, grid=1, block=1, shared=0, attributes=()):
        """Integers go as 64 bits, whose low half also serves a narrower parameter."""
        function = self.kernel(name) if isinstance(name, str) else name
        values = [c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        extras = (LaunchAttribute * len(attributes))(*((key, 0, words) for key, words in attributes))
        config = LaunchConfig(grid, 1, 1, block, 1, 1, shared, stream, extras, len(extras))
        return self.cuLaunchKernelEx(ctypes.byref(config), handle_reference(function), ctypes.byref(pointers), None)


@pytest.fixture
def make_raw():
    return Raw


@pytest.fixture
def raw():
    return Raw()
