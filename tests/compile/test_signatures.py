import json
from unittest import mock

import numpy as np
import pytest

from cudrv._compile import codec, declarations, nvrtc
from cudrv._errors import CompileError

TYPES = """
#define T 1
#define value 2
#define real float
struct Pair { int a; double b; };
struct Point { float x, y, z; };
struct Opaque;
enum Colour : short { red };
template <class F> struct Complex { F re, im; __device__ F imag() const { return im; } };
"""
# Declaration: pointer, const, kind, size, lanes.
PARAMETERS = {
    "real a": (False, False, "float", 4, 1),
    "const double* __restrict__ b": (True, True, "float", 8, 1),
    "volatile unsigned short* const c": (True, False, "uint", 2, 1),
    "bool d": (False, False, "bool", 1, 1),
    "const char* e": (True, True, "char", 1, 1),
    "signed char f": (False, False, "int", 1, 1),
    "Colour g": (False, False, "int", 2, 1),
    "Pair h": (False, False, "struct", 16, 1),
    "Point* i": (True, False, "struct", 12, 1),
    "Opaque* j": (True, False, "void", 1, 1),
    "const void* l": (True, True, "void", 1, 1),
    "const float** m": (True, False, "pointer", 8, 1),
    "float* const* n": (True, True, "pointer", 8, 1),
    "const float (*o)[3]": (True, True, "float", 12, 3),
    "long long p[]": (True, False, "int", 8, 1),
    "float4* q": (True, False, "float", 16, 4),
    "uchar3 r": (False, False, "uint", 3, 3),
    "Complex<double>* s": (True, False, "complex", 16, 1),
}
EVERYTHING = f"{TYPES}__global__ void k({', '.join(PARAMETERS)}) {{}}\n"


def check_everything(signature):
    found = [(p.pointer, p.const, p.element.kind, p.element.size, p.element.lanes) for p in signature]
    assert dict(zip(PARAMETERS, found, strict=True)) == PARAMETERS
    assert "".join(p.name for p in signature) == "abcdefghijlmnopqrs"
    assert (signature[7].element.alignment, signature[15].element.alignment) == (8, 16)


def test_types_and_kernels_of_every_form(build, compiler):
    source = f"""{EVERYTHING}
    namespace ns {{ template <class U, int N> static __global__ void __launch_bounds__(64) t(U* out) {{}} }}
    extern "C" __global__ void plain() {{}}
    __global__ void twice(int) {{}}
    __global__ void twice(float* other) {{}}
    """
    binary = build(source, "k", "ns::t<double, 2>", "plain", "(void(*)(int))twice", compiler=compiler)
    check_everything(binary.kernels["k"].signature)
    shown = [[str(p) for p in entry.signature] for entry in binary.kernels.values()]
    assert shown[1:] == [["double* out"], [], ["int"]]
    assert binary.kernels["plain"].symbol == "plain"
    assert binary.image.startswith(b"\x7fELF")
    assert all(entry.symbol.encode() + b"\0" in binary.image for entry in binary.kernels.values())
    assert (binary.variables, binary.stateful, binary.prints) == ({}, False, False)
    assert b"cudrv_named" not in binary.image


def test_variables_have_types_and_shapes(build, compiler):
    source = """
    constexpr int N = 4;
    __device__ float table[N][3];
    __constant__ int scale = 3;
    namespace ns { static __device__ double2 z; }
    namespace { __device__ int* hidden; }
    template <class X> __device__ X generic;
    __device__ short shadowed;
    __global__ void k(int i) { ns::z.x = scale; hidden = 0; generic<long> = shadowed; table[i][0] = N; }
    #define shadowed 0
    """
    binary = build(source, compiler=compiler)
    found = {name: (v.element.name, v.shape, v.constant) for name, v in binary.variables.items()}
    assert found == {
        "table": ("float", (4, 3), False),
        "scale": ("int", (), True),
        "ns::z": ("double2", (), False),
        "hidden": ("int*", (), False),
        "shadowed": ("struct of 2 bytes", (), False),
        "generic<long>": ("long", (), False),
        "_Z7genericIlE": ("struct of 8 bytes", (), False),
    }
    assert all(variable.symbol.encode() in binary.image for variable in binary.variables.values())


@pytest.mark.parametrize(
    ("outside", "inside", "stateful", "prints"),
    [
        ("__device__ int n;", "n++;", True, False),
        ("", "static int calls; *x = calls++;", True, False),
        ("#define DECLARE(a) __device__ int a##s;\nDECLARE(n)", "", True, False),
        ("__constant__ int c[2]; __device__ const int t[2] = {1, 2};", "*x = c[i] + t[i];", False, False),
        ("", "const float t[3] = {1, 2, 3}; *x = sinf(t[i]) + sin((double)*x);", False, False),
        ("template <int N> struct F { static const int v = N; };", "*x = F<3>::v;", False, False),
        ("", 'printf("%d", i);', False, True),
        ("", "assert(i);", False, True),
    ],
)
def test_state_and_printing(build, outside, inside, stateful, prints):
    binary = build(f"{outside}\n__global__ void k(float* x, int i) {{ {inside} }}")
    assert (binary.stateful, binary.prints) == (stateful, prints)


def test_cudas_headers_and_the_habitual_ones(build):
    headers = """
        cstdint stdint.h math.h cmath stdio.h cfloat climits cuda_runtime.h cuda_fp16.h cuda_bf16.h
        cooperative_groups.h mma.h curand_kernel.h cuda/std/complex cuComplex.h cub/block/block_reduce.cuh
        limits type_traits
    """
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += """
    __global__ void k(__half2* a, __nv_bfloat16 b, cuda::std::complex<float>* c, cuComplex d, int64_t* e) {
        curandState state;
        curand_init(1, threadIdx.x, 0, &state);
        __shared__ cub::BlockReduce<float, 32>::TempStorage space;
        float sum = cub::BlockReduce<float, 32>(space).Sum(curand_normal(&state));
        cooperative_groups::this_thread_block().sync();
        nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> tile;
        nvcuda::wmma::fill_fragment(tile, std::numeric_limits<float>::max());
        *e = std::sqrt(sum) * M_PI < INFINITY ? INT64_C(1) + INT_MAX : std::uint8_t(FLT_EPSILON);
    }"""
    binary = build(source)
    signature = binary.kernels["k"].signature
    assert [(p.element.kind, p.element.lanes) for p in signature] == [
        ("float", 2),
        ("bfloat", 1),
        ("complex", 1),
        ("float", 2),
        ("int", 1),
    ]
    assert [signature[i].dtype for i in (0, 2, 4)] == [np.float16, np.complex64, np.int64]
    assert (binary.variables, binary.stateful) == ({}, False)


def test_the_stand_in_headers_have_the_right_values(build):
    facts = [
        "INT8_MIN == -128 && UINT16_MAX == 0xffff && INT32_MAX == INT_MAX && UINT64_MAX + 1 == 0",
        "sizeof(std::int64_t) == 8 && sizeof(uint16_t) == 2 && int8_t(-1) < 0 && sizeof(uintptr_t) == 8",
        "LLONG_MIN < 0 && ULONG_MAX == SIZE_MAX && UINT64_C(1) << 63 > 0",
        "1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1 && 1 + DBL_EPSILON > 1",
        "INFINITY > FLT_MAX && HUGE_VAL > DBL_MAX && M_PI_2 * 2 == M_PI",
    ]
    source = "".join(f"#include <{name}>\n" for name in ("cstdint", "climits", "cfloat", "cmath"))
    source += "".join(f"static_assert({fact});\n" for fact in facts)
    assert build(source + "__global__ void k() {}").kernels["k"].signature == ()


def test_options_as_people_write_them(build, compiler):
    options = ["-DT=short", "-D", "N=2", "-DGONE", "-UGONE", "-DNDEBUG", "-O3", "-Xptxas -v", "-std=c++20"]
    source = """
    #include <assert.h>
    #ifdef GONE
    #error
    #endif
    __global__ void k(T (*x)[N]) { assert(x); }
    """
    binary = build(source, options=options, compiler=compiler)
    assert (binary.kernels["k"].signature[0].ctype, binary.prints) == ("short[2]*", False)


@pytest.mark.parametrize(("start", "asserts"), [("", True), ("#define NDEBUG", False)])
def test_a_source_can_turn_its_asserts_off(build, compiler, start, asserts):
    source = f"{start}\n#include <cassert>\n__global__ void k(int x) {{ assert(x); }}"
    assert build(source, compiler=compiler).prints == asserts


def test_nvcc_takes_host_code(build, needs_nvcc):
    source = """
    #include <vector>
    __global__ void k(int* x) { *x = 1; }
    int main() { std::vector<int> v(3); k<<<1, 1>>>(v.data()); }
    """
    assert str(build(source, compiler="nvcc").kernels["k"].signature[0]) == "int* x"
    with pytest.raises(CompileError, match='compiler="nvcc"'):
        build(source, compiler="nvrtc")


def test_a_grid_of_clusters_is_noticed_and_stored(build):
    if nvrtc.version() < (13, 0):
        pytest.skip("__block_size__ needs CUDA 13")
    source = """
    __global__ void __cluster_dims__(2, 1, 1) blocks(int*) {}
    __global__ void __block_size__((32, 1, 1), (2, 1, 1)) clusters(int*) {}
    """
    binary = build(source, "blocks", "clusters")
    assert [entry.grid_of_clusters for entry in binary.kernels.values()] == [False, True]
    assert codec.restore(binary.image, json.loads(json.dumps(codec.describe(binary)))) == binary


def test_the_source_is_scanned_no_more_often_for_more_kernels_and_constants(build):
    def scans(count):
        source = "".join(f"const int c{i} = {i}; __global__ void k{i}(int* x{i}) {{}}\n" for i in range(count))
        with mock.patch.object(declarations, "_code", wraps=declarations._code) as scan:
            binary = build(source, *(f"k{i}" for i in range(count)))
        assert [entry.signature[0].name for entry in binary.kernels.values()] == [f"x{i}" for i in range(count)]
        assert binary.variables == {}
        return scan.call_count

    assert scans(30) == scans(3)
