"""The device's times in a trace. All but the tests marked sim also run on a GPU."""

import ctypes
import time
from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

import cudrv
from cudrv import _trace
from cudrv._driver.abi import Status
from cudrv._launch import round_trips
from cudrv._launch.plan import Target
from cudrv._report.reader import Trace
from cudrv._streams import stopwatch, timeline

SOURCE = r"""
__device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
__global__ void spin(float* y, int milliseconds) {
    for (auto start = nanoseconds(); nanoseconds() - start < milliseconds * 1000000ull;) __nanosleep(20000);
    y[0] += 1;
}
__global__ void inc(float* y) { y[0] += 1; }
__global__ void add(const float* x, float* y) { y[0] += x[0]; }
"""
kernels = cudrv.module(SOURCE, ["spin", "inc", "add"])
spin, inc, add = kernels["spin"], kernels["inc"], kernels["add"]
SHORT = 0.05  # seconds; far less than any wait that must be left out, and more than a busy machine adds


@pytest.fixture
def d(state):
    """Its kernels are loaded, and have learnt it."""
    d = cudrv.zeros(4, np.float32)
    for _ in range(3):
        spin[1, 1](d, 0)
        inc[1, 1](d)
    d[...] = 0
    cudrv.synchronize()
    return d


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def gathering(monkeypatch):
    monkeypatch.setattr(timeline, "_LONGEST_GAP", 1e9)


def events(path, kind="device/kernel"):
    """Each also has the text of its source line."""
    trace = Trace(path)
    found = [event for event in trace if event["event"] == kind]
    return [event | {"source": trace.place(event.get("site", 0)).source} for event in found]


def totals(found, key, amount):
    sums = Counter()
    for event in found:
        sums[event[key]] += event[amount]
    return sums


def test_a_kernel_gets_its_own_time_and_not_the_hosts(d, path):
    moments = []
    with cudrv.tracing(path):
        for _ in range(3):
            moments.append(_trace.now())
            spin[1, 1](d, 20)
            time.sleep(0.3)  # so the last has a new anchor
    found = events(path)
    assert [(each["name"], each["launches"], each["source"]) for each in found] == [
        ("spin", 1, "spin[1, 1](d, 20)")
    ] * 3
    for event, moment in zip(found, moments, strict=True):
        assert 0.019 < event["seconds"] < 0.02 + SHORT
        assert moment <= event["start"] < moment + SHORT


def test_a_kernel_starts_when_the_device_reaches_it_and_the_host_does_not_wait(d, path):
    began = _trace.now()
    spin[1, 1](d, 400)
    with cudrv.tracing(path):
        for _ in range(20):
            inc[1, 1](d)
            time.sleep(0.002)
        submitted = _trace.now()
    found = events(path)
    assert totals(found, "name", "launches") == {"inc": 20}
    assert submitted < began + 0.39 < min(each["start"] for each in found)
    assert max(each["seconds"] for each in found) < SHORT


def test_the_wait_for_another_stream_is_left_out(d, path):
    with cudrv.tracing(path), cudrv.Stream() as stream:
        spin.configure(1, 1, stream=stream)(d, 200)
        inc[1, 1](d)
    slow, quick = sorted(events(path), key=lambda event: event["start"])
    assert (slow["name"], quick["name"], quick["stream"]) == ("spin", "inc", 0) and slow["stream"] != 0
    assert quick["seconds"] < SHORT and quick["start"] > slow["start"] + 0.19


def test_a_mixed_loop_gives_each_kernel_and_line_its_own_time(d, path, gathering):
    with cudrv.tracing(path):
        for _ in range(20):
            spin[1, 1](d, 10)
            inc[1, 1](d)
            spin[1, 1](d, 0)
    found = events(path)
    assert list(totals(found, "source", "launches").values()) == [20, 20, 20]
    seconds = totals(found, "source", "seconds")
    assert seconds.pop("spin[1, 1](d, 10)") > 0.19
    assert max(seconds.values()) < 0.1


def test_gathered_launches_are_timed_together(d, path, gathering):
    with cudrv.tracing(path):
        for _ in range(200):
            spin[1, 1](d, 1)
        inc[1, 1](d)
    found = events(path)
    assert totals(found, "name", "launches") == {"spin": 200, "inc": 1}
    assert max(each["launches"] for each in found) > 1
    assert all(each["seconds"] > 0.0009 * each["launches"] for each in found if each["name"] == "spin")
    assert d[0].item() == 201


def test_a_trace_hears_only_of_the_launches_made_in_it(d, path, tmp_path, gathering):
    def burst(count):
        for _ in range(count):
            inc[1, 1](d)

    burst(30)
    with cudrv.tracing(path):
        burst(40)
        with cudrv.tracing(tmp_path / "inner") as inner:
            burst(50)
        burst(60)
    burst(70)
    assert [sum(each["launches"] for each in events(file)) for file in (path, inner)] == [150, 50]


def test_a_graph_is_timed_at_each_replay_and_not_while_captured(d, path):
    with cudrv.tracing(path):
        with cudrv.capture() as graph:
            spin[1, 1](d, 20)
            inc[1, 1](d)
        graph.launch()
    [event] = events(path)
    assert (event["name"], event["launches"], event["source"]) == ("a graph of spin, inc", 2, "graph.launch()")
    assert event["seconds"] > 0.019


def test_checked_launches_are_timed(d, path):
    cudrv.configure(flags="check-bounds")
    with cudrv.tracing(path):
        with cudrv.capture() as graph:
            inc[1, 1](d)
            d[::2] = 1  # by a kernel of cudrv's own, which is not counted as a launch
        graph.launch()
        spin[1, 1](d, 20)
    assert totals(events(path), "name", "launches") == {"inc": 1, "spin": 1}
    assert events(path)[-1]["seconds"] > 0.019


def test_another_librarys_capture_is_neither_timed_nor_spoilt(d, state, path):
    driver = state._runtime.memory.driver
    handle = driver.create_stream()
    theirs = mock.Mock(spec=["cuda_stream"], cuda_stream=handle)
    with cudrv.tracing(path):
        inc.configure(1, 1, stream=theirs)(d)
        for _ in range(3):
            inc[1, 1](d)
        driver.call("cuStreamBeginCapture_v2", handle, 0)
        inc.configure(1, 1, stream=theirs)(None)  # their graph is never launched
        for _ in range(2):
            time.sleep(0.01)
            inc[1, 1](d)  # this reads the earlier events
        driver.call("cuStreamEndCapture", handle, graph := ctypes.c_void_p())
    driver.call("cuGraphDestroy", graph.value)
    driver.destroy_stream(handle)
    assert sum(each["launches"] for each in events(path)) == 6
    assert all(each["seconds"] > 0 for each in events(path))


def test_each_transfer_is_timed_once_by_every_route(state, path):
    small, large = np.ones(100, np.float32), np.ones(3 << 20, np.float32)
    with cudrv.tracing(path):
        for array in (small, large):
            np.asarray(cudrv.asarray(array))
        inc[1, 1](large)
        with cudrv.run(large):
            for _ in range(4):  # by now it is page-locked
                inc[1, 1](large)
                cudrv.peek(large)
        for tile in cudrv.tiles(large, rows=1 << 20):
            inc[1, 1](tile[0])
    timed = events(path, "device/transfer")
    assert any(each["direct"] for each in events(path, "download"))
    for direction in ("upload", "download"):
        expected = Counter((each["source"], sum(each["sizes"])) for each in events(path, direction))
        assert Counter((each["source"], each["nbytes"]) for each in timed if each["direction"] == direction) == expected
    assert all(each["seconds"] > 0 and each["start"] + each["seconds"] < _trace.now() for each in timed)


def test_a_download_is_not_given_the_time_of_the_kernel_that_it_waits_for(d, path):
    large = cudrv.zeros(1 << 19, np.float32)
    np.asarray(large)
    with cudrv.tracing(path):
        for array in (d, large):
            spin[1, 1](array, 200)
            np.asarray(array)
    assert [each["seconds"] < 0.1 for each in events(path, "device/transfer")] == [True, True]


def test_a_warm_plain_call_has_the_general_paths_events(d, state, tmp_path):
    rows, out = np.ones((3, 100), np.float32), np.zeros(50, np.float32)
    varying = ("time", "thread", "site", "key", "start", "seconds")

    def calls():
        for row in (*rows, *rows):
            add[1, 1](row, cudrv.writeonly(out))
            add[1, 1](row, d)

    def recorded(name):
        with cudrv.tracing(tmp_path / name) as path:
            calls()
        kept = [event for event in Trace(path) if not event["event"].startswith(("had/", "stream/"))]
        return Counter(str(sorted(item for item in event.items() if item[0] not in varying)) for event in kept)

    calls()
    with mock.patch.object(Target, "call", side_effect=AssertionError("it took the general path")):
        warm = recorded("warm")
    obstacles = state._runtime.memory.obstacles
    obstacles.add("a test")
    general = recorded("general")
    obstacles.discard("a test")
    assert warm == general
    assert (out[0], d[0].item()) == (18, 18)


def test_warm_plain_calls_are_summarised_and_replayed_with_the_programs_counters(d, state, path, report):
    with cudrv.tracing(path):
        for row in np.ones((10, 100), np.float32):
            add[1, 1](row, d)
            add[1, 1](d, row)
        counters = cudrv.stats()._asdict()
    choice = ("--state", state._runtime.memory.journal.key)  # the global state may be open too
    summary = report("summary", path, *choice)
    assert counters.items() <= summary.items()
    assert [(each["name"], each["launches"]) for each in summary["kernels"]] in ([("add", 20)], [("add", 10)] * 2)
    replayed = report("replay", path, "--limit", "1GiB", *choice)
    moved = ("uploads", "downloads", "bytes_uploaded", "bytes_downloaded", "nursery_hits", "launches")
    assert [replayed[name] for name in moved] == [counters[name] for name in moved]


@pytest.mark.parametrize("as_one_graph", [False, True])
def test_a_warm_plain_calls_kernel_gets_its_own_time(state, path, monkeypatch, as_one_graph):
    y, driver = np.zeros(4, np.float32), state._runtime.driver
    monkeypatch.setattr(round_trips, "_CALLS_BEFORE_LOADING", 1 if as_one_graph else 1000)
    with cudrv.tracing(path), mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as graphs:
        for _ in range(7):
            spin[1, 1](y, 100)
    assert (y[0], graphs.call_count >= 2) == (7, as_one_graph)
    launches = sorted(events(path), key=lambda each: each["start"])
    assert [0.099 < each["seconds"] < 1 for each in launches] == [True] * 7
    assert all(later["start"] > each["start"] + 0.099 - SHORT for each, later in pairwise(launches))
    assert [0 <= each["seconds"] < SHORT for each in events(path, "device/transfer")] == [True] * 14


@pytest.mark.parametrize("ending", ["configure", "exception", "close"])
def test_queued_work_is_reported_however_the_trace_ends(d, state, path, ending):
    if ending == "exception":
        with pytest.raises(KeyError), cudrv.tracing(path):
            spin[1, 1](d, 50)
            raise KeyError
    else:
        cudrv.configure(trace=path)
        spin[1, 1](d, 50)
        if ending == "close":
            state.close()
        cudrv.configure(trace=None)
    assert [each["seconds"] > 0.049 for each in events(path)] == [True]


def test_queued_work_is_reported_at_exit_and_a_killed_worker_has_reported_what_it_waited_for(python, tmp_path):
    script = f"""
        import multiprocessing, numpy as np, cudrv
        spin = cudrv.kernel({SOURCE!r}, "spin")

        def work(_):
            y = np.zeros(1, "f4")
            for _ in range(10):
                spin[1, 1](y, 0)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(work, [0])
            spin[1, 1](cudrv.zeros(1, "f4"), 100)
    """
    done = python(script, CUDRV_TRACE="trace.jsonl")
    assert done.returncode == 0, done.stderr
    assert [each["seconds"] > 0.099 for each in events(tmp_path / "trace.jsonl")] == [True]
    [workers] = tmp_path.glob("trace.*.jsonl")
    assert (len(events(workers)), len(events(workers, "device/transfer"))) == (10, 20)


@pytest.mark.sim
def test_events_are_bounded_and_used_again(d, path, simulator, monkeypatch):
    monkeypatch.setattr(stopwatch, "_MOST_OUTSTANDING", 10)
    monkeypatch.setattr(stopwatch, "_ANCHOR_LIFE", 0.001)
    with cudrv.tracing(path):
        for _ in range(150):
            inc[1, 1](d)
            spin[1, 1](d, 0)
    assert len(events(path)) == 300
    assert simulator.calls["cuEventCreate"] <= 3 * 11 + 2


@pytest.mark.sim
@pytest.mark.parametrize("symbol", ["cuStreamCreate", "cuEventCreate", "cuEventRecord", "cuEventElapsedTime"])
def test_a_launch_whose_events_are_refused_runs_once_and_has_no_seconds(d, path, simulator, symbol):
    simulator.fail(symbol, Status.OUT_OF_MEMORY, times=1000)
    with cudrv.tracing(path):
        for _ in range(3):
            inc[1, 1](d)
    simulator.clear_failures()
    assert [each["seconds"] for each in events(path)] == [0, 0, 0]
    assert d[0].item() == 3


@pytest.mark.sim
def test_a_trace_ends_quietly_on_a_dead_context(d, path, simulator):
    with cudrv.tracing(path):
        inc[1, 1](d)
        simulator.fail("cuEventQuery", Status.ILLEGAL_ADDRESS)
    assert events(path) == [] and len(events(path, "op/call")) == 1
    with pytest.raises(cudrv.CudaError, match="ILLEGAL_ADDRESS"):
        cudrv.synchronize()


@pytest.mark.sim
def test_launches_are_still_gathered_under_a_dump(d, simulator, gathering):
    cudrv.configure(flags="dump-exec")
    for _ in range(100):
        inc[1, 1](d)
    assert d[0].item() == 100 and simulator.calls["cuGraphLaunch"]


@pytest.mark.sim
def test_dumps_and_untraced_launches_record_no_events(d, path, simulator):
    with cudrv.tracing(path):
        inc[1, 1](d)
    before = simulator.calls["cuEventRecord"]
    inc[1, 1](d)
    cudrv.configure(flags="dump-gc,dump-exec")
    inc[1, 1](d)
    inc[1, 1](np.zeros(1, np.float32))
    assert simulator.calls["cuEventRecord"] == before
