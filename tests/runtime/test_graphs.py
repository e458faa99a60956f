"""Capturing calls on resident arrays, and replaying them."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, addresses, chunks, copy, counting, inc, kernels, late_copy, ramp, seen

import cudrv

pytestmark = pytest.mark.usefixtures("state")


def incrementing(a):
    with cudrv.capture() as graph:
        inc(a)
    return graph


def test_capture_runs_nothing_even_on_a_warm_kernel():
    a = ramp()
    with cudrv.run(a):
        for _ in range(3):
            inc(a)
        cudrv.peek(a)
        with counting() as change:
            graph = incrementing(a)
            assert_array_equal(cudrv.peek(a), ramp() + 3)
        graph.close()
    assert (change.launches, change.downloads) == (0, 0)


def test_a_replay_has_each_calls_own_scalars_and_the_present_contents():
    x, y = cudrv.asarray(ramp()), cudrv.zeros(16, np.float32)
    with cudrv.capture() as graph:
        for a in (1, 10):
            kernels["axpy"][SHAPE](a, x, y, 16)
    graph.launch()
    x.fill(1)
    graph.launch()
    assert_array_equal(np.asarray(y), 11 * ramp() + 11)
    assert cudrv.stats().launches == 4


def test_each_replay_marks_what_it_writes_and_nothing_else():
    x, y = ramp(), np.zeros(16, np.float32)
    with cudrv.run(x, y), cudrv.capture() as graph:
        copy(x[:8], cudrv.writeonly(y[8:]), 8)
        inc(y)
    for turn in (1, 2):
        with counting() as change:
            graph.launch()
            cudrv.peek(x)
            assert cudrv.peek(y).tolist() == [turn] * 8 + list(range(1, 9))
        assert (change.uploads, change.downloads) == (0, 1)


def test_a_replay_sees_host_edits():
    a = ramp()
    cudrv.use(a)
    graph = incrementing(a)
    with cudrv.modify(a) as view:
        view[:] = 5
        graph.launch()
        view *= 2
    graph.launch()
    assert (cudrv.peek(a) == 13).all()


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_graph_holds_its_arrays_past_their_run_until_it_ends(end):
    a = ramp()
    with cudrv.run(a):
        graph = incrementing(a)
    graph.launch()
    assert not a.flags.writeable
    with pytest.raises(cudrv.Error, match=r"graph.*close"):
        cudrv.free(a)
    if end == "close":
        graph.close()
    else:
        del graph
    assert cudrv.stats().live_bytes == 0
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 1)


@pytest.mark.parametrize("call", ["launch", "empty"])
def test_a_shortcut_ends_the_hold_of_a_dropped_graph(call):
    a, other, dropped = ramp(), cudrv.zeros(16, np.float32), cudrv.empty(16)
    with cudrv.run(a):
        graph = incrementing(a)
    graph.launch()
    for _ in range(3):
        inc(other)
    del dropped, graph
    inc(other) if call == "launch" else cudrv.empty(16)
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 1)


def test_a_finalizers_free_that_a_graph_refuses_fails_no_other_call(state):
    d = cudrv.asarray(ramp())
    graph = incrementing(d)
    with state._runtime.memory.lock.raw:  # as when a collection runs a finalizer inside a call
        cudrv.free(d)
    with pytest.warns(RuntimeWarning, match="a graph holds it"):
        graph.launch()
    assert_array_equal(d, ramp() + 1)


def test_captured_arrays_stay_in_place_and_count_against_the_limit():
    cudrv.configure(memory_limit=3 * CHUNK)
    a = chunks(2)
    cudrv.use(a)
    graph, address = incrementing(a), addresses(a)[0]
    with pytest.raises(cudrv.OutOfMemoryError, match="8 KiB pinned"):
        inc(chunks(2))
    with pytest.raises(ValueError, match="graph"):
        inc(a[::2])
    graph.launch()
    assert addresses(a)[0] == address
    graph.close()
    inc(chunks(3))
    assert (cudrv.peek(a) == 1).all()


def test_temporaries_fills_and_copies_are_captured_and_kept_alive():
    out = cudrv.zeros(4, np.float32)
    with cudrv.capture() as graph:
        temporary = cudrv.zeros(4, np.float32)
        temporary[2:].view(np.float64).fill(np.array([1, 2], np.float32).view(np.float64)[0])
        inc(temporary)
        kernels["axpy"][SHAPE](1, temporary.copy(), out, 4)
    del temporary
    bystanders = [cudrv.zeros(4, np.float32) for _ in range(2)]
    graph.launch()
    graph.launch()
    assert np.asarray(out).tolist() == [2, 2, 4, 6]
    assert not np.any(bystanders)


def test_a_graph_keeps_its_module_and_is_ordered_with_its_variables():
    m = cudrv.module("__device__ int total; __global__ void tally(int* out) { *out = ++total; }", ["tally"])
    out = cudrv.zeros(1, np.int32)
    with cudrv.capture() as graph:
        m["tally"][1, 1](out)
    graph.launch(cudrv.Stream())
    assert m.get("total") == 1
    m.set("total", 10)
    del m
    cudrv.reclaim()
    graph.launch(cudrv.Stream())
    assert out.item() == 11


def test_replays_are_ordered_with_work_on_other_streams():
    x, y, stream = cudrv.asarray(ramp()), cudrv.zeros(16, np.float32), cudrv.Stream()
    graph = incrementing(y)
    late_copy(x, y, stream)
    graph.launch()
    inc(y)
    graph.launch(stream)
    inc(y)
    assert_array_equal(np.asarray(y), ramp() + 4)


def entering(manager):
    with manager:
        pass


UNCAPTURABLE = {
    "inc": lambda d: inc(ramp()),
    "copy": lambda d: copy(d, ramp()),
    "Reading": lambda d: d[0].item(),
    "host array": lambda d: d.__setitem__(..., ramp()),
    "asarray": lambda d: cudrv.asarray(ramp()),
    "free": cudrv.free,
    "modify": lambda d: entering(cudrv.modify(d)),
    "synchronize": lambda d: cudrv.synchronize(),
    "bench": lambda d: cudrv.bench(lambda: None),
    "timer": lambda d: entering(cudrv.timer()),
    "capture": lambda d: entering(cudrv.capture()),
}


@pytest.mark.parametrize("call", UNCAPTURABLE)
def test_what_cannot_be_captured_raises_by_name_and_spoils_nothing(call):
    d = cudrv.asarray(ramp())
    with cudrv.capture() as graph:
        inc(d)
        with pytest.raises(cudrv.Error, match=f"{call}.*cannot be captured"):
            UNCAPTURABLE[call](d)
        inc(d)
    graph.launch()
    assert_array_equal(seen(d), ramp() + 2)


def test_a_failed_capture_holds_nothing_and_cannot_be_launched():
    a = ramp()
    with cudrv.run(a):
        with pytest.raises(KeyError), cudrv.capture() as graph:
            inc(a)
            raise KeyError
        inc(a)
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 1)
    with pytest.raises(cudrv.Error, match="failed"):
        graph.launch()


def test_a_graph_launches_only_after_its_block_and_may_be_empty():
    with cudrv.capture() as graph, pytest.raises(cudrv.Error, match="still being captured"):
        graph.launch()
    with counting() as change:
        graph.launch()
    assert change.launches == 0


def test_other_threads_are_not_captured(state):
    def work():
        with state:
            inc(a)

    a = ramp()
    with cudrv.capture() as graph, ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    graph.launch()
    assert_array_equal(a, ramp() + 1)


@pytest.mark.sim
def test_a_graph_dropped_with_a_replay_pending_finishes_and_is_destroyed(simulator):
    d = cudrv.asarray(ramp())
    incrementing(d).launch()
    assert_array_equal(np.asarray(d), ramp() + 1)
    assert simulator.resources()["graphs"] == 0


def test_a_run_that_ends_inside_a_capture_warns_that_it_has_no_results():
    x, y = ramp(), ramp() * 0
    warns = pytest.warns(RuntimeWarning, match="ended inside a capture")
    with cudrv.capture() as graph, warns as caught, cudrv.run(y), cudrv.run(x):
        copy(x, y)
    assert [warning.filename for warning in caught] == [__file__]  # for y alone
    graph.launch()
    assert_array_equal(cudrv.peek(y), ramp())


@pytest.mark.filterwarnings("error")
def test_a_helpers_own_run_is_captured_quietly_under_an_outer_one():
    a = ramp()
    with cudrv.run(a):
        with cudrv.capture() as graph, cudrv.run(a):
            inc(a)
        graph.launch()
        graph.close()
    assert_array_equal(a, ramp() + 1)


def test_another_task_is_not_captured():
    d, e = cudrv.zeros(1, np.float32), cudrv.zeros(1, np.float32)

    async def other():
        inc(e)

    async def main():
        with cudrv.capture() as graph:
            inc(d)
            await asyncio.create_task(other())
            inc(d)
        return graph

    asyncio.run(main()).launch()
    assert (d[0], e[0]) == (2, 1)


@pytest.mark.sim
def test_work_in_another_state_is_refused_even_when_warm(simulator):
    with contextlib.closing(cudrv.state.State("sim:1", _library_used=simulator)) as other:
        with other:
            d = cudrv.zeros(1, np.float32)
            inc(d), inc(d), inc(d)
        for work in (lambda: inc(d), lambda: d.fill(0)):
            with pytest.raises(cudrv.Error, match="another State"), cudrv.capture(), other:
                work()
        assert d[0] == 3
