"""Eviction under a limit, and the promise about when a call may run out of memory."""

import gc
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, addresses, chunks, copy, counting, inc, kernels, nothing_happens, seen

import cudrv
from cudrv._driver.abi import Status
from cudrv._driver.driver import DriverMemory
from cudrv._sim import Simulator
from cudrv.state import State

pytestmark = pytest.mark.usefixtures("state")


def limit(count):
    cudrv.configure(memory_limit=count * CHUNK)


def uploads_for(a):
    with counting() as change:
        addresses(a)
    return change.uploads - 1  # the array for the result


@pytest.mark.parametrize("kind", ["run", "use", "device"])
def test_ten_times_the_limit_gives_the_same_results(kind):
    limit(4)
    arrays = [chunks(2, value) for value in range(20)]
    if kind != "run":
        arrays = list(map(cudrv.use if kind == "use" else cudrv.asarray, arrays))
    with cudrv.run(*arrays):
        for _ in range(3):
            for a in arrays:
                inc(a)
                inc(a)
    assert [set(cudrv.peek(a).tolist()) for a in arrays] == [{value + 6} for value in range(20)]
    assert cudrv.stats().peak_bytes == 4 * CHUNK


def test_the_victim_is_the_least_recently_used_counting_warm_launches():
    limit(3)
    a, b, c = arrays = [cudrv.zeros(CHUNK // 4, np.float32) for _ in range(3)]
    for d in (a, b, c, c, b, a):
        inc(d)
    newcomer = cudrv.empty(CHUNK, np.uint8)
    with counting() as change:
        for d in (a, b, newcomer.view(np.float32)):
            inc(d)
    assert change.uploads == 0
    assert [np.asarray(d)[0] for d in arrays] == [3, 3, 2]
    assert uploads_for(c) == 1


def test_an_argument_of_the_current_call_is_never_the_victim():
    limit(2)
    spilled, oldest, other = (cudrv.asarray(chunks(1, value)) for value in (1, 2, 3))
    with counting() as change:
        copy(spilled, oldest)
    assert (change.evictions, change.uploads) == (1, 1)
    assert (oldest[0].item(), other[0].item()) == (1, 3)


def test_a_victim_is_downloaded_only_if_the_device_copy_is_newer():
    limit(1)
    a = chunks(1)
    cudrv.use(a)
    for writes in (0, 2, 0, 2):
        for _ in range(2):
            copy(a, None, 0)
        for _ in range(writes):
            inc(a)
        with counting() as change:
            cudrv.empty(1)
        assert (change.evictions, change.downloads) == (1, writes // 2)
    assert (cudrv.peek(a) == 4).all()


def test_a_dead_array_in_a_cycle_is_collected_before_anything_is_evicted():
    limit(2)
    kept = cudrv.zeros(1)
    gc.disable()
    try:
        cycle = [cudrv.zeros(1)]
        cycle.append(cycle)
        del cycle
        cudrv.zeros(1)
    finally:
        gc.enable()
    assert cudrv.stats().evictions == 0
    assert kept.item() == 0


def test_garbage_that_pins_memory_is_collected_before_the_final_failure():
    limit(2)
    crowd = [cudrv.zeros(1) for _ in range(3)]
    gc.disable()
    try:
        cycle = [crowd.pop()]
        cycle += [cycle, cycle[0].ptr]
        del cycle
        assert cudrv.empty(2 * CHUNK, np.uint8).nbytes == 2 * CHUNK
    finally:
        gc.enable()


def test_steady_spilling_does_not_collect_everything_for_each_eviction():
    before = gc.get_stats()[2]["collections"]
    limit(1)
    arrays = [cudrv.empty(1) for _ in range(201)]
    assert cudrv.stats().evictions == len(arrays) - 1
    assert 1 <= gc.get_stats()[2]["collections"] - before < 20


def test_young_garbage_is_collected_before_anything_is_spilled():
    limit(2)
    kept = cudrv.zeros(1)
    gc.disable()
    try:
        for _ in range(50):
            array = cudrv.empty(1)
            cycle = [array]
            cycle.append(cycle)
            del array, cycle
    finally:
        gc.enable()
    assert (cudrv.stats().evictions, kept.item()) == (0, 0)


def test_lowering_the_limit_takes_effect_at_once():
    arrays = [cudrv.asarray(chunks(1, value)) for value in range(6)]
    del arrays[0]
    limit(2)
    stats = cudrv.stats()
    assert stats.live_bytes + stats.nursery_bytes <= 2 * CHUNK
    assert [d[0].item() for d in arrays] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("place", [np.asarray, cudrv.use, cudrv.asarray])
def test_arguments_that_exactly_fill_the_limit_fit_in_spite_of_size_classes(place):
    limit(27)
    bystander = cudrv.asarray(chunks(3, 5))
    x, y, out = (place(chunks(9, value)) for value in (1, 2, 0))
    kernels["add"][SHAPE](x, y, out, x.size)
    assert (cudrv.peek(out) == 3).all()
    assert (np.asarray(bystander) == 5).all()
    assert cudrv.stats().peak_bytes <= 27 * CHUNK


def test_pinned_memory_counts_for_no_more_than_its_chunks():
    limit(18)
    pinned = cudrv.asarray(chunks(9, 1))
    ptr, other = pinned.ptr, chunks(9)
    copy(pinned, other)
    assert (other == 1).all()
    assert pinned.ptr == ptr


def test_slices_of_device_arrays_fit_where_the_wholes_do_not():
    limit(4)
    x, y = cudrv.asarray(chunks(4, 1)), cudrv.asarray(chunks(4, 2))
    for start in range(0, x.size, 2048):
        kernels["inc_both"][SHAPE](x[start : start + 2048], y[start : start + 2048], 2048)
    assert (set(np.asarray(x).tolist()), set(np.asarray(y).tolist())) == ({2}, {12})


def test_an_array_beyond_the_limit_is_refused_by_use_but_run_works_on_its_slices():
    limit(2)
    a = chunks(8).reshape(8, -1)
    with pytest.raises(cudrv.OutOfMemoryError):
        cudrv.use(a)
    assert a.flags.writeable
    with cudrv.run(a):
        for row in (*a, *a):
            inc(row)
        with pytest.raises(cudrv.OutOfMemoryError):
            inc(a)
    assert (a == 2).all()


def test_a_call_that_cannot_fit_fails_at_once_and_the_program_carries_on():
    limit(4)
    d, big = cudrv.asarray(chunks(1, 1)), chunks(4)
    with counting() as change:
        try:
            copy(d, big)
        except MemoryError as error:
            assert isinstance(error, cudrv.OutOfMemoryError)
            assert cudrv.stats().evictions == 0
            inc(big)
    assert change.launches == 1
    assert (big == 1).all()
    assert d[0].item() == 1


def test_the_error_gives_the_amounts_and_the_largest_arrays():
    limit(8)
    pinned, loose = cudrv.zeros(3 * CHUNK, np.uint8), cudrv.zeros(CHUNK, np.uint8)
    assert pinned.ptr
    with pytest.raises(cudrv.OutOfMemoryError) as caught:
        cudrv.empty(6 * CHUNK, np.uint8)
    for part in ("24 KiB requested", "16 KiB live", "12 KiB pinned", "0 B cached", "free", "32 KiB", "memory_limit"):
        assert part in str(caught.value)
    assert str(caught.value).count("test_spilling.py") == len([pinned, loose])


def test_an_absurd_size_is_out_of_memory_and_evicts_nothing():
    kept = cudrv.zeros(1)
    for nbytes in (2**50, 2**64 + 8):
        with pytest.raises(cudrv.OutOfMemoryError):
            cudrv.empty(nbytes, np.uint8)
    assert cudrv.stats().evictions == kept.item() == 0


def test_ptr_keeps_a_block_in_place_until_its_array_dies():
    limit(2)
    pinned = cudrv.asarray(chunks(1, 3))
    ptr = pinned[1:].ptr - 4
    crowd = [cudrv.empty(1) for _ in range(4)]
    assert addresses(pinned)[0] == ptr
    with pytest.raises(cudrv.OutOfMemoryError):
        inc(chunks(2))
    with pytest.raises(cudrv.OutOfMemoryError, match="pinned"):
        cudrv.configure(memory_limit=100)
    del pinned, crowd
    inc(chunks(2))


def test_a_failed_call_leaves_nothing_leased():
    limit(2)
    x, y = chunks(1), chunks(2)
    with cudrv.run(x, y):
        with nothing_happens(), pytest.raises(cudrv.OutOfMemoryError):
            copy(x, y)
        inc(y)
        inc(x)
    assert (x[0], y[0], cudrv.stats().live_bytes) == (1, 1, 0)


@pytest.mark.sim
def test_real_exhaustion_spills_even_with_memory_taken_by_others():
    library = Simulator(capacity=16 * CHUNK)
    small = State("sim", _library_used=library)
    with small:
        taken = small.remote.malloc(12 * CHUNK)
        arrays = [cudrv.asarray(chunks(2, value)) for value in range(5)]
        for d in arrays:
            inc(d)
        with pytest.raises(cudrv.OutOfMemoryError, match="no limit"):
            inc(chunks(5))
        assert [d[0].item() for d in arrays] == [1, 2, 3, 4, 5]
        small.remote.free(taken)
        inc(chunks(16))
    small.close()
    assert library.violations == []


@pytest.mark.sim
@pytest.mark.parametrize("symbol", ["cuStreamCreate", "cuEventCreate", "cuModuleLoadData", "cuLaunchKernelEx"])
def test_streams_events_modules_and_launches_retry_after_making_room(simulator, symbol):
    d = cudrv.asarray(chunks(1))
    cudrv.empty(2 * CHUNK, np.uint8)
    simulator.fail(symbol, Status.OUT_OF_MEMORY, times=2)
    inc(d, stream=cudrv.Stream())
    assert cudrv.stats().nursery_bytes == 0
    assert_array_equal(seen(d), chunks(1, 1))


@pytest.mark.sim
def test_a_warm_launch_that_runs_out_of_memory_runs_exactly_once(simulator):
    d = cudrv.asarray(chunks(1))
    inc(d)
    inc(d)
    simulator.fail("cuLaunchKernelEx", Status.OUT_OF_MEMORY)
    inc(d)
    assert d[0].item() == cudrv.stats().launches == 3


def test_the_drivers_own_rounding_does_not_stop_evictions(monkeypatch):
    page, malloc = 2 << 20, DriverMemory.malloc
    monkeypatch.setattr(DriverMemory, "malloc", lambda self, nbytes: malloc(self, -(-nbytes // page) * page))
    with closing(State("sim", _library_used=Simulator(32 * page, 1))) as small, small:
        arrays = [cudrv.zeros(page + 1, np.uint8) for _ in range(16)]
        assert cudrv.empty(24 * page, np.uint8).nbytes == 24 * page
        assert not any(np.asarray(array).any() for array in arrays)


@pytest.mark.sim
def test_dropped_modules_are_unloaded_before_a_call_fails(simulator):
    cudrv.configure(memory_limit=CHUNK)
    cudrv.kernel("__global__ void nothing() {}", "nothing")[1, 1]()
    assert simulator.resources()["modules"] == 1
    with pytest.raises(cudrv.OutOfMemoryError):
        cudrv.empty(2 * CHUNK, np.uint8)
    assert simulator.resources()["modules"] == 0


@pytest.mark.sim
def test_a_low_figure_for_free_memory_causes_no_failure(monkeypatch):
    """Where the GPU shares the host's memory, the driver counts the page cache as used."""
    monkeypatch.setattr(DriverMemory, "available_memory", lambda self: 0)
    state = cudrv.state.State("sim", _library_used=Simulator(capacity=128 << 20))
    with state:
        d = cudrv.zeros(48 << 20, np.int8)
        assert cudrv.empty(96 << 20, np.int8).size and d[0] == 0
    state.close()


def test_garbage_whose_ptr_was_taken_is_left_out_of_a_call_that_collects_it():
    limit(4)
    gc.disable()
    try:
        cycle = [cudrv.use(chunks(2))]
        cycle += [cycle, cycle[0].ptr]
        del cycle
        inc(a := chunks(3))
    finally:
        gc.enable()
    assert (a == 1).all()
