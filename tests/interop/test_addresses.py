"""Launches that reach an array only through its `ptr`, while another library uses the same memory."""

import numpy as np
import pytest
from interop_kernels import Other

import cudrv
from cudrv._streams import alarm, timeline

pytestmark = pytest.mark.usefixtures("state")

bump = cudrv.kernel(
    """__global__ void bump(unsigned long long at, long long delay) {
        for (long long start = clock64(); clock64() - start < delay;) {}
        ((float*)at)[threadIdx.x] += 1;
    }""",
    "bump",
)
DELAY = 100_000


class Theirs(Other):
    @property
    def __cuda_array_interface__(self):
        return {"version": 3, "shape": (8,), "typestr": "<f4", "data": (self.ptr, False), "stream": self.stream}


def adopted():
    d = cudrv.asarray(theirs := Theirs())
    return d, d.ptr, theirs


def exported_first():
    d = cudrv.zeros(8, np.float32)
    theirs = Other(d.__cuda_array_interface__["data"][0])
    return d, d.ptr, theirs


def exported_afterwards():
    ptr = (d := cudrv.zeros(8, np.float32)).ptr
    return d, ptr, Other(d.__cuda_array_interface__["data"][0])


@pytest.mark.parametrize("share", [adopted, exported_first, exported_afterwards])
def test_they_are_ordered_both_ways_without_uses(share):
    _d, ptr, theirs = share()
    for step in range(5):
        theirs.fill(10 * step)
        bump[1, 8](ptr, DELAY)
        assert theirs.read() == [10 * step + 1] * 8


@pytest.fixture
def gathered_for_good(monkeypatch):
    monkeypatch.setattr(timeline, "_LONGEST_GAP", 1e9)
    monkeypatch.setattr(alarm, "watch", lambda check: True)


@pytest.mark.usefixtures("gathered_for_good")
def test_a_wait_for_the_whole_device_covers_them():
    d = cudrv.zeros(8, np.float32)
    theirs = Other(d.ptr)
    for _ in range(30):
        bump[1, 8](theirs.ptr, 0)
    theirs.driver.synchronize_context()
    assert theirs.read() == [30] * 8


@pytest.mark.usefixtures("gathered_for_good")
def test_it_covers_the_launches_before_the_address_was_taken():
    inc, d = cudrv.kernel("__global__ void inc(float* x) { x[threadIdx.x] += 1; }", "inc"), cudrv.zeros(8, np.float32)
    for _ in range(30):
        inc[1, 8](d)
    theirs = Other(d.ptr)
    theirs.driver.synchronize_context()
    assert theirs.read() == [30] * 8


def test_a_view_that_was_aligned_in_their_memory_says_nothing_of_ours():
    k, theirs = cudrv.kernel("__global__ void k(float4* x) { x->w = 1; }", "k")[1, 1], Theirs()
    theirs.ptr += 4
    shared, ours = cudrv.asarray(theirs), cudrv.zeros(8, np.float32)
    for _ in range(3):
        k(shared[3:7])
    with pytest.raises(ValueError, match="multiple of 16"):
        k(ours[3:7])
