"""Small plain arrays, and views of held ones, obey every rule on a kernel that has already taken others like them."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import (
    CHUNK,
    SHAPE,
    addresses,
    chunks,
    copy,
    counting,
    inc,
    kernels,
    late_copy,
    nothing_happens,
    ramp,
)

import cudrv
from cudrv._driver.abi import Status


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


WAYS = {
    "plain": lambda held, device: (ramp(), ramp(), ramp()),
    "promised": lambda held, device: (cudrv.packed(ramp()), cudrv.readonly(ramp()), cudrv.writeonly(ramp())),
    "mixed": lambda held, device: (held, ramp(), cudrv.writeonly(device)),
    "views": lambda held, device: (held[:16], held[16:], device),
    "a view and a plain array": lambda held, device: (device, held[16:], ramp()),
    "promises alone": lambda held, device: (cudrv.readonly(held), held, cudrv.writeonly(device)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_repeated_call_leaves_the_general_path(state, monkeypatch, way):
    held, device = ramp(32), cudrv.asarray(ramp())
    with cudrv.run(held):
        for turn in range(5):
            x, y, out = arguments = WAYS[way](held, device)
            bare = [getattr(each, "array", each) for each in arguments]
            expected = np.array(bare[0])[:16] + np.array(bare[1])[:16]
            if turn == 3:
                monkeypatch.setattr("cudrv._launch.plan.Target.call", None)
            kernels["add"][SHAPE](x, y, out, 16)
            assert_array_equal(bare[2], expected)


def test_calls_of_many_kinds_and_sizes_alternate():
    wrappers = [np.asarray, cudrv.asarray, cudrv.readonly, cudrv.packed]
    for n in (3, 700, 64, 5000):
        for first, second in itertools.product(wrappers, repeat=2):
            for _ in range(3):
                kernels["add"][SHAPE](first(ramp(n)), second(2 * ramp(n + 1)), out := np.zeros(n + 2, np.float32), n)
                assert out.tolist() == [*(3 * ramp(n)), 0, 0]


def test_none_and_an_array_alternate():
    for _ in range(4):
        assert addresses(ramp(), None)[1] == 0
        assert addresses(ramp(), ramp())[1] != 0


def test_readonly_does_not_vouch_for_a_read_only_array():
    fixed, other = np.frombuffer(bytes(64), np.float32), cudrv.zeros(16, np.float32)
    with cudrv.run(fixed, held := ramp()):
        for _ in range(3):
            inc(held)
            kernels["inc_both"][SHAPE](cudrv.readonly(fixed), other, 0)
        with pytest.raises(ValueError, match="read-only"):
            kernels["inc_both"][SHAPE](fixed, other, 0)


def test_views_are_still_checked():
    a = np.zeros(64, np.float32)
    locked = a[:16]
    locked.flags.writeable = False
    with cudrv.run(a, locked):
        for _ in range(3):
            kernels["inc4"][SHAPE](a[16:], 1)
        with pytest.raises(ValueError, match="read-only"):
            kernels["inc4"][SHAPE](locked[4:], 1)
        with pytest.raises(TypeError, match="int32"):
            kernels["inc4"][SHAPE](a[16:].view(np.int32), 1)
        kernels["inc4"][SHAPE](a[17:], 1)  # misaligned in the block
        kernels["inc4"][SHAPE](a[32:].view(">f4"), 1)
    assert (a[19], a[20], a[35:36].view(">f4")[0]) == (3, 1, 1)


def test_a_new_array_at_a_dead_ones_address_is_not_taken_for_a_view_of_it():
    memory, out = bytearray(64), cudrv.zeros(16, np.float32)
    for value in range(4):
        a = np.frombuffer(memory, np.float32)
        a[:] = value
        copy(a[:], out)
        assert out[0].item() == value
        cudrv.use(a)
        for _ in range(2):
            copy(a[:], out)
        del a


@pytest.mark.parametrize("place", [cudrv.asarray, cudrv.use, np.asarray])
def test_an_empty_view_is_still_a_null_pointer(place):
    array = place(ramp())
    for _ in range(4):
        assert addresses(array[:4])[0] != 0
        assert addresses(array[:0])[0] == 0


@pytest.mark.sim
def test_a_warm_call_keeps_its_block_when_there_is_no_memory_for_an_event(simulator):
    a = ramp()
    for _ in range(3):
        inc(a)
    with cudrv.Stream():  # which makes every launch want an event
        simulator.fail("cuEventCreate", Status.OUT_OF_MEMORY, times=100)
        inc(a)
        simulator.clear_failures()
    assert (a == ramp() + 4).all()
