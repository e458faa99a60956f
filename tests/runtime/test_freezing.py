"""A held array is read-only on the host, and gets its flags back."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import counting, inc, ramp, seen

import cudrv
from cudrv import _host

pytestmark = pytest.mark.usefixtures("state")


def read_only(a):
    a.flags.writeable = False
    return a


def test_a_host_write_to_a_held_view_or_its_owner_raises():
    a = ramp()
    view = a[4:8]
    with cudrv.run(view):
        for each in (a, view):
            with pytest.raises(ValueError, match="read-only"):
                each[0] = 1
    assert (a.flags.writeable, view.flags.writeable) == (True, True)


def test_freezes_are_counted_per_owner():
    a = ramp()
    left, right = a[:8], a[8:]
    cudrv.use(left)
    cudrv.use(right)
    cudrv.free(left)
    assert (a.flags.writeable, right.flags.writeable) == (False, False)
    cudrv.free(right)
    assert [each.flags.writeable for each in (a, left, right)] == [True] * 3


def test_thawing_restores_each_earlier_flag():
    a, b = ramp(), ramp()
    fixed_view, free_view = read_only(a[:]), b[:]
    read_only(b)
    with cudrv.run(fixed_view, free_view):
        assert not any(each.flags.writeable for each in (a, b, fixed_view, free_view))
    assert [each.flags.writeable for each in (a, fixed_view, b, free_view)] == [True, False, False, True]


HARD_TO_THAW = {
    "unpickled": lambda: pickle.loads(pickle.dumps(ramp(1024), protocol=4)),
    "from_dlpack": lambda: np.from_dlpack(ramp(1024)),
    "as_strided": lambda: np.lib.stride_tricks.as_strided(ramp(1024)),
    "bytearray": lambda: np.frombuffer(bytearray(ramp(1024)), np.float32),
    "subclass": lambda: ramp(1024).view(np.recarray)[:],
}


@pytest.mark.parametrize("kind", HARD_TO_THAW)
def test_arrays_of_any_origin_can_be_held_modified_and_thawed(kind):
    a = HARD_TO_THAW[kind]()
    with cudrv.run(a):
        inc(a)
        with cudrv.modify(a) as view:
            view *= 2
        assert not a.flags.writeable
        inc(a)
    assert a.flags.writeable
    assert_array_equal(a, 2 * ramp(1024) + 3)


def test_without_the_layout_check_an_array_that_cannot_thaw_is_refused(monkeypatch):
    monkeypatch.setattr(_host, "LAYOUT_KNOWN", False)
    stubborn, ordinary = HARD_TO_THAW["as_strided"](), ramp()
    with pytest.raises(ValueError, match=r"cannot be held.*copy"):
        cudrv.use(stubborn)
    with cudrv.run(ordinary):
        inc(ordinary)
        inc(ordinary)
    assert (stubborn.flags.writeable, ordinary.flags.writeable) == (True, True)
    assert_array_equal(ordinary, ramp() + 2)


def test_rows_made_under_a_hold_are_written_by_kernels_and_thaw_with_it():
    a = np.zeros((4, 8), np.float32)
    with counting() as change, cudrv.run(a):
        for row in a:
            inc(row)
    assert (a == 1).all()
    assert (change.uploads, change.downloads) == (1, 1)
    assert row.flags.writeable


def test_the_unheld_part_of_a_frozen_owner_is_plain():
    a = np.zeros(4, np.float32)
    with cudrv.run(a[:2]):
        inc(a[2:])
        assert a.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("make", [lambda: ramp(), lambda: ramp()[:]], ids=["owner", "view"])
def test_a_read_only_array_may_be_resident_and_is_never_written(make):
    a = read_only(make())
    d = cudrv.use(a)
    assert_array_equal(seen(a), ramp())
    for each in (a, a[2:], d, d[2:]):
        with pytest.raises(ValueError, match="read-only"):
            inc(each)
        with pytest.raises(ValueError, match="read-only"), cudrv.modify(each):
            pass
    with pytest.raises(ValueError, match="read-only"):
        d.fill(0)
    with counting() as change:
        cudrv.free(a)
    assert change.downloads == 0
    assert not a.flags.writeable


@pytest.mark.parametrize("step", [1, -1], ids=["owner first", "view first"])
def test_a_read_only_view_named_beside_its_owner_is_never_written(step):
    a = ramp()
    fixed = read_only(a[:8])
    with cudrv.run(*[a, fixed][::step]):
        inc(a)
        with pytest.raises(ValueError, match="read-only"):
            inc(fixed)


def test_a_used_temporary_is_not_overwritten_by_numpys_elision():
    def used():
        a = np.zeros(1 << 18, np.float32)
        cudrv.use(a)
        return a

    assert (seen(used() + np.float32(1)) == 1).all()


def test_a_used_array_cannot_be_resized_from_under_its_block():
    a = ramp()
    cudrv.use(a)
    with pytest.raises(ValueError, match="resize"):
        a.resize(1000, refcheck=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_result_of_use_keeps_its_shape_when_the_host_arrays_is_assigned():
    a = ramp()
    d = cudrv.use(a)
    a.shape = (4, 4)
    inc(d[4:])
    assert np.asarray(d)[3:5].tolist() == [3, 5]
