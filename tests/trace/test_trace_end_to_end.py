"""From a real job's trace to what its reader is told. These run on a GPU too.

A kernel spins for a known time, so the lower bounds are exact. Nothing here needs the machine to be quick.
"""

import contextlib
import json
import time

import numpy as np
import pytest

import cudrv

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
__global__ void add(float* x, float* y) { y[0] += x[0]; }
"""
kernels = cudrv.module(SOURCE, ["spin", "add"])
spin, add = kernels["spin"], kernels["add"]
LARGE = 8 << 20  # floats

POOL = """
import multiprocessing, numpy as np, cudrv

def work(calls):
    inc, y = cudrv.kernel("__global__ void inc(float* y) { *y += 1; }")[1, 1], np.zeros(1, np.float32)
    for _ in range(calls):
        inc(y)

if __name__ == "__main__":
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(calls,)) for calls in (3, 4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
"""


@pytest.fixture
def d(state):
    """The kernels are loaded by now."""
    d = cudrv.zeros(1, np.float32)
    spin[1, 1](d, 0)
    add[1, 1](d, d)
    cudrv.synchronize()
    return d


def test_the_summary_tells_the_kernels_time_from_the_hosts(d, path, report):
    with cudrv.tracing(path):
        time.sleep(0.1)
        for _ in range(3):
            add[1, 1](d, d)
            spin[1, 1](d, 100)
        np.asarray(d)  # a download, which waits for them all
        time.sleep(0.1)
    summary = report("summary", path)
    assert [(each["name"], each["launches"]) for each in summary["kernels"]] == [("spin", 3), ("add", 3)]
    assert summary["kernel_lines"][0]["source"] == "spin[1, 1](d, 100)"
    shares = summary["time"]
    assert shares["kernels"] > 0.29 > shares["transfers"] > 0
    assert shares["host"] > 0.19
    assert sum(shares.values()) == pytest.approx(summary["seconds"])
    assert not any("device time" in note for note in summary["notes"])


def test_perfetto_draws_a_kernel_when_it_ran_and_not_when_it_was_launched(d, path, tmp_path, trace_command):
    with cudrv.tracing(path):
        spin[1, 1](d, 200)
        add[1, 1](d, d)
    assert trace_command("perfetto", path, "-o", tmp_path / "out.json")[0] == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    starts = {(each["cat"], each["name"]): each["ts"] for each in events if "cat" in each}
    assert starts["kernels", "add"] - starts["launches", "spin"] > 100_000


def test_holding_the_arrays_as_advised_spares_the_copies_and_keeps_the_result(d, tmp_path, report):
    summaries = []
    for follow in (False, True):
        x, y = np.ones(LARGE, np.float32), np.zeros(LARGE, np.float32)
        with cudrv.tracing(tmp_path / "t.jsonl") as name, cudrv.run(x, y) if follow else contextlib.nullcontext():
            for _ in range(12):
                add[1, 1](x, y)
        assert y[0] == 12
        summaries.append(report("summary", name))
    before, after = summaries

    def moved(summary):
        return sum(summary[name] - summary["before_trace"][name] for name in ("bytes_uploaded", "bytes_downloaded"))

    [advice] = before["advice"]
    assert (advice["kind"], advice["source"]) == ("repeated-upload", "add[1, 1](x, y)")
    assert advice["bytes"] == moved(before) - moved(after)
    assert 0 < advice["seconds"] < before["time"]["transfers"]
    assert after["advice"] == []


def test_raising_the_limit_as_advised_ends_the_thrashing(d, tmp_path, report, state):
    def job(limit):
        cudrv.configure(memory_limit=limit)
        with cudrv.tracing(tmp_path / "t.jsonl") as name:
            arrays = [cudrv.zeros(LARGE // 2, np.float32) for _ in range(3)]
            for array in arrays * 5:
                add[1, 1](d, array)
        return name, "--state", state._runtime.memory.journal.key

    trace = job(5 * LARGE)
    [advice] = report("summary", *trace)["advice"]
    assert (advice["kind"], advice["count"]) == ("thrashing", 15)
    after = report("summary", *job(report("replay", *trace)["smallest_without_spilling"]))
    assert (after["advice"], after["evictions"]) == ([], after["before_trace"]["evictions"])


def test_a_four_byte_result_draws_no_advice(d, path, report):
    result = np.zeros(1, np.float32)
    with cudrv.tracing(path):
        for _ in range(500):
            add[1, 1](d, result)
    summary = report("summary", path)
    assert (summary["kernels"][0]["launches"], summary["advice"]) == (500, [])


def test_a_loop_over_tiles_draws_no_advice(d, path, report):
    x, y = np.ones((2, 64, LARGE // 64), np.float32)
    with cudrv.tracing(path):
        for tile in cudrv.tiles(cudrv.readonly(x), y, rows=4):
            add[1, 1](*tile)
    assert report("summary", path)["advice"] == []


def test_the_traces_of_workers_add_up(python, tmp_path, report):
    done = python(POOL, CUDRV_TRACE=str(tmp_path / "job.jsonl"))
    assert done.returncode == 0, done.stderr
    summary = report("summary", *tmp_path.glob("job*.jsonl"))
    assert [(each["name"], each["launches"]) for each in summary["kernels"]] == [("inc", 7)]
    assert (summary["traces"], summary["uploads"]) == (2, 7)


def test_a_whole_programs_time_begins_at_its_import(python, path, report):
    done = python("import time, cudrv; time.sleep(0.3); cudrv.zeros(1)", CUDRV_TRACE=str(path))
    assert done.returncode == 0, done.stderr
    events = [json.loads(line) for line in path.read_text().splitlines()]
    assert report("summary", path)["seconds"] == pytest.approx(max(event.get("time", 0) for event in events))
