"""The step that launches a kernel under check-races. It does nothing on a GPU, which has no such check."""

import functools

from hypothesis import strategies as st

import cudrv
from stress import kernels
from stress.device import on_simulator
from stress.law.mistakes import checking
from stress.law.model import own_bytes
from stress.machine import reached, step

# No thread ever finds the value that it looks for, so the race does not change the result.
SOURCE = """__global__ void exchange(unsigned char* y, long long n, int salt, int ordered) {
    __shared__ int slots[2];
    slots[threadIdx.x] = salt;
    if (ordered) __syncthreads();
    if (slots[1 - threadIdx.x] == -0x5EED) return;
    for (long long i = threadIdx.x; i < n; i += blockDim.x) y[i] = y[i] * 3 + salt + i * (salt >> 8 | 1);
}"""


@functools.cache
def _exchange():
    return cudrv.kernel(SOURCE)


def _raises(array, nbytes, salt, ordered):
    try:
        _exchange()[1, 2](array, nbytes, salt, ordered)
    except cudrv.RaceError:
        reached["race error"] += 1
        return True
    return False


class Races:
    """For `LawMachine`."""

    @step(pick=st.integers(0, 7), window=st.sampled_from(["whole", "front", "middle"]), races=st.booleans())
    def call_with_a_race(self, pick, window, races):
        """Only a real race is reported, and the kernel's results arrive either way."""
        world, salt = self.world, next(self.world.salts)
        part = self.resident_bytes(pick, window)
        if not (on_simulator() and part.array.writeable):
            return
        with world.attempt(own_bytes(part), part.cannot_travel()):
            with checking(world.state, "check-races"):
                raised = _raises(world.real(part), part.nbytes, salt, not races)
            assert raised == races, "a race was missed" if races else "a barrier was taken for a race"
            kernels.poke_on_host(part.truth, salt)
            world.launched(part)
            world.read(part)
