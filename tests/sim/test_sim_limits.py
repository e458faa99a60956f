"""What the simulator refuses, and what it needs installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import cudrv
from cudrv import embed
from cudrv._compile import nvrtc, pipeline, toolkit
from cudrv._sim import Texture

pytestmark = [pytest.mark.sim, pytest.mark.usefixtures("state")]

SOURCE = """// The lines of this source are in the messages.
__device__ __noinline__ void meet() {
    __cluster_barrier_arrive();
}
__global__ void fine(int* x) { *x = 1; }
__global__ void direct(int* x) { *x = tex2Dgather<int4>(1, 0, 0).x; }
__global__ void through_a_call(int* x) { meet(); }
__global__ void by_register(int* x) { asm("mov.u32 %0, %%pm0;" : "=r"(*x)); }
__global__ void by_selector(int* x) { asm("vadd.u32.u32.u32 %0, %0.b1, %0;" : "+r"(*x)); }
"""
REFUSALS = {
    "direct": r"the instruction `tld4.r.2d.v4.s32.f32` at <kernel>:6:\n    __global__ void direct",
    "through_a_call": r"`barrier.cluster.arrive\S*` at <kernel>:3:\n    __cluster_barrier",
    "by_register": r"the register %pm0, in the instruction `mov.u32` at <kernel>:8",
    "by_selector": r"a selector of bytes, in the instruction `vadd.u32.u32.u32` at <kernel>:9",
}


def test_only_the_kernels_that_reach_an_unsupported_instruction_are_refused():
    module, x = cudrv.module(SOURCE, ["fine", *REFUSALS]), np.zeros(1, np.int32)
    for name, words in REFUSALS.items():
        with pytest.raises(cudrv.CompileError, match=rf"(?s)cannot run {name}: .*{words}.*#ifdef __CUDRV_SIM__"):
            module[name][1, 1](x)
    assert x[0] == 0
    module["fine"][1, 1](x)
    assert x[0] == 1


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_refusal_names_the_header_and_its_advice_works(tmp_path, compiler):
    if compiler == "nvcc" and toolkit.find_nvcc() is None:
        pytest.skip("nvcc is not installed")
    header, source = tmp_path / "counter.h", tmp_path / "k.cu"
    line = 'asm("mov.u32 %0, %%pm0;" : "=r"(*x));'
    header.write_text(f"__device__ void count(int* x) {{\n{line}\n}}")
    source.write_text('#include "counter.h"\n__global__ void k(int* x) { count(x); }')
    with pytest.raises(cudrv.CompileError, match=r"%pm0.* at /.*/counter\.h:2:\n    asm"):
        cudrv.kernel(source, "k", compiler=compiler).compile()
    header.write_text(f"__device__ void count(int* x) {{\n#ifdef __CUDRV_SIM__\n*x = 7;\n#else\n{line}\n#endif\n}}")
    cudrv.kernel(source, "k", compiler=compiler)[1, 1](x := np.zeros(1, np.int32))
    assert x[0] == 7


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_a_child_launch_is_refused(compiler, options):
    if compiler == "nvcc" and toolkit.find_nvcc() is None:
        pytest.skip("nvcc is not installed")
    source = "__global__ void child(int* x) { x[threadIdx.x] = 1; } __global__ void k(int* x) { child<<<1, 4>>>(x); }"
    with pytest.raises(cudrv.CompileError, match="dynamic parallelism"):
        cudrv.kernel(source, "k", compiler=compiler, options=options)[1, 1](np.zeros(4, np.int32))


def test_an_embedded_module_needs_no_source_and_no_cuda_compiler(tmp_path, monkeypatch):
    embed.write(SOURCE, ["fine", "direct"], tmp_path / "k.py", arch=["sm_90"], include_source=False)
    monkeypatch.delattr(pipeline, "build")
    monkeypatch.delattr(nvrtc, "identity")
    names, x = runpy.run_path(str(tmp_path / "k.py")), np.zeros(1, np.int32)
    names["fine"][1, 1](x)
    assert x[0] == 1
    with pytest.raises(cudrv.CompileError, match=r"`tld4.*embed it with -lineinfo"):
        names["direct"][1, 1](x)


def test_a_module_of_format_1_runs_from_its_ptx(monkeypatch):
    monkeypatch.delattr(pipeline, "build")
    axpy = runpy.run_path(str(Path(__file__).parents[1] / "compile/data/format1.py"))["axpy"]
    x, y = np.arange(4, dtype=np.float32), np.ones(4, np.float32)
    axpy[1, 4](2, x, y, 4)
    assert y.tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("shape", "dtype", "settings", "words"),
    [
        ((4, 4), "f4", {}, r"shape \(4, 4\).*depth, height, width, channels"),
        ((1, 1, 4, 1), "f8", {}, "dtype cannot be float64.*float32"),
        ((1, 1, 4, 1), "f4", {"address": "repeat"}, "address cannot be repeat.*wrap"),
        ((1, 1, 4, 1), "i4", {"unit_range": True}, "8 or 16 bits"),
        ((1, 1, 4, 1), "u1", {"filter": "linear"}, "unit_range=True"),
        ((1, 1, 4, 1), "i1", {"filter": "linear", "unit_range": True}, "cannot filter int8"),
    ],
)
def test_bad_textures_are_refused(shape, dtype, settings, words):
    with pytest.raises(ValueError, match=words):
        Texture(np.zeros(shape, dtype), **settings)


def test_a_variable_that_points_to_an_undefined_one_is_refused():
    source = "extern __device__ int absent; __device__ int* p = &absent; __global__ void k(int* x) { *x = *p; }"
    with pytest.raises(cudrv.CompileError, match=r"Nothing defines absent.*link="):
        cudrv.kernel(source, "k", options=["-rdc=true"]).compile()
