"""Code as people write it: libraries, calls, waiting and the heap. These run on a GPU too."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest

import cudrv
from cudrv._compile import toolkit


def build(source, **settings):
    return cudrv.module(source, re.findall(r"__global__ void (\w+)", source), **settings)


def digits(*shape, high=10):
    return np.random.default_rng(0).integers(0, high, shape, np.int32)


def test_cubs_block_and_warp_primitives():
    kernel = cudrv.kernel(
        """
        #include <cub/block/block_histogram.cuh>
        #include <cub/block/block_load.cuh>
        #include <cub/block/block_radix_sort.cuh>
        #include <cub/block/block_reduce.cuh>
        #include <cub/block/block_scan.cuh>
        #include <cub/warp/warp_reduce.cuh>
        #include <cub/warp/warp_scan.cuh>
        using Load = cub::BlockLoad<int, 96, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
        using Sort = cub::BlockRadixSort<int, 96, 2>;
        using Scan = cub::BlockScan<int, 96>;
        using Reduce = cub::BlockReduce<int, 96>;
        using Histogram = cub::BlockHistogram<int, 96, 2, 192, cub::BLOCK_HISTO_ATOMIC>;
        template <class T>
        __device__ typename T::TempStorage& room() { __shared__ typename T::TempStorage s; return s; }

        __global__ void k(const int* x, int (*out)[192]) {
            __shared__ cub::WarpScan<int>::TempStorage scans[3];
            __shared__ cub::WarpReduce<int, 16>::TempStorage sums[6];
            int t = threadIdx.x, own[2], scanned[2];
            Load(room<Load>()).Load(x, own);
            Scan(room<Scan>()).ExclusiveSum(own, scanned);
            int total = Reduce(room<Reduce>()).Sum(own);
            Histogram(room<Histogram>()).Histogram(own, out[2]);
            cub::WarpScan<int>(scans[t / 32]).InclusiveSum(x[t], out[3][t]);
            out[4][t] = cub::WarpReduce<int, 16>(sums[t / 16]).Sum(x[t]);
            Sort(room<Sort>()).Sort(own);
            for (int i = 0; i < 2; i++) out[0][2 * t + i] = scanned[i], out[1][2 * t + i] = own[i];
            if (t == 0) out[5][0] = total;
        }""",
        "k",
    )
    x, out = digits(192, high=192), np.zeros((6, 192), np.int32)
    kernel[1, 96](x, out)
    np.testing.assert_array_equal(out[:3], [x.cumsum() - x, np.sort(x), np.bincount(x, minlength=192)])
    np.testing.assert_array_equal(out[3, :96], x[:96].reshape(3, 32).cumsum(1).ravel())
    np.testing.assert_array_equal(out[4, :96:16], x[:96].reshape(6, 16).sum(1))
    assert out[5, 0] == x.sum()


def philox(seed, subsequence):
    """The first four numbers of Philox4x32-10, by its definition."""
    counter, key = [0, 0, subsequence, 0], [seed, 0]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_curand():
    kernel = cudrv.kernel(
        """
        #include <curand_kernel.h>
        __global__ void k(uint4* bits, float* normal, unsigned* skipped) {
            int t = threadIdx.x;
            curandStatePhilox4_32_10_t philox;
            curand_init(7, t, 0, &philox);
            bits[t] = curand4(&philox);
            curandState state;
            curand_init(7, t, 0, &state);
            for (int i = 0; i < 100; i++) normal[100 * t + i] = curand_normal(&state);
            skipped[2 * t] = curand(&state);
            curand_init(7, t, 100, &state);
            skipped[2 * t + 1] = curand(&state);
        }""",
        "k",
    )
    bits, normal, skipped = np.zeros((64, 4), np.uint32), np.zeros(6400, np.float32), np.zeros((64, 2), np.uint32)
    kernel[1, 64](bits, normal, skipped)
    assert bits.tolist() == [philox(7, t) for t in range(64)]
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.05)
    assert skipped[:, 0].tolist() == skipped[:, 1].tolist()
    assert len(set(skipped[:, 0])) == 64


LIBRARIES = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda_fp8.h>
#include <mma.h>
namespace cg = cooperative_groups;

__global__ void relay(int* turn, int* order, float* total) {
    cuda::atomic_ref<int, cuda::thread_scope_device> baton(*turn);
    int own = blockDim.x - 1 - threadIdx.x;
    while (baton.load(cuda::memory_order_acquire) != own) {}
    order[own] = own ? order[own - 1] + threadIdx.x : 0;
    baton.store(own + 1, cuda::memory_order_release);
    cuda::atomic_ref<float, cuda::thread_scope_device>(*total).fetch_add(0.5f);
}

__global__ void compact(const int* x, int* count, int* kept, int* sizes) {
    int v = x[threadIdx.x];
    if (v % 3) return;
    cg::coalesced_group group = cg::coalesced_threads();
    int first = group.thread_rank() ? 0 : atomicAdd(count, group.size());
    kept[group.shfl(first, 0) + group.thread_rank()] = threadIdx.x;
    sizes[threadIdx.x] = cg::reduce(group, 1, cg::plus<int>());
}

__global__ void large_tiles(const int* x, int* out) {
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    out[threadIdx.x] = cg::reduce(tile, x[threadIdx.x], cg::plus<int>());
}

__global__ void copies(const int4* x, int4* out) {
    __shared__ int4 staged[3][64];
    #pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    auto block = cg::this_thread_block();
    int t = threadIdx.x;
    if (t == 0) init(&barrier, block.size());
    block.sync();
    cg::memcpy_async(block, staged[0], x, sizeof staged[0]);
    cg::wait(block);
    cuda::memcpy_async(block, staged[1], x + 64, cuda::aligned_size_t<16>(sizeof staged[1]), barrier);
    barrier.arrive_and_wait();
    auto pipeline = cuda::make_pipeline();
    pipeline.producer_acquire();
    cuda::memcpy_async(&staged[2][t], x + 128 + t, sizeof(int4), pipeline);
    pipeline.producer_commit();
    pipeline.consumer_wait();
    block.sync();
    for (int row = 0; row < 3; row++) out[64 * row + t] = staged[row][63 - t];
}

__global__ void tensor_cores(const half* a, const half* b, float* c) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    int row = threadIdx.x / 64 * 16, column = threadIdx.x / 32 % 2 * 16;
    fill_fragment(sum, 1);
    for (int k = 0; k < 32; k += 16) {
        load_matrix_sync(left, a + 32 * row + k, 32);
        load_matrix_sync(right, b + 32 * k + column, 32);
        mma_sync(sum, left, right, sum);
    }
    for (int i = 0; i < sum.num_elements; i++) sum.x[i] *= 2;
    store_matrix_sync(c + 32 * row + column, sum, 32, mem_row_major);
}

__global__ void eight_bits(const float* x, float* out) {
    int t = threadIdx.x;
    out[t] = float(__nv_fp8_e4m3(x[t])), out[64 + t] = float(__nv_fp8_e5m2(x[t]));
}
"""


@pytest.fixture(scope="module")
def libraries():
    return build(LIBRARIES)


def test_threads_take_turns_through_cuda_atomic(libraries):
    turn, order, total = np.zeros(1, np.int32), np.zeros(70, np.int32), np.zeros(1, np.float32)
    libraries["relay"][1, 70](turn, order, total)
    assert (order.tolist(), total[0]) == ([0, *np.arange(68, -1, -1).cumsum()], 35)


def test_coalesced_threads(libraries):
    x, count, kept, sizes = digits(96), np.zeros(1, np.int32), np.zeros(96, np.int32), np.zeros(96, np.int32)
    libraries["compact"][1, 96](x, count, kept, sizes)
    chosen = x % 3 == 0
    assert sorted(kept[: count[0]]) == np.flatnonzero(chosen).tolist()
    np.testing.assert_array_equal(sizes, chosen * chosen.reshape(3, 32).sum(1).repeat(32))


def test_tiles_of_several_warps(libraries):
    x, out = digits(192), np.zeros(192, np.int32)
    libraries["large_tiles"][1, 192](x, out)
    np.testing.assert_array_equal(out, x.reshape(3, 64).sum(1).repeat(64))


def test_asynchronous_copies(libraries):
    x, out = digits(3, 64, 4, high=1000), np.zeros((3, 64, 4), np.int32)
    libraries["copies"][1, 64](x, out)
    np.testing.assert_array_equal(out, x[:, ::-1])


def test_wmma(libraries):
    (a, b), c = digits(2, 32, 32).astype(np.float16), np.zeros((32, 32), np.float32)
    libraries["tensor_cores"][1, 128](a, b, c)
    np.testing.assert_array_equal(c, 2 * (a.astype(np.float32) @ b + 1))


def test_eight_bit_floats(libraries):
    x, out = np.geomspace(1e-4, 440, 64, dtype=np.float32), np.zeros((2, 64), np.float32)
    libraries["eight_bits"][1, 64](x, out)
    expected = [x.astype(kind).astype(np.float32) for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    np.testing.assert_array_equal(out, expected)


PLAIN = r"""
struct Pair { char tag; double value; short rest[3]; };
struct Shape { __device__ virtual int area() const = 0; __device__ virtual ~Shape() {} };
struct Square : Shape {
    int side;
    __device__ Square(int s) : side(s) {}
    __device__ int area() const { return side * side; }
};
struct Point : Shape { __device__ int area() const { return -1; } };

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ Pair doubled(Pair p, int i) { p.value *= 2; p.rest[i] += p.tag; return p; }
__device__ int negate(int x) { return -x; }
__device__ int (*const table[])(int) = {fibonacci, negate};
__device__ int numbers[3] = {10, 20, 30};
__device__ int* second = numbers + 1;
__device__ __noinline__ void leave_if(bool condition) { if (condition) asm volatile("exit;"); }
__device__ __noinline__ int from_neighbour(int v) {
    __shared__ int mail[8];
    mail[threadIdx.x] = v;
    __syncthreads();
    return mail[threadIdx.x ^ 1];
}

__global__ void calls(int (*out)[6], Pair pair) {
    __shared__ int own[8];
    int t = threadIdx.x, *row = out[t];
    own[t] = 100 * t;
    row[0] = table[t % 2](t + 5);
    Pair result = doubled(pair, t % 3);
    row[1] = result.value + result.rest[1];
    Shape* shape = t % 2 ? (Shape*)new Square(t) : new Point;
    row[2] = shape->area();
    delete shape;
    row[3] = from_neighbour(t) + own[7 - t];
    int* stack;
    asm volatile("{ .reg .u64 a; alloca.u64 a, %1, 16; cvta.local.u64 %0, a; }" : "=l"(stack) : "l"(4ull * t + 4));
    for (int i = 0; i <= t; i++) stack[i] = second[i % 2];
    row[4] = stack[t / 2];
    leave_if(t > 3);
    row[5] = 1;
}

__global__ void wait_for_flag(volatile int* flag, int setter, int* seen) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i == setter) *flag = 42;
    else if (i == 0) { while (!*flag) {} *seen = *flag; }
}

__global__ void sum_in_lockstep(const int* x, int* out) {
    __shared__ volatile int s[64];
    int t = threadIdx.x;
    s[t] = x[t];
    __syncthreads();
    if (t < 32) for (int step = 32; step; step /= 2) s[t] += s[t + step];
    if (t == 0) *out = s[0];
}

__global__ void produce_and_consume(int* out) {
    __shared__ int slot[32];
    int t = threadIdx.x;
    for (int round = 1; round <= 3; round++) {
        if (t >= 32) {
            slot[t - 32] = round * t;
            asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            out[t] += slot[t];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
}

__device__ int next(int& state) { return state++; }
__global__ void corners(int* out, int zero, float huge, unsigned width) {
    int state = zero;
    int2 pair = make_int2(next(state), next(state));
    out[0] = 10 * pair.x + pair.y, out[1] = int(huge), out[2] = (1u << width) - 1;
    out[3] = __vadd4(zero - 1, 0x01020304);
}

__global__ void fill_heap(int* counts, int size) {
    for (int round = 0; round < 2; round++) {
        void** last = nullptr;
        while (void** block = (void**)malloc(size)) *block = last, last = block, counts[round]++;
        while (void** block = last) last = (void**)*block, free(block);
    }
}

__global__ void formats(int one, int* counts) {
    counts[0] = printf("%5d|%-4x|%c|%lld|%hu|%8.3f|%g|%.2s|100%%\n",
                       -one, 255 * one, 'a', -1ll << 40, 7, 2.5f, 1e-9, "words");
}
"""


@pytest.fixture(scope="module")
def plain():
    return build(PLAIN)


@pytest.mark.parametrize("debug", [False, True])
def test_calls_pointers_and_recursion(plain, debug):
    kernel = cudrv.kernel(PLAIN, "calls", options=["-G"]) if debug else plain["calls"]
    out = np.zeros((8, 6), np.int32)
    kernel[1, 8](out, np.array((3, 2.5, (0, 10, 0)), np.dtype("i1, f8, 3i2", align=True))[()])
    t = np.arange(8)
    expected = [
        [5, -6, 13, -8, 34, -10, 89, -12],
        15 + 3 * (t % 3 == 1),
        np.where(t % 2, t * t, -1),
        (t ^ 1) + 100 * (7 - t),
        20 + 10 * (t // 2 % 2),
        t <= 3,
    ]
    np.testing.assert_array_equal(out.T, expected)


@pytest.mark.parametrize("setter", [1, 40, 64 * 9], ids=["its warp", "its block", "a later block"])
def test_a_loop_waits_on_a_volatile_flag(plain, setter):
    seen = np.zeros(1, np.int32)
    plain["wait_for_flag"][10, 64](np.zeros(1, np.int32), setter, seen)
    assert seen[0] == 42


def test_a_warp_makes_its_volatile_accesses_together(plain):
    x, out = digits(64), np.zeros(1, np.int32)
    plain["sum_in_lockstep"][1, 64](x, out)
    assert out[0] == x.sum()


def test_named_barriers(plain):
    out = np.zeros(32, np.int32)
    plain["produce_and_consume"][1, 64](out)
    np.testing.assert_array_equal(out, 6 * np.arange(32, 64))


def test_what_a_host_compiler_would_do_otherwise(plain):
    out = np.zeros(4, np.int32)
    plain["corners"][1, 1](out, 0, 1e20, 32)
    assert out.tolist() == [1, 2**31 - 1, -1, 0x00010203]


def test_the_heap_holds_8_mib(plain):
    counts = np.zeros(2, np.int32)
    plain["fill_heap"][1, 1](counts, 2**16)
    assert 64 < counts[0] == counts[1] < 128  # a GPU loses more of it to rounding


def test_printf_formats(plain, capfd):
    counts = np.zeros(1, np.int32)
    plain["formats"][1, 1](1, counts)
    cudrv.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "   -1|ff  |a|-1099511627776|7|   2.500|1e-09|wo|100%\n"
    assert counts[0] == 8


@pytest.mark.skipif(toolkit.find_nvcc() is None, reason="nvcc is not installed")
def test_a_whole_program():
    source = """
    #include <iostream>
    #include <vector>
    template <class T> __global__ void k(T* x) { x[threadIdx.x] = max(2, (int)sqrt(81.0f)) + blockDim.x; }
    int main() {
        int* x;
        cudaGraph_t graph;
        cudaMemPool_t pool;
        cudaHostAlloc(&x, 16, cudaHostAllocPortable), cudaGraphCreate(&graph, 0), cudaDeviceGetMemPool(&pool, 0);
        k<<<1, 4>>>(x);
        std::cout << std::vector<int>(x, x + 4)[0] << std::endl;
    }"""
    x = np.zeros(2, np.int32)
    cudrv.kernel(source, "k<int>", compiler="nvcc")[1, 2](x)
    assert x.tolist() == [11, 11]
