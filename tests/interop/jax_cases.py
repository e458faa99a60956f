"""The real JAX. `test_libraries.py` runs this file in a process of its own."""

import jax.numpy as jnp
import numpy as np
import pytest
from interop_kernels import SLOW, add, stall_cupy

import cudrv

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("state")]
N = 4096
ONES = np.ones(N, np.float32)


def test_jax_arrays_are_read_and_never_written():
    x, y = jnp.arange(N, dtype=np.float32) * 2, ONES.copy()
    add(x, y)
    np.testing.assert_array_equal(y, np.arange(N) * 2 + 1)
    assert cudrv.asarray(x).ptr == x.unsafe_buffer_pointer()
    for array in (x, cudrv.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            add(ONES, array)
    assert np.asarray(cudrv.asarray(jnp.ones(4, jnp.bfloat16))).astype(float).tolist() == [1] * 4


def test_jax_shares_a_device_array():
    d = cudrv.zeros(N, np.float32)
    add(cudrv.asarray(ONES), d, SLOW)
    theirs = jnp.from_dlpack(d)
    assert float(theirs.sum()) == N
    assert theirs.unsafe_buffer_pointer() == d.ptr


def test_three_libraries_in_one_program():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    y = torch.zeros(N, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        stall_cupy(cupy)
        add(cupy.full(N, 2, np.float32), y)
    add(jnp.ones(N), y)
    add(ONES, y)
    assert y.tolist() == [4] * N
