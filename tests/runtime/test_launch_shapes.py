"""Grids, blocks, shared memory, and the choice of them by occupancy."""

import math

import numpy as np
import pytest
from shared_kernels import nothing_happens

import cudrv
from cudrv._compile import toolkit

pytestmark = pytest.mark.usefixtures("state")

shapes = cudrv.module(
    """
    #include <cooperative_groups.h>
    __device__ void report(int* out) {
        if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
        unsigned all[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
        for (int i = 0; i < 6; ++i) out[i] = all[i];
    }
    __global__ void shape(int* out) { report(out); }
    __global__ void __launch_bounds__(96) bounded(int* out) { report(out); }
    __global__ void visit(int* cells, int w, int h, int d) {
        int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        int z = blockIdx.z * blockDim.z + threadIdx.z;
        if (x < w && y < h && z < d) cells[(z * h + y) * w + x] += 1;
    }
    __global__ void stash(int* out, int last) {
        __shared__ volatile char fixed[16384];
        extern __shared__ volatile char dynamic[];
        fixed[last % 16384] = 3;
        dynamic[last] = 4;
        *out = fixed[last % 16384] + dynamic[last];
    }
    __global__ void mirror(int* cells) {
        cells[blockIdx.x] = blockIdx.x;
        cooperative_groups::this_grid().sync();
        cells[gridDim.x + blockIdx.x] = cells[gridDim.x - 1 - blockIdx.x];
    }
    """,
    ["shape", "bounded", "visit", "stash", "mirror"],
)
shape = shapes["shape"]


def observed(launch):
    """The grid and block of a first launch, which later ones must share."""
    out = cudrv.zeros((2, 2, 3), np.int32)
    for each in out:
        launch(each)
    first, second = np.asarray(out).tolist()
    assert first == second
    return tuple(map(tuple, first))


@pytest.mark.parametrize(
    ("grid", "block", "expected"),
    [
        (3, 5, ((3, 1, 1), (5, 1, 1))),
        ((2, 3), (4,), ((2, 3, 1), (4, 1, 1))),
        ((1, 2, 3), (4, 5, 6), ((1, 2, 3), (4, 5, 6))),
        (np.int64(2), [np.uint8(3), 2], ((2, 1, 1), (3, 2, 1))),
    ],
)
def test_ints_and_tuples_give_the_grid_and_block(grid, block, expected):
    assert observed(shape[grid, block]) == observed(shape.configure(grid, block)) == expected


@pytest.mark.parametrize(
    ("grid", "block", "error", "message"),
    [
        (1, 1025, ValueError, "1025.*1024"),
        (1, (32, 33), ValueError, "1056.*1024"),
        (1, (1, 1, 65), ValueError, "64 in z"),
        (1, 0, ValueError, "no threads"),
        ((1, 65536), 1, ValueError, "65535 in y"),
        (2**32 + 1, 1, ValueError, "too large"),
        (-1, 1, ValueError, "negative"),
        ((1, 1, 1, 1), 1, ValueError, "three"),
        (1.5, 1, TypeError, "//"),
        (None, 1, TypeError, "grid"),
    ],
)
def test_a_shape_that_the_device_cannot_run_is_refused(grid, block, error, message):
    with nothing_happens(), pytest.raises(error, match=message):
        shape[grid, block](np.zeros(6, np.int32))


@pytest.mark.parametrize(
    "launcher",
    [lambda n: shape[n, 32], lambda n: shape.configure(n, 32), shape.over],
    ids=["index", "configure", "over"],
)
def test_a_float_extent_works_only_if_whole_whatever_ran_before(launcher):
    assert observed(launcher(14 / 2)) == observed(launcher(7)) == observed(launcher(7.0))
    for bad in (15 / 2, math.inf, math.nan):
        with pytest.raises(TypeError, match=r"Round (it )?up"):
            launcher(bad)


def test_a_launch_with_no_shape_or_too_many_parts_shows_how():
    with pytest.raises(TypeError, match=r"shape\[grid, block\]"):
        shape(None)
    for key in (4, (1, 32, 0)):
        with pytest.raises(TypeError, match=r"k\[grid, block\]"):
            shape[key]


def test_an_empty_grid_does_nothing_but_still_checks_its_arguments():
    out = np.full(6, 9, np.int32)
    for launch in (shape[0, 32], shape[(2, 0), 32], shape.over(0), shape.over((5, 0), grid_stride=True)):
        with nothing_happens():
            launch(cudrv.writeonly(out))
        with pytest.raises(TypeError, match="int32"):
            launch(np.zeros(6))
    assert (out == 9).all()


@pytest.mark.parametrize("extent", [(1,), (1025,), (33, 70), (70, 1), (5, 3, 41), (1, 1, 70)], ids=str)
def test_over_covers_each_cell_once(extent):
    w, h, d = (*extent, 1, 1)[:3]
    cells = np.zeros((d, h, w), np.int32)
    shapes["visit"].over(extent)(cells, w, h, d)
    assert (cells == 1).all()


def test_over_rounds_the_grid_up_for_a_given_block():
    assert observed(shape.over(65, block=32)) == ((3, 1, 1), (32, 1, 1))
    assert observed(shape.over((64, 9), block=(32, 4))) == ((2, 3, 1), (32, 4, 1))


@pytest.mark.parametrize("extent", [200, (40, 7), (3, 3, 3)])
def test_launch_bounds_limit_the_block(extent):
    bounded = shapes["bounded"]
    assert bounded.attributes.max_threads_per_block == 96
    assert math.prod(observed(bounded.over(extent))[1]) <= 96
    with pytest.raises(ValueError, match="at most 96"):
        bounded[1, 128]


@pytest.mark.parametrize("extent", [2**40, (2**20, 2**20)])
def test_grid_stride_caps_the_grid_at_what_fills_the_device(extent):
    grid, block = observed(shape.over(extent, grid_stride=True))
    assert 1024 <= math.prod(grid + block) / cudrv.device().multiprocessors <= 2048
    assert observed(shape.over(10, grid_stride=True))[0] == (1, 1, 1)


def test_shared_as_a_function_of_the_block_size_limits_the_block():
    _, block = observed(shape.over(100, shared=lambda threads: threads * 1024))
    assert 32 <= block[0] <= cudrv.device().max_shared_per_block // 1024


def test_shared_memory_past_48_kib_is_opted_into_counting_static_use():
    stash, most = shapes["stash"], cudrv.device().max_shared_per_block
    assert stash.attributes.shared_memory == 16384
    assert stash.attributes.registers > 0
    for nbytes in (40 << 10, most - 16384, 40 << 10, 1):
        for launch in (stash.configure(1, 1, shared=nbytes), stash.over(1, block=1, shared=nbytes)):
            out = np.zeros(1, np.int32)
            launch(out, nbytes - 1)
            assert out[0] == 7
    with pytest.raises(ValueError, match=f"{most + 1} bytes.*{most}"):
        stash.configure(1, 1, shared=most - 16383)
    with pytest.raises(ValueError, match=f"at most {most}"):
        stash.over(1, shared=lambda threads: most)


@pytest.mark.parametrize(("shared", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_shared_must_be_a_number_of_bytes(shared, error):
    with pytest.raises(error, match="shared"):
        shape.configure(1, 1, shared=shared)


def test_a_whole_float_for_shared_gets_the_same_answer_before_and_after_the_equal_int():
    def outcome():
        try:
            return observed(shape.configure(1, 1, shared=72.0))
        except TypeError as error:
            return str(error)

    before = outcome()
    observed(shape.configure(1, 1, shared=72))
    assert outcome() == before


def test_a_cooperative_grid_synchronises_and_must_fit():
    cells = cudrv.zeros(8, np.int32)
    for _ in range(2):
        cells.fill(-1)
        shapes["mirror"].configure(4, 1, cooperative=True)(cells)
        assert np.asarray(cells)[4:].tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="grid-stride"):
        shapes["mirror"].configure(10**6, 1, cooperative=True)


def test_over_launches_a_cooperative_grid():
    cells = cudrv.zeros(8, np.int32)
    shapes["mirror"].over(4, block=1)  # which must not be remembered in its place
    shapes["mirror"].over(4, block=1, cooperative=True)(cells)
    assert np.asarray(cells)[4:].tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="grid_stride=True"):
        shapes["mirror"].over(10**8, cooperative=True)
    cells = np.full(1 << 16, -1, np.int32)
    shapes["mirror"].over(10**8, grid_stride=True, cooperative=True)(cells)
    blocks = range(cells.max() + 1)
    assert cells[cells >= 0].tolist() == [*blocks, *reversed(blocks)]


def test_a_cluster_must_divide_the_grid():
    if not cudrv.device().cluster_launch:
        pytest.skip("this device has no clusters")
    assert observed(shape.configure((4, 2), 32, cluster=(2, 2)))[0] == (4, 2, 1)
    for cluster in (3, 0, 32):
        with pytest.raises(ValueError, match="cluster"):
            shape.configure(32, 32, cluster=cluster)


def test_a_kernels_own_cluster_is_checked_and_covered():
    if not cudrv.device().cluster_launch or toolkit.find_nvrtc() is None:
        pytest.skip("it needs a device with clusters, and NVRTC")
    paired = cudrv.kernel("__global__ void __cluster_dims__(2, 1, 1) k(int* out) { *out = gridDim.x; }", "k")
    out = np.zeros(1, np.int32)
    with nothing_happens(), pytest.raises(ValueError, match=r"multiple of the cluster \(2, 1, 1\)"):
        paired[3, 1](out)
    with pytest.raises(ValueError, match="differs from k's own"):
        paired.configure(4, 1, cluster=4)
    flat = cudrv.kernel("__global__ void __cluster_dims__(1, 2, 1) k(int* out) { *out = 1; }", "k")
    with nothing_happens():
        flat[0, 1](out)
    with pytest.raises(ValueError, match="1 to 8 blocks"):
        cudrv.kernel("__global__ void __cluster_dims__(16, 1, 1) k() {}", "k")[16, 1]
    for grid_stride in (False, True):
        paired.over(96, block=32, grid_stride=grid_stride)(out)
        assert out[0] == 4


def test_a_grid_that_counts_clusters_need_not_be_a_multiple_of_one():
    if not cudrv.device().cluster_launch or toolkit.find_nvrtc() is None:
        pytest.skip("it needs a device with clusters, and NVRTC")
    paired = cudrv.kernel("__global__ void __cluster_dims__(2, 1, 1) k() {}", "k")
    paired._plan().function.grid_of_clusters = True  # the simulator cannot build `__block_size__`
    assert callable(paired[3, 1])


def test_more_shapes_than_are_remembered_all_work():
    out = cudrv.zeros(6, np.int32)
    launches = [shape[grid, 1] for grid in range(1, 1200)]
    assert observed(launches[2]) == observed(shape[3, 1]) == ((3, 1, 1), (1, 1, 1))
    launches[-1](out)
    assert out[0].item() == 1199


@pytest.mark.gpu
def test_the_blocks_of_a_cluster_reach_each_others_shared_memory():
    if not cudrv.device().cluster_launch:
        pytest.skip("this device has no clusters")
    swap = cudrv.kernel(
        r"""
        #include <cooperative_groups.h>
        __global__ void swap(int* out) {
            __shared__ int mine;
            auto cluster = cooperative_groups::this_cluster();
            mine = blockIdx.x;
            cluster.sync();
            out[blockIdx.x] = *cluster.map_shared_rank(&mine, cluster.block_rank() ^ 1);
            cluster.sync();
        }""",
        "swap",
    )
    out = np.zeros(4, np.int32)
    swap.configure(4, 1, cluster=2)(out)
    assert out.tolist() == [1, 0, 3, 2]
