"""The step that makes a texture from one of a program's arrays, reads it, and drops it."""

import functools

import numpy as np
from hypothesis import strategies as st

import cudrv
from stress.device import memory_of
from stress.law.model import chunks
from stress.law.world import same
from stress.machine import reached, step

SOURCE = """__global__ void copy_texels(cudaTextureObject_t t, unsigned* out, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = tex1D<unsigned>(t, i + 0.5f);
}"""


@functools.cache
def _copy_texels():
    return cudrv.kernel(SOURCE)


def _launch(world, array, part, launches):
    texture = cudrv.Texture(array)
    assert world.meter.held() + part.nbytes <= world.meter.limit, "a texture has passed the limit"
    out = cudrv.empty(part.truth.shape, np.uint32)
    for _ in range(launches):
        _copy_texels()[1, 32](texture, out, out.size)
    return out


class Textures:
    """For `LawMachine`."""

    @step(pick=st.integers(0, 7), indirect=st.booleans(), launches=st.sampled_from([1, 4]))
    def sample_a_texture(self, pick, indirect, launches):
        """It holds what the array held, whatever is spilled to make room. It is dropped with its launches queued."""
        world, memory = self.world, memory_of(self.world.state)
        part = self.part(self.resident(pick)._replace(window="whole", dtype="u4", layout="dense"))
        with world.attempt(2 * chunks(part.nbytes)):
            out = _launch(world, world.real(part, indirect), part, launches)
            memory.refresh()
            same(np.asarray(out), part.truth, "a texture")
            reached["sampled texture"] += 1
        cudrv.synchronize()
        cudrv.synchronize()
        assert not memory.table.reserved, "a dropped texture was not freed"
