"""Smooth a volume on disk that is larger than the memory limit, a tile at a time."""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
from scipy import ndimage

import cudrv

smooth = cudrv.kernel(r"""
#include <cudrv.h>
// The mean of 3 x 3 x 3 voxels. Beyond an edge, the nearest voxel counts again.
__global__ void smooth(cudrv::view<const float, 3> in, cudrv::view<float, 3> out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (!out.contains(z, y, x)) return;
    auto near = [&](int index, int axis) { return min(max(index, 0), (int)in.shape[axis] - 1); };
    float sum = 0;
    for (int k = z - 1; k <= z + 1; k++)
        for (int j = y - 1; j <= y + 1; j++)
            for (int i = x - 1; i <= x + 1; i++)
                sum += in(near(k, 0), near(j, 1), near(i, 2));
    out(z, y, x) = sum / 27;
}""")


def main(directory: Path, side: int) -> None:
    random, shape = np.random.default_rng(0), (4 * side, side, side)
    with h5py.File(directory / "scan.h5", "w") as file:
        volume = file.create_dataset("volume", data=random.random(shape, np.float32), chunks=(4, side, side))
        out = file.create_dataset_like("smoothed", volume)

        limit = volume.nbytes * 3 // 4
        cudrv.configure(memory_limit=limit)
        for source, target in cudrv.tiles(cudrv.readonly(volume), cudrv.writeonly(out), halo=1, progress=True):
            smooth.over(target)(source, target)

        np.testing.assert_allclose(out[:], ndimage.uniform_filter(volume[:], 3, mode="nearest"), rtol=1e-5)
        stats, mib = cudrv.stats(), 2**20
        assert stats.peak_bytes <= limit
        print(
            f"Matches SciPy: {(volume.nbytes + out.nbytes) / mib:.1f} MiB went through "
            f"{stats.peak_bytes / mib:.1f} MiB of device memory, in {stats.launches} tiles"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), 32 if parser.parse_args().small else 256)
