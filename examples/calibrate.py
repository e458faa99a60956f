"""Calibrate a memory-mapped stack of big-endian images that is larger than the memory limit."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import cudrv

calibrate = cudrv.kernel(r"""
#include <cudrv.h>
using Image = cudrv::view<const float, 2>;
__global__ void calibrate(cudrv::view<const unsigned short, 2> raw, Image dark, Image flat, cudrv::view<float, 2> out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (out.contains(y, x)) out(y, x) = (raw(y, x) - dark(y, x)) / flat(y, x);
}""")


def main(directory: Path, frames: int, side: int) -> None:
    random, shape = np.random.default_rng(0), (frames, side, side)
    raw = np.memmap(directory / "raw", ">u2", "w+", shape=shape)  # big-endian, as FITS files are
    for frame in raw:
        frame[:] = random.integers(1000, 60000, frame.shape)
    raw = np.memmap(directory / "raw", ">u2", "r", shape=shape)
    dark = random.uniform(90, 110, shape[1:]).astype(np.float32)
    flat = random.uniform(0.8, 1.2, shape[1:]).astype(np.float32)
    result = np.memmap(directory / "calibrated", np.float32, "w+", shape=shape)

    limit = raw.nbytes // 2
    cudrv.configure(memory_limit=limit)
    # Each frame of the result is held by itself, so the oldest spill to the file as the limit is reached.
    with cudrv.run(dark, flat, *result):
        for frame, out in zip(raw, result, strict=True):
            calibrate.over(out)(frame, dark, flat, cudrv.writeonly(out))

    for frame, out in zip(raw, result, strict=True):
        np.testing.assert_allclose(out, (frame - dark) / flat, rtol=1e-6)
    stats, mib = cudrv.stats(), 2**20
    assert stats.peak_bytes <= limit
    print(
        f"Matches NumPy: {(raw.nbytes + result.nbytes) / mib:.1f} MiB went through "
        f"{stats.peak_bytes / mib:.1f} MiB of device memory, with {stats.evictions} evictions"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *((32, 128) if parser.parse_args().small else (64, 1024)))
