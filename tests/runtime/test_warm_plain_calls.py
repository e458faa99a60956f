"""Small plain arrays obey every rule on a kernel that has already taken others like them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, chunks, copy, counting, inc, kernels, late_copy, nothing_happens, ramp

import cudrv


@pytest.fixture(autouse=True)
def _warm(state):
    for _ in range(3):
        inc(ramp())
        copy(ramp(), ramp())
        kernels["inc_both"][SHAPE](ramp(), ramp(), 16)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (np.zeros(16), TypeError),
        (np.ma.array(ramp()), TypeError),
        (np.frombuffer(bytes(64), np.float32), ValueError),
        (cudrv.writeonly(np.frombuffer(bytes(64), np.float32)), ValueError),
        (0, TypeError),
    ],
    ids=["dtype", "masked", "read-only", "writeonly read-only", "address"],
)
def test_bad_arrays_are_still_refused(bad, error):
    with nothing_happens(), pytest.raises(error, match="Parameter 1"):
        copy(ramp(), bad)


@pytest.mark.parametrize(("n", "error"), [(16.0, TypeError), (2**63, OverflowError)])
def test_bad_scalars_are_still_refused(n, error):
    with nothing_happens(), pytest.raises(error, match="Parameter 1"):
        inc(ramp(), n)


def test_strided_and_byte_swapped_arrays_are_still_packed():
    strided, swapped = ramp(), ramp().astype(">f4")
    for _ in range(3):
        inc(strided[::2])
        inc(swapped)
    assert strided[:4].tolist() == [3, 1, 5, 3]
    assert_array_equal(swapped, ramp() + 3)


def test_overlapping_arrays_still_share_memory():
    a = np.zeros(6, np.float32)
    for _ in range(3):
        kernels["inc_both"][SHAPE](a[:2], a[:2], 2)
    assert a.tolist() == [33, 33, 0, 0, 0, 0]


def test_an_older_writeable_view_of_a_held_array_still_shares_its_block():
    a = ramp()
    older = a[4:]
    with cudrv.run(a):
        for _ in range(3):
            inc(a)
            inc(older)
    assert a[3:5].tolist() == [6, 10]


@pytest.mark.parametrize("promise", [lambda y: y, cudrv.writeonly, cudrv.readonly])
def test_the_counters_move_alike_in_every_call(promise):
    changes = []
    for _ in range(4):
        with counting() as change:
            kernels["add"][SHAPE](ramp(5), ramp(100), promise(ramp(7)), 0)
        changes.append({**vars(change), "compiles": 0, "cache_hits": 0})
    assert changes[1:] == changes[:-1]


def test_plain_and_resident_arguments_mix():
    held, out = np.zeros(16, np.float32), np.zeros(16, np.float32)
    with cudrv.run(held):
        for turn in range(1, 5):
            kernels["inc_both"][SHAPE](held, out, 16)
            if turn == 3:
                assert (cudrv.peek(held) == 3).all()
    assert (held[0], out[0]) == (4, 40)


def test_the_scratch_block_is_not_one_that_another_stream_still_reads():
    x, y = cudrv.asarray(chunks(1, 1)), cudrv.empty(CHUNK // 4, np.float32)
    with cudrv.Stream() as stream:
        late_copy(x, y, stream)
    del x
    for _ in range(3):
        inc(chunks(1, 5))
    assert (np.asarray(y) == 1).all()


def test_a_scratch_block_is_not_reused_while_its_call_still_reads_it():
    y = cudrv.empty(CHUNK // 4, np.float32)
    for value in range(3):
        late_copy(chunks(1, value), y)
    reused = cudrv.empty(CHUNK // 4, np.float32)
    kernels["iota"].configure(*SHAPE, stream=cudrv.Stream())(reused, reused.size)
    assert reused[7].item() == 7
    assert (np.asarray(y) == 2).all()
