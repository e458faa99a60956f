import pytest

from cudrv._cli import info
from cudrv._compile import diagnostics, nvrtc, toolkit
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import from_source
from cudrv._errors import CompileError

EMPTY = "__global__ void k() {}"


def failure(build, *args, **kwargs):
    with pytest.raises(CompileError) as caught:
        build(*args, **kwargs)
    assert "cudrv_" not in str(caught.value) + caught.value.log
    return str(caught.value)


def test_errors_show_the_users_file_line_and_text(build, compiler, tmp_path):
    folder = tmp_path / "my kérnels"
    folder.mkdir()
    (folder / "é f.h").write_text("template <class T> __device__ void f(T t) {\n    t.nope();\n}\n")
    (folder / "k.cu").write_text('#include "é f.h"\n\n__global__ void k() { f(1); y = 2; }')
    message = failure(build, folder / "k.cu", compiler=compiler)
    for part in (f"{folder}/é f.h:2: error", "t.nope();", f"{folder}/k.cu:3: error", "y = 2;"):
        assert part in message


def test_an_error_holds_nothing_that_a_terminal_would_obey(build, compiler):
    with pytest.raises(CompileError) as caught:
        build("__global__ void k() {\n\tbad; // é \x1b[31m \x07\x08\x7f\x9b\u202e\n}", compiler=compiler)
    for text in (str(caught.value), caught.value.log):
        assert "bad; // é" in text
        assert all(c.isprintable() or c in "\n\t" for c in text)


def test_an_unknown_name_lists_the_kernels(build, compiler):
    source = """
    #define MAKE(name) __global__ void name##_made() {}
    MAKE(a)
    namespace ns { __global__ void inner() {} }
    __global__ void axpy() {}
    template <class T> __global__ void hist(T) {}
    """
    message = failure(build, source, "axpy", "axpi", compiler=compiler)
    assert "no kernel named 'axpi'. Did you mean axpy?" in message
    assert "a_made, axpy, hist, ns::inner" in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("__global__ void k(int& r) {}", "Parameter 0 (r) of k is a reference"),
        ("__device__ void k(int) {}", "k is not a kernel"),
        ("__device__ int k;", "k is not a kernel"),
        ("template <class T> __global__ void k(T) {}", "every template argument"),
        ("__global__ void k(int) {} __global__ void k(float) {}", "a cast for an overload"),
        ("namespace ns { __global__ void k() {} }", "Its kernels are: ns::k"),
        ("__global__ void k(int* x) {\n *x = 1;", "<kernel>:2: error: the source ends too early"),
        (EMPTY + "\nstruct S {}", "<kernel>:2: error: the source ends too early"),
        ('#include "nowhere.h"\n' + EMPTY, "add its directory to include_dirs"),
        ("#include <cub/nowhere.cuh>\n" + EMPTY, "pip install 'cuda-bindings"),
        ("typedef char uint64_t; __global__ void k(int32_t) {}", "#include <cstdint>"),
        ("int f() { return 1; }\n" + EMPTY, "Mark it `__device__`"),
        ("#include <fcntl.h>\n" + EMPTY, 'Host headers need nvcc: pass compiler="nvcc"'),
        ("#include <cudnn_nowhere.h>\n" + EMPTY, "belongs to cuDNN"),
        ("#include <cupy/complex.cuh>\n" + EMPTY, "<cuda/std/complex>"),
        ("__global__ void k(char* c) { *c = '\n'; }", "raw string"),
        ("__global__ void k(int* x) { *x = half; }", '"half" is undefined'),
        ("__device__ void f(); __global__ void k() { f(); }", "Unresolved extern function"),
        ("", "It has no __global__ function"),
    ],
)
def test_mistakes_are_explained(build, source, expected):
    assert expected in failure(build, source, compiler="nvrtc")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--nonsense", "--nonsense"),
        ("-arch=sm_100a", "does not run on sm_90"),
        ("-arch=hopper", "not a GPU architecture"),
        ("-dlto", "no code to load"),
    ],
)
def test_bad_options(build, option, expected):
    assert expected in failure(build, EMPTY, options=[option])


def test_a_gnu_log_gets_the_snapshots_text():
    request = from_source("int a;\nint b = c;\n", ["k"]).request
    log = (
        "<kernel>: In function 'void k()':\n<kernel>:2:9: error: 'c' was not declared\n"
        "    2 | text from a file that has changed\n      |   ^\ncudrv_generated:7:1: error: knock-on\n"
    )
    assert str(diagnostics.compile_error(request, log, "g++")) == (
        "g++ could not compile <kernel>:\n<kernel>:2: error: 'c' was not declared\n    int b = c;"
    )


def test_an_arch_option_unlocks_a_devices_own_features(build, compiler):
    source = "#ifndef __CUDA_ARCH_FEAT_SM90_ALL\n#error not sm_90a\n#endif\n" + EMPTY
    assert build(source, options=["-arch=sm_90a"], compiler=compiler).image.startswith(b"\x7fELF")


def test_a_device_newer_than_the_compiler_gets_ptx(build, compiler):
    image = build(EMPTY, arch="sm_990", compiler=compiler).image
    assert b".entry _Z1kv" in image
    assert image.endswith(b"\0")


def test_a_device_older_than_the_compiler_is_refused(build):
    assert "cannot build for sm_30" in failure(build, EMPTY, arch="sm_30")


def test_a_compiler_newer_than_the_driver(build):
    major, minor = nvrtc.version()
    assert build(EMPTY, driver=1000 * major).image.startswith(b"\x7fELF")
    message = failure(build, EMPTY, driver=1000 * (major - 1) + 40)
    for part in (f"NVRTC {major}.{minor}", f"CUDA {major - 1}.4", "Update the NVIDIA driver"):
        assert part in message


@pytest.mark.parametrize("arch", ["90", "sm90", "sm_9", "sm_90x", "", None])
def test_bad_architectures(arch):
    with pytest.raises(ValueError, match="sm_90a"):
        CudaTarget(arch)


def test_a_missing_nvcc_says_how_to_get_it(build, monkeypatch):
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    assert "Install the CUDA toolkit" in failure(build, EMPTY, compiler="nvcc")
    assert "Install the CUDA toolkit" in info._nvcc()[1]


def test_a_missing_nvrtc_says_how_to_get_it(python, output):
    script = """
    from cudrv._cli import info
    from cudrv._compile import toolkit
    sys.path[:] = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "cuda"))]
    toolkit.find_nvrtc = lambda: None
    print(dict(info._nvrtc())["NVRTC"])
    """
    assert output(python(script)).startswith(f"NVRTC was not found. {toolkit.GET_NVRTC}")
