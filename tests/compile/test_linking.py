"""`link=` and `-rdc=true`."""

import os
import pickle
import runpy
import subprocess

import numpy as np
import pytest

import cudrv
from cudrv import embed
from cudrv._compile import builds, code_files, toolkit
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import request_for
from cudrv._compile.program import SourceProgram

MAIN = """
__device__ int twice(int);
__global__ void k(const int* in, int* out) { out[threadIdx.x] = twice(in[threadIdx.x]); }
"""
TWICE = "__device__ int twice(int x) { return 2 * x; }"
# Two of these have private names in common, a weak function, and a string.
PRIVATE = """
#include <cstdio>
static __device__ int count = @;
static __device__ __noinline__ int next() { return count++; }
template <class T> __device__ __noinline__ T same(T x) { return x; }
inline __device__ int inlined(int x) { if (x < 0) printf("@"); return x; }
"""
PARENT = """
__global__ void child(int* x) { x[threadIdx.x] = threadIdx.x + 1; }
__global__ void k(int* x) { child<<<1, 4>>>(x); }
"""
pytestmark = pytest.mark.usefixtures("needs_nvrtc")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if (nvcc := toolkit.find_nvcc()) is None:
        pytest.skip("nvcc is not installed")
    folder = tmp_path_factory.mktemp("linked")
    (folder / "twice.cu").write_text(TWICE)
    subprocess.run([nvcc, "-arch=sm_90", "-dc", "-keep", "twice.cu"], cwd=folder, check=True)
    next(folder.glob("twice*.cubin")).rename(folder / "twice.cubin")
    subprocess.run(["ar", "rcs", "twice.a", "twice.o"], cwd=folder, check=True)
    return folder


def built(source, *link, options=(), arch="sm_90"):
    return SourceProgram(request_for(source, ["k"], options, (), None, link)).start(CudaTarget(arch)).wait()


def doubles(k):
    k[1, 3](np.int32([1, 2, 3]), out := np.zeros(3, np.int32))
    return out.tolist() == [2, 4, 6]


def test_sources_are_linked_and_outlive_their_files(state, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR (ONE + 1)")
    (tmp_path / "twice.cu").write_text('#include "factor.h"\n' + TWICE.replace("2", "FACTOR"))
    k = cudrv.kernel(MAIN, link=[tmp_path / "twice.cu"], options=["-DONE=1"])
    (tmp_path / "factor.h").unlink()
    assert doubles(k)
    assert doubles(pickle.loads(pickle.dumps(k)))


def test_variables_are_shared_and_private_names_are_not(state):
    main = (
        PRIVATE.replace("@", "10")
        + """
        extern __constant__ int bias;
        __device__ int other();
        __global__ void k(int* x) { x[0] = same(next()); x[1] = other(); x[2] = inlined(next()) + bias; }"""
    )
    other = (
        PRIVATE.replace("@", "20")
        + """
        __constant__ int bias;
        __device__ int other() { return same(inlined(next())); }"""
    )
    m = cudrv.module(main, ["k"], link=[other])
    m.set("bias", 100)
    m["k"][1, 1](x := np.zeros(3, np.int32))
    assert x.tolist() == [10, 20, 111]
    # The merged PTX goes to the driver, for the checks and for newer GPUs, so the assembler must take it.
    merged = built(main, other, options=["-lineinfo"], arch="compute_90").image.decode().rstrip("\0")
    assert built("__global__ void k(int* x);", merged).image.startswith(code_files.ELF)


def test_the_cache_covers_linked_files(tmp_path):
    def compiles(text):
        (tmp_path / "twice.h").write_text(text)
        before = builds.counters()[0]
        assert not built(MAIN, f'#include "{tmp_path}/twice.h"').kernels["k"].usage.of(0).writes
        return builds.counters()[0] - before

    assert [compiles(TWICE), compiles(TWICE), compiles(TWICE.replace("2", "3"))] == [1, 0, 1]


@pytest.mark.parametrize("finder", ["find_linker", "find_device_runtime"])
def test_the_cache_covers_the_linker_of_linked_builds_alone(monkeypatch, finder):
    def compiles():
        before = builds.counters()[0]
        built(MAIN, TWICE)
        built(TWICE + MAIN)
        return builds.counters()[0] - before

    assert [compiles(), compiles()] == [2, 0]
    upgraded, stamp = os.path.realpath(getattr(toolkit, finder)()), toolkit.stamp
    monkeypatch.setattr(toolkit, "stamp", lambda path: stamp(path) + "new" * (os.path.realpath(path) == upgraded))
    assert [compiles(), compiles()] == [1, 0]


def test_a_hit_loads_no_linker_and_the_key_names_the_one_that_ran(python, output):
    script = f"""
    from cudrv._compile import inputs, toolkit
    expected = os.path.realpath(toolkit.find_linker())
    builds.start(inputs.request_for({MAIN!r}, ["k"], (), (), None, [{TWICE!r}]), CudaTarget("sm_90")).wait()
    with open("/proc/self/maps") as maps:
        print(builds.counters(), {{line.split()[-1] == expected for line in maps if "JitLink" in line}})
    """
    assert [output(python(script)) for _ in range(2)] == ["(1, 0) {True}", "(0, 1) set()"]


def test_a_linked_module_is_embedded(state, tmp_path):
    (tmp_path / "twice.cu").write_text(TWICE)
    settings = {"arch": ["sm_80"], "link": [tmp_path / "twice.cu"]}
    embed.write(MAIN, ["k"], tmp_path / "k.py", **settings)
    assert doubles(runpy.run_path(str(tmp_path / "k.py"))["k"])
    assert embed.write(MAIN, ["k"], tmp_path / "k.py", check=True, **settings)
    (tmp_path / "twice.cu").write_text(TWICE.replace("2", "3"))
    assert not embed.write(MAIN, ["k"], tmp_path / "k.py", check=True, **settings)


@pytest.mark.parametrize("file", ["twice.o", "twice.a", "twice.cubin"])
def test_machine_code_is_linked_and_may_write_anything(files, file, tmp_path):
    assert built(MAIN, files / file).kernels["k"].usage.of(0).writes
    if file != "twice.a":
        with pytest.raises(cudrv.CompileError, match=f"defined in both <link 0> and .*{file}"):
            built(MAIN, TWICE, files / file)
    data = (files / file).read_bytes()
    (tmp_path / file).write_bytes(data[: len(data) // 2])
    with pytest.raises(cudrv.CompileError, match=f"{file} is truncated"):
        built(MAIN, tmp_path / file)


@pytest.mark.parametrize(
    "file", ["twice.ptx", *(pytest.param(f, marks=pytest.mark.gpu) for f in ("twice.o", "twice.a"))]
)
def test_compiled_files_run(state, files, file):
    if state.device.compute_capability != (9, 0):
        pytest.skip("the files are for another GPU")
    assert doubles(cudrv.kernel(MAIN, link=[files / file]))


@pytest.mark.sim
def test_the_simulator_refuses_machine_code(state, files, tmp_path):
    embed.write(MAIN, ["k"], tmp_path / "k.py", arch=["sm_90"], link=[files / "twice.o"])
    with pytest.raises(cudrv.CompileError, match=r"twice\.o is linked as machine code.*simulator"):
        runpy.run_path(str(tmp_path / "k.py"))["k"].compile()


@pytest.mark.parametrize(
    ("link", "words"),
    [
        ([], r"Nothing defines twice\(int\).*link="),
        (["__device__ int other;"], r"Nothing defines twice\(int\).*link="),
        ([TWICE, TWICE], r"twice\(int\) is defined in both <link 0> and <link 1>"),
        (["__device__ int twice(int x) { return y; }"], r"<link 0>:1: error.*\by\b"),
    ],
)
def test_errors_name_their_cause(link, words):
    with pytest.raises(cudrv.CompileError, match=words):
        built(MAIN, *link)


def test_link_takes_a_list_of_paths():
    with pytest.raises(TypeError, match=r"link=\[\.\.\.\]"):
        cudrv.kernel(MAIN, link=TWICE)
    with pytest.raises(ValueError, match=r"Pass Path\('twice.o'\)"):
        cudrv.kernel(MAIN, link=["twice.o"])


def test_a_struct_keeps_its_fields():
    binary = built(
        "struct P { int a; double b; }; __global__ void k(P p, double* x) { *x = p.b; }", options=["-rdc=true"]
    )
    assert binary.kernels["k"].signature[0].dtype.names == ("a", "b")


def test_a_launch_from_a_kernel_links_the_device_runtime():
    assert built(PARENT, options=["-rdc=true"]).kernels["k"].usage.of(0).unseen
    with pytest.raises(cudrv.CompileError, match="-rdc=true"):
        built(PARENT)


@pytest.mark.gpu
def test_a_kernel_launches_a_kernel(state):
    cudrv.kernel(PARENT, "k", options=["-rdc=true"])[1, 1](x := np.zeros(4, np.int32))
    assert x.tolist() == [1, 2, 3, 4]
