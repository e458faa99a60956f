"""The check-host flag finds what freezing cannot stop."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import SHAPE, chunks, copy, inc, kernels, ramp, seen

import cudrv


@pytest.fixture(autouse=True)
def _checking(state):
    cudrv.configure(flags="check-host")


@pytest.mark.parametrize("notice", [seen, inc, cudrv.peek, cudrv.free])
def test_a_write_through_an_older_view_is_found(notice):
    a = ramp()
    older = a[:]
    cudrv.use(a)
    for _ in range(3):
        seen(a)
    older[3] = -1
    with pytest.raises(cudrv.Error, match=r"test_check_host\.py.*written on the host.*modify"):
        notice(a)


def test_a_run_that_finds_a_stray_write_still_ends():
    a = ramp()
    older = a[:]
    with pytest.raises(cudrv.Error, match="written on the host"), cudrv.run(a):
        inc(a)
        older[0] = 5
    assert a.flags.writeable
    assert cudrv.stats().live_bytes == 0


def test_an_older_view_shows_nan_until_the_array_is_brought_back():
    older = (a := ramp())[:]
    with cudrv.run(a):
        seen(a)
        assert_array_equal(a, ramp())
        for turn in (1, 2):
            inc(a)
            assert np.isnan(older).all()
            assert_array_equal(a, ramp() + turn)
        inc(a[:4])
    assert a.sum() == ramp().sum() + 36


def test_turning_the_flag_on_covers_a_kernel_that_is_already_warm():
    cudrv.configure(flags=None)
    older = (a := ramp())[:]
    with cudrv.run(a):
        for _ in range(3):
            inc(a)
        cudrv.configure(flags="check-host")
        inc(a)
        assert np.isnan(older).all()
    assert_array_equal(a, ramp() + 4)


def test_turning_the_flag_off_leaves_no_poison_behind():
    a = ramp()
    with cudrv.run(a):
        inc(a[:4])
        cudrv.configure(flags=None)
    assert a.sum() == ramp().sum() + 4


def test_a_memmap_is_never_poisoned(tmp_path):
    a = np.memmap(tmp_path / "data", np.float32, "w+", shape=16)
    with cudrv.run(a):
        inc(a)
        assert (np.fromfile(tmp_path / "data", np.float32) == 0).all()
    assert (a == 1).all()


@pytest.mark.parametrize("place", [np.asarray, cudrv.use, cudrv.asarray])
def test_broken_promises_are_found(place):
    with pytest.raises(cudrv.Error, match=r"Parameter 1 .*writeonly.*1 element.*index 15"):
        copy(ramp(), cudrv.writeonly(place(ramp())), 15)
    with pytest.raises(cudrv.Error, match=r"Parameter 0 .*readonly.*wrote"):
        inc(cudrv.readonly(place(ramp())), 1)
    with pytest.raises(cudrv.Error, match=r"const.*wrote"):
        kernels["cheat"][1, 1](place(ramp()))


def test_writeonly_bytes_that_match_the_probe_by_chance_raise_no_alarm():
    x, y = np.arange(1 << 14).astype(np.uint8), np.zeros(1 << 14, np.uint8)
    kernels["copy_bytes"][SHAPE](x, cudrv.writeonly(y), x.size)
    assert_array_equal(y, x)


def test_a_correct_program_raises_no_alarm():
    cudrv.configure(memory_limit="8KiB")
    a, b = chunks(2), chunks(2)
    with cudrv.run(a[:1500], b):
        d = cudrv.use(a[1000:])
        inc(a)
        inc(b)
        inc(a[::2])
        with cudrv.modify(a[:10]) as view:
            view += 1
            inc(a)
        d[:10] = np.full(10, 7, np.float32)
        kernels["add"][SHAPE](b, b, cudrv.writeonly(b), b.size)
        d[-2:].fill(9)
    cudrv.free(a)
    expected = chunks(2, 2)
    expected[::2] += 1
    expected[:10] += 1
    expected[1000:1010], expected[-2:] = 7, 9
    assert_array_equal(a, expected)
    assert (b == 2).all()
