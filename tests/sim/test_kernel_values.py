"""Math, intrinsics and types in kernels. These run on a GPU too, which shows that the simulator agrees."""

import math
from statistics import NormalDist

import numpy as np
import pytest

import cudrv

# Each is evaluated as float and as double, for x in (0, 1).
FUNCTIONS = {
    **{
        f"{name}(x)": getattr(math, name)
        for name in (
            *("acos", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp"),
            *("exp2", "expm1", "floor", "lgamma", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh"),
        )
    },
    "rsqrt(x)": lambda x: x**-0.5,
    "exp10(x)": lambda x: 10**x,
    "sinpi(4 * x)": lambda x: math.sin(4 * math.pi * x),
    "cospi(4 * x)": lambda x: math.cos(4 * math.pi * x),
    "erf(erfinv(x))": lambda x: x,
    "erfc(erfcinv(2 * x))": lambda x: 2 * x,
    "normcdf(x)": NormalDist().cdf,
    "normcdfinv(x)": NormalDist().inv_cdf,
    "pow(x, 3)": lambda x: x**3,
    "pow(x, x)": lambda x: x**x,
    "atan2(x, -x)": lambda x: 0.75 * math.pi,
    "fma(x, x, x)": lambda x: x * x + x,
    "fmod(x, T(0.25))": lambda x: x % 0.25,
    "ldexp(x, 3)": lambda x: 8 * x,
    "abs(-x) + min(x, 0.5) + max(x, 0.5f)": lambda x: 2 * x + 0.5,
    "sizeof(sqrt(x)) == sizeof(x)": lambda x: 1,
    "isnan(log(-x)) && isinf(x / (x - x)) && isfinite(x) && signbit(-x)": lambda x: 1,
}

# `one` is 1, unknown to the compiler.
INTEGERS = {
    "__popc(0xf0f0 * one) + 100 * __popcll(-one)": 6408,
    "__clz(one) + 100 * __clz(one - 1)": 3231,
    "__ffs(8 * one) + 100 * __ffsll(one - 1)": 4,
    "__brev(6 * one)": 0x60000000,
    "__byte_perm(0x03020100 * one, 0x07060504, 0x1357)": 0x01030507,
    "__funnelshift_l(0x80000000, one, 33)": 3,
    "__funnelshift_rc(5, 7 * one, 40)": 7,
    "__mul24(0x1ffffff * one, 5)": -5,
    "__umulhi(0x80000000 * one, 6)": 3,
    "__mul64hi(-one, 1)": -1,
    "__sad(-3 * one, 4, 10)": 17,
    "__dp4a(0x01ff0203 * one, 0x02020202, 1)": 11,
    "__float_as_int(one)": 0x3F800000,
    "__double2hiint(one)": 0x3FF00000,
    "__float2int_rn(2.5f * one) + 10 * __float2int_ru(2.1f * one)": 32,
    "__float2int_rd(-2.1f * one)": -3,
    "__float2int_rz(1e20f * one)": 2**31 - 1,
    "__float2uint_rn(-5.f * one)": 0,
    "min(-one, 2u) + max(-one, 3)": 5,
    "lrintf(10 * (__expf(one) + __fdividef(one, 2) + __saturatef(2 * one)))": 42,
    "sizeof(float3) + 100 * alignof(float3)": 412,
    "sizeof(short4) + 100 * alignof(short4)": 808,
    "sizeof(double2) + 100 * alignof(double2)": 1616,
    "sizeof(uchar2) + 100 * alignof(uchar2)": 202,
    "warpSize": 32,
}

SOURCE = r"""
#include <cuComplex.h>
#include <cuda/std/complex>
#include <cuda/std/limits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> __global__ void functions(const T* in, T* out) {
    T x = in[threadIdx.x];
    out += threadIdx.x;
    FUNCTIONS
}

__global__ void integers(long long* out, int one) { INTEGERS }

struct Affine { char flip; double scale; short shift[3]; };

__global__ void vectors(const float4* in, float3* out, char unused, Affine f, bool add, int2 pair) {
    float4 v = __ldg(in + threadIdx.x);
    out[threadIdx.x] = make_float3(v.w * f.scale + f.shift[2], v.y * f.flip, v.x + add * pair.y);
}

__global__ void narrow(const float* in, __half* halves, unsigned short* brains, float* back) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    halves[i] = __float2half(in[i]);
    brains[i] = __bfloat16_as_ushort(__float2bfloat16(in[i]));
    back[2 * i] = __half2float(halves[i]);
    back[2 * i + 1] = __bfloat162float(__ushort_as_bfloat16(brains[i]));
}

__global__ void half_math(const __half2* a, const __half2* b, __half2* out, __half* total) {
    int t = threadIdx.x;
    __half low = a[t].x;
    low -= __high2half(b[t]);
    out[t] = __hmul2(a[t], b[t]) / b[t];
    out[32 + t] = __halves2half2(low, a[t].y < b[t].y ? -a[t].y : __hmax(__habs(a[t].y), __half(1)));
    atomicAdd(total, __shfl_xor_sync(~0u, __int2half_rn(t), 1));
}

__global__ void complexes(const cuda::std::complex<float>* in, cuda::std::complex<float>* out) {
    auto z = in[threadIdx.x];
    auto w = conj(z) * z / (z + 2.f) - exp(z);
    w *= 0.5f * abs(z) + cuda::std::numeric_limits<float>::min();
    cuComplex c = make_cuComplex(z.real(), z.imag());
    c = cuCdivf(cuCmulf(c, c), cuConjf(c));
    out[threadIdx.x] = w + cuda::std::complex<float>(cuCrealf(c), cuCimagf(c));
}
"""
POINTS = 16


@pytest.fixture(scope="module")
def kernels():
    source = SOURCE.replace("FUNCTIONS", "".join(f"*out = {text}; out += {POINTS};\n" for text in FUNCTIONS))
    source = source.replace("INTEGERS", "".join(f"*out++ = {text};\n" for text in INTEGERS))
    names = [
        "functions<float>",
        "functions<double>",
        "integers",
        "vectors",
        "narrow",
        "half_math",
        "complexes",
    ]
    return cudrv.module(source, names)


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("float", "f4", 5e-6), ("double", "f8", 1e-13)])
def test_math_functions(kernels, name, dtype, tolerance):
    x = np.linspace(0.01, 0.98, POINTS, dtype=dtype)
    out = np.zeros((len(FUNCTIONS), POINTS), dtype)
    kernels[f"functions<{name}>"][1, POINTS](x, out)
    for row, (text, function) in zip(out, FUNCTIONS.items(), strict=True):
        np.testing.assert_allclose(row, list(map(function, x.tolist())), tolerance, tolerance, err_msg=text)


def test_intrinsics_and_layouts(kernels):
    out = np.zeros(len(INTEGERS), np.int64)
    kernels["integers"][1, 1](out, 1)
    assert dict(zip(INTEGERS, out.tolist(), strict=True)) == INTEGERS


def test_vectors_and_structs_as_parameters(kernels):
    affine = np.array((-1, 2.5, (0, 0, 7)), np.dtype("i1, f8, 3i2", align=True))[()]
    pair = np.array((0, 100), "i4, i4")[()]
    v, out = np.arange(20, dtype=np.float32).reshape(5, 4), np.zeros((5, 3), np.float32)
    kernels["vectors"][1, 5](v, out, 0, affine, True, pair)
    np.testing.assert_array_equal(out.T, [v[:, 3] * 2.5 + 7, -v[:, 1], v[:, 0] + 100])


def test_rounding_to_sixteen_bits(kernels):
    rng = np.random.default_rng(1)
    x = (rng.standard_normal(1024) * 2.0 ** rng.integers(-28, 18, 1024)).astype(np.float32)
    x[:12] = 0, -0.0, np.inf, -np.inf, 65519, 65520, 2049, 2051, 2.0**-25, 257, 259, 3.4e38
    halves, brains, back = np.zeros(1024, np.float16), np.zeros(1024, np.uint16), np.zeros((1024, 2), "f4")
    kernels["narrow"][4, 256](x, halves, brains, back)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves.view(np.uint16), x.astype(np.float16).view(np.uint16))
    words = x.view(np.uint32)
    nearest_even = (words + 0x7FFF + (words >> 16 & 1)) >> 16
    np.testing.assert_array_equal(brains, nearest_even)
    np.testing.assert_array_equal(back.T, [halves, (nearest_even << 16).view(np.float32)])


def test_half_arithmetic(kernels):
    a, b = np.random.default_rng(2).uniform(0.5, 4, (2, 32, 2)).astype(np.float16)
    out, total = np.zeros((2, 32, 2), np.float16), np.zeros(2, np.float16)
    kernels["half_math"][1, 32](a, b, out, total)
    np.testing.assert_allclose(out[0], a * b / b, 1e-3)
    np.testing.assert_array_equal(out[1, :, 0], a[:, 0] - b[:, 1])
    np.testing.assert_array_equal(out[1, :, 1], np.where(a < b, -a, np.maximum(a, 1))[:, 1])
    assert total[0] == 496


def test_complex_numbers(kernels):
    z = np.array([1 + 2j, -0.5 + 0.25j, 3j], np.complex64)
    out = np.zeros_like(z)
    kernels["complexes"][1, 3](z, out)
    expected = (z.conj() * z / (z + 2) - np.exp(z)) * 0.5 * abs(z) + z * z / z.conj()
    np.testing.assert_allclose(out, expected, 1e-5)
