r"""A templated histogram, embedded ahead of time and mapped over a Dask array.

No worker needs NVRTC. After editing histogram.cu, run this in its directory:

    cudrv embed histogram.cu -k 'of_uint8=histogram<unsigned char>' -k 'of_float32=histogram<float>' \
        --arch sm_80 --arch sm_90 -o histogram_kernels.py
"""

import argparse
from typing import Any

import dask.array as da
import histogram_kernels
import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import cudrv
from cudrv.dask import DevicePlugin

BINS, LOW, HIGH = 64, 0, 256


def count(block: NDArray[Any], kernel: cudrv.Kernel) -> NDArray[np.uint64]:
    counts = np.zeros((1, BINS), np.uint64)
    kernel.over(block.size, shared=4 * BINS, grid_stride=True)(block, block.size, LOW, HIGH, counts, BINS)
    return counts


def main(chunk: int) -> None:
    # The kernels travel with the tasks, so a worker on another machine needs none of these files.
    kernels = {"uint8": histogram_kernels.of_uint8, "float32": histogram_kernels.of_float32}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.register_plugin(DevicePlugin(memory_limit="50%"))
        for dtype, kernel in kernels.items():
            values = da.random.default_rng(0).triangular(0, 100, 255, 8 * chunk, chunks=chunk).astype(dtype)
            rows = values.map_blocks(count, kernel=kernel, new_axis=1, chunks=(1, BINS), meta=np.empty((0, 0), "u8"))
            counts = rows.sum(axis=0).compute()
            np.testing.assert_array_equal(counts, np.histogram(values.compute(), BINS, (LOW, HIGH))[0])
            print(f"Matches NumPy: {counts.sum()} {dtype} values in {values.npartitions} blocks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A templated histogram, mapped over a Dask array.")
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    main(2000 if parser.parse_args().small else 1 << 22)
