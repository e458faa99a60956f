"""Cubins, fatbins and PTX, with a declaration. The files are built once, by nvcc."""

import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cudrv
from cudrv._compile import code_files, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import request_for
from cudrv._compile.program import SourceProgram
from cudrv._marshal.parameters import KernelParameter

SOURCE = """
__constant__ float bias[2];
__device__ int calls;
extern "C" __global__ void k(float* a, double by) { a[threadIdx.x] = a[threadIdx.x] * by + bias[1]; calls = 7; }
extern "C" __global__ void copy(const float* from, const float* to) { *(float*)to = *from; }
"""
K = 'extern "C" __global__ void k(float* a, double by);'
COPY = 'extern "C" __global__ void copy(const float* from, const float* to);'
pytestmark = pytest.mark.usefixtures("needs_nvrtc")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if (nvcc := toolkit.find_nvcc()) is None:
        pytest.skip("nvcc is not installed")
    folder = tmp_path_factory.mktemp("prebuilt")
    (folder / "k.cu").write_text(SOURCE)
    for step in (
        "-arch=sm_75 -ptx k.cu",
        "-arch=sm_90 -cubin k.ptx",
        "-gencode=arch=compute_75,code=[sm_90,compute_75] -fatbin -Xfatbin -compress-all k.ptx",
    ):
        subprocess.run([nvcc, *step.split()], cwd=folder, check=True)
    return folder


def built(path, declaration=K, name="k", arch="sm_90"):
    return SourceProgram(request_for(path, [name], (), (), None, (), declaration)).start(CudaTarget(arch)).wait()


@pytest.mark.parametrize("file", ["k.ptx", "k.fatbin", pytest.param("k.cubin", marks=pytest.mark.gpu)])
def test_it_runs_and_calls_are_checked(state, files, file):
    if file == "k.cubin" and state.device.compute_capability != (9, 0):
        pytest.skip("the cubin is for another GPU")
    m = cudrv.module(files / file, ["k", "copy"], declaration=f"__constant__ float bias[2]; {K} {COPY}")
    m.set("bias", np.float32([0, 1]))
    m["k"][1, 3](a := np.float32([1, 2, 3]), by=2)
    assert a.tolist() == [3, 5, 7]
    assert m.get("calls").tobytes() == np.int32(7).tobytes()
    m["copy"][1, 1](a, to := np.zeros(1, np.float32))
    assert to[0] == 3
    with pytest.raises(TypeError, match="float64"):
        m["k"][1, 3](np.zeros(3), 2)


def test_ptx_as_text_needs_no_name_and_pickles(state, files):
    k = cudrv.kernel((files / "k.ptx").read_text(), declaration=K)
    pickle.loads(pickle.dumps(k))[1, 1](a := np.float32([2]), 4)
    assert a[0] == 8


def test_a_fatbin_gives_the_best_of_its_code(files):
    assert built(files / "k.fatbin").image.startswith(code_files.ELF)
    assert b".entry k(" in built(files / "k.fatbin", arch="sm_86").image


def test_only_ptx_can_show_that_a_pointer_is_not_written(files):
    def writes(file):
        uses = built(files / file, COPY, "copy").kernels["copy"].usage.pointers
        return [(use.reads, use.writes) for use in uses]

    assert writes("k.ptx") == [(True, False), (False, True)]
    assert writes("k.cubin") == writes("k.fatbin") == [(True, True), (True, True)]


def test_a_cubin_may_write_through_pointers_in_structs_and_tables(files):
    declaration = 'struct S { const float* p; }; extern "C" __global__ void copy(S s, const float* const* table);'
    entry = built(files / "k.cubin", declaration, "copy").kernels["copy"]
    s, table = (
        KernelParameter(each, "copy", None, use=entry.usage.of(each.position), usage=entry.usage)
        for each in entry.signature
    )
    assert s.part(".p", s.element.fields[0].type, 0).writes
    assert table.part("[]", table.element).writes


@pytest.mark.parametrize("file", ["k.ptx", "k.cubin"])
@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        (K.replace("double", "float"), r"parameter 1 \(float by\) of k 4 bytes, but in .*k\.\w+ it has 8"),
        (K.replace(", double by", ""), r"has 1 parameters.* it has 2"),
        (K.replace('extern "C"', ""), r'no kernel k\(float\*, double\).*extern "C" k'),
        (f"__constant__ float bias[3]; {K}", "bias is declared with 12 bytes, but has 8"),
        (None, "declaration="),
    ],
)
def test_a_wrong_declaration_is_refused(files, file, declaration, words):
    with pytest.raises(cudrv.CompileError, match=words):
        built(files / file, declaration)


@pytest.mark.parametrize("file", ["k.cubin", "k.fatbin"])
def test_a_truncated_file_is_refused_by_name(files, file):
    data = (files / file).read_bytes()
    for size in [*range(0, len(data), 97), len(data) - 1]:
        with pytest.raises(cudrv.CompileError, match=f"^{file} is (truncated|not a cubin)"):
            code_files.read(data[:size], file, Arch(90))


def test_foreign_and_unsuitable_files_are_refused_by_name(files, tmp_path):
    text = (files / "k.ptx").read_bytes()
    for data, words in [
        (b"GIF89a\0\0", "is not a cubin"),
        (Path("/bin/true").read_bytes(), "holds code for the host"),
        (text[: text.index(b"ret;")], "is truncated"),
        (text + b".extern .func f(); .func g() { call f; }", "does not define f.*link="),
    ]:
        (tmp_path / "bad.cubin").write_bytes(data)
        with pytest.raises(cudrv.CompileError, match=rf"bad\.cubin {words}"):
            built(tmp_path / "bad.cubin")
    with pytest.raises(cudrv.CompileError, match=r"k\.cubin has only code for sm_90.*-arch=sm_80"):
        built(files / "k.cubin", arch="sm_80")
    with pytest.raises(ValueError, match=r"Pass Path\('k.cubin'\)"):
        cudrv.kernel("k.cubin", "k", declaration=K)


@pytest.mark.sim
def test_the_simulator_asks_for_ptx(state, files):
    with pytest.raises(cudrv.CompileError, match=r"k\.cubin has only code for sm_90.*simulator.*PTX"):
        cudrv.kernel(files / "k.cubin", "k", declaration=K).compile()
