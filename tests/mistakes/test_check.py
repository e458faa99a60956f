"""The flag `check`, and the plugin for users' own tests."""

import textwrap
import warnings

import numpy as np
import pytest

import cudrv

SOURCE = r"""
__global__ void fill(float* y, int width, int height) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column < width && row < height) y[row * width + column] = 1;
}
#line 1 "library.h"
__device__ int rank() { return threadIdx.y * blockDim.x + threadIdx.x; }
#line 8 "<kernel>"
__global__ void ranked(float* y) { y[rank()] = 1; }
__global__ void rows(float** table, int n) { for (int i = 0; i < n; i++) *table[i] = 1; }
"""
kernels = cudrv.module(SOURCE, ["fill", "ranked", "rows"])


@pytest.fixture
def check(state):
    cudrv.configure(flags="check")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def test_it_includes_the_other_checks(check):
    with pytest.raises(cudrv.BoundsError, match="index 6 "):
        kernels["fill"].over((7, 1))(np.zeros(6, np.float32), 7, 1)
    with pytest.raises(cudrv.Error, match=r"check-host.*unwritten"):
        kernels["fill"].over((3, 2))(cudrv.writeonly(np.zeros(7, np.float32)), 3, 2)


def test_a_flat_launch_of_a_kernel_with_two_axes(check):
    image = np.zeros((3, 5), np.float32)
    with pytest.warns(RuntimeWarning, match="fill reads threadIdx.y or blockIdx.y") as caught:
        kernels["fill"].over(image.size)(image, 5, 3)
    assert caught[0].filename == __file__
    kernels["fill"][1, (5, 3)](image, 5, 3)
    kernels["ranked"][1, 15](image)  # a library reads every axis, whatever the launch


def test_a_shape_where_x_first_was_meant(check):
    image = np.zeros((3, 5), np.float32)
    with pytest.warns(RuntimeWarning, match=r"k\.over\(\(5, 3\)\)"):
        kernels["fill"].over(image.shape)(image, 5, 3)
    kernels["fill"].over((5, 3))(image, 5, 3)
    kernels["fill"].over((3, 3))(image[:, :3].copy(), 3, 3)


def test_integers_that_are_no_addresses(check):
    d = cudrv.zeros(1, np.float32)
    kernels["rows"][1, 1](np.array([d.ptr, 0], np.uint64), 1)
    with pytest.warns(RuntimeWarning, match=r"float\*\* table.*0x2a"):
        kernels["rows"][1, 1](np.array([d.ptr, 42], np.uint64), 1)


@pytest.mark.sim
def test_a_dead_context_names_the_kernels_and_the_flag(state, simulator):
    with pytest.raises(cudrv.CudaError, match=r"rows.*CUDRV_FLAGS=check\b"):
        kernels["rows"][1, 1](np.array([64], np.uint64), 1)
        cudrv.synchronize()
    simulator.violations.clear()


USERS_TESTS = """
    import numpy as np, pytest, cudrv

    k = cudrv.kernel("__global__ void k(int* y, long long address) { *(address ? (int*)address : y) = 1; }", "k")
    seen, runs = [], []

    def test_kills_its_context(cudrv_state):
        k[1, 1](np.zeros(1, "i4"), 64)

    def test_kills_it_and_never_waits(cudrv_state):
        k[1, 1](cudrv.zeros(1, "i4"), 64)

    def test_leaks(cudrv_state):
        runs.append(cudrv.run(np.zeros(1)))
        runs[0].__enter__()

    @pytest.mark.parametrize("again", range(2))
    def test_passes(cudrv_state, again):
        assert cudrv.state.get_state() is cudrv_state not in seen and cudrv.stats().launches == 0
        seen.append(cudrv_state)
        k[1, 1](y := np.zeros(1, "i4"), 0)
        assert y[0] == 1

    @pytest.mark.gpu
    def test_needs_a_gpu():
        raise AssertionError
"""


def test_the_plugin_where_there_is_no_gpu(python, tmp_path):
    no_gpu = {"CUDRV_DEVICE": "", "CUDA_VISIBLE_DEVICES": ""}
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["cudrv.testing"]\n')
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(USERS_TESTS))
    output = python("import pytest; pytest.main(['--strict-markers', '-rA', '--tb=line', '-vv'])", **no_gpu).stdout
    assert "1 failed, 4 passed, 1 skipped, 2 errors" in output, output
    assert "FAILED test_mine.py::test_kills_its_context - cudrv.CudaError" in output
    assert "ERROR test_mine.py::test_kills_it_and_never_waits - cudrv.CudaError" in output
    assert "ERROR test_mine.py::test_leaks - cudrv.Error: Leak check failed" in output


@pytest.mark.gpu
def test_the_plugin_on_a_gpu(python, tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["cudrv.testing"]\n')
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(USERS_TESTS))
    output = python("import pytest; pytest.main(['-k', 'passes or needs'])").stdout
    assert "1 failed, 2 passed" in output, output
