"""Modules are built once, loaded on demand, and unloaded after their last holder and their last launch."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from shared_kernels import counting

import cudrv

pytestmark = pytest.mark.usefixtures("state")

SOURCE = "__global__ void tick(int* out) { *out += 1; } __global__ void tock(int* out) { *out += 10; }"


def test_defining_and_compiling_for_an_architecture_start_no_device(python):
    pytest.importorskip("cuda.bindings.nvrtc")
    finished = python(
        f"""
        import cudrv
        kernel = cudrv.kernel({SOURCE!r}, "tick")
        print(*kernel.compile("sm_80").signature)
        try:
            kernel[1, 1](None)
        except cudrv.NoDeviceError as error:
            print("CUDRV_DEVICE=sim" in str(error))
        """,
        CUDRV_DEVICE="",
        CUDA_VISIBLE_DEVICES="",
    )
    assert (finished.stdout, finished.stderr) == ("int* out\nTrue\n", "")


def test_one_source_is_built_once_however_many_threads_ask(state, tmp_path):
    def work(_):
        with state:
            cudrv.kernel(f"{SOURCE} // {tmp_path}", "tick")[1, 1](out)

    cudrv.kernel(SOURCE, "tick").compile()
    out = cudrv.zeros(1, np.int32)
    with counting() as change, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (out.item(), change.compiles) == (8, 1)


def test_a_broken_kernel_raises_at_each_launch_and_harms_no_other():
    broken, out = cudrv.kernel("__global__ void tick(int* out) { oops; }", "tick"), np.zeros(1, np.int32)
    cudrv.kernel(SOURCE, "tick")[1, 1](out)
    for _ in range(2):
        with pytest.raises(cudrv.CompileError, match="oops"):
            broken[1, 1](out)
    assert out[0] == 1


@pytest.mark.sim
def test_a_module_is_unloaded_after_its_last_holder_and_its_last_launch(simulator):
    m, out = cudrv.module(SOURCE, ["tick", "tock"]), cudrv.zeros(1, np.int32)
    assert simulator.resources()["modules"] == 0
    m["tick"][1, 1](out)
    launch = m["tock"][1, 1]
    del m
    cudrv.reclaim()
    launch(out)
    launch(out)
    assert simulator.resources()["modules"] == 1
    del launch
    cudrv.stats()
    assert out.item() == 21
    cudrv.stats()
    assert simulator.resources()["modules"] == 0


@pytest.mark.parametrize(("launched", "count"), [(False, 10_000), (True, 300)])
def test_redefining_a_kernel_stays_flat(state, launched, count):
    def redefine(times):
        gc.disable()  # a module must go as soon as it is dropped
        try:
            for _ in range(times):
                kernel = cudrv.kernel(SOURCE, "tick")
                if launched:
                    kernel.over(1, block=1)(out)
            entries = len(state.kernel_table)
        finally:
            gc.enable()
        gc.collect()
        return entries, len(gc.get_objects())

    _shares_the_build, out = cudrv.kernel(SOURCE, "tick").compile(), np.zeros(1, np.int32)
    entries, objects = redefine(20)
    with counting() as change:
        later_entries, later_objects = redefine(count)
    assert later_entries == entries
    assert later_objects - objects < 200
    assert (change.compiles, out[0]) == (0, launched * (count + 20))
