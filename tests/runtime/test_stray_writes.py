"""A host write that gets past the freeze is refused, takes effect, or raises by the end of the hold."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import inc, ramp, seen

import cudrv

pytestmark = pytest.mark.usefixtures("state")


def reported():
    return pytest.raises(cudrv.Error, match="written on the host")


def swap(view):
    view[[1, -1]] = view[[-1, 1]]


@pytest.mark.parametrize("length", [4, 3 << 20])
@pytest.mark.parametrize("call", [inc, seen], ids=["written", "only read"])
@pytest.mark.parametrize("write", [swap, lambda view: view.put(-2, 0)], ids=["swap", "element"])
def test_a_write_through_an_older_view_raises_and_the_array_thaws(length, call, write):
    older = (a := ramp(length))[:]
    with reported(), cudrv.run(a):
        call(a)
        write(older)
    assert type(a) is np.ndarray and a.flags.writeable and cudrv.stats().live_bytes == 0


def test_a_write_is_found_in_page_locked_memory():
    older = (a := ramp(2 << 20))[:]
    with reported(), cudrv.run(a):
        for _ in range(4):
            inc(a)
            cudrv.peek(a)
        inc(a)
        older[-1] = 0


@pytest.mark.parametrize("index", [None, 0, 1 << 20, -1])
def test_page_locked_arrays_that_take_turns_on_the_device_come_back_whole_and_hide_no_write(index):
    older, other = (a := ramp(4 << 20))[:], ramp(4 << 20)
    cudrv.configure(memory_limit=a.nbytes)
    with contextlib.nullcontext() if index is None else reported(), cudrv.run(a, other):
        for _ in range(4):
            inc(other)
            inc(a)
        if index is not None:
            older[index] = -1
        inc(other)
    assert_array_equal(other, ramp(4 << 20) + 5)
    if index is None:
        assert_array_equal(a, other - 1)


def test_a_write_before_the_upload_takes_effect():
    older = (a := ramp())[:]
    with cudrv.run(a):
        older[0] = 7
        inc(a)
    assert a[0] == 8


@pytest.mark.parametrize("index", [5, 6, -1], ids=["that element", "its neighbour", "far away"])
def test_fetching_one_element_hides_no_write(index):
    older = (a := ramp(1 << 20))[:]
    with reported(), cudrv.run(a):
        inc(a[:8])
        assert a[5] == 6
        older[index] = 0
        inc(a[:8])
        assert a[5] == 7


def test_a_read_whose_exception_is_swallowed_hides_no_write():
    older = (a := ramp())[:]
    with reported(), cudrv.run(a):
        inc(a)
        older[0] = 7
        assert isinstance(a, np.ndarray)


def test_an_eviction_hides_no_write():
    older = (a := ramp())[:]
    with reported(), cudrv.run(a):
        inc(a)
        older[0] = 7
        inc(a[::2])  # it cannot share the block
        inc(a)


def test_an_edit_hides_no_write_beside_it():
    older = (a := ramp())[:]
    cudrv.use(a)
    with cudrv.modify(a[:4]) as view:
        view[0] = 5
    older[-1] = 0
    with reported():
        cudrv.free(a)
    assert a.flags.writeable


@pytest.mark.parametrize("out_of_date", [False, True])
def test_ufunc_at_is_refused(out_of_date):
    with cudrv.run(a := ramp()):
        inc(a)
        with pytest.raises(ValueError, match="modify"):
            np.add.at(a if out_of_date else cudrv.peek(a), [0], 100)
        with cudrv.modify(a) as view:
            np.add.at(view, [0], 100)
    assert a[0] == 101


@pytest.mark.parametrize("out_of_date", [False, True])
def test_in_place_blas_raises(out_of_date):
    blas = pytest.importorskip("scipy.linalg.blas")
    with reported(), cudrv.run(a := ramp()):
        inc(a)
        floats = a.view(np.float32)
        blas.saxpy(np.ones(a.size, np.float32), floats if out_of_date else cudrv.peek(floats))


@pytest.mark.parametrize("hold", [cudrv.asarray, cudrv.use])
def test_a_slice_kept_from_modify_is_frozen(hold):
    with cudrv.modify(d := hold(ramp())) as view:
        head = view[:2]
        head[0] = 5
    with pytest.raises(ValueError, match="read-only"):
        head[1] = 6
    assert_array_equal(seen(d)[:2], [5, 1])


@pytest.mark.parametrize("hold", [cudrv.asarray, cudrv.use])
def test_writes_to_an_ordinary_view_kept_from_modify_take_effect(hold):
    with cudrv.modify(d := hold(ramp())) as view:
        kept = np.asarray(view)
    kept[0] = 5
    inc(d)
    kept[1] = 7
    del kept, view
    assert_array_equal(seen(d)[:3], [6, 7, 3])


def test_a_writeable_window_can_be_written_in_modify():
    with cudrv.run(a := ramp()), cudrv.modify(a) as view:
        np.lib.stride_tricks.sliding_window_view(view, 2, writeable=True)[0, 0] = 5
    assert a[0] == 5


def test_an_edit_from_an_earlier_hold_does_not_thaw_a_later_one():
    cudrv.use(a := ramp())
    _ordinary = np.asarray(a)
    with cudrv.modify(a):
        cudrv.free(a)
        cudrv.use(a)
    with pytest.raises(ValueError, match="read-only"):
        np.ndarray.fill(cudrv.peek(a), 0)  # as C code would
    cudrv.free(a)


def test_a_file_gets_the_results_of_a_run_that_is_never_left(python, tmp_path):
    result = python("""
        import cudrv, numpy as np
        (block := cudrv.run(a := np.memmap("a", np.int32, "w+", shape=4))).__enter__()
        cudrv.kernel("__global__ void f(int* x) { x[threadIdx.x] = 3; }", "f")[1, 4](a)
    """)
    assert np.fromfile(tmp_path / "a", np.int32).tolist() == [3] * 4, result.stderr
