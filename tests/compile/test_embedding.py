import argparse
import pickle
import runpy
import shutil
from pathlib import Path

import pytest

from cudrv import _config, embed
from cudrv._cli import embed as command
from cudrv._compile import embedded, nvrtc
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.model import Binary
from cudrv._errors import CompileError

DATA = Path(__file__).parent / "data"
KERNELS = ["axpy", "hist_i32=hist<int>"]


@pytest.fixture
def load(monkeypatch):
    """Runs a generated module, and gives its program and the C++ name behind each attribute."""

    def load(path):
        programs = []

        def capture(version, data):
            programs.append(embedded.load(version, data))
            return {name: name for name in programs[0].names}

        monkeypatch.setattr(embed, "_load", capture)
        names = runpy.run_path(str(path))
        return programs[0], {name: names[name] for name in names["__all__"] if name != "module"}

    return load


@pytest.fixture
def project(tmp_path, needs_nvrtc):
    return Path(shutil.copytree(DATA, tmp_path / "project"))


def image(program, arch, driver=None):
    return program.start(CudaTarget(arch, driver)).wait().image


def without_ptx(program):
    """The simulator builds such a program from its source."""
    return program._replace(code={arch: code for arch, code in program.code.items() if arch.startswith("sm_")})


def test_format_1_loads_for_good(load, echo, cache_dir):
    program, attributes = load(DATA / "format1.py")
    assert attributes == {"axpy": "axpy", "hist_i32": "hist<int>"}
    program = pickle.loads(pickle.dumps(program))
    binary = program.start(CudaTarget("sm_90", 13000)).wait()
    assert list(map(str, binary.kernels["axpy"].signature)) == [
        "float a",
        "const float* x",
        "float* y",
        "long long n",
    ]
    assert (binary.variables["bias"].shape, binary.variables["bias"].constant) == ((2,), True)
    assert not cache_dir.exists()
    assert b"#define BINS 16" in without_ptx(program).start(echo).wait().image


def test_each_device_gets_the_best_code(load):
    program, _ = load(DATA / "format1.py")
    assert image(program, "sm_86") == image(program, "sm_80") != image(program, "sm_90")
    assert image(program, "sm_90", 12000).startswith(b"\x7fELF")
    assert b".target sm_90" in image(program, "sm_120", 13000)
    with pytest.raises(CompileError, match=r"no code for sm_75, only for sm_80, sm_90, compute_90"):
        image(program, "sm_75")
    with pytest.raises(CompileError, match=r"from CUDA 12\.9.*only CUDA 12\.8.*--arch sm_120"):
        image(program, "sm_120", 12080)


def test_damage_and_later_formats_are_refused(load):
    program, _ = load(DATA / "format1.py")
    code = program.code["sm_90"]
    program.code["sm_90"] = code[:900] + code[900:950].swapcase() + code[950:]
    with pytest.raises(CompileError, match="damaged"):
        image(program, "sm_90")
    with pytest.raises(CompileError, match=r"format 2.*Upgrade"):
        embedded.load(2, {})


@pytest.fixture
def reproducible(compiler, options):
    if options and compiler == "nvrtc" and nvrtc.version() < (12, 8):
        pytest.skip("this NVRTC's debugging information depends on what it compiled before")


@pytest.mark.parametrize("options", [[], ["-G"], ["-lineinfo"]])
def test_output_is_the_same_from_any_directory(project, tmp_path, compiler, load, options, reproducible):
    with (project / "sample.cu").open("a") as file:
        file.write("namespace { __device__ int n; __global__ void local(int i) { assert(i + n++); } }\n")
    (project / "sample.h").write_text("#include <assert.h>\n" + (DATA / "sample.h").read_text())
    other = Path(shutil.copytree(project, tmp_path / "some where/else"))
    for folder in (project, other):
        _config.install(_config.changed({"cache_dir": folder / "cache"}))
        settings = {"arch": ["sm_90"], "compiler": compiler, "options": options}
        embed.write(folder / "sample.cu", ["local"], folder / "k.py", **settings)
    assert (project / "k.py").read_bytes() == (other / "k.py").read_bytes()
    assert str(tmp_path).encode() not in image(load(project / "k.py")[0], "sm_90")


@pytest.mark.parametrize("options", [[], ["-lineinfo"]])
def test_a_computed_include_leaves_no_directory_in_the_output(tmp_path, compiler, load, options, reproducible):
    files = {
        "src/k.cu": '#include "once.h"\n#include NEAR\n#include FAR\n__global__ void k(int i) { assert(f(i) + g(i)); }',
        "src/once.h": "#pragma once\n#include <assert.h>\nstruct Once {};\n",
        "src/sub/near.h": '#include "../once.h"\n__device__ int f(int i) { assert(i > 1); return i; }',
        "lib/far.h": "__device__ int g(int i) { assert(i > 2); return FORCED; }",
        "forced.h": "#define FORCED 1\n",
    }

    def write(folder, **more):
        flags = [
            *options,
            '-DNEAR="sub/near.h"',
            "-DFAR=<far.h>",
            f"-I{folder}/lib",
            f"--pre-include={folder}/forced.h",
        ]
        settings = {"arch": ["sm_90"], "compiler": compiler, "options": flags, "include_source": False}
        return embed.write(folder / "src/k.cu", ["k"], folder / "k.py", **settings, **more)

    first = tmp_path / "first"
    for name, text in files.items():
        (first / name).parent.mkdir(parents=True, exist_ok=True)
        (first / name).write_text(text)
    write(first)
    assert str(tmp_path).encode() not in image(load(first / "k.py")[0], "sm_90")
    moved = Path(shutil.move(first, tmp_path / "some where"))
    assert write(moved, check=True)
    (moved / "lib/far.h").write_text(files["lib/far.h"].replace("2", "3"))
    assert not write(moved, check=True)


def test_the_check_sees_a_header_that_nvcc_finds_through_the_environment(tmp_path, monkeypatch, needs_nvcc):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-I{tmp_path}")
    arguments = ("#include <real.h>\n__global__ void k(Real x) {}", ["k"], tmp_path / "k.py")
    (tmp_path / "real.h").write_text("typedef float Real;")
    embed.write(*arguments, arch=["compute_90"], compiler="nvcc")
    (tmp_path / "real.h").write_text("typedef int Real;")
    assert not embed.write(*arguments, arch=["compute_90"], compiler="nvcc", check=True)


def test_format_1_stays_up_to_date():
    assert embed.write(DATA / "sample.cu", KERNELS, DATA / "format1.py", arch=["sm_80", "sm_90"], check=True)


def test_constness_is_embedded_where_older_readers_ignore_it(project, load):
    source = "__constant__ const int c[2] = {1, 2}; __constant__ int d; __global__ void k(int* o) { *o = c[*o] + d; }"
    embed.write(source, ["k"], project / "k.py", arch=["sm_90"])
    program, _ = load(project / "k.py")
    variables = program.start(CudaTarget("sm_90")).wait().variables
    assert (variables["c"].fixed, variables["d"].fixed) == (True, False)
    assert set(map(len, embedded.unpack(program.code["sm_90"])[0]["variables"].values())) == {4}


def test_the_command_and_its_check(project, monkeypatch, capsys, load, echo):
    parser = argparse.ArgumentParser()
    command.add_parser(parser.add_subparsers())
    monkeypatch.chdir(project)

    def run(*more):
        line = "embed sample.cu -k axpy -k hist_i32=hist<int> --arch sm_80,sm_90 --no-source -o k.py"
        args = parser.parse_args([*line.split(), *more])
        return args.func(args)

    assert run("--check") == 1
    assert "k.py is missing" in capsys.readouterr().err
    assert run() == 0
    program, attributes = load("k.py")
    assert (list(program.code), list(attributes)) == (["sm_80", "sm_90", "compute_90"], ["axpy", "hist_i32"])
    with pytest.raises(CompileError, match="without --no-source"):
        without_ptx(program).start(echo).wait()

    monkeypatch.delattr(nvrtc, "translate")
    assert run("--check") == 0
    for more in (["-DX"], ["--arch", "sm_75"], ["-k", "again=axpy"]):
        assert run("--check", *more) == 1
    for name, old, new in (("sample.h", "16", "32"), ("k.py", "axpy =", "b ="), ("k.py", "eN", "eM")):
        text = Path(name).read_text()
        Path(name).write_text(text.replace(old, new))
        assert run("--check") == 1
        Path(name).write_text(text)
    assert run("--check") == 0


def test_the_users_text_stays_text(project, load, echo):
    source = project / 'it\'s """ {é}.cu'
    source.write_text("// \"\"\" \\N '''\ntemplate <char C> __global__ void k() {}\n")
    assert not embed.write(source, {"q": "k<'%'>"}, project / "k.py", arch=["sm_90"])
    program, attributes = load(project / "k.py")
    assert attributes == {"q": "k<'%'>"}
    assert without_ptx(program).start(echo).wait().image == source.read_bytes()


def test_device_specific_code_goes_without_ptx(project, load):
    source = "#ifndef __CUDA_ARCH_FEAT_SM90_ALL\n#error\n#endif\n__global__ void k() {}"
    embed.write(source, ["k"], project / "k.py", arch=["sm_90a"])
    program, _ = load(project / "k.py")
    assert list(program.code) == ["sm_90a"]
    assert image(program, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernels": ["class=axpy"]}, ValueError, "cannot be a kernel's name"),
        ({"kernels": ["module=axpy"]}, ValueError, "cannot be a kernel's name"),
        ({"kernels": ["a;b=axpy"]}, ValueError, "cannot be a kernel's name"),
        ({"kernels": ["hist<int>", "hist<long>"]}, ValueError, "would be called hist"),
        ({"kernels": "axpy"}, TypeError, "must be a list"),
        ({"kernels": ["axpi"]}, CompileError, "Did you mean axpy"),
        ({"arch": []}, ValueError, "no architecture"),
        ({"arch": ["90"]}, ValueError, "not a GPU architecture"),
        ({"arch": ["sm_91"]}, CompileError, "cannot build for sm_91"),
        ({"arch": ["compute_999"]}, CompileError, "cannot build for compute_999"),
        ({"arch": ["sm_90", "compute_91"]}, CompileError, "cannot build for compute_91"),
        ({"options": ["-arch=sm_80"]}, ValueError, "--arch"),
        ({"output": "sample.h"}, ValueError, "one of the inputs"),
        ({"output": "nowhere/k.py"}, FileNotFoundError, "no directory"),
    ],
)
def test_bad_arguments_write_nothing(project, monkeypatch, arguments, error, message):
    monkeypatch.chdir(project)
    before = {path: path.read_bytes() for path in project.glob("*.*")}
    with pytest.raises(error, match=message):
        embed.write(Path("sample.cu"), **{"kernels": KERNELS, "output": "k.py", "arch": ["sm_90"], **arguments})
    assert {path: path.read_bytes() for path in project.glob("*.*")} == before


@pytest.mark.parametrize(
    ("device", "code", "chosen"),
    [
        ("sm_87", "sm_80 sm_86 compute_80", "compute_80"),
        ("sm_87", "sm_80 sm_87 compute_80", "sm_87"),
        ("sm_89", "sm_80 sm_87 compute_87", "sm_80"),
        ("sm_101", "sm_100 sm_100f compute_100", "compute_100"),
        ("sm_103", "sm_100 sm_101 compute_101", "sm_100"),
        ("sm_121", "sm_120 compute_120", "compute_120"),
    ],
)
def test_cubins_do_not_cross_between_desktop_and_integrated_gpus(device, code, chosen):
    packed = {arch: embedded.pack_binary(Binary(arch.encode(), {}, {}, False, False)) for arch in code.split()}
    program = embedded.EmbeddedProgram(("k",), (12, 9), packed, None)
    assert program.start(CudaTarget(device, 12090)).wait().image.decode() == chosen
