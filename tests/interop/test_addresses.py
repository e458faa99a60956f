"""Launches that reach an array only through its address, while another library uses the same memory."""

import numpy as np
import pytest
from interop_kernels import Other

import cudrv
from cudrv._streams import alarm, timeline
from stress import tensors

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
@pytest.mark.parametrize("where", ["number", "table", "struct"])
def test_a_wait_for_the_whole_device_covers_launches_on_their_addresses(where):
    job = cudrv.kernel("struct Job { float* p; }; __global__ void k(Job job) { job.p[threadIdx.x] += 1; }", "k")
    follow = cudrv.kernel("__global__ void k(float* const* rows) { rows[0][threadIdx.x] += 1; }", "k")
    theirs = Other().fill(0)
    table = cudrv.asarray(np.array([theirs.ptr], np.uint64))
    record = np.array([(theirs.ptr,)], [("p", "u8")])[0]
    k, *args = {"number": (bump, theirs.ptr, 0), "table": (follow, table), "struct": (job, record)}[where]
    theirs.read()
    for _ in range(30):
        k[1, 8](*args)
    theirs.driver.synchronize_context()
    assert theirs.read() == [30] * 8


@pytest.mark.usefixtures("gathered_for_good")
def test_it_covers_launches_on_our_array_from_before_and_after_its_address_was_taken():
    inc, d = cudrv.kernel("__global__ void inc(float* x) { x[threadIdx.x] += 1; }", "inc"), cudrv.zeros(8, np.float32)
    theirs = None
    for total in (30, 60):
        for _ in range(30):
            inc[1, 8](d)
        theirs = theirs or Other(d.ptr)
        theirs.driver.synchronize_context()
        assert theirs.read() == [total] * 8


def test_a_view_that_was_aligned_in_their_memory_says_nothing_of_ours():
    k, theirs = cudrv.kernel("__global__ void k(float4* x) { x->w = 1; }", "k")[1, 1], Theirs()
    theirs.ptr += 4
    shared, ours = cudrv.asarray(theirs), cudrv.zeros(8, np.float32)
    for _ in range(3):
        k(shared[3:7])
    with pytest.raises(ValueError, match="multiple of 16"):
        k(ours[3:7])


def test_a_warm_call_on_a_tensor_stays_in_sequence_when_it_finds_another_array_dead():
    k = cudrv.kernel("__global__ void k(float* x, unsigned long long at) { *(float*)at += 1; *x = 0; }", "k")[1, 1]
    theirs, d, doomed = Other(), cudrv.zeros(1, np.float32), cudrv.zeros(1)
    ptr, _ = d.ptr, doomed.ptr
    with tensors.as_torch(theirs.stream):
        tensor = tensors.Tensor(theirs.ptr, 8)
        for _ in range(3):
            k(tensor, ptr)
        del doomed
        k(tensor, ptr)
    assert d[0] == 4
