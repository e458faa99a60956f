"""Who holds the truth: `run`, `use`, `peek`, `modify`, `free`, and the ranges that they make resident."""

import array
import gc
import mmap
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, addresses, chunks, counting, inc, kernels, nothing_happens, ramp, seen

import cudrv
from cudrv._driver.abi import Status
from cudrv._held import guards
from cudrv.state import State

pytestmark = pytest.mark.usefixtures("state")


def test_run_uploads_at_first_use_and_downloads_at_its_end():
    a, unused = ramp(), ramp()
    with counting() as change, cudrv.run(a, unused):
        assert cudrv.stats().uploads == 0
        for _ in range(5):
            inc(a)
        assert cudrv.stats().downloads == 0
    assert_array_equal(a, ramp() + 5)
    assert (change.uploads, change.downloads, change.live_bytes) == (1, 1, 0)


def test_run_writes_back_when_its_block_raises():
    a = ramp()
    with pytest.raises(KeyError), cudrv.run(a):
        inc(a)
        raise KeyError
    assert_array_equal(a, ramp() + 1)
    assert a.flags.writeable


def test_an_array_that_run_does_not_name_stays_plain():
    a = ramp()
    with cudrv.run(a):
        inc(a)
        assert_array_equal(seen(a), ramp() + 1)


def test_every_run_writes_back_and_only_the_last_releases():
    a = ramp()
    with counting() as change, cudrv.run(a):
        for turn in (1, 2):
            with cudrv.run(a, a):
                inc(a)
                inc(a)
            assert_array_equal(a, ramp() + 2 * turn)
            assert not a.flags.writeable
        inc(a)
    assert_array_equal(a, ramp() + 5)
    assert change.uploads == 1


def test_runs_may_end_in_any_order():
    a = ramp()
    first, second = cudrv.run(a), cudrv.run(a)
    first.__enter__()
    with second:
        inc(a)
        first.__exit__(None, None, None)
        inc(a)
        assert not a.flags.writeable
    assert_array_equal(a, ramp() + 2)


def test_run_keeps_its_arrays_alive():
    a = ramp()
    alive = weakref.ref(a)
    with cudrv.run(a):
        del a
        assert alive() is not None
    assert alive() is None


def test_other_threads_see_residency(state):
    def work(_):
        with state:
            for _ in range(25):
                inc(a)

    a = ramp()
    with counting() as change, cudrv.run(a), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert_array_equal(a, ramp() + 100)
    assert (change.uploads, change.downloads) == (1, 1)


def test_use_uploads_at_once_and_is_idempotent_as_is_free():
    a = ramp()
    cudrv.use(a)
    assert cudrv.stats().uploads == 1
    with nothing_happens():
        cudrv.use(a)
        cudrv.use(a[:])
    inc(a)
    cudrv.free(a)
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 1)
    assert cudrv.stats().live_bytes == 0
    with nothing_happens():
        cudrv.free(a)


def test_use_outlasts_a_run_and_a_run_outlasts_free():
    a = ramp()
    with cudrv.run(a):
        cudrv.use(a)
    assert not a.flags.writeable
    with cudrv.run(a):
        inc(a)
        cudrv.free(a)
        assert_array_equal(a, ramp() + 1)
        assert not a.flags.writeable
        inc(a)
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 2)


def test_a_used_arrays_block_goes_to_the_nursery_when_its_owner_dies():
    a = chunks(2)
    view = a[1:]
    cudrv.use(a)
    inc(a)
    del a
    assert cudrv.stats().live_bytes == 2 * CHUNK
    del view
    stats = cudrv.stats()
    assert (stats.live_bytes, stats.nursery_bytes, stats.downloads) == (0, 2 * CHUNK, 0)


def test_a_new_array_at_a_dead_ones_address_is_not_mistaken_for_it():
    for value in range(20):
        a = np.full(16, value, np.float32)
        assert (seen(a) == value).all()
        cudrv.use(a)
        inc(a)
        inc(a)
        del a


def test_the_result_of_use_keeps_its_host_array_alive():
    d = cudrv.use(ramp())
    gc.collect()
    inc(d)
    assert_array_equal(cudrv.peek(d), ramp() + 1)
    del d
    assert cudrv.stats().live_bytes == 0


def test_dropping_the_result_of_use_ends_nothing():
    a = ramp()
    cudrv.use(a[4:8])
    with counting() as change:
        inc(a[4:8])
    assert (change.uploads, change.downloads) == (0, 0)
    assert not a.flags.writeable


@pytest.mark.parametrize("through", ["host", "device"])
def test_the_result_of_use_raises_after_free(through):
    a = ramp()
    d = cudrv.use(a)
    view = d[4:]
    for each in (d, d, view, view):
        inc(each)
    cudrv.free(a if through == "host" else d)
    assert a[4] == 8
    cudrv.use(a)
    for action in (inc, np.asarray, cudrv.peek, cudrv.use, lambda d: d.ptr, lambda d: d.fill(0)):
        for each in (d, view):
            with pytest.raises(ValueError, match="freed"):
                action(each)


def test_results_for_memory_that_numpy_does_not_own_outlive_the_array(state):
    memory = bytearray(16)
    a = np.frombuffer(memory, np.float32)
    cudrv.use(a)
    inc(a)
    del a
    cudrv.reclaim()
    cudrv.free(memory)
    assert np.frombuffer(memory, np.float32).tolist() == [1] * 4


def test_results_for_a_memmap_arrive_by_exit(python, tmp_path):
    ramp(4).tofile(tmp_path / "data")
    result = python("""
        import numpy as np, cudrv
        cudrv.use(np.memmap("data", np.float32)).fill(7)
    """)
    assert result.stderr == ""
    assert np.fromfile(tmp_path / "data", np.float32).tolist() == [7] * 4


def test_peek_returns_the_array_itself_and_downloads_only_what_changed():
    a = ramp()
    d = cudrv.use(a)
    for turn in (2, 4):
        inc(a)
        inc(a)
        with counting() as change:
            assert cudrv.peek(a) is a
            assert cudrv.peek(d) is a
        assert change.downloads == 1
        assert_array_equal(a, ramp() + turn)
    assert not a.flags.writeable


def test_peeking_at_a_view_loses_nothing_of_the_rest():
    a = ramp()
    with cudrv.run(a):
        inc(a)
        assert cudrv.peek(a[2:8:2]).tolist() == [3, 5, 7]
    assert_array_equal(a, ramp() + 1)


def test_peeking_at_a_parent_brings_back_each_resident_part():
    a = np.zeros(8, np.float32)
    with cudrv.run(a[:2], a[5:]):
        kernels["inc_both"][SHAPE](a[:2], a[5:], 2)
        assert cudrv.peek(a).tolist() == [1, 1, 0, 0, 0, 10, 10, 0]


@pytest.mark.parametrize("a", [ramp(), ramp()[::-2], ramp().astype(">f4"), ramp(0)], ids=lambda a: str(a.strides))
def test_peek_modify_and_free_move_nothing_for_a_plain_array(a):
    with nothing_happens():
        assert cudrv.peek(a) is a
        with cudrv.modify(a) as view:
            view[...] = 3
        cudrv.free(a)
    assert (a == 3).all()
    assert a.flags.writeable


@pytest.mark.parametrize("index", [np.s_[:], np.s_[3:6], np.s_[::-4]], ids=["whole", "slice", "strided"])
@pytest.mark.parametrize("evicted", [False, True])
def test_modify_gives_a_current_view_whose_changes_reach_the_device(index, evicted):
    a, expected = ramp(), ramp() + 2
    with cudrv.run(a):
        inc(a)
        inc(a)
        if evicted:
            seen(a[::2])
        with cudrv.modify(a[index]) as view:
            view *= 2
        assert not a.flags.writeable
        inc(a)
    expected[index] *= 2
    assert_array_equal(a, expected + 1)


def test_changes_made_before_an_exception_in_modify_count():
    d = cudrv.use(ramp())
    with pytest.raises(KeyError), cudrv.modify(d) as view:
        view[0] = 9
        raise KeyError
    assert seen(d)[0] == 9


def test_a_write_after_modify_raises_instead_of_being_lost():
    d = cudrv.use(ramp())
    with cudrv.modify(d) as view:
        pass
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1


@pytest.mark.parametrize("place", [cudrv.use, cudrv.asarray])
def test_launches_and_host_writes_interleave_inside_modify(place):
    d = place(np.zeros(4, np.float32))
    inc(d)
    inc(d)
    with cudrv.modify(d) as view:
        view *= 10
        inc(d)
        view *= 10
        inc(view)
    inc(d)
    assert np.asarray(d).tolist() == [212] * 4


@pytest.mark.parametrize("place", [cudrv.use, cudrv.asarray])
def test_an_array_and_its_view_from_modify_share_memory_in_one_call(place):
    d = place(np.zeros(4, np.float32))
    with cudrv.modify(d) as view:
        kernels["inc_both"][SHAPE](d, view, 4)
    assert np.asarray(d).tolist() == [11] * 4


@pytest.mark.parametrize("place", [np.asarray, cudrv.use, cudrv.asarray])
def test_the_view_from_modify_is_writeable_after_a_helper_has_held_it(place):
    a = place(np.zeros(4, np.float32))
    with cudrv.modify(a) as view:
        with cudrv.run(view):
            inc(view)
        view *= 10
    assert seen(a).tolist() == [10] * 4


@pytest.mark.parametrize("call", [cudrv.use, cudrv.peek, cudrv.free, cudrv.run, cudrv.modify])
@pytest.mark.parametrize("bad", [[1.0], np.zeros(2, object), np.ma.zeros(2)], ids=["list", "object", "masked"])
def test_what_is_not_a_plain_data_array_is_refused(call, bad):
    with pytest.raises(TypeError, match=f"cudrv.{call.__name__} "), call(bad):
        pass


def test_empty_arrays_can_be_held():
    a = np.empty((0, 3), np.float32)
    with cudrv.run(a), cudrv.run():
        assert np.asarray(cudrv.use(a)).shape == (0, 3)
    assert cudrv.stats().driver_allocs == 0


def test_a_slice_of_a_huge_array_moves_only_that_slice():
    a = np.zeros(1 << 22, np.float32)
    with counting() as change, cudrv.run(a[1000:1016]):
        inc(a[1000:1016])
    assert (change.bytes_uploaded, change.bytes_downloaded, change.peak_bytes) == (64, 64, CHUNK)
    assert a[999:1017].sum() == 16


def test_a_contiguous_view_shares_the_block_of_its_range():
    a = ramp()
    cudrv.use(a)
    with counting() as change:
        whole, part = addresses(a, a.reshape(4, 4)[2].view(np.uint8))
    assert (part - whole, change.bytes_uploaded) == (32, 16)  # only the array for the two addresses


def test_an_argument_that_straddles_ranges_sees_and_updates_them_all():
    a = np.zeros(8, np.float32)
    left, right = a[:3], a[5:]
    with cudrv.run(left, right):
        for _ in range(2):
            kernels["inc_both"][SHAPE](left, right, 3)
        with counting() as change:
            inc(a[2:6])
        assert change.evictions == 2
        kernels["inc_both"][SHAPE](left, right, 3)
    assert a.tolist() == [3, 3, 4, 1, 1, 31, 30, 30]


def test_overlapping_holds_merge_and_part_without_losing_writes():
    a = np.zeros(6, np.float32)
    left, right = a[:4], a[2:]
    d = cudrv.use(right)
    for each in (d, d, right):
        inc(each)
    with cudrv.run(left):
        for each in (left, left, d, right):
            inc(each)
    for each in (d, d, right):
        inc(each)
    cudrv.free(a)
    assert a.tolist() == [2, 2, 10, 10, 8, 8]
    assert a.flags.writeable


def test_a_view_of_an_evicted_range_uploads_only_itself():
    a = chunks(4)
    with cudrv.run(a):
        inc(a)
        seen(a[::2])
        with counting() as change:
            inc(a[:16])
        assert change.bytes_uploaded == 64
    assert a.sum() == a.size + 16


def test_a_range_pinned_by_ptr_refuses_what_would_move_it():
    a = ramp()
    d = cudrv.use(a[:8])
    ptr = d.ptr
    for action in (lambda: inc(a), lambda: inc(a[:8:2]), lambda: cudrv.use(a)):
        with nothing_happens(), pytest.raises(ValueError, match="pinned"):
            action()
    assert addresses(d)[0] == ptr
    del d, action
    inc(a)
    assert_array_equal(a, ramp() + 1)


def test_an_interrupt_while_a_run_ends_leaves_the_array_resident_until_free(state, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    a = ramp()
    with pytest.raises(KeyboardInterrupt), cudrv.run(a):
        inc(a)
        monkeypatch.setattr(state._runtime.memory.copies.transfer, "download", interrupt)
    monkeypatch.undo()
    assert not a.flags.writeable
    cudrv.free(a)
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 1)


@pytest.mark.sim
@pytest.mark.parametrize("launches", [1, 3])
def test_a_sticky_error_thaws_everything_and_lists_what_was_lost(simulator, launches):
    written, clean = ramp(7), ramp(9)
    cudrv.use(clean)
    with pytest.raises(cudrv.CudaError, match="restart") as caught, cudrv.run(written):
        for _ in range(launches):
            inc(written)
        simulator.fail("cuLaunchKernelEx", Status.ILLEGAL_ADDRESS)
        inc(written)
    assert "float32[7]" in str(caught.value)
    assert "float32[9]" not in str(caught.value)
    assert written.flags.writeable
    assert clean.flags.writeable
    for action in (inc, cudrv.peek):
        with pytest.raises(cudrv.CudaError, match="restart"):
            action(written)


@pytest.mark.sim
def test_a_failure_to_write_back_does_not_hide_the_blocks_exception(simulator):
    a = ramp()
    with pytest.raises(KeyError) as caught, cudrv.run(a):
        inc(a)
        simulator.fail("cuMemcpyDtoHAsync_v2", Status.ILLEGAL_ADDRESS)
        raise KeyError
    assert "lost" in caught.value.__notes__[0]


def test_a_buffer_cannot_be_closed_while_it_is_held():
    memory = mmap.mmap(-1, 64)
    cudrv.use(a := np.ndarray(16, np.float32, memory))
    inc(a)
    with pytest.raises(BufferError):
        memory.close()
    del a
    assert memory[:] == np.ones(16, np.float32).tobytes()
    memory.close()


def test_free_is_put_off_while_the_thread_holds_another_lock(state):
    a = ramp()
    with closing(State("sim")) as other:
        for lock in (guards._lock, other._runtime.memory.lock.raw):
            cudrv.use(a)
            with lock:  # as when a collection runs a finalizer there
                cudrv.free(a)
                assert not a.flags.writeable
            cudrv.stats()
            assert a.flags.writeable


@pytest.mark.parametrize("hold", ["use", "run"])
def test_a_hold_whose_end_was_put_off_ends_before_a_warm_launch(state, hold):
    a, block, memory = ramp(), ExitStack(), state._runtime.memory
    if hold == "use":
        block.callback(cudrv.free, a)
        cudrv.use(a)
    else:
        block.enter_context(cudrv.run(a))
    for _ in range(3):
        inc(a)
    with memory.lock.raw:  # as when a collection runs a finalizer inside a call
        block.close()
    inc(a)
    assert_array_equal(a, ramp() + 4)
    assert a.flags.writeable


def test_an_unpickled_array_is_let_go_with_its_results():
    a = pickle.loads(pickle.dumps(ramp(4096), protocol=4))
    assert not a.flags.owndata
    cudrv.use(a)
    inc(a)
    alive = weakref.ref(a)
    del a
    assert (alive(), cudrv.stats().live_bytes) == (None, 0)


@pytest.mark.parametrize("place", [cudrv.use, cudrv.asarray])
def test_a_modify_that_never_ends_loses_nothing_and_ends_when_it_is_dropped(state, place):
    d = place(ramp())
    block = cudrv.modify(d)
    block.__enter__()[0] = 9
    inc(d)
    del block
    assert (seen(d)[:2].tolist(), len(state._runtime.memory.edits.open)) == ([10, 2], 0)


@pytest.mark.parametrize("hold", [cudrv.use, lambda a: cudrv.run(a).__enter__()], ids=["use", "run"])
def test_results_reach_another_librarys_host_array_before_the_call_returns(hold):
    memory = array.array("f", [0] * 16)
    with counting() as change:
        hold(memory)
        for turn in range(1, 5):
            inc(memory, 16)
            assert memory[0] == turn
    assert (change.uploads, change.downloads) == (1, 4)
    cudrv.free(memory)


def test_a_used_memmap_is_written_through_and_lets_go_of_its_file(tmp_path):
    files = len(os.listdir("/proc/self/fd"))
    for number in range(30):
        d = cudrv.use(mapped := np.memmap(tmp_path / str(number), np.float32, "w+", shape=4096))
        with counting() as change:
            inc(d), inc(mapped[:4])
            d[5] = 9
        assert np.fromfile(tmp_path / str(number), np.float32)[3:7].tolist() == [2, 1, 9, 1]
        assert change.bytes_downloaded == 4 * (4096 + 4 + 1)
    del d, mapped
    assert (cudrv.stats().live_bytes, len(os.listdir("/proc/self/fd"))) <= (0, files + 3)
