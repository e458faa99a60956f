"""Replay against real runs on the simulator."""

import contextlib
import gc
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cudrv
from cudrv._config import Limit
from cudrv._report.reader import Trace
from cudrv._report.replay import predict, sweep
from cudrv._report.schema import COUNTERS
from cudrv._report.summary import summarise
from cudrv._sim import Simulator
from cudrv.state import State

CHUNK = 4096
SLOTS = 4
KERNEL = cudrv.kernel("__global__ void touch(const float* a, float* b, const float* c) {}", "touch")

VIEWS = {
    "whole": lambda a: a,
    "front": lambda a: a[: len(a) // 2],
    "middle": lambda a: a[len(a) // 4 : -len(a) // 4],
    "strided": lambda a: a if isinstance(a, cudrv.DeviceArray) else a[::2],
}

slots = st.integers(0, SLOTS - 1)
views = st.tuples(slots, st.sampled_from(["whole", "whole", *VIEWS]))
makers = st.tuples(
    st.sampled_from(["host", "empty", "asarray", "used", "churn"]), slots, st.sampled_from([8, 1024, 3000, 9000])
)
calls = st.tuples(st.sampled_from(["call", "call", "repeat", "overwrite"]), views, views, views)
others = st.tuples(
    st.sampled_from(
        ["use", "run", "run", "leave", "peek", "modify", "edit", "free", "ptr", "graph", "drop", "set", "reclaim"]
    ),
    views,
)
programs = st.builds(
    lambda first, rest: [(kind, slot, size) for slot, (kind, _, size) in enumerate(first)] + rest,
    st.lists(makers, min_size=SLOTS, max_size=SLOTS),
    st.lists(st.one_of(makers, calls, calls, others, others), min_size=8, max_size=30),
)
limits = st.integers(8, 40).map(lambda chunks: chunks * CHUNK)


class Interpreter:
    def __init__(self):
        self.arrays = {slot: np.zeros(8, np.float32) for slot in range(SLOTS)}
        self.blocks = []

    def view(self, which):
        slot, name = which
        return VIEWS[name](self.arrays[slot])

    def enter(self, block):
        block.__enter__()
        self.blocks.append(block)

    def leave(self):
        if self.blocks:
            self.blocks.pop().__exit__(None, None, None)

    def step(self, kind, *operands):
        if kind in ("host", "empty", "asarray", "used"):
            slot, size = operands
            make = {"host": lambda a: a, "asarray": cudrv.asarray, "used": cudrv.use}.get(kind)
            self.arrays[slot] = make(np.zeros(size, np.float32)) if make else cudrv.empty(size, np.float32)
        elif kind == "churn":
            for _ in range(3):
                cudrv.empty(operands[1], np.float32)
        elif kind in ("call", "repeat", "overwrite"):
            a, b, c = map(self.view, operands)
            for _ in range(3 if kind == "repeat" else 1):
                KERNEL[1, 1](a, cudrv.writeonly(b) if kind == "overwrite" else b, c)
        else:
            self.on_one(kind, self.view(operands[0]), operands[0][0])

    def on_one(self, kind, array, slot):
        if kind in ("use", "peek", "free"):
            getattr(cudrv, kind)(array)
        elif kind == "run":
            self.enter(cudrv.run(array))
        elif kind in ("modify", "edit"):
            self.enter(cudrv.modify(array))
            if kind == "modify":
                self.leave()
        elif kind == "leave":
            self.leave()
        elif kind == "drop":
            self.arrays[slot] = np.zeros(8, np.float32)
        elif kind == "reclaim":
            cudrv.reclaim()
        elif kind == "ptr":
            assert cudrv.use(array).ptr
        elif kind == "set":
            cudrv.use(array)[:4] = np.ones(4, np.float32)
        elif kind == "graph":
            with cudrv.capture() as graph:
                KERNEL[1, 1](array, array, array)
            graph.launch()


def run_for_real(program, limit, path, *, begin_at=0, later_limit=None, catching=False):
    """Trace from step `begin_at` on, if any. Gives the counters, or None if memory ran out."""
    cudrv.configure(memory_limit=limit)
    state, interpreter = State("sim", _library_used=Simulator()), Interpreter()
    try:
        with state, contextlib.ExitStack() as stack:
            for index, step in enumerate(program):
                if index == begin_at:
                    stack.enter_context(cudrv.tracing(path))
                    cudrv.configure(memory_limit=later_limit or limit)
                try:
                    interpreter.step(*step)
                except cudrv.OutOfMemoryError:
                    if not catching:
                        raise
                except (ValueError, cudrv.Error):  # refused for its overlaps or pins, under any limit
                    pass
            return {name: getattr(cudrv.stats(), name) for name in COUNTERS}
    except cudrv.OutOfMemoryError:
        return None
    finally:
        state.close()


def counters_of(result):
    return {name: result[name] for name in COUNTERS} if result.get("runs", True) else None


def trace_of(path):
    """The newest state's events: others may be open in this process."""
    trace = Trace(path)
    list(trace)
    return Trace(path, trace.states[-1])


@pytest.fixture(autouse=True)
def _quick_collections():
    """Running short of memory costs a full collection, which is slow with pytest's objects in it."""
    gc.freeze()
    yield
    gc.unfreeze()


many = settings(
    max_examples=50, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)


@many
@given(programs, st.none() | limits, limits)
def test_the_prediction_equals_a_real_run_under_that_limit(tmp_path, program, recorded_limit, limit):
    path = tmp_path / "recorded.jsonl"
    if run_for_real(program, recorded_limit, path) is None:
        run_for_real(program, None, path)
    assert counters_of(predict(trace_of(path), Limit(limit))) == run_for_real(program, limit, None, begin_at=None)


@many
@given(programs, st.none() | limits)
def test_the_shortcuts_that_tracing_turns_off_change_no_counter(tmp_path, program, limit):
    traced = run_for_real(program, limit, tmp_path / "trace.jsonl", catching=True)
    assert run_for_real(program, limit, None, begin_at=None, catching=True) == traced


@many
@given(programs, limits, st.integers(0, 11))
def test_a_trace_begun_anywhere_gives_stats_even_with_caught_failures(tmp_path, program, limit, begin_at):
    path = tmp_path / "trace.jsonl"
    real = run_for_real(program, limit, path, begin_at=begin_at, catching=True)
    assert counters_of(summarise(trace_of(path))) == real
    assert counters_of(predict(trace_of(path), Limit(limit))) == real


@settings(many, max_examples=25)
@given(programs, limits, st.integers(4, 11))
def test_in_mid_program_the_limit_arrives_as_configure_would_set_it(tmp_path, program, limit, begin_at):
    path, roomy = tmp_path / "recorded.jsonl", 1000 * CHUNK
    run_for_real(program, roomy, path, begin_at=begin_at)
    real = run_for_real(program, roomy, tmp_path / "real.jsonl", begin_at=begin_at, later_limit=limit)
    assert counters_of(predict(trace_of(path), Limit(limit))) == real


@pytest.mark.parametrize("before", ["modify", "edit", "peek"])
def test_a_trace_may_begin_when_a_device_array_has_a_host_copy(tmp_path, before):
    path, whole = tmp_path / "trace.jsonl", (0, "whole")
    program = [("empty", 0, 8), (before, whole), ("peek", whole), ("call", whole, whole, whole)]
    real = run_for_real(program, 8 * CHUNK, path, begin_at=2)
    assert counters_of(predict(trace_of(path), Limit(8 * CHUNK))) == real


def test_a_launch_may_write_through_the_ptr_of_an_array_that_spills_only_in_the_replay(tmp_path):
    path, limit, first, other = tmp_path / "recorded.jsonl", 11 * CHUNK, (0, "whole"), (1, "whole")
    program = [("asarray", 0, 3000), ("asarray", 2, 9000), ("ptr", first), ("call", *[other] * 3), ("peek", first)]
    run_for_real(program, None, path)
    assert counters_of(predict(trace_of(path), Limit(limit))) == run_for_real(program, limit, None, begin_at=None)


def test_the_two_smallest_limits_are_exact(tmp_path):
    whole = [(slot, "whole") for slot in range(SLOTS)]
    program = [("empty", slot, 3000) for slot in range(SLOTS)] + [("call", *whole[:3]), ("call", *whole[1:])] * 2
    path, other = tmp_path / "recorded.jsonl", tmp_path / "real.jsonl"
    run_for_real(program, None, path)
    result = sweep(trace_of(path))
    tight, roomy = result["smallest_that_runs"], result["smallest_without_spilling"]
    assert (tight, roomy) == (9 * CHUNK, 12 * CHUNK)
    assert run_for_real(program, tight - 1, other) is None
    assert run_for_real(program, roomy - 1, other)["evictions"] > 0
    for row in result["limits"]:
        assert counters_of(row) == run_for_real(program, row["limit"], other)
    assert (result["limits"][0]["limit"], result["limits"][-1]["evictions"]) == (tight, 0)


def test_the_limit_that_never_spills_may_be_above_the_peak(tmp_path):
    """Under a limit, pinning moves an array to a tighter block, and so needs both for a moment."""
    program = [("empty", 0, 37_000), ("empty", 1, 37_000), ("ptr", (0, "whole"))]
    path, other = tmp_path / "recorded.jsonl", tmp_path / "real.jsonl"
    peak = run_for_real(program, None, path)["peak_bytes"]
    roomy = sweep(trace_of(path))["smallest_without_spilling"]
    assert run_for_real(program, roomy, other)["evictions"] == 0
    assert run_for_real(program, roomy - 1, other)["evictions"] > 0
    assert roomy > peak


@pytest.mark.sim
def test_garbage_that_closing_a_state_found_is_dropped_before_it_closes(simulator, tmp_path):
    with cudrv.tracing(path := tmp_path / "trace.jsonl"):
        with State("sim", _library_used=simulator) as state:
            cycle = [cudrv.empty(CHUNK, np.uint8).__dlpack__()]
        cycle.append(cycle)
        del cycle
        state.close()
    prediction = predict(trace_of(path), Limit(4 * CHUNK))
    assert counters_of(prediction) == counters_of(prediction["recorded"])


@pytest.mark.sim
def test_garbage_that_a_collection_found_is_found_again(state, tmp_path):
    cudrv.configure(memory_limit=4 * CHUNK)
    with cudrv.tracing(tmp_path / "trace.jsonl"):
        cycle = [cudrv.empty(4 * CHUNK, np.uint8)]
        cycle.append(cycle)
        del cycle
        kept = cudrv.empty(4 * CHUNK, np.uint8)
    prediction = predict(trace_of(tmp_path / "trace.jsonl"), Limit(4 * CHUNK))
    assert (prediction["evictions"], prediction["nursery_hits"], prediction["live_bytes"]) == (0, 1, kept.nbytes)


@pytest.mark.sim
@pytest.mark.parametrize("midway", [False, True])
def test_a_limit_that_the_program_changed_midway_draws_a_note(state, tmp_path, midway):
    with cudrv.tracing(tmp_path / "trace.jsonl"):
        cudrv.configure(memory_limit=8 * CHUNK)
        cudrv.empty(CHUNK, np.uint8)
        cudrv.configure(memory_limit=(4 if midway else 8) * CHUNK)
    notes = predict(trace_of(tmp_path / "trace.jsonl"), Limit(8 * CHUNK))["notes"]
    assert any("changed its memory limit" in note for note in notes) == midway


def test_a_limit_that_is_too_small_names_the_line(format1, trace_command):
    status, out, _ = trace_command("replay", format1, "--limit", "16 KiB")
    assert status == 0
    assert "runs out of memory at pipeline.py:31\n    blend(weights, image, N)" in out


def test_with_no_limit_it_shows_traffic_against_limit(format1, trace_command):
    _, out, _ = trace_command("replay", format1)
    assert "that runs:         48 KiB" in out
    assert "never spills: 176 KiB" in out


def test_a_bad_limit_is_refused(format1, trace_command):
    status, _, err = trace_command("replay", format1, "--limit", "lots")
    assert (status, "is not a memory limit" in err) == (1, True)


def test_replay_needs_no_device_and_spares_the_trace_that_the_environment_names(format1, python, tmp_path):
    path = shutil.copy(format1, tmp_path / "trace.jsonl")
    script = "import sys, cudrv._cli; sys.exit(cudrv._cli.main())"
    done = python(script, "trace", "replay", path, CUDRV_TRACE=str(path), CUDRV_FLAGS="dump-gc", CUDRV_DEVICE="99")
    assert (done.returncode, done.stderr) == (0, "")
    assert path.read_bytes() == format1.read_bytes()


def test_a_bad_setting_does_not_stop_a_replay(format1, python):
    done = python("import sys, cudrv._cli; sys.exit(cudrv._cli.main())", "trace", "replay", format1, CUDRV_FLAGS="x")
    assert (done.returncode, done.stderr) == (0, "")


def test_replay_takes_no_neighbour_of_an_open_edit_for_an_alias(tmp_path):
    program = [("used", 0, 9000), ("used", 1, 9000), ("edit", (0, "middle")), ("repeat", *[(1, "whole")] * 3)]
    program += [("repeat", (0, "front"), (1, "whole"), (1, "whole"))]
    path, limit = tmp_path / "trace.jsonl", 100 * CHUNK
    real = run_for_real(program, limit, path)
    assert counters_of(predict(trace_of(path), Limit(limit))) == real
