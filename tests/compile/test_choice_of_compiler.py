"""With no compiler named, a source builds if either compiler can build it."""

import runpy

import numpy as np
import pytest

import cudrv
from cudrv import embed
from cudrv._compile import builds, nvcc, nvrtc, toolkit

PROGRAM = """
__global__ void k(int* x) { *x = 7; }
int main() { int* x; cudaMalloc(&x, 4); k<<<1, 1>>>(x); }
"""


@pytest.fixture
def runs(monkeypatch):
    """The names of the compilers that have run on this file's sources, in order. Others' builds may still be going."""
    seen = []

    def watch(compiler):
        translate = compiler.translate

        def watched(request, *rest):
            if "k(int* x) { *x = " in request.source:
                seen.append(compiler.NAME)
            return translate(request, *rest)

        monkeypatch.setattr(compiler, "translate", watched)

    watch(nvrtc)
    watch(nvcc)
    return seen


def test_a_whole_program_runs(state, needs_nvrtc, needs_nvcc):
    cudrv.kernel(PROGRAM)[1, 1](x := np.zeros(1, np.int32))
    assert x[0] == 7


def test_the_cache_remembers_nvcc_until_it_changes(build, needs_nvcc, runs, monkeypatch):
    first = build(PROGRAM)
    assert (first.compiler, runs) == ("nvcc", ["NVRTC", "nvcc"])
    monkeypatch.setattr(builds, "_table", type(builds._table)())  # so that only the disk remembers
    assert build(PROGRAM) == first
    assert len(runs) == 2
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    monkeypatch.setattr(builds, "_table", type(builds._table)())
    with pytest.raises(cudrv.CompileError, match=r"Host code needs nvcc, which was not found\. Install the CUDA"):
        build(PROGRAM)


@pytest.mark.parametrize("body", ["*x = tpyo;", "*x = 1 *x = 2", "*x = 1", "*x = M_PI * tpyo;"])
def test_a_typo_does_not_wait_for_nvcc(build, runs, body):
    with pytest.raises(cudrv.CompileError, match="NVRTC could not compile") as caught:
        build(f"__global__ void k(int* x) {{ {body} }}")
    assert "nvcc" not in runs
    assert '"M_PI" is undefined' not in str(caught.value)


def test_a_mistake_in_a_whole_program_is_the_only_error(build, needs_nvcc):
    with pytest.raises(cudrv.CompileError, match=r'nvcc could not compile.*\n<kernel>:2: .*"tpyo"') as caught:
        build(PROGRAM.replace("7", "tpyo"))
    assert str(caught.value).count("error") == 1


def test_a_name_that_only_nvcc_declares(build, needs_nvcc):
    assert build("__global__ void k(ulong* x) { *x = RAND_MAX; }").compiler == "nvcc"


def test_a_whole_program_is_embedded(tmp_path, needs_nvrtc, needs_nvcc):
    arguments = (PROGRAM, ["k"], tmp_path / "out.py")
    embed.write(*arguments, arch=["compute_90"])
    assert embed.write(*arguments, arch=["compute_90"], check=True)
    k = runpy.run_path(str(tmp_path / "out.py"))["k"].compile("sm_90")
    assert (str(k.signature[0]), k.log, k.ptx) == ("int* x", "", "")


def test_nvcc_sees_the_headers_of_a_wheel_after_its_own(build, needs_nvcc, tmp_path, monkeypatch):
    (folder := tmp_path / "a wheel, $here").mkdir()
    (folder / "from_wheel.h").write_text("typedef short Real;")
    (folder / "cuComplex.h").write_text("#error the toolkit has this")
    monkeypatch.setattr(toolkit, "wheel_directories", lambda major=None: [str(folder)])
    binary = build("#include <from_wheel.h>\n#include <cuComplex.h>\n__global__ void k(Real) {}", compiler="nvcc")
    assert binary.kernels["k"].signature[0].ctype == "short"


@pytest.mark.parametrize(
    ("source", "ctype"),
    [
        ("__global__ void k(int32_t* x, uint n) { *x = n * M_PI + (n < INFINITY) + (n == NAN) + INT_MAX; }", "int*"),
        ("__global__ void k(short* x, cudrv::view<float, 1> a) { a(0) = *x; }", "short*"),
        ("__global__ void k(__half* h) { h[1] = h[0]; }", "__half*"),
        ("#define M_PI 3\ntypedef char uint; __global__ void k(uint* x) { *x = M_PI; }", "char*"),
        (
            "__global__ void k(float2* d, int t) { d->x = tex2DGrad<float>(t, 0, 0, *d, *d); }",
            "float2*",
        ),
    ],
)
def test_common_names_need_no_include_under_nvrtc(build, source, ctype):
    assert build(source, compiler="nvrtc").kernels["k"].signature[0].ctype == ctype
