"""The summary's account of memory, Perfetto's format and `memory_summary`."""

import collections
import gc
import json
import sys
import tracemalloc

import numpy as np
import pytest

import cudrv
from cudrv._report.reader import Trace
from cudrv._report.summary import summarise
from cudrv.state import State

KIB = 1024


def next_line():
    return sys._getframe(1).f_lineno + 1


def test_a_limit_that_was_refused_is_not_reported(state, path, report):
    cudrv.configure(memory_limit=64 * KIB)
    pinned = cudrv.empty(32 * KIB, np.uint8)
    with cudrv.tracing(path):
        assert pinned.ptr
        with pytest.raises(cudrv.OutOfMemoryError):
            cudrv.configure(memory_limit=4 * KIB)
    choice = ("--state", state._runtime.memory.journal.key)
    assert report("summary", path, *choice)["limit"] == 64 * KIB
    assert not any("changed its memory limit" in note for note in report("replay", path, *choice)["notes"])


def test_the_limits_of_closed_states_are_not_added_up(python, path, report):
    script = "from cudrv.state import State\nfor _ in range(3): State('sim').close()"
    assert python(script, CUDRV_TRACE=str(path), CUDRV_MEMORY_LIMIT="1MiB").returncode == 0
    assert report("summary", path)["limit"] == 1024 * KIB


def test_a_used_array_in_a_cycle_is_reported(state, path, report):
    with cudrv.tracing(path):
        line = next_line()
        cycle = [cudrv.use(np.ones(KIB, np.uint8))]
        cycle.append(cycle)
        del cycle
        gc.collect()
    summary = report("summary", path)
    [garbage] = summary["cyclic_garbage"]
    assert (garbage["line"], garbage["arrays"], garbage["bytes"]) == (line, 1, KIB)
    assert summary["advice"] == []  # the program ran the collector itself, so breaking the cycle would save no time


def test_the_peak_names_the_lines_that_held_memory_then(state, path, report):
    line = next_line()
    before = cudrv.empty(4 * KIB, np.uint8)
    with cudrv.tracing(path):
        many = [cudrv.empty(8 * KIB, np.uint8) for _ in range(3)]
        del many
        cudrv.empty(16 * KIB, np.uint8)
    peak = report("summary", path, "--state", state._runtime.memory.journal.key)["peak"]
    assert peak["live_bytes"] == 24 * KIB + before.nbytes
    assert [(row["file"], row["line"], row["bytes"], row["blocks"]) for row in peak["lines"]] == [
        (__file__, line + 2, 24 * KIB, 3),
        (__file__, line, 4 * KIB, 1),
    ]
    assert peak["lines"][1]["source"] == "before = cudrv.empty(4 * KIB, np.uint8)"


def test_states_are_added_up_or_chosen(state, path, report, trace_command):
    other = State()
    with cudrv.tracing(path):
        kept = [cudrv.asarray(np.ones(4 * KIB, np.uint8))]
        with other:
            kept.append(cudrv.asarray(np.ones(8 * KIB, np.uint8)))
            expected = cudrv.stats()._asdict()
    other.close()
    assert expected.items() <= report("summary", path, "--state", other._runtime.memory.journal.key).items()
    assert any("--state" in note for note in report("summary", path)["notes"])
    assert "has no state 0" in trace_command("summary", path, "--state", 0)[2]


def test_memory_follows_the_live_arrays_and_not_the_events(state, tmp_path):
    peaks = []
    for count in (2000, 6000):
        with cudrv.tracing(path := tmp_path / f"{count}.jsonl"):
            for _ in range(count):
                cudrv.empty(8)
        tracemalloc.start()
        summarise(Trace(path))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20 * KIB


@pytest.mark.parametrize("action", [["summary"], ["summary", "--json"], ["replay", "--limit", "4k"]], ids=" ".join)
def test_users_text_cannot_drive_the_terminal(hostile, trace_command, action):
    status, out, _ = trace_command(*action, hostile)
    assert (status, "window.pwned" in out) == (0, True)
    assert all(line.isprintable() for line in out.split("\n"))


def test_perfetto_gets_balanced_slices_and_counters(format1, tmp_path, trace_command):
    assert trace_command("perfetto", format1, "-o", tmp_path / "out.json")[0] == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    names = collections.Counter(event["name"] for event in events)
    assert (names["blend"], names["evict (pressure)"]) == (80, 25)
    assert sum(event["args"]["bytes"] for event in events if event["name"] == "upload") == 688 * KIB
    counters = [event["args"] for event in events if event["ph"] == "C"]
    assert max(counter["live"] for counter in counters) == 160 * KIB
    assert {tuple(counter) for counter in counters} == {("live", "nursery", "spilled", "limit")}
    begun = {}
    for event in events:
        if event["ph"] == "b":
            assert begun.setdefault((event["cat"], event["id2"]["local"]), event) is event
        elif event["ph"] == "e":
            assert begun.pop((event["cat"], event["id2"]["local"]))["ts"] <= event["ts"]
    assert not begun


def test_memory_summary_lists_live_arrays_by_line(state):
    cudrv.configure(memory_limit=32 * KIB)
    line = next_line()
    tiles = [cudrv.zeros(8 * KIB, np.uint8) for _ in range(4) if "<b>"]
    held = cudrv.use(np.ones(4 * KIB, np.uint8))
    assert held.ptr
    summary = cudrv.memory_summary()
    assert [(row.line, *row[3:]) for row in summary.lines] == [
        (line, len(tiles), 24 * KIB, 8 * KIB, 0),
        (line + 1, 1, 4 * KIB, 0, 4 * KIB),
    ]
    assert summary.live_bytes == cudrv.stats().live_bytes
    assert f"{__file__}:{line}" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    del tiles, held
    assert cudrv.memory_summary().lines == []
