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
        print(cudrv.state.started())
        for kernel in kernels:
            kernel[1, 1](out := np.zeros(1, np.int32))
            print(out[0])
        """,
        CUDRV_CACHE_DIR=str(tmp_path / "empty"),
    )
    assert (finished.stdout, finished.stderr) == ("None\n7\n7\n", "")


def test_an_unpickled_module_has_the_values_that_were_set_and_variables_of_its_own():
    m = cudrv.module("__device__ int total; __global__ void tally(int* out) { *out = ++total; }", ["tally"])
    m.set("total", 10)
    twin, out = round_trip(m), np.zeros(1, np.int32)
    twin["tally"][1, 1](out)
    assert (out[0], twin.get("total"), m.get("total")) == (11, 11, 10)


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


def test_pickles_of_format_1_open():
    with Path(__file__).with_name("data").joinpath("format1.pickle").open("rb") as file:
        things = pickle.load(file)
    x, numbers = np.ones(2, np.float32), np.zeros(2, np.int32)
    things["module"]["scale"][1, 2](x)
    things["module"].set("gain", 5)
    things["kernel of module"][1, 1](x)
    things["embedded kernel"][1, 2](2.0, np.ones(2, np.float32), x, 2)
    things["kernel"][1, 1](numbers)
    assert (x.tolist(), numbers.tolist()) == ([12, 4], [6, 0])
    arrays = [np.asarray(things[name]).tolist() for name in ("array", "view", "used")]
    assert arrays == [[[0, 1, 2], [3, 4, 5]], [3, 4, 5], [0, 1, 2]]
    assert (things["signature"][0].ctype, things["stats"].launches, things["device"].warp_size) == ("int*", 1, 32)


TALLY = """__constant__ int step; __device__ int total = 100;
__global__ void tally(int* out) { *out = total += step; }"""


def tally(m):
    m["tally"][1, 1](out := np.zeros(1, np.int32))
    return out[0]


@pytest.mark.sim
def test_copies_of_a_module_are_loaded_once_and_each_keeps_its_own_values(simulator):
    m, copies = cudrv.module(TALLY, ["tally"]), []
    for step in range(20):
        m.set("step", step)
        copies.append(round_trip(m))
        assert tally(round_trip(m)) == 100 + step  # this one is dropped at once
    for turn in range(1, 5):
        assert [tally(copy) for copy in copies] == [100 + turn * step for step in range(20)]
    copies[3].set("total", 0)
    assert [copy.get("total") for copy in copies[2:5]] == [108, 0, 116]
    assert (simulator.calls["cuModuleLoadData"], m.get("total")) == (2, 100)


def test_copies_of_a_module_do_not_share_a_functions_static_variable():
    m = cudrv.module("__global__ void tally(int* out) { static int calls; *out = ++calls; }", ["tally"])
    first, second = round_trip(m), round_trip(m)
    assert [tally(copy) for copy in (first, first, second, first)] == [1, 2, 1, 3]


def test_one_graph_refuses_two_copies_of_a_module():
    m, out = cudrv.module(TALLY, ["tally"]), cudrv.zeros(1, np.int32)
    launchers = [round_trip(m)["tally"][1, 1] for _ in range(2)]
    with pytest.raises(cudrv.Error, match="another unpickled copy"), cudrv.capture():
        for launcher in launchers:
            launcher(out)
