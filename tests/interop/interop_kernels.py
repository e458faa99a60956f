import contextlib
import ctypes

import numpy as np

import cudrv
from cudrv._host import address_of

SOURCE = r"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define EACH for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
// The delay makes a missing dependency show.
__global__ void add(const float* x, float* y, long long n, long long delay) {
    for (long long start = clock64(); clock64() - start < delay;) {}
    EACH y[i] += x[i];
}
__global__ void twice_half(__half* x, long long n) { EACH x[i] = __float2half(2 * __half2float(x[i])); }
__global__ void twice_bfloat(__nv_bfloat16* x, long long n) {
    EACH x[i] = __float2bfloat16(2 * __bfloat162float(x[i]));
}
__global__ void conjugate(float2* x, long long n) { EACH x[i].y = -x[i].y; }
__global__ void negate(bool* x, long long n) { EACH x[i] = !x[i]; }
"""
kernels = cudrv.module(SOURCE, ["add", "twice_half", "twice_bfloat", "conjugate", "negate"])
SLOW = 40_000_000


def add(x, y, delay=0, stream=None):
    kernels["add"].configure(1, 32, stream=stream)(x, y, len(y), delay)


def apply(name, x):
    kernels[name][1, 32](x, len(x))


class Other:
    """An array of another library, which works on a stream of its own and never waits unless it reads."""

    def __init__(self, ptr=None, count=8):
        self.driver = cudrv.state.get_state()._runtime.memory.driver
        self.stream = self.driver.create_stream()
        self.ptr, self.count = ptr or self.driver.malloc(4096), count

    def fill(self, value):
        self.driver.memset(self.ptr, int(np.float32(value).view(np.uint32)), 4, self.count, self.stream)
        return self

    def read(self):
        out = np.empty(self.count, np.float32)
        self.driver.download(address_of(out), self.ptr, out.nbytes, self.stream)
        self.driver.synchronize_stream(self.stream)
        return out.tolist()

    @contextlib.contextmanager
    def capturing(self):
        """Gives a function that replays what was captured on its stream."""
        driver, executable = self.driver, []
        driver.call("cuStreamBeginCapture_v2", self.stream, 0)
        yield lambda: driver.launch_graph(executable[0], self.stream)
        driver.call("cuStreamEndCapture", self.stream, graph := ctypes.c_void_p())
        executable.append(driver.create("cuGraphInstantiateWithFlags", graph.value, 0))

    def __cuda_stream__(self):
        return 0, self.stream


def stall_cupy(cupy):
    source = 'extern "C" __global__ void stall(long long t) { for (long long s = clock64(); clock64() - s < t;) {} }'
    cupy.RawKernel(source, "stall")((1,), (1,), (np.int64(SLOW),))
