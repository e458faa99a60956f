"""Where the host's own behaviour is not the one that NVIDIA documents for a GPU."""

import time

import numpy as np
import pytest

from cudrv._driver.abi import Status

pytestmark = pytest.mark.sim

# `one` is 1 and `none` is NaN, both unknown to the compiler.
VALUES = {
    "__float2int_rn(none)": 0,
    "__float2ll_rz(none)": -(2**63),
    "__float2ull_ru(none)": -(2**63),
    "__double2int_rn(none)": -(2**31),
    "__double2uint_rd(none)": 2**31,
    "__half2ll_rn(none)": -(2**63),
    "__half2short_rn(none)": 0,
    "(int)__half(1e9f * one)": 2**31 - 1,
    "(int)__half(none)": 0,
    "(int)__half(-2.75f * one)": -2,
    "(unsigned)__half(-one)": 0,
    "(unsigned char)__half(300 * one)": 255,
    "(short)__nv_bfloat16(-1e9f * one)": -(2**15),
    "(bool)__half(0.5f * one) + (double)__half(one) + (float)+__half(one)": 3,
    "__half_as_ushort(__hmax(__half(0.f * one), __half(-0.f * one)))": 0,
    "__half_as_ushort(__hmax(__half(-0.f * one), __half(0.f * one)))": 0,
    "__half_as_ushort(__hmin(__half(0.f * one), __half(-0.f * one)))": 0x8000,
    "__half_as_ushort(__hmin(__half(-0.f * one), __half(0.f * one)))": 0x8000,
    "(int)__hmax(__half(none), __half(-one)) + (int)__hmin(__half(5 * one), __half(none))": 4,
    "__float_as_int(__saturatef(-0.f * one)) | __float_as_int(__saturatef(none))": 0,
    "isnan(__powf(-2.f * one, 2))": 1,
    "lrintf(__powf(2.f * one, 10))": 1024,
    "__float_as_int(__fdividef(1e38f, 1e38f * one))": 0,
    "__reduce_or_sync(1, -one)": 2**32 - 1,
    "__reduce_min_sync(1, -one)": -1,
    r'printf("%d%% %*d %s\n", one, 3, 4, "words")': 4,
    r'printf("words\n")': 0,
}


def test_values_at_the_edges(raw):
    body = "".join(f"*out++ = {text};\n" for text in VALUES)
    source = f"""
    #include <cuda_bf16.h>
    __global__ void k(long long* out, int one) {{ float none = __int_as_float(0x7fffffff * one); {body} }}
    """
    raw.load(raw.build(source, ["k"]))
    pointer, view = raw.ints(2 * len(VALUES))
    assert (raw.launch("k", pointer, 1), raw.cuCtxSynchronize()) == (0, 0)
    assert dict(zip(VALUES, view.view(np.int64).tolist(), strict=True)) == VALUES


@pytest.mark.parametrize("poll", ["atomicCAS(flag, 0, 0)", "atomicAdd(flag, 0)", "atomicExch(flag, 0)"])
def test_polling_with_an_atomic_lets_other_threads_run(raw, poll):
    source = f"""
    __global__ void k(int* flag) {{
        if (threadIdx.x == 0) while (!{poll}) {{}}
        if (threadIdx.x == 32) atomicExch(flag, 1);
    }}
    """
    raw.load(raw.build(source, ["k"]))
    raw.launch("k", raw.ints()[0], block=64)
    deadline = time.monotonic() + 10
    while raw.cuStreamQuery(0) == Status.NOT_READY and time.monotonic() < deadline:
        pass
    status = raw.cuStreamQuery(0)
    raw.cuModuleUnload(raw.module)  # stops it, if it still spins
    assert status == 0


def test_a_missing_return_is_named_when_it_is_reached(raw, tmp_path):
    (tmp_path / "sign.h").write_text("__device__ int sign(int x) { if (x > 0) { return 1; } if (x < 0) return -1; }")
    source = '#include "sign.h"\n__global__ void k(int* out, int x) { *out = sign(x); }'
    raw.load(raw.build(source, ["k"], include_dirs=[tmp_path]))
    pointer, view = raw.ints()
    assert (raw.launch("k", pointer, -5), raw.cuCtxSynchronize(), view[0]) == (0, 0, -1)
    raw.launch("k", pointer, 0)
    assert raw.cuCtxSynchronize() == Status.MISALIGNED_ADDRESS
    assert "without returning a value" in raw.sim.violations[0]


def test_a_function_that_takes_no_mark_still_builds(raw):
    source = "constexpr __device__ int f(int x) { if (x) return 4; } __global__ void k(int* x) { *x = f(*x); }"
    raw.load(raw.build(source, ["k"]))
    pointer, view = raw.ints(value=1)
    assert (raw.launch("k", pointer), raw.cuCtxSynchronize(), view[0]) == (0, 0, 4)


MISTAKES = {
    "reads past static shared memory": (
        "__shared__ int s[32]; s[threadIdx.x] = 1; __syncthreads(); *x = s[*x + 32];",
        Status.ILLEGAL_ADDRESS,
        "past the end of its static and dynamic shared memory, in block",
    ),
    "overruns shared memory by a generic address": (
        '__shared__ int s[32]; int* p = s; asm("" : "+l"(p)); p[32] = 1;',
        Status.ILLEGAL_ADDRESS,
        "wrote past the end of its static and dynamic shared memory",
    ),
    "misaligns shared memory": (
        "__shared__ int s[32]; *(volatile int*)((char*)s + *x + 2) = 1;",
        Status.MISALIGNED_ADDRESS,
        "misaligned",
    ),
    "calls a wild pointer": ("((void (*)())x)();", Status.INVALID_PC, "leads to no function"),
    "samples no texture": ("*x = tex1Dfetch<int>(1, 0);", Status.ILLEGAL_ADDRESS, "no texture or surface object"),
    "frees twice": ("void* volatile p = malloc(8); free(p); free(p);", Status.ILLEGAL_ADDRESS, "freed memory twice"),
    "outgrows the heap": ("*(volatile int*)malloc(9 << 20) = 1;", Status.ILLEGAL_ADDRESS, "heap of 8 MiB"),
    "recurses without end": ("*x = deep(x);", Status.ILLEGAL_ADDRESS, "illegal address"),
    "multiplies matrices with one lane": (
        'asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(*x));',
        Status.ILLEGAL_INSTRUCTION,
        "less than a whole warp",
    ),
}


def test_mistakes_are_named(make_raw):
    source = "__device__ __noinline__ int deep(volatile int* x) { return *x ? 0 : deep(x) * *x; }" + "".join(
        f"__global__ void k{i}(int* x) {{ {body} }}\n" for i, (body, _, _) in enumerate(MISTAKES.values())
    )
    binary = make_raw.build(source, [f"k{i}" for i in range(len(MISTAKES))])
    for i, (name, (_, status, words)) in enumerate(MISTAKES.items()):
        raw = make_raw()
        raw.load(binary)
        raw.launch(f"k{i}", raw.ints()[0])
        assert (name, raw.cuCtxSynchronize()) == (name, status)
        assert words in raw.sim.violations[0]
