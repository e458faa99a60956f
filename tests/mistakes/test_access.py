"""The code decides what is read and written, whatever the declaration or the promise says."""

import pickle
import random

import numpy as np
import pytest

import cudrv
from cudrv.state import get_runtime

pytestmark = pytest.mark.usefixtures("state")

SOURCE = r"""
#define EACH(i) for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
__device__ __noinline__ void set_far_away(float* y) { *y = 7; }
extern __shared__ float partial[];
__device__ __noinline__ float through_shared(float v) { partial[0] = v; __syncthreads(); return partial[threadIdx.x]; }

__global__ void cast(const float* x) { ((float4*)x)[0] = make_float4(7, 7, 7, 7); }
__global__ void loose_copy(float* x, float* y, long long n) { EACH(i) y[i] = x[i]; }
__global__ void maybe(float* x, float* y, int write) { *y = x[0] + x[1]; if (write) x[0] = 7; }
__global__ void count(int* bins) { atomicAdd(bins + threadIdx.x % 2, 1); }
__global__ void evens(float* y, long long n) { EACH(i) if (i % 2 == 0) y[i] = 1; }
__global__ void calls(float* y) { set_far_away(y); }
__global__ void wide(const int* row, int* sum) { int4 v = *(const int4*)row; *sum += v.x + v.y + v.z + v.w; }
__global__ void careful(const int* row, int* sum) {
    if ((size_t)row % 16) *sum += row[0] + row[1] + row[2] + row[3];
    else { int4 v = *(const int4*)row; *sum += v.x + v.y + v.z + v.w; }
}
__global__ void sized(float* y) { *y = through_shared(3); }
"""
kernels = cudrv.module(
    SOURCE, [line.split()[2].partition("(")[0] for line in SOURCE.splitlines() if line.startswith("__global__")]
)
LARGE = (1 << 18) + 2  # floats in just over 1 MiB
WARM = range(4)  # the last calls take the generated launcher


def frozen(array):
    array.flags.writeable = False
    return array


def test_a_write_through_a_cast_comes_back():
    for _ in WARM:
        kernels["cast"][1, 1](plain := np.zeros(4, np.float32))
        assert plain.tolist() == [7] * 4
    for _ in WARM:
        with cudrv.run(held := np.zeros(4, np.float32)):
            kernels["cast"][1, 1](held)
        assert held.tolist() == [7] * 4


def test_a_pointer_that_is_never_stored_through_is_an_input():
    for _ in WARM:
        x, y, before = frozen(np.arange(8, dtype=np.float32)), np.zeros(8, np.float32), cudrv.stats()
        kernels["loose_copy"][1, 8](x, y, 8)
        assert y.tolist() == x.tolist()
        assert cudrv.stats().bytes_downloaded - before.bytes_downloaded == y.nbytes


def test_a_pointer_that_escapes_keeps_its_declared_access():
    kernels["calls"][1, 1](y := np.zeros(1, np.float32))
    assert y[0] == 7
    with pytest.raises(ValueError, match="read-only"):
        kernels["calls"][1, 1](frozen(y))
    kernels["calls"][1, 1](cudrv.readonly(y := np.zeros(1, np.float32)))
    assert y[0] == 7
    kernels["calls"][1, 1](cudrv.writeonly(y := np.zeros(LARGE, np.float32)))
    assert y.sum() == 7
    with pytest.raises(cudrv.Error, match="the kernel wrote it"):
        kernels["calls"][1, 1](cudrv.readonly(frozen(np.zeros(1, np.float32))))


def test_the_pointers_in_a_struct_are_followed_too():
    source = """struct Job { float* inputs[2]; const float* cast; float* passed; };
    __device__ __noinline__ void set(float* y, float v) { *y = v; }
    __global__ void k(Job job) { *(float*)job.cast = 1; set(job.passed, *job.inputs[0] + *job.inputs[1]); }"""
    x, cast, passed = frozen(np.ones(1, np.float32)), np.zeros(1, np.float32), np.zeros(1, np.float32)
    cudrv.kernel(source, "k")[1, 1]({"inputs": [x, x], "cast": cast, "passed": cudrv.readonly(passed)})
    assert (cast[0], passed[0]) == (1, 2)


def test_a_write_to_a_readonly_array_comes_back():
    for _ in WARM:
        kernels["maybe"][1, 1](cudrv.readonly(x := np.zeros(2, np.float32)), np.zeros(1, np.float32), 1)
        assert x[0] == 7


@pytest.mark.parametrize("kind", ["plain", "held", "broadcast"])
def test_an_array_that_cannot_take_results_passes_until_it_is_written(kind):
    x, y = frozen(np.ones(2, np.float32)), np.zeros(1, np.float32)
    if kind == "broadcast":
        x = np.broadcast_to(np.float32(1), 2)
    elif kind == "held":
        cudrv.use(x)
    for write in (0, 0, 0, 1, 0):
        y[0] = 0
        if write:
            with pytest.raises(cudrv.Error, match=r"float\* x.*the kernel wrote it"):
                kernels["maybe"][1, 1](cudrv.readonly(x), y, write)
        else:
            kernels["maybe"][1, 1](cudrv.readonly(x), y, write)
            assert y[0] == 2


def test_a_packed_readonly_array_may_still_overlap_another_input():
    x = np.arange(4, dtype=np.float32)
    both = cudrv.kernel(
        "__global__ void k(float* a, const float* b, float* y) { *y = a[1] + b[1]; if (*b) *a = 0; }", "k"
    )
    both[1, 1](cudrv.readonly(x[::2]), x, y := np.zeros(1, np.float32))
    assert y[0] == 3


@pytest.mark.parametrize("size", [2, LARGE])
def test_a_writeonly_array_that_is_read_is_uploaded(size):
    for _ in WARM:
        kernels["count"][1, 8](cudrv.writeonly(bins := np.full(size, 5, np.int32)))
        assert bins[:2].tolist() == [9, 9] and (bins[2:] == 5).all()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("size", [8, LARGE - 2, LARGE])
def test_skipped_elements_never_hold_other_data(size, held):
    for _ in WARM:
        kernels["evens"][4, 32](np.full(size, 777, np.float32), size)
        with cudrv.run(y := np.full(size, 5, np.float32)) if held else memoryview(y := np.full(size, 5, np.float32)):
            kernels["evens"][4, 32](cudrv.writeonly(y), size)
        assert (y[::2] == 1).all()
        assert (y[1::2].view(np.int32) == -1).all() if size == LARGE else (y[1::2] == 5).all()


def test_rows_that_are_not_aligned_for_a_wide_load():
    table, total = np.ones((3, 5), np.int32), np.zeros(1, np.int32)
    for row in table:
        kernels["wide"][1, 1](row, total)
    with cudrv.run(table):
        for row in table:
            kernels["wide"][1, 1](row, total)
    rows = cudrv.asarray(table)
    for _ in WARM:
        kernels["wide"][1, 1](rows[0], total)
    with pytest.raises(ValueError, match=r"const int\* row.* 16 bytes at a time.*a\.copy\(\)"):
        kernels["wide"][1, 1](rows[1], total)
    kernels["wide"][1, 1](rows[1].copy(), total)
    kernels["careful"][1, 1](rows[1], total)  # it tests the address itself
    assert total[0] == 4 * 12


@pytest.mark.parametrize("launch", [lambda k: k[1, 1], lambda k: k.configure(1, 1), lambda k: k.over(1)])
def test_extern_shared_needs_a_size(launch):
    kernels["sized"].configure(1, 1, shared=4)(y := np.zeros(1, np.float32))
    assert y[0] == 3
    assert callable(kernels["sized"].configure(1, 1, shared=0)) and callable(kernels["sized"].over(1, shared=0))
    with pytest.raises(ValueError, match=r"sized uses an `extern __shared__`.*shared="):
        launch(kernels["sized"])
    launch(kernels["calls"])(y)  # another kernel of the module does not use it


def test_the_analysis_is_cached_with_the_kernel(python):
    script = """
        import cudrv, numpy as np
        cudrv.kernel("__global__ void k(const int* x) { *(int*)x = 19; }", "k")[1, 1](x := np.zeros(1, "i4"))
        print(x[0], cudrv.stats().cache_hits)
    """
    python(script)
    assert python(script).stdout.split() == ["19", "1"]
    pickle.loads(pickle.dumps(kernels["cast"]))[1, 1](x := np.zeros(4, np.float32))
    assert x[0] == 7


# Generated kernels

_HELPERS = r"""
__device__ __noinline__ int* identity(int* p) { return p; }
__device__ __noinline__ void bump(int* p) { *p += 3; }
__device__ int* opaque(int* p) { asm volatile("mov.u64 %0, %0;" : "+l"(p)); return p; }
__device__ int* halves(int* p) {
    asm volatile("{ .reg .b32 lo, hi; mov.b64 {lo, hi}, %0; mov.b64 %0, {lo, hi}; }" : "+l"(p));
    return p;
}
__device__ int* volatile kept;
__device__ int* via_global(int* p) { kept = p; return kept; }
__device__ int* via_shared(int* p) { __shared__ int* volatile slot; slot = p; return slot; }
__device__ int* via_array(int* p, int* q, int i) { int* volatile both[2] = {p, q}; return both[i & 1]; }
"""
_ROUTES = [
    *["{p}", "({p} + n)", "(n ? {p} : {q})", "(zero ? {p} : {q})", "(int*)((char*){p} + 4 * n)", "opaque({p})"] * 3,
    *("identity({p})", "halves({p})", "via_global({p})", "via_shared({p})", "via_array({p}, {q}, n)"),
    *("(int*)((size_t){p} ^ zero)", "(int*)((size_t){p} & ~3ull)", "(int*)((size_t){p} * n)"),
    *("[&](int* a, int* b) {{ return a + (opaque(b) - a); }}({p}, {q})", "(int*)(0 - (zero - (size_t){p}))"),
]
_ACTIONS = [
    *("*{p} = 1000 + v;", "v += *{p};", "v += __ldg({p} + 8);", "atomicAdd({p}, 1);", "v += atomicExch({p}, 2000);"),
    *("bump({p});", "for (int *i = {p}, j = 0; j <= n; j++) *i++ = 3000 + v;", "memset({p}, 1, 4 * n);"),
    *("__stcg({p}, 4000);", "*(volatile int*){p} = 5000;", "if ({p} == nullptr) v++;"),
]


def _generated(number):
    choose = random.Random(number).choice

    def pointer(depth):
        return choose(_ROUTES).format(p=pointer(depth - 1), q=pointer(depth - 1)) if depth else choose("abcd")

    body = " ".join(choose(_ACTIONS).format(p=pointer(choose([0, 1, 1, 2]))) for _ in range(choose([1, 2, 3])))
    parameters = "int* a, int* b, int* c, int* d, int* out, int n, int zero"
    return f"__global__ void k{number}({parameters}) {{ int v = 0; {body} *out = v; }}\n"


def test_the_analysis_never_loses_an_access():
    """Device arrays show what a kernel really does, since nothing about them is copied."""
    count = 80
    module = cudrv.module(_HELPERS + "".join(map(_generated, range(count))), [f"k{i}" for i in range(count)])

    def run(kernel, arrays):
        resident = [cudrv.asarray(each) for each in (*arrays, np.zeros(1, np.int32))]
        kernel[1, 1](*resident, 1, 0)
        return [np.asarray(each) for each in resident]

    seen = set()
    for number in range(count):
        kernel, start = module[f"k{number}"], [np.arange(16, dtype=np.int32) + 20 * i for i in range(4)]
        usage = kernel._code.binary(get_runtime()).kernels[kernel.name].usage
        truth, plain = run(kernel, start), [*(each.copy() for each in start), np.zeros(1, np.int32)]
        kernel[1, 1](*plain, 1, 0)
        assert all(map(np.array_equal, plain, truth)), _generated(number)
        for position in range(4):
            use, written = usage.of(position), not np.array_equal(truth[position], start[position])
            seen.add((written, use.writes, use.escapes))
            assert use.writes or not written, _generated(number)
            if not use.reads:
                other = run(kernel, [each + 7 * (index == position) for index, each in enumerate(start)])
                assert other[-1] == truth[-1], _generated(number)
    assert seen >= {(True, True, False), (True, True, True), (False, False, False)}
