from ctypes import c_int, c_size_t, c_uint64

import pytest

from cudrv._compile import inputs
from cudrv._driver.abi import FunctionAttribute, Status
from cudrv._errors import CompileError
from cudrv._sim.target import HostTarget

pytestmark = pytest.mark.sim


def attribute(raw, name, which):
    return raw.make("cuFuncGetAttribute", which, raw.kernel(name), kind=c_int)


def test_signatures_variables_and_headers(raw, tmp_path):
    (tmp_path / "table.h").write_text("namespace ns { __constant__ int table[2][3] = {{FIRST}}; }")
    source = """
    #include "table.h"
    __device__ __align__(16) int total;
    namespace ns {
    template <class Value> __global__ void k(const float4* unused, Value* out, T scale) {
        __shared__ alignas(sizeof(int)) Value staged[100];
        staged[threadIdx.x] = table[0][0] * scale + table[1][2];
        __syncthreads();
        total = *out = staged[scale - 2];
    }
    }
    __global__ void other(int*) {}
    __global__ void other(float*) {}
    """
    names = ["ns::k<int>", "(void(*)(float*))other"]
    binary = raw.build(
        source, names, options=["-D FIRST=10", "-DT=int", "-Drun", "--use_fast_math"], include_dirs=[tmp_path]
    )
    signatures = [[str(parameter) for parameter in binary.kernels[name].signature] for name in names]
    assert signatures == [["const float4* unused", "int* out", "int scale"], ["float*"]]
    variables = {name: (found.shape, found.constant) for name, found in binary.variables.items()}
    assert variables == {"ns::table": ((2, 3), True), "total": ((), False)}
    assert (binary.stateful, binary.prints) == (True, False)

    address, size = c_uint64(), c_size_t()
    raw.cuModuleGetGlobal_v2(address, size, raw.load(binary), binary.variables["ns::table"].symbol.encode())
    assert size.value == 24
    raw.cuMemsetD32Async(address.value + 20, 3, 1, 0)
    pointer, view = raw.ints()
    raw.launch(names[0], 0, pointer, 2)
    assert (raw.cuCtxSynchronize(), view[0]) == (0, 23)
    assert [attribute(raw, name, FunctionAttribute.SHARED_SIZE_BYTES) for name in names] == [400, 0]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__global__ void k() {\n  missing = 1;\n}", r"<kernel>:2: error.*missing"),
        ("__global__ void kk() {}", r"no kernel named 'k'.*kk"),
    ],
)
def test_the_users_mistakes_are_theirs(raw, source, words):
    with pytest.raises(CompileError, match=words) as caught:
        raw.build(source, ["k"])
    assert "cudrv_" not in str(caught.value)


def test_ndebug_turns_asserts_off(raw):
    raw.load(raw.build("__global__ void k(int x) { assert(x); }", ["k"], options=["-DNDEBUG"]))
    assert (raw.launch("k", 0), raw.cuCtxSynchronize()) == (0, 0)


def test_int64_t_mixes_with_long_long_as_under_nvrtc(raw):
    source = """
    #include <cstdint>
    __global__ void k(int* x, int64_t a, uint64_t b) { x[0] = min(a, 5LL), x[1] = max(5ULL, b); }
    """
    raw.load(raw.build(source, ["k"]))
    pointer, view = raw.ints(2)
    raw.launch("k", pointer, -7, 7)
    assert (raw.cuCtxSynchronize(), view.tolist()) == (0, [-7, 7])


def test_launch_bounds_and_cluster_dims_come_from_the_code(raw):
    source = "__global__ void __launch_bounds__(96) a() {} __global__ void __cluster_dims__(2, 1, 1) b() {}"
    raw.load(raw.build(source, ["a", "b"]))
    assert attribute(raw, "a", FunctionAttribute.MAX_THREADS_PER_BLOCK) == 96
    assert [raw.launch("a", block=block) for block in (96, 97)] == [0, Status.INVALID_VALUE]
    assert [raw.launch("b", grid=grid) for grid in (4, 3)] == [0, Status.INVALID_CLUSTER_SIZE]


def test_identity_follows_the_compilers(monkeypatch, tmp_path):
    request = inputs.from_source("__global__ void k() {}", ["k"]).request
    identities = {HostTarget().identity(request)}
    other = tmp_path / "c++"
    other.touch(mode=0o755)
    monkeypatch.setenv("CXX", str(other))
    identities.add(HostTarget().identity(request))
    assert len(identities) == 2


@pytest.mark.parametrize("variable", ["CXX", "PATH"])
def test_a_missing_compiler_names_the_fix(raw, monkeypatch, tmp_path, variable):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(CompileError, match=r"needs a C\+\+ compiler.*install g\+\+"):
        raw.build("__global__ void k() {}", ["k"])


def test_a_cache_hit_imports_no_reader_and_no_translator(python):
    script = """
    import sys, cudrv
    cudrv.kernel("__global__ void seen_only_here() {}", "seen_only_here")[1, 1]()
    print([name in sys.modules for name in ("cudrv._compile.ptx", "cudrv._compile.symbols", "cudrv._sim.translate")])
    """
    outputs = [python(script, CUDRV_DEVICE="sim", CUDRV_CACHE_DIR="cache").stdout for _ in range(2)]
    assert outputs == [f"{[True] * 3}\n", f"{[False] * 3}\n"]
