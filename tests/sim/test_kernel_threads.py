"""How threads work together. These run on a GPU too, which is what shows that the simulator agrees."""

import re

import numpy as np
import pytest

import cudrv

SOURCE = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
#define ALL 0xffffffffu

__device__ int rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

__global__ void coordinates(int* out, bool barrier) {
    if (barrier) __syncthreads();
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int* own = out + 6 * (block * blockDim.x * blockDim.y * blockDim.z + rank());
    own[0] = blockIdx.z, own[1] = blockIdx.y, own[2] = blockIdx.x;
    own[3] = threadIdx.z, own[4] = threadIdx.y, own[5] = threadIdx.x;
}

__global__ void transpose(const float* __restrict__ in, float* __restrict__ out, int n) {
    __shared__ float tile[16][17];
    tile[threadIdx.y][threadIdx.x] = in[(blockIdx.y * 16 + threadIdx.y) * n + blockIdx.x * 16 + threadIdx.x];
    __syncthreads();
    out[(blockIdx.x * 16 + threadIdx.y) * n + blockIdx.y * 16 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

__device__ int* scratch() { extern __shared__ __align__(16) char bytes[]; return (int*)bytes; }

__global__ void __launch_bounds__(1024) prefix_sums(int* x) {
    extern __shared__ int sums[];
    __shared__ int first;
    int t = threadIdx.x;
    x += blockIdx.x * blockDim.x;
    scratch()[t] = x[t];
    if (t == 0) first = x[0];
    for (int step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        int earlier = t >= step ? sums[t - step] : 0;
        __syncthreads();
        sums[t] += earlier;
    }
    x[t] = sums[t] - first;
}

__global__ void block_votes(int* out) {
    int t = threadIdx.x;
    out += 5 * t;
    out[0] = __syncthreads_count(t % 3 == 0);
    out[1] = __syncthreads_and(t < 100) != 0;
    out[2] = __syncthreads_and(t != 70) != 0;
    out[3] = __syncthreads_or(t == 99) != 0;
    out[4] = __syncthreads_or(0) != 0;
}

__global__ void reverse_some(int* x, int n) {
    __shared__ int staged[256];
    if (threadIdx.x >= n) return;
    staged[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = staged[n - 1 - threadIdx.x];
}

__global__ void shuffles(double* out, int width) {
    int t = rank();
    out[t] = __shfl_sync(ALL, t + 0.5, 37, width);
    out[64 + t] = __shfl_up_sync(ALL, (float)t, 3, width);
    out[128 + t] = __shfl_down_sync(ALL, (long long)t << 32, 3, width) >> 32;
    out[192 + t] = __shfl_xor_sync(ALL, t, 9, width);
}

__global__ void warp_votes(const int* x, unsigned* out) {
    int t = threadIdx.x, v = x[t], same;
    out += 8 * t;
    out[0] = __ballot_sync(ALL, v & 2);
    out[1] = __any_sync(ALL, t == 40) != 0;
    out[2] = __all_sync(ALL, t != 40) != 0;
    out[3] = __match_any_sync(ALL, v);
    out[4] = __match_all_sync(ALL, t < 32 ? 1 : v, &same);
    out[5] = __reduce_add_sync(ALL, v);
    out[6] = __reduce_max_sync(ALL, v);
    out[7] = __reduce_xor_sync(ALL, (unsigned)v);
}

__global__ void divergent(int* out) {
    __shared__ int mail[32];
    int t = threadIdx.x, v = t;
    if (t & 1) {
        for (int step = 2; step < 32; step *= 2) v += __shfl_xor_sync(0xaaaaaaaau, v, step);
    } else {
        v = __shfl_sync(0x55555555u, v, 30);
    }
    mail[t] = v;
    __syncwarp();
    out[t] = mail[t ^ 1];
}

__global__ void active(unsigned* out) { out[threadIdx.x] = __activemask(); }

__global__ void atomics(int* i, unsigned* u, unsigned long long* wide, float* f, double* d) {
    int t = blockIdx.x * blockDim.x + threadIdx.x;
    atomicAdd(i, 2), atomicSub(i + 1, 1), atomicMin(i + 2, 5 - t), atomicMax(i + 3, t);
    atomicAdd(i + 5, atomicExch(i + 4, 7));
    atomicOr(u, 1u << t % 20), atomicXor(u + 1, t * t), atomicInc(u + 2, 6), atomicDec(u + 3, 6);
    atomicAnd(u + 4, ~(1u << t % 4));
    atomicAdd(wide, 1ull << 33), atomicAdd(f, 0.5f), atomicAdd(d, 0.25);
}

__device__ float atomicMax(float* address, float value) {
    int old = __float_as_int(*address), seen;
    do old = atomicCAS((int*)address, seen = old, __float_as_int(fmaxf(value, __int_as_float(old))));
    while (old != seen);
    return __int_as_float(old);
}

__global__ void locked(int* lock, volatile int* total, float* most) {
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    int seen = *total;
    __nanosleep(100);
    *total = seen + 1;
    __threadfence();
    atomicExch(lock, 0);
    atomicMax(most, float(threadIdx.x));
}

__global__ void tiles(const int* x, int* out) {
    cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
    int v = x[block.thread_rank()];
    out += 5 * block.thread_rank();
    block.sync();
    out[0] = cg::reduce(tile, v, cg::plus<int>());
    out[1] = cg::inclusive_scan(tile, v);
    out[2] = tile.shfl(v, 2);
    out[3] = tile.meta_group_rank();
    out[4] = tile.ballot(tile.thread_rank() < 3);
}

__global__ void rotate(int* x, int turns) {
    __shared__ int held[64];
    extern __shared__ int sums[];
    cg::grid_group grid = cg::this_grid();
    int i = grid.thread_rank(), t = threadIdx.x;
    sums[t] = 0;
    while (turns--) {
        held[t] = x[(i + 70) % grid.size()];
        sums[t] += blockIdx.x;
        grid.sync();
        x[i] = held[t];
        grid.sync();
    }
    x[i] += 1000 * sums[t];
}

__global__ void spin(long long* waited, long long cycles) {
    long long start = clock64();
    while ((waited[threadIdx.x] = clock64() - start) < cycles) {}
}

__global__ void greet() {
    if (threadIdx.x == 1) printf("block %d says %.2f %s\n", blockIdx.x, 1.5f, "hello");
}
"""


@pytest.fixture(scope="module")
def kernels():
    return cudrv.module(SOURCE, re.findall(r"__global__ void (?:__\S+ )?(\w+)", SOURCE))


@pytest.fixture
def digits():
    return np.random.default_rng(0).integers(0, 10, 64, np.int32)


@pytest.mark.parametrize("barrier", [False, True])
def test_three_dimensional_grids(kernels, barrier):
    out = np.zeros((2, 3, 4, 3, 2, 5, 6), np.int32)
    kernels["coordinates"][(4, 3, 2), (5, 2, 3)](out, barrier)
    np.testing.assert_array_equal(out, np.moveaxis(np.indices(out.shape[:-1]), 0, -1))


def test_static_shared_memory(kernels):
    matrix = np.arange(48 * 48, dtype=np.float32).reshape(48, 48)
    out = np.zeros_like(matrix)
    kernels["transpose"][(3, 3), (16, 16)](matrix, out, 48)
    np.testing.assert_array_equal(out, matrix.T)


@pytest.mark.parametrize(("block", "shared"), [(1, 4), (33, 132), (1024, 4096), (64, 60_000)])
def test_dynamic_shared_arrays_are_one_and_apart_from_static_ones(kernels, block, shared):
    x = np.random.default_rng(block).integers(0, 100, (3, block), np.int32)
    expected = x.cumsum(axis=1) - x[:, :1]
    kernels["prefix_sums"].configure(3, block, shared=shared)(x)
    np.testing.assert_array_equal(x, expected)


def test_barriers_that_vote(kernels):
    out = np.zeros((100, 5), np.int32)
    kernels["block_votes"][1, 100](out)
    assert out.tolist() == [[34, 1, 0, 1, 0]] * 100


def test_a_barrier_does_not_wait_for_threads_that_have_left(kernels):
    x = np.arange(70, dtype=np.int32)
    kernels["reverse_some"][1, 256](x, 70)
    assert x.tolist() == list(range(69, -1, -1))


@pytest.mark.parametrize("width", [32, 16, 8])
def test_shuffles(kernels, width):
    out = np.zeros((4, 64))
    kernels["shuffles"][1, (4, 16)](out, width)
    t = np.arange(64)
    first = t - t % width
    np.testing.assert_array_equal(out[0], first + 37 % width + 0.5)
    np.testing.assert_array_equal(out[1], np.where(t - 3 >= first, t - 3, t))
    np.testing.assert_array_equal(out[2], np.where(t + 3 < first + width, t + 3, t))
    np.testing.assert_array_equal(out[3], np.where(t ^ 9 < first + width, t ^ 9, t))


def test_warp_votes_matches_and_reductions(kernels, digits):
    out = np.zeros((64, 8), np.uint32)
    kernels["warp_votes"][1, 64](digits, out)

    def mask(truths):
        return sum(1 << int(lane) for lane in np.flatnonzero(truths))

    for t, value in enumerate(digits):
        second = t >= 32
        warp = digits[32:] if second else digits[:32]
        votes = [mask(warp & 2), second, not second, mask(warp == value), 0 if second else 2**32 - 1]
        assert out[t].tolist() == [*votes, warp.sum(), warp.max(), np.bitwise_xor.reduce(warp)]


def test_halves_of_a_warp_shuffle_apart(kernels):
    out = np.zeros(32, np.int32)
    kernels["divergent"][1, 32](out)
    assert out.tolist() == [256, 30] * 16


def test_the_active_mask_of_a_partial_warp(kernels):
    out = np.zeros(37, np.uint32)
    kernels["active"][1, 37](out)
    assert out.tolist() == [2**32 - 1] * 32 + [31] * 5


def test_atomics(kernels):
    i, u = np.zeros(6, np.int32), np.array([0, 0, 0, 0, 255], np.uint32)
    wide, f, d = np.zeros(1, np.uint64), np.zeros(1, np.float32), np.zeros(1)
    kernels["atomics"][3, 100](i, u, wide, f, d)
    assert i.tolist() == [600, -300, -294, 299, 7, 7 * 299]
    assert u.tolist() == [2**20 - 1, np.bitwise_xor.reduce(np.arange(300) ** 2), 300 % 7, -300 % 7, 240]
    assert (wide[0], f[0], d[0]) == (300 << 33, 150, 75)


def test_locks_and_loops_built_on_compare_and_swap(kernels):
    lock, total, most = np.zeros(1, np.int32), np.zeros(1, np.int32), np.zeros(1, np.float32)
    kernels["locked"][2, 40](lock, total, most)
    assert (lock[0], total[0], most[0]) == (0, 80, 39)


def test_tiles(kernels, digits):
    out = np.zeros((8, 8, 5), np.int32)
    kernels["tiles"][1, 64](digits, out)
    x = digits.reshape(8, 8)
    expected = np.broadcast_arrays(x.sum(1, keepdims=True), x.cumsum(1), x[:, 2:3], np.arange(8)[:, None], 7)
    np.testing.assert_array_equal(out, np.stack(expected, -1))


def test_blocks_keep_their_shared_memory_across_a_grid_barrier(kernels):
    x = np.arange(5 * 64, dtype=np.int32)
    expected = np.roll(x, -3 * 70) + 3000 * (x // 64)
    kernels["rotate"].configure(5, 64, shared=256, cooperative=True)(x, 3)
    np.testing.assert_array_equal(x, expected)


def test_the_clock_advances(kernels):
    waited = np.zeros(64, np.int64)
    kernels["spin"][1, 64](waited, 100_000)
    assert waited.min() >= 100_000


def test_printf(kernels, capfd):
    kernels["greet"][2, 4]()
    cudrv.synchronize()
    assert sorted(capfd.readouterr().out.splitlines()) == [f"block {n} says 1.50 hello" for n in (0, 1)]
