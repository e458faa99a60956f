"""Real exhaustion. It takes the whole GPU, so it runs only when asked for by name: pytest -m exhaustive."""

import numpy as np
import pytest
from interop_kernels import kernels

import cudrv

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]
MIB = 1 << 20


def test_spilling_while_another_library_holds_nearly_everything(state):
    cupy = pytest.importorskip("cupy")
    hog = cupy.cuda.Memory(state.remote.available_memory() - 600 * MIB)
    n = 100 * MIB // 4
    x, ys = cudrv.asarray(np.ones(n, np.float32)), [np.full(n, index, np.float32) for index in range(20)]
    with cudrv.run(*ys):
        for _ in range(3):
            for y in ys:
                kernels["add"].over(n)(x, y, n, 0)
        crumbs = [cudrv.zeros(MIB, np.uint8) for _ in range(700)]
        stream = cudrv.Stream()
        late = cudrv.kernel("__device__ char big[64 << 20]; __global__ void f(char* x) { *x = big[*x] + 1; }", "f")
        late.configure(1, 1, stream=stream)(crumbs[0].view(np.int8))
        evictions = cudrv.stats().evictions
        with pytest.raises(cudrv.OutOfMemoryError, match="free on the device"):
            cudrv.empty(8000 * MIB, np.uint8)
        assert cudrv.stats().evictions == evictions > 50
    assert [(y.min(), y.max()) for y in ys] == [(index + 3, index + 3) for index in range(20)]
    assert crumbs[0][0].item() == 1
    del hog
