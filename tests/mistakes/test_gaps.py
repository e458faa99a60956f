"""With no flag, a write just outside a plain array raises, and damages nothing."""

import numpy as np
import pytest

import cudrv

pytestmark = pytest.mark.usefixtures("state")

SOURCE = r"""
#define EACH(i) for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
template <class T> __global__ void copy(const T* x, T* y, long long n) { EACH(i) y[i] = x[i]; }
template <class T> __global__ void add(const T* x, T* y, long long n) { EACH(i) y[i] += x[i]; }
__global__ void poke(float* first, float* second, long long i, long long j) { first[i] = 1; second[j] = 2; }
__global__ void flood(float* first, float* second, long long n) { EACH(i) first[i] = 1; *second += 1; }
"""
TYPES = {"unsigned char": np.uint8, "float": np.float32, "double": np.float64}
kernels = cudrv.module(SOURCE, ["poke", "flood", *(f"{name}<{t}>" for name in ("copy", "add") for t in TYPES)])


@pytest.mark.parametrize("warm", [0, 3])
@pytest.mark.parametrize("ctype", TYPES)
@pytest.mark.parametrize("name", ["copy", "add"])
def test_one_element_too_many(name, ctype, warm):
    launch, x, y = kernels[f"{name}<{ctype}>"][2, 32], np.zeros(64, TYPES[ctype]), np.zeros(64, TYPES[ctype])
    for _ in range(warm):
        launch(x, y, 64)
    x[:] = 1
    with pytest.raises(cudrv.BoundsError, match=rf"\* y\) of {name}<.*past the end.*check-bounds"):
        launch(x, y, 65)
    assert not y.any()
    launch(x, y, 64)
    assert (y == 1).all()


@pytest.mark.parametrize("warm", [0, 3])
@pytest.mark.parametrize("size", [3, 64, 300_000])
def test_the_right_argument_is_blamed(size, warm):
    launch, (first, second) = kernels["poke"][1, 1], np.zeros((2, size), np.float32)
    for _ in range(warm):
        launch(first, second, 0, size - 1)
    for i, j, blame in [
        (size, 0, "first.*past the end"),
        (-1, 0, "first.*before the start"),
        (0, size + 2, "second.*past the end"),
        (0, -2, "second.*before the start"),
    ]:
        with pytest.raises(cudrv.BoundsError, match=blame):
            launch(first, second, i, j)


@pytest.mark.parametrize("warm", [0, 3])
def test_an_overrun_that_reaches_the_next_argument_does_not_damage_it(warm):
    first, second = np.zeros((2, 64), np.float32)
    for _ in range(warm):
        kernels["flood"][1, 1](first.copy(), second.copy(), 64)
    with pytest.raises(cudrv.BoundsError, match="first"):
        kernels["flood"][1, 1](first, second, 180)
    assert not second.any()


def test_views_that_overlap_have_no_gap_between_them():
    a = np.zeros(8, np.float32)
    kernels["poke"][1, 1](a[:5], a[4:], 4, 3)
    assert a.tolist() == [0, 0, 0, 0, 1, 0, 0, 2]
    with pytest.raises(cudrv.BoundsError, match=r"second.*past the end"):
        kernels["poke"][1, 1](a[:5], a[4:], 0, 4)
