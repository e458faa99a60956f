"""Kernels, modules, arrays and errors travel between processes."""

import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import inc, ramp

import cudrv

pytestmark = pytest.mark.usefixtures("state")


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def test_a_kernel_pickles_with_its_headers_and_unpickling_starts_no_device(python, tmp_path):
    header = tmp_path / "value.h"
    header.write_text("#define VALUE 7")
    source = '#include "value.h"\n__global__ void put(int* out) { *out = VALUE; }'
    kernel = cudrv.kernel(source, "put", include_dirs=[tmp_path])
    unused = pickle.dumps(kernel)
    kernel[1, 1](np.zeros(1, np.int32))
    (tmp_path / "kernels").write_bytes(unused + pickle.dumps(kernel))
    header.unlink()
    finished = python(
        """
        import pickle, numpy as np, cudrv
        with open("kernels", "rb") as file:
            kernels = pickle.load(file), pickle.load(file)
        print(cudrv.state._started())
        for kernel in kernels:
            kernel[1, 1](out := np.zeros(1, np.int32))
            print(out[0])
        """,
        CUDRV_CACHE_DIR=str(tmp_path / "empty"),
    )
    assert (finished.stdout, finished.stderr) == ("None\n7\n7\n", "")


def test_an_unpickled_module_shares_fresh_variables_among_its_kernels():
    m = cudrv.module("__device__ int total; __global__ void tally(int* out) { *out = ++total; }", ["tally"])
    m.set("total", 10)
    twin, out = round_trip(m), np.zeros(1, np.int32)
    twin["tally"][1, 1](out)
    assert (out[0], twin.get("total"), m.get("total")) == (1, 1, 10)


def test_an_embedded_kernel_pickles_before_and_after_use():
    axpy = runpy.run_path(Path(__file__).parents[1] / "compile" / "data" / "format1.py")["axpy"]
    y = np.zeros(16, np.float32)
    for _ in range(2):
        round_trip(axpy).over(16)(1, ramp(), y, 16)
        axpy.over(16)(1, ramp(), y, 16)
    assert_array_equal(y, 4 * ramp())


@pytest.mark.parametrize("duplicate", [round_trip, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("place", [cudrv.asarray, cudrv.use])
def test_a_device_array_pickles_by_its_current_value(place, duplicate):
    d = place(ramp().reshape(4, 4))
    inc(d)
    twin = duplicate(d[1:])
    inc(d)
    assert isinstance(twin, cudrv.DeviceArray)
    assert_array_equal(np.asarray(twin), ramp().reshape(4, 4)[1:] + 1, strict=True)


@pytest.mark.parametrize("error", [cudrv.CudaError("a", 700, True), cudrv.CompileError("a", "log")], ids=repr)
def test_an_error_keeps_its_details(error):
    twin = round_trip(error)
    assert (type(twin), str(twin), vars(twin)) == (type(error), "a", vars(error))
