"""The steps in which a kernel is at fault. The law holds all the same."""

import contextlib
import functools
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import cudrv
from cudrv._call.work import CHECKED
from cudrv.state import runtime_of
from stress import kernels
from stress.device import UNBOUNDED
from stress.law.model import Part, View, own_bytes
from stress.machine import reached, step

SOURCE = """__global__ void scribble(const void* y, long long n, int salt) {
    unsigned char* bytes = (unsigned char*)y;
    for (long long i = threadIdx.x; i < n; i += blockDim.x) bytes[i] = bytes[i] * 3 + salt + i * (salt >> 8 | 1);
}"""


@functools.cache
def _scribble():
    return cudrv.kernel(SOURCE, "scribble")


@contextlib.contextmanager
def checking(state, flag):
    """`configure` would also put back the limit, which the world sets for itself."""
    runtime = runtime_of(state)
    with mock.patch.object(runtime, "checks", frozenset({flag})):
        runtime.memory.obstacles.add(CHECKED)
        try:
            yield
        finally:
            runtime.memory.obstacles.discard(CHECKED)


class Mistakes:
    """For `LawMachine`. check-host refuses a write through a cast, so these steps do nothing under it."""

    @step(pick=st.integers(0, 7), window=st.sampled_from(["whole", "front", "middle"]), overruns=st.booleans())
    def write_through_a_cast(self, pick, window, overruns):
        """Under check-bounds it goes one byte too far, and that byte alone must be left as it was."""
        world, salt = self.world, next(self.world.salts)
        part = self.resident_bytes(pick, window)
        if world.check_host or not (part.array.writeable and part.nbytes):
            return
        with world.attempt(own_bytes(part), part.cannot_travel()):
            with checking(world.state, "check-bounds") if overruns else contextlib.nullcontext():
                assert _raises(world.real(part), part.nbytes + overruns, salt) == overruns, "an overrun was missed"
            kernels.poke_on_host(part.truth, salt)
            world.launched(part)
            world.read(part)

    @step(warm=st.sampled_from([3, 3, 0]))
    def overrun_a_plain_array(self, warm):
        world, meter = self.world, self.world.meter
        if world.check_host:
            return
        limit, capacity, meter.capacity = meter.limit, meter.capacity, UNBOUNDED
        world.set_limit(UNBOUNDED)  # a call that is short of memory has no gaps
        part = Part(world.create("plain", 64), View(0))
        for _ in range(warm):
            assert not _raises(np.zeros_like(part.truth), 64, 1), "a write in bounds was taken for an overrun"
        assert _raises(world.real(part), 65, 1), "a write into a gap was missed"
        world.expect_current(part, "an array that was overrun")
        world.drop(part.array)
        world.set_limit(limit)
        meter.capacity = max(capacity, meter.held())


def _raises(array, nbytes, salt):
    try:
        _scribble()[1, 2](array, nbytes, salt)
    except cudrv.BoundsError:
        reached["bounds error"] += 1
        return True
    return False
