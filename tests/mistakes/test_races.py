"""check-races. Each kernel is correct when `ordered` is 1, and has a race when it is 0."""

import re

import numpy as np
import pytest

import cudrv

SOURCE = r"""
#include <cooperative_groups.h>
#define T threadIdx.x
__device__ unsigned finished;
__device__ int lock;

__global__ void reverse(int* y, int ordered) {
    __shared__ int tile[64];
    tile[T] = T;  // the write
    if (ordered) __syncthreads();
    y[blockIdx.x * 64 + T] = tile[63 - T];  // the read
}
__global__ void reuse(int* y, int ordered) {
    __shared__ int tile[64];
    for (int round = 0; round < 3; round++) {
        tile[T] = T + round;
        __syncthreads();
        y[blockIdx.x * 64 + T] += tile[63 - T];
        if (ordered) __syncthreads();
    }
}
__global__ void in_a_warp(int* y, int ordered) {
    __shared__ int tile[64];
    tile[T] = T;
    __syncwarp();
    y[blockIdx.x * 64 + T] = tile[T ^ (ordered ? 31 : 32)];
}
__global__ void half_a_warp(int* y, int ordered) {
    __shared__ int tile[64];
    tile[T] = T;
    __syncwarp(T & 16 ? 0xFFFF0000 : 0xFFFF);
    y[blockIdx.x * 64 + T] = tile[T ^ (ordered ? 15 : 16)];
}
__global__ void named_barriers(int* y, int ordered) {
    __shared__ int tile[32];
    if (T < 32) {
        if (ordered) tile[T] = T;
        asm volatile("bar.arrive 1, 64;" ::: "memory");
        if (!ordered) tile[T] = T;
    } else {
        asm volatile("bar.sync 1, 64;" ::: "memory");
        y[blockIdx.x * 64 + T] = tile[T - 32];
    }
}
__global__ void counts(int* y, int ordered) { if (ordered) atomicAdd(y, 1); else *y += 1; }
__global__ void histogram(int* y, int ordered) {
    __shared__ int bins[64];
    bins[T] = 0;
    __syncthreads();
    atomicAdd(bins + T % 4, 1);
    if (ordered) __syncthreads();
    atomicAdd(y + T, bins[T]);
}
__global__ void between_blocks(int* y, int ordered) {
    y[blockIdx.x * 64 + T] = T + 1;
    __syncthreads();
    y[256 + blockIdx.x * 64 + T] = y[(ordered ? blockIdx.x * 64 : 0) + 63 - T];
}
__global__ void last_block(int* y, int ordered) {
    __shared__ bool is_last;
    y[blockIdx.x * 64 + T] = 1;
    if (ordered) __threadfence();
    __syncthreads();
    if (T == 0) is_last = atomicAdd(&finished, 1) == gridDim.x - 1;
    __syncthreads();
    if (is_last) for (int block = 0; block < gridDim.x; block++) y[256 + T] += y[block * 64 + T];
    if (is_last && T == 0) finished = 0;
}
__global__ void locked(int* y, int ordered) {
    while (atomicCAS(&lock, 0, 1)) {}
    __threadfence();
    if (ordered) *y += 1;
    __threadfence();
    atomicExch(&lock, 0);
    if (!ordered) *y += 1;
}
__global__ void signalled(int* y, int ordered) {
    volatile int* flag = y + 1;
    if (blockIdx.x == 1 && T == 0) { *y = 5; if (ordered) __threadfence(); *flag = 1; }
    if (blockIdx.x == 0 && T == 0) { while (!*flag) {} __threadfence(); y[2] = *y; y[1] = 0; }
}
__global__ void bytes(int* y, int ordered) { ((char*)y)[(blockIdx.x * 64 + T) / (ordered ? 1 : 2)] = T + 1; }
__global__ void one_value(int* y, int ordered) { *y = ordered ? 1 : T + 1; }
__global__ void guess(int* y, int ordered) {
    int old = *y, seen;
    while ((seen = atomicCAS(y, old, old + 1)) != old) old = seen;
    if (!ordered) *y = 0;
}
__global__ void heap(int* y, int ordered) {
    volatile int* own = new int[2];
    ((int*)own)[T % 2] = T;
    y[ordered ? blockIdx.x * 64 + T : 0] = own[T % 2];
    delete[] own;
}
__global__ void whole_grid(int* y, int ordered) {
    y[blockIdx.x * 64 + T] = 1;
    if (ordered) cooperative_groups::this_grid().sync();
    y[256 + blockIdx.x * 64 + T] = y[255 - blockIdx.x * 64 - T];
}
__global__ void shift(const int* x, int* y) { y[T] = x[T + 1]; }
"""
NAMES = [line.split()[2].partition("(")[0] for line in SOURCE.splitlines() if line.startswith("__global__")]
kernels = cudrv.module(SOURCE, NAMES)


def run(name, ordered):
    kernels[name].configure(4, 64, cooperative=name == "whole_grid")(y := np.zeros(512, np.int32), ordered)
    return y


@pytest.mark.sim
@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_race_is_found_only_where_nothing_orders_the_accesses(state, name):
    expected = run(name, 1)
    cudrv.configure(flags="check-races")
    with pytest.raises(cudrv.RaceError, match=f"^{name} has a race"):
        run(name, 0)
    assert np.array_equal(run(name, 1), expected)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_no_check_complains_of_the_correct_kernels(state, name):
    expected = run(name, 1)
    cudrv.configure(flags="check")
    assert np.array_equal(run(name, 1), expected)


@pytest.mark.sim
def test_the_report_names_both_threads_and_both_lines(state):
    cudrv.configure(flags="check")
    write, read = (1 + SOURCE[: SOURCE.index(f"// the {what}")].count("\n") for what in ("write", "read"))
    with pytest.raises(cudrv.RaceError) as caught:
        run("reverse", 0)
    assert isinstance(caught.value, cudrv.Error)
    assert re.match(
        r"reverse has a race on the __shared__ variable tile\. Nothing orders\n"
        rf"  the read by block \(0, 0, 0\), thread \(31, 0, 0\), at <kernel>:{read}:\n.*// the read\n"
        rf"  and the write by block \(0, 0, 0\), thread \(32, 0, 0\), at <kernel>:{write}:\n.*\n.*__syncthreads",
        str(caught.value),
    )


@pytest.mark.sim
def test_a_race_that_comes_from_passing_one_array_twice(state):
    cudrv.configure(flags="check-races")
    a = np.arange(9, dtype=np.int32)
    kernels["shift"][1, 8](a, a.copy())
    with pytest.raises(cudrv.RaceError, match="index 1 of parameter"):
        kernels["shift"][1, 8](a, a)


def test_the_primitives_of_cub_pass(state):
    source = """
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    __global__ void k(int* y) {
        typedef cub::BlockRadixSort<int, 64, 2> Sort;
        __shared__ union {
            Sort::TempStorage sort;
            cub::BlockScan<int, 64>::TempStorage scan;
            cub::BlockReduce<int, 64>::TempStorage reduce;
        } room;
        int keys[2] = {y[2 * threadIdx.x], y[2 * threadIdx.x + 1]};
        Sort(room.sort).Sort(keys);
        __syncthreads();
        cub::BlockScan<int, 64>(room.scan).InclusiveSum(keys, keys);
        __syncthreads();
        int total = cub::BlockReduce<int, 64>(room.reduce).Sum(keys);
        y[2 * threadIdx.x] = threadIdx.x ? keys[0] : total, y[2 * threadIdx.x + 1] = keys[1];
    }"""
    cudrv.configure(flags="check")
    cudrv.kernel(source, "k")[1, 64](y := np.random.default_rng(1).permutation(128).astype(np.int32))
    sums = np.arange(128).cumsum()
    assert y.tolist() == [sums.sum(), *sums[1:]]


@pytest.mark.gpu
def test_a_gpu_says_that_it_needs_the_simulator(state):
    cudrv.configure(flags="check-races")
    with pytest.raises(cudrv.Error, match="needs the simulator"):
        run("reverse", 1)
