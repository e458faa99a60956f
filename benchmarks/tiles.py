"""A stencil over arrays that are larger than the memory limit."""

import functools

import numpy as np

import cudrv
from benchmarks import peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, blocks, synchronize
from benchmarks.transfers import BOTH_WAYS, GIB, limited, pinned

ROWS_OF_DATA, WIDTH = 1 << 15, 1 << 14
LIMIT = 512 << 20
SOURCE = r"""
extern "C" __global__ void smooth(const float* in, float* out, int n, int width) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i < width ? i : i - width] + in[i] + in[i + width < n ? i + width : i];
}"""
data = functools.cache(lambda: peers.random(ROWS_OF_DATA * WIDTH).reshape(-1, WIDTH))

tiles = Row(
    "tiles",
    "A stencil from 2 GiB to another 2 GiB, under a limit of 512 MiB",
    rounds=7,
    patience=2,
    targets=[Target("cudrv", ("CuPy",), 1 / 4.5), Target("cudrv", (BOTH_WAYS,), 1 / 0.8, goal=True)],
    nbytes=ROWS_OF_DATA * WIDTH * 4,
)


def _filtering(work):
    source = data()
    out = np.ones_like(source)
    yield timed(lambda: work(source, out))
    for row, found in enumerate(out):
        assert np.array_equal(found, source[max(row - 1, 0)] + source[row] + source[min(row + 1, len(out) - 1)])


@tiles.add("cudrv", "ours")
def _():
    smooth = cudrv.kernel(SOURCE, "smooth")
    with limited(LIMIT) as state:

        def work(volume, out):
            with state:
                for source, target in cudrv.tiles(cudrv.readonly(volume), cudrv.writeonly(out), halo=1):
                    smooth[blocks(target.size), BLOCK](source, target, target.size, WIDTH)

        yield from _filtering(work)


@tiles.add("CuPy", "peer", "cupy")
def _():
    import cupy

    smooth, rows = cupy.RawKernel(SOURCE, "smooth"), LIMIT // 2 // (4 * WIDTH) - 2
    pages = [cupy.empty((rows + 2, WIDTH), np.float32) for _ in range(2)]

    def work(volume, out):
        for start in range(0, len(volume), rows):
            stop = min(start + rows, len(volume))
            low, high = max(start - 1, 0), min(stop + 1, len(volume))
            source, target = (page[: high - low] for page in pages)
            source.set(volume[low:high])
            smooth((blocks(target.size),), (BLOCK,), (source, target, np.int32(target.size), np.int32(WIDTH)))
            target[start - low : stop - low].get(out=out[start:stop])
        synchronize()

    yield from _filtering(work)


@tiles.add(BOTH_WAYS, "limit")
def _():
    with pinned() as move:
        yield timed(lambda: [move(GIB // 2, GIB // 2) for _ in range(2 * tiles.nbytes // GIB)])


ROWS = [tiles]
