"""Heat diffusion that stays on the GPU, and is edited on the host midway."""

import argparse

import numpy as np
from numpy.typing import NDArray

import cudrv

diffuse = cudrv.kernel(r"""
#include <cudrv.h>
__global__ void diffuse(cudrv::view<const float, 2> u, cudrv::view<float, 2> next) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (u.contains(y - 1, x - 1) && u.contains(y + 1, x + 1))
        next(y, x) = 0.2f * (u(y, x) + u(y - 1, x) + u(y + 1, x) + u(y, x - 1) + u(y, x + 1));
}""")


def advance(plate: NDArray[np.float32], scratch: NDArray[np.float32], pairs: int) -> None:
    step = diffuse.over(plate)
    for _ in range(pairs):
        step(plate, scratch)
        step(scratch, plate)


def advance_with_numpy(plate: NDArray[np.float32], pairs: int) -> None:
    for _ in range(2 * pairs):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] = 0.2 * (plate[1:-1, 1:-1] + around)


def main(size: int, pairs: int) -> None:
    plate = np.zeros((size, size), np.float32)
    plate[size // 4 : -size // 4, size // 4 : -size // 4] = 100
    scratch, expected = plate.copy(), plate.copy()
    ice = np.s_[size // 3 : size // 2, size // 3 : size // 2]

    with cudrv.run(plate, scratch):  # both stay on the GPU, and are read-only on the host
        advance(plate, scratch, pairs)
        print(f"Midway, the mean temperature is {plate.mean():.2f}")  # a read fetches the plate
        with cudrv.modify(plate) as view:
            view[ice] = -50
        advance(plate, scratch, pairs)

    advance_with_numpy(expected, pairs)
    expected[ice] = -50
    advance_with_numpy(expected, pairs)
    np.testing.assert_allclose(plate, expected, atol=1e-2)
    stats = cudrv.stats()
    print(f"Matches NumPy after {stats.launches} launches, {stats.uploads} uploads and {stats.downloads} downloads")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    main(*((48, 10) if parser.parse_args().small else (1024, 250)))
