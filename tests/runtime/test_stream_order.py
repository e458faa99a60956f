"""Work on several streams is ordered by what it reads and writes."""

import ctypes
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, chunks, copy, inc, kernels, late_copy, ramp

import cudrv
from cudrv._driver.driver import Driver

pytestmark = pytest.mark.usefixtures("state")


@pytest.fixture(params=["home, other", "other, home", "two others"])
def pair(request):
    """The stream of the earlier work and that of the later. Launches at home are warm."""
    x, y = cudrv.zeros(4, np.float32), cudrv.zeros(4, np.float32)
    for _ in range(2):
        late_copy(x, y)
        copy(x, y)
        inc(y)
    first, second = cudrv.Stream(), cudrv.Stream()
    return {"home, other": (None, second), "other, home": (first, None), "two others": (first, second)}[request.param]


def filled(*values):
    return [cudrv.asarray(chunks(1, value)) for value in values]


def test_a_read_waits_for_a_write(pair):
    x, y, z = filled(1, 2, 3)
    late_copy(x, y, pair[0])
    copy(y, z, stream=pair[1])
    assert z[0].item() == 1


def test_a_write_waits_for_a_read(pair):
    x, y = filled(1, 2)
    late_copy(x, y, pair[0])
    inc(x, stream=pair[1])
    assert (x[0].item(), y[0].item()) == (2, 1)


def test_a_write_waits_for_a_write(pair):
    x, y = filled(5, 2)
    late_copy(x, y, pair[0])
    inc(y, stream=pair[1])
    assert y[0].item() == 6


def test_a_write_waits_for_every_reader(pair):
    x, y, z = filled(1, 2, 3)
    late_copy(x, y, cudrv.Stream())
    late_copy(x, z, pair[0])
    copy(x, None, 0, pair[1])
    inc(x, stream=pair[1])
    assert [d[0].item() for d in (x, y, z)] == [2, 1, 1]


def test_a_freed_block_is_reused_only_after_its_work(pair):
    x, y = filled(1, 2)
    late_copy(x, y, pair[0])
    del x
    reused = cudrv.empty(CHUNK // 4, np.float32)
    kernels["iota"].configure(*SHAPE, stream=pair[1])(reused, reused.size)
    assert reused[7].item() == 7
    assert (np.asarray(y) == 1).all()


@pytest.mark.parametrize("disturb", ["fill", "assign", "modify", "evict", "reclaim"])
def test_operations_besides_launches_wait_too(disturb):
    x, y = filled(1, 2)
    with cudrv.Stream() as stream:
        late_copy(x, y, stream)
    if disturb == "fill":
        x.fill(9)
    elif disturb == "assign":
        x[...] = chunks(1, 9)
    elif disturb == "modify":
        with cudrv.modify(x) as view:
            view[:] = 9
    elif disturb == "evict":
        cudrv.configure(memory_limit=2 * CHUNK)
        inc(chunks(2))
    else:
        cudrv.free(x)
        cudrv.reclaim()
    cudrv.synchronize()
    assert (np.asarray(y) == 1).all()


def test_a_plain_result_arrives_before_the_call_returns_on_any_stream():
    y = np.zeros(16, np.float32)
    late_copy(ramp(), y, cudrv.Stream())
    assert_array_equal(y, ramp())


def test_held_arrays_spill_correctly_while_streams_take_turns():
    cudrv.configure(memory_limit=3 * CHUNK)
    arrays, streams = [chunks(1) for _ in range(5)], itertools.cycle([cudrv.Stream(), None, cudrv.Stream()])
    with cudrv.run(*arrays):
        for turn in range(20):
            source, target = arrays[turn % 5], arrays[(turn + 1) % 5]
            late_copy(source, target, next(streams))
            inc(target, stream=next(streams))
    assert [a[0] for a in arrays] == [20, 16, 17, 18, 19]


@pytest.mark.sim
def test_independent_work_and_shared_reads_do_not_wait_for_each_other(simulator):
    x, y, z = filled(1, 2, 3)
    first, second = cudrv.Stream(), cudrv.Stream()
    cudrv.synchronize()
    copy(x, y, stream=first)
    copy(x, z, stream=second)
    second.synchronize()
    assert simulator.pending() > 0
    cudrv.synchronize()
    assert simulator.pending() == 0


@pytest.mark.sim
def test_one_stream_records_no_events(simulator):
    x, y = filled(1, 2)
    for _ in range(10):
        copy(x, y)
        inc(ramp())
    assert simulator.calls["cuEventRecord"] == 0


@pytest.mark.sim
def test_dropped_streams_and_their_events_are_reused(simulator):
    (d,) = filled(0)
    for _ in range(100):
        inc(d, stream=cudrv.Stream())
        cudrv.synchronize()
    assert simulator.resources()["streams"] <= 3
    assert simulator.resources()["events"] <= 4
    assert d[0].item() == 100


def test_a_closed_stream_and_what_is_no_stream_are_refused():
    stream = cudrv.Stream()
    launch = kernels["inc"].configure(*SHAPE, stream=stream)
    launch(None, 0)
    stream.close()
    stream.close()
    with pytest.raises(ValueError, match="closed"):
        launch(None, 0)
    with pytest.raises(TypeError, match=r"cudrv\.Stream"):
        inc(ramp(), stream=0)


@pytest.mark.sim
def test_short_lived_streams_behind_a_busy_device_are_bounded(simulator, monkeypatch):
    d = cudrv.zeros(16, np.float32)
    with monkeypatch.context() as busy:
        busy.setattr(Driver, "event_done", lambda self, event: False)
        for _ in range(100):
            with cudrv.Stream() as stream:
                inc(d, stream=stream)
    assert simulator.resources()["streams"] < 40
    assert np.asarray(d).tolist() == [100] * 16


@pytest.mark.gpu
@pytest.mark.parametrize("waiter_at_home", [False, True])
def test_independent_kernels_really_run_at_once(state, waiter_at_home):
    """One waits for a flag that only the other sets. cudrv sees just that both read `x`."""
    pair = cudrv.module(
        r"""
        __global__ void watch(const float* x, unsigned long long flag, float* saw, long long patience) {
            for (long long start = clock64(); !*(volatile int*)flag && clock64() - start < patience;) {}
            *saw = *(volatile int*)flag * *x;
        }
        __global__ void raise_flag(const float* x, unsigned long long flag, float* out) { *(int*)flag = *out = *x; }
        """,
        ["watch", "raise_flag"],
    )
    driver = state._runtime.memory.driver
    x, flag = cudrv.asarray(np.full(1, 3, np.float32)), driver.host_malloc(4)  # a `ptr` would put all launches in order
    saw, out = cudrv.zeros(1, np.float32), cudrv.zeros(1, np.float32)
    first, second = None if waiter_at_home else cudrv.Stream(), cudrv.Stream()
    for patience in (0, 20_000_000_000):  # the first round loads the kernels, which synchronises
        ctypes.memset(flag, 0, 4)
        cudrv.synchronize()
        pair["watch"].configure(1, 1, stream=first)(x, flag, saw, patience)
        pair["raise_flag"].configure(1, 1, stream=second)(x, flag, out)
        cudrv.synchronize()
    driver.host_free(flag)
    assert saw.item() == 9


@pytest.mark.sim
def test_a_stream_does_not_wait_for_independent_work(simulator):
    x, y, z = cudrv.asarray(ramp()), cudrv.zeros(16, np.float32), cudrv.zeros(16, np.float32)
    first, second = cudrv.Stream(), cudrv.Stream()
    copy(x, y, stream=first)
    copy(x, z, stream=second)
    second.synchronize()
    assert simulator.pending() > 0
    assert_array_equal(y, z)
