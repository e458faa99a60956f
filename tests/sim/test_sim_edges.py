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


def test_a_missing_return_is_named(raw):
    source = "__device__ int set(int* x) { *x = 1; } __global__ void k(int* x) { set(x); }"
    raw.load(raw.build(source, ["k"]))
    raw.launch("k", raw.ints()[0])
    assert raw.cuCtxSynchronize() != 0
    assert "without returning a value" in raw.sim.violations[0]
