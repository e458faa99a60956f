"""Advice: what draws it, how much it promises, and its order."""

import numpy as np
import pytest

import cudrv
from cudrv._report.reader import Trace
from cudrv._report.summary import Analysis
from cudrv._residency.span import READ, WRITE

KIB, MIB = 1 << 10, 1 << 20
BOTH = READ | WRITE


def loop(trace, start, calls, arrays, site=1, copy=0.01, kernel=0.02):
    """Each call uploads for `copy` seconds, runs for `kernel`, and downloads for `copy`. Returns when it ends."""
    written = [nbytes for _, nbytes, access in arrays if access & WRITE]
    for _ in range(calls):
        trace.call(start, *arrays, site=site)
        trace.copy("upload", start, copy, [nbytes for _, nbytes, _ in arrays], site)
        trace.copy("download", start + copy, kernel + copy, written, site)
        trace.kernel(start + copy, kernel, site=site)
        start += 2 * copy + kernel
    return start


def findings_in(path):
    return Analysis(Trace(path)).findings


def test_the_saving_is_the_repeated_copies_without_the_wait_for_the_kernel(handwritten, report):
    trace = handwritten()
    [advice] = report("summary", trace.end(loop(trace, 0, 11, [(0, MIB, READ), (MIB, MIB, BOTH)])))["advice"]
    assert (advice["kind"], advice["count"], advice["bytes"]) == ("repeated-upload", 20, 30 * MIB)
    assert advice["seconds"] == pytest.approx(10 * 2 * 0.01)
    assert advice["text"].startswith("Saves about 200 ms.")


def test_a_slow_first_copy_is_not_promised_as_a_saving(handwritten, report):
    trace, arrays = handwritten(), [(0, MIB, BOTH)]
    end = loop(trace, loop(trace, 0, 1, arrays, copy=1), 10, arrays)
    assert [each["seconds"] for each in report("summary", trace.end(end))["advice"]] == [pytest.approx(0.2)]


def test_advice_is_ranked_by_time_and_not_by_bytes(handwritten, report):
    trace = handwritten()
    end = loop(trace, 0, 5, [(0, 64 * MIB, BOTH)], site=1)
    end = loop(trace, end, 50, [(0, 4 * KIB, BOTH)], site=2)
    assert [each["line"] for each in report("summary", trace.end(end))["advice"]] == [2, 1]


def test_a_four_byte_result_draws_none_however_many_calls(handwritten, report):
    trace = handwritten()
    summary = report("summary", trace.end(loop(trace, 0, 2000, [(0, 4, BOTH)], kernel=1e-4)))
    assert summary["time"]["transfers"] > 0.9 * summary["seconds"]
    assert summary["advice"] == []


def test_holding_a_small_array_saves_nothing_while_the_call_must_still_copy_another(handwritten, report):
    trace = handwritten()
    assert report("summary", trace.end(loop(trace, 0, 100, [(0, 4 * KIB, READ), (MIB, 4, BOTH)])))["advice"] == []


@pytest.mark.parametrize(("copy", "job", "advised"), [(0.01, 10, True), (0.01, 100, False), (1e-5, 0, False)])
def test_a_trivial_saving_is_left_out(handwritten, report, copy, job, advised):
    trace = handwritten()
    end = loop(trace, 0, 11, [(0, MIB, BOTH)], copy=copy, kernel=1e-5)
    assert bool(report("summary", trace.end(max(end, job)))["advice"]) == advised


def test_arrays_that_could_not_all_be_held_draw_none(handwritten, report):
    trace = handwritten()
    trace.event("op/limit", 0, state=1, limit=3 * MIB)
    end = 0
    for index in range(20):
        end = loop(trace, end, 1, [(index % 4 * MIB, MIB, BOTH)])
    assert report("summary", trace.end(end))["advice"] == []


def test_the_workers_advice_is_added_up(handwritten, report):
    paths = [(trace := handwritten()).end(loop(trace, 0, 11, [(0, MIB, BOTH)])) for _ in range(3)]
    [advice] = report("summary", *paths)["advice"]
    assert (advice["count"], advice["seconds"]) == (30, pytest.approx(0.6))


def test_an_old_trace_gets_advice_with_an_upper_bound(format1, report):
    summary = report("summary", format1)
    assert [(each["kind"], each["line"], each["count"], each["bytes"]) for each in summary["advice"]] == [
        ("thrashing", 36, 24, 768 * KIB),
        ("repeated-upload", 31, 14, 448 * KIB),
    ]
    assert all(each["text"].startswith("Saves up to") for each in summary["advice"])
    assert sum(each["seconds"] for each in summary["advice"]) < summary["time"]["transfers"]
    assert [(each["line"], each["bytes"]) for each in summary["cyclic_garbage"]] == [(19, 32 * KIB)]


def test_a_tidy_program_gives_nothing_to_find(blend, path):
    x, y = np.ones(KIB, np.float32), np.ones(KIB, np.float32)
    fresh = [(x.copy(), y.copy()) for _ in range(10)]
    with cudrv.tracing(path):
        for pair in fresh:
            blend(*pair)
        with cudrv.run(x, y):
            for _ in range(10):
                blend(x, y)
                blend(x, cudrv.zeros(8, np.float32))
    assert findings_in(path) == []


@pytest.mark.parametrize("second", [slice(0, 800), slice(400, 1200)])
def test_overlapping_arguments_count_as_the_one_upload_that_they_are(state, path, second):
    both = cudrv.kernel("__global__ void both(const float* a, const float* b) {}", "both")
    x = np.ones(1200, np.float32)
    with cudrv.tracing(path):
        for _ in range(5):
            both[1, 1](x[:800], x[second])
    [finding] = findings_in(path)
    assert (finding.times, finding.nbytes) == (4, 4 * 4 * second.stop)


def test_a_pointer_that_is_only_read_needs_no_const(state, path):
    add = cudrv.kernel("__global__ void add(float* a, float* b) { *b += *a; }", "add")[1, 1]
    x, y = np.ones((2, KIB), np.float32)
    with cudrv.tracing(path):
        for _ in range(5):
            add(x, y)
    [finding] = findings_in(path)
    assert (finding.kind, finding.nbytes) == ("repeated-upload", 4 * 3 * x.nbytes)


def test_a_cycle_costs_the_collections_that_cudrv_had_to_run(state, path):
    cudrv.configure(memory_limit="1MiB")
    with cudrv.tracing(path):
        for _ in range(2):
            cycle = [cudrv.empty(768 * KIB, np.uint8)]
            cycle.append(cycle)
            del cycle
    [finding] = findings_in(path)
    [collection] = [event for event in Trace(path) if event["event"] == "collect"]
    assert (finding.kind, finding.seconds) == ("cyclic-garbage", collection["seconds"])
