"""Where the time went: the shares, the kernels, several files, and traces that hold no device times."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudrv._messages import show_seconds
from cudrv._report import time_shares
from cudrv._report.time_shares import PARTS, TimeShares


def test_each_moment_counts_once_and_a_kernel_comes_first(handwritten, report):
    trace = handwritten()
    trace.build(0, 3)
    trace.copy("upload", 2, 2)
    trace.copy("download", 5, 6)  # it waits for the kernels
    trace.kernel(7, 3, stream=1)
    trace.kernel(5, 3)
    trace.transfer(3.5, 2)
    trace.transfer(10, 0.5, "download")
    summary = report("summary", trace.end(20))
    assert summary["time"] == {"kernels": 5, "transfers": 4, "builds": 2, "host": 9}
    assert summary["kernels"] == [{"name": "k", "launches": 2, "seconds": 6}]
    assert summary["seconds"] == 20


def test_kernels_are_listed_by_name_and_by_line_with_the_slowest_first(handwritten, report, trace_command):
    trace = handwritten()
    trace.kernel(0, 2, "twice", site=1)
    trace.kernel(2, 3, "once", site=2)
    trace.kernel(5, 1.5, "twice", launches=500, site=3)
    summary = report("summary", trace.end(10))
    assert summary["kernels"] == [
        {"name": "twice", "launches": 501, "seconds": 3.5},
        {"name": "once", "launches": 1, "seconds": 3},
    ]
    assert [(row["name"], row["line"]) for row in summary["kernel_lines"]] == [("once", 2), ("twice", 1), ("twice", 3)]
    lines = [" ".join(line.split()) for line in trace_command("summary", trace.path)[1].splitlines()]
    assert lines[3].startswith("6.5 s 65% kernels")
    assert lines[6].startswith("3.5 s 35% host")
    assert lines[12] == "1.5 s 23% 500 3 ms twice job.py:3 f3()"


def test_the_job_ends_with_its_last_work_and_not_with_the_report_of_it(handwritten, report):
    trace = handwritten()
    trace.kernel(1, 4)
    trace.records[-1]["time"] = 60
    assert report("summary", trace.end(2))["time"] == {"kernels": 4, "transfers": 0, "builds": 0, "host": 1}


@pytest.mark.parametrize(("start", "seconds"), [(0, 9), (3, 6), (7, 4), ("soon", 4), (None, 4)])
def test_the_job_begins_when_the_header_says(handwritten, report, start, seconds):
    trace = handwritten()
    trace.records[0]["start"], trace.records[-1]["time"] = start, 5
    assert report("summary", trace.end(9))["time"]["host"] == seconds


def test_a_late_event_of_another_state_is_no_part_of_the_operation_that_it_interrupts(handwritten, report):
    trace = handwritten()
    trace.event("op/state", 0, state=2, total=1 << 30, chunk=4096)
    trace.call(1)
    trace.kernel(0, 2, "theirs", state=2)
    trace.kernel(1, 2, "ours")
    trace.kernel(2, 2, "theirs", state=2)
    trace.copy("upload", 4, 1)
    trace.event("op/failed", 5, state=1, error="Error")
    both, ours, theirs = (report("summary", trace.end(9), *choice) for choice in ([], ["--state", 1], ["--state", 2]))
    assert (both["time"]["kernels"], both["launches"]) == (4, 0)
    assert (ours["time"]["kernels"], ours["uploads"], [row["name"] for row in ours["kernels"]]) == (2, 1, ["ours"])
    assert (theirs["time"]["kernels"], theirs["uploads"]) == (4, 0)


def test_launches_that_a_killed_process_never_timed_are_counted(handwritten, report):
    trace = handwritten()
    for time in range(3):
        trace.call(time)
    trace.kernel(0, 1)
    assert "2 of the 3 launches have no device time" in report("summary", trace.end(3))["notes"][0]


def test_several_files_are_added_up_each_on_its_own_clock(handwritten, report, trace_command):
    paths = []
    for size in (4096, 8192):
        trace = handwritten()
        trace.call(0)
        trace.event("insert", 0, key=5, size=size, site=3)
        trace.kernel(1, 2)
        paths.append(trace.end(4))
    summary = report("summary", *paths, paths[0])
    assert (summary["traces"], summary["seconds"], summary["launches"]) == (2, 8, 2)
    assert summary["time"] == {"kernels": 4, "transfers": 0, "builds": 0, "host": 4}
    assert summary["kernels"] == [{"name": "k", "launches": 2, "seconds": 4}]
    assert [(row["line"], row["bytes"], row["blocks"]) for row in summary["peak"]["lines"]] == [(3, 12288, 2)]
    assert trace_command("summary", *paths)[1].startswith("job.py: 2 traces, which add up to 8 s")


def test_among_several_files_an_old_or_bad_one_is_named(handwritten, format1, tmp_path, report, trace_command):
    trace = handwritten()
    trace.kernel(1, 2)
    assert report("summary", trace.end(4), format1)["notes"] == [f"{format1}: It holds no device times."]
    assert "1 of these traces holds no device times" in trace_command("summary", trace.path, format1)[1]
    (tmp_path / "cut.jsonl").write_bytes(format1.read_bytes()[:-9])
    assert "cut.jsonl: The last line" in trace_command("summary", trace.path, tmp_path / "cut.jsonl")[2]
    status, out, err = trace_command("summary", trace.path, tmp_path / "missing.jsonl")
    assert (status, out, "missing.jsonl cannot be read" in err) == (1, "", True)


def test_an_old_trace_says_that_it_holds_no_device_times(format1, tmp_path, report, trace_command):
    summary = report("summary", format1)
    assert (summary["kernels"], summary["time"]["kernels"]) == ([], None)
    out = trace_command("summary", format1)[1]
    assert out.splitlines()[3].split() == ["unknown", "kernels"]
    assert "holds no device times" in out
    assert "holds no device times" in trace_command("perfetto", format1, "-o", tmp_path / "out.json")[2]


def test_a_trace_with_no_work_lacks_nothing(handwritten, trace_command):
    status, out, err = trace_command("summary", handwritten().end(0))
    assert (status, "device times" in out + err) == (0, False)


def test_perfetto_has_tracks_for_each_stream(handwritten, tmp_path, trace_command):
    trace = handwritten()
    trace.kernel(5, 2, "late", launches=3, site=4)
    trace.kernel(6.999999, 1, "next")
    trace.transfer(1, 1)
    trace.kernel(5.5, 1, "beside", stream=3)
    _, _, err = trace_command("perfetto", trace.end(10), "-o", tmp_path / "out.json")
    assert "note" not in err
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    tracks = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = {each["name"]: each for each in events if each["ph"] == "X"}
    assert {name: (tracks[each["pid"], each["tid"]], each["ts"], each["dur"]) for name, each in slices.items()} == {
        "late": ("stream 0: kernels", 5e6, 2e6),
        "next": ("stream 0: kernels", 7e6, 999999),
        "upload": ("stream 0: uploads", 1e6, 1e6),
        "beside": ("stream 3: kernels", 5.5e6, 1e6),
    }
    assert slices["late"]["args"] == {"launches": 3, "line": "job.py:4", "source": "f4()", "stream": 0}


def counted_by_the_second(intervals, length):
    owner = np.full(length, len(PARTS))
    for part, start, seconds in intervals:
        owner[start : start + seconds] = np.minimum(owner[start : start + seconds], PARTS.index(part))
    return [int((owner == rank).sum()) for rank in range(len(PARTS))]


def shares_of(intervals):
    shares = TimeShares(0)
    for part, start, seconds in intervals:
        shares.add(part, start, start + seconds, start % 3)
    shares.finish()
    return [shares.of_part(part) for part in PARTS]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(PARTS), st.integers(0, 40), st.integers(0, 12)), max_size=25))
def test_shares_equal_a_count_of_each_second(intervals):
    assert shares_of(intervals) == pytest.approx(counted_by_the_second(intervals, 60))


def test_a_long_trace_is_added_up_in_parts_with_the_same_result(monkeypatch):
    monkeypatch.setattr(time_shares, "_MOST_KEPT", 64)
    choose = random.Random(1)
    intervals = [(choose.choice(PARTS), 5 * n + choose.randrange(50), choose.randrange(9)) for n in range(2000)]
    assert shares_of(intervals) == pytest.approx(counted_by_the_second(intervals, 10_100))


def test_a_build_that_outlasts_what_is_kept_takes_only_the_hosts_time(monkeypatch):
    monkeypatch.setattr(time_shares, "_MOST_KEPT", 64)
    intervals = [*(("kernels", 4 * n, 1) for n in range(1000)), ("builds", 0, 4000)]
    assert shares_of(intervals) == pytest.approx([1000, 0, 3000])


def test_the_intervals_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(time_shares, "_MOST_KEPT", 1024)
    peaks = []
    for count in (2000, 2000, 12_000):  # the first warms NumPy up
        tracemalloc.start()
        assert shares_of(("kernels", 2 * n, 1) for n in range(count))[0] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 50_000


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 s"), (2.5e-7, "0.25 µs"), (0.00099996, "1 ms"), (0.01234, "12.3 ms"), (0.9999, "1 s"), (4321, "4,320 s")],
)
def test_seconds_are_shown_in_a_unit_that_suits_them(seconds, text):
    assert show_seconds(seconds) == text
