import itertools
import sys
import threading
from ctypes import c_float, c_int, c_uint64, c_void_p

import pytest

from cudrv._driver.abi import CU_EVENT_DISABLE_TIMING, CU_STREAM_CAPTURE_MODE_RELAXED, Status
from cudrv._sim.status import OtherStatus
from cudrv._sim.work import QUEUE_DEPTH

pytestmark = pytest.mark.sim


def fill(raw, stream, value=1):
    pointer, view = raw.ints()
    assert raw.cuMemsetD32Async(pointer, value, 1, stream) == 0
    return pointer, view


@pytest.mark.parametrize("ordered", [False, True])
def test_a_missing_dependency_gives_old_data(raw, ordered):
    producer, consumer = raw.stream(), raw.stream()
    source, _ = fill(raw, producer)
    destination, result = raw.ints(value=-1)
    if ordered:
        raw.cuStreamWaitEvent(consumer, raw.recorded(producer), 0)
    raw.cuMemcpyDtoDAsync_v2(destination, source, 4, consumer)
    raw.cuStreamSynchronize(consumer)
    assert result[0] == ordered


def test_a_wait_runs_nothing_after_its_event(raw):
    stream = raw.stream()
    _, before = fill(raw, stream)
    event = raw.recorded(stream)
    _, after = fill(raw, stream)
    assert raw.cuEventSynchronize(event) == 0
    assert (before[0], after[0], raw.sim.pending()) == (1, 0, 1)


def test_a_stream_waits_for_the_event_as_it_then_stood(raw):
    first, second, waiter = raw.stream(), raw.stream(), raw.stream()
    (_, early), (_, late) = fill(raw, first), fill(raw, second)
    event = raw.recorded(first)
    raw.cuStreamWaitEvent(waiter, event, 0)
    raw.cuEventRecord(event, second)
    raw.cuEventDestroy_v2(event)
    raw.cuStreamDestroy_v2(first)
    raw.cuStreamSynchronize(waiter)
    assert (early[0], late[0]) == (1, 0)


@pytest.mark.parametrize("handle", ["own", 0, 1, 2])
def test_the_second_query_runs_the_work(raw, handle):
    stream = raw.stream() if handle == "own" else handle
    assert raw.cuStreamQuery(stream) == 0
    _, view = fill(raw, stream)
    assert (raw.cuStreamQuery(stream), view[0]) == (Status.NOT_READY, 0)
    assert (raw.cuStreamQuery(stream), view[0]) == (0, 1)


def test_the_legacy_stream_is_ordered_with_blocking_streams_only(raw):
    blocking = raw.stream(flags=0)
    views = [fill(raw, stream)[1] for stream in (blocking, 2, raw.stream())]
    assert [raw.cuStreamQuery(1), raw.cuStreamQuery(0)] == [Status.NOT_READY, 0]
    assert [view[0] for view in views] == [1, 1, 0]
    _, legacy = fill(raw, 0)
    raw.cuEventSynchronize(raw.recorded(blocking))
    assert legacy[0] == 1


def test_context_events_cover_every_stream(raw):
    views = [fill(raw, raw.stream())[1] for _ in range(2)]
    event = raw.make("cuEventCreate", 0)
    assert raw.cuCtxRecordEvent(raw.context, event) == raw.cuCtxWaitEvent(raw.context, event) == 0
    later = raw.stream()
    fill(raw, later)
    assert [view[0] for view in views] == [0, 0]
    raw.cuStreamSynchronize(later)
    assert [view[0] for view in views] == [1, 1]


def test_queues_are_bounded(raw):
    stream = raw.stream()
    pointer, view = raw.ints()
    for _ in range(3 * QUEUE_DEPTH):
        raw.launch("add", pointer, 1, stream=stream)
    assert raw.sim.pending() == QUEUE_DEPTH
    assert view[0] == 2 * QUEUE_DEPTH
    for _ in range(3 * QUEUE_DEPTH):
        stream = raw.stream()
        raw.cuMemsetD32Async(pointer, 1, 1, stream)
        raw.cuStreamDestroy_v2(stream)
    assert raw.sim.pending() <= QUEUE_DEPTH


def test_elapsed_time_covers_the_kernel(raw):
    start = raw.recorded(0)
    raw.launch("nap", 5, block=64)
    end = raw.recorded(0)
    assert raw.cuEventElapsedTime(c_float(), start, end) == Status.NOT_READY
    raw.cuEventSynchronize(end)
    assert raw.make("cuEventElapsedTime", start, end, kind=c_float) >= 5  # a sleep is never short
    untimed = raw.make("cuEventCreate", CU_EVENT_DISABLE_TIMING)
    raw.cuEventRecord(untimed, 0)
    assert raw.cuEventElapsedTime(c_float(), start, untimed) == Status.INVALID_HANDLE


def test_a_running_kernel_blocks_neither_polling_nor_other_streams(raw):
    slow, quick = raw.stream(), raw.stream()
    flags, state = raw.ints(2)
    raw.launch("wait_for", flags, stream=slow)
    while not state[1]:
        assert raw.cuStreamQuery(slow) == Status.NOT_READY
    raw.launch("add", flags, 1, stream=quick)
    assert raw.cuStreamSynchronize(quick) == raw.cuStreamSynchronize(slow) == 0
    assert state[1] == 2


def test_threads_share_one_simulator(raw):
    add = raw.kernel("add")
    blocks = [(raw.stream(), *raw.ints(8)) for _ in range(4)]
    statuses = set()

    def work(stream, pointer, _):
        for _ in range(100):
            statuses.add(raw.launch(add, pointer, 1, stream=stream, block=8))
            statuses.add(raw.cuStreamSynchronize(stream))

    threads = [threading.Thread(target=work, args=block) for block in blocks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert statuses == {0}
    assert all((view == 100).all() for _, _, view in blocks)


def test_an_interrupt_at_any_step_runs_each_kernel_once(raw):
    stream, add = raw.stream(), raw.kernel("add")
    pointer, view = raw.ints()
    for step in itertools.count():
        raw.launch(add, pointer, 1, stream=stream)
        raw.launch(add, pointer, 1, stream=stream)
        countdown = itertools.count(step, -1)

        def interrupt(frame, event, _, countdown=countdown):
            if event in ("call", "c_return") and "_sim/" in frame.f_code.co_filename and not next(countdown):
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            raw.cuStreamSynchronize(stream)
            break
        except KeyboardInterrupt:
            assert raw.cuStreamSynchronize(stream) == 0
            assert view[0] == 2 * (step + 1)
        finally:
            sys.setprofile(None)
    assert step > 20


def capture(raw, stream, mode=CU_STREAM_CAPTURE_MODE_RELAXED):
    assert raw.cuStreamBeginCapture_v2(stream, mode) == 0


def test_a_graph_replays_what_was_captured_across_streams(raw):
    main, side = raw.stream(), raw.stream()
    (total, _), (copy, result) = raw.ints(), raw.ints()
    capture(raw, main)
    raw.launch("add", total, 3, stream=main)
    raw.cuStreamWaitEvent(side, raw.recorded(main), 0)
    raw.cuMemcpyDtoDAsync_v2(copy, total, 4, side)
    raw.cuStreamWaitEvent(main, raw.recorded(side), 0)
    graph = c_void_p()
    assert raw.cuStreamEndCapture(main, graph) == 0
    assert raw.sim.pending() == 0
    executable = raw.make("cuGraphInstantiateWithFlags", graph.value, 0)
    assert raw.sim.resources() == {"streams": 2, "events": 2, "modules": 1, "graphs": 2}
    raw.cuGraphDestroy(graph.value)
    for _ in range(4):
        assert raw.cuGraphLaunch(executable, side) == 0
    raw.cuStreamSynchronize(side)
    assert result[0] == 12
    raw.cuMemFree_v2(total)
    raw.cuGraphLaunch(executable, side)
    assert raw.cuStreamSynchronize(side) == Status.ILLEGAL_ADDRESS


FORBIDDEN = {
    "query": (lambda raw, stream: raw.cuStreamQuery(stream), Status.STREAM_CAPTURE_UNSUPPORTED),
    "context": (lambda raw, stream: raw.cuCtxSynchronize(), Status.STREAM_CAPTURE_UNSUPPORTED),
    "malloc": (lambda raw, stream: raw.cuMemAlloc_v2(c_uint64(), 4), Status.STREAM_CAPTURE_UNSUPPORTED),
    "event": (lambda raw, stream: raw.cuEventQuery(raw.recorded(stream)), OtherStatus.CAPTURED_EVENT),
    "legacy": (lambda raw, stream: raw.cuStreamQuery(0), OtherStatus.STREAM_CAPTURE_IMPLICIT),
    "outside": (
        lambda raw, stream: raw.cuStreamWaitEvent(stream, raw.recorded(raw.stream()), 0),
        OtherStatus.STREAM_CAPTURE_ISOLATION,
    ),
}


@pytest.mark.parametrize(("call", "status"), FORBIDDEN.values(), ids=FORBIDDEN)
def test_a_forbidden_call_spoils_the_capture_but_not_the_stream(raw, call, status):
    stream, state = raw.stream(flags=0), c_int()
    capture(raw, stream, mode=0)
    assert call(raw, stream) == status
    assert (raw.cuStreamIsCapturing(stream, state), state.value) == (0, 2)
    assert raw.cuStreamEndCapture(stream, c_void_p()) == Status.STREAM_CAPTURE_INVALIDATED
    assert raw.cuStreamQuery(stream) == 0


def test_a_side_stream_must_rejoin_its_capture(raw):
    main, side = raw.stream(), raw.stream()
    capture(raw, main)
    raw.cuStreamWaitEvent(side, raw.recorded(main), 0)
    fill(raw, side)
    assert raw.cuStreamEndCapture(main, c_void_p()) == OtherStatus.STREAM_CAPTURE_UNJOINED
