"""Solve Poisson's equation by conjugate gradient. Vectors stay on the GPU, and the host checks convergence."""

import argparse

import numpy as np
from numpy.typing import NDArray

import cudrv

Vector = NDArray[np.float64]

kernels = cudrv.module(
    r"""
__global__ void laplacian(const double* x, double* y, int side) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / side, column = i % side;
    if (row >= side) return;
    y[i] = 4 * x[i] - (row > 0 ? x[i - side] : 0) - (row < side - 1 ? x[i + side] : 0)
                    - (column > 0 ? x[i - 1] : 0) - (column < side - 1 ? x[i + 1] : 0);
}

__global__ void axpby(double a, const double* x, double b, double* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + b * y[i];
}

__global__ void dot(const double* x, const double* y, double* total, int n) {
    double sum = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += x[i] * y[i];
    for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(0xffffffff, sum, offset);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}""",
    ["laplacian", "axpby", "dot"],
)


def dot(x: Vector, y: Vector) -> float:
    total = np.zeros(1)  # no `run` names it, so it holds its result when the call returns
    kernels["dot"].over(x.size, block=256, grid_stride=True)(x, y, total, x.size)
    return float(total[0])


def solve(b: Vector, tolerance: float = 1e-10) -> tuple[Vector, int]:
    """The solution, and the number of iterations that it took."""
    n, side = b.size, len(b)
    laplacian, axpby = kernels["laplacian"].over(n), kernels["axpby"].over(n)
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    product = np.zeros_like(b)
    with cudrv.run(x, residual, direction, product):
        error = initial_error = dot(residual, residual)
        for iteration in range(n):
            if error <= tolerance**2 * initial_error:
                return x, iteration  # leaving the block brings x back
            laplacian(direction, product, side)
            length = error / dot(direction, product)
            axpby(length, direction, 1, x, n)
            axpby(-length, product, 1, residual, n)
            error, previous = dot(residual, residual), error
            axpby(1, residual, error / previous, direction, n)
    raise ArithmeticError(f"No convergence in {n} iterations.")


def main(side: int) -> None:
    expected = np.random.default_rng(0).random((side, side))
    padded = np.pad(expected, 1)
    b = 4 * expected - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
    x, iterations = solve(b)
    np.testing.assert_allclose(x, expected, atol=1e-5)
    print(f"Matches NumPy: {b.size} unknowns in {iterations} iterations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    main(20 if parser.parse_args().small else 512)
