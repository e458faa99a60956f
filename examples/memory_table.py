"""The memory table alone, managing device memory for a program that is written with cuda.bindings.

The program never frees: a block goes to the nursery when its NumPy array dies, and the next array reuses it.
"""

import argparse
import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver, nvrtc
from numpy.typing import NDArray

from cudrv.remote import BindingsMemory
from cudrv.table import MemoryTable

SOURCE = b"""
extern "C" __global__ void square(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}"""


def check(returned: tuple[Any, ...]) -> Any:
    """cuda.bindings returns a status, and then the result if there is one."""
    status, *results = returned
    if status.value:
        raise RuntimeError(f"CUDA failed with {status.name}.")
    return results[0] if results else None


def build(major: int, minor: int) -> bytes:
    program = check(nvrtc.nvrtcCreateProgram(SOURCE, b"square.cu", 0, [], []))
    check(nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_%d%d" % (major, minor)]))
    cubin = bytearray(check(nvrtc.nvrtcGetCUBINSize(program)))
    check(nvrtc.nvrtcGetCUBIN(program, cubin))
    check(nvrtc.nvrtcDestroyProgram(program))
    return bytes(cubin)


def start() -> Any:
    """Makes device 0 current, and returns the kernel."""
    check(driver.cuInit(0))
    device = check(driver.cuDeviceGet(0))
    check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(device))))
    attribute = driver.CUdevice_attribute
    major = check(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = check(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    module = check(driver.cuModuleLoadData(build(major, minor)))
    return check(driver.cuModuleGetFunction(module, b"square"))


def on_device(table: MemoryTable, array: NDArray[np.float32]) -> int:
    """The array's device pointer. Only the first call uploads."""
    if (ptr := table.lookup(array)) is None:
        if (ptr := table.malloc(array)) is None:
            raise MemoryError(f"The device has no room for {array.nbytes} bytes.")
        check(driver.cuMemcpyHtoD(ptr, array.ctypes.data, array.nbytes))
    return ptr


def main(n: int, batches: int = 20) -> None:
    square = start()
    table = MemoryTable(BindingsMemory())
    random, blocks = np.random.default_rng(0), set()
    for _ in range(batches):
        x = random.random(n, np.float32)  # the previous batch dies here
        for _ in range(2):
            arguments = (on_device(table, x), n), (ctypes.c_void_p, ctypes.c_int)
            check(driver.cuLaunchKernel(square, -(-n // 256), 1, 1, 256, 1, 1, 0, 0, arguments, 0))
        result = np.empty_like(x)
        check(driver.cuMemcpyDtoH(result.ctypes.data, on_device(table, x), x.nbytes))
        np.testing.assert_allclose(result, x**4, rtol=1e-5, atol=1e-30)
        blocks.add(table.lookup(x))
    table.reclaim()
    print(f"Matches NumPy: {batches} arrays shared {len(blocks)} device block(s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for tests")
    main(1000 if parser.parse_args().small else 1 << 22)
