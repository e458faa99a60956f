"""Launches that come back to back are sent together, and nothing but their speed shows it."""

import contextlib
import contextvars
import gc
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import cudrv
from cudrv._driver.abi import Status
from cudrv._launch import round_trips
from cudrv._process import is_watched
from cudrv._streams import batches, timeline
from stress.gathering import AT_ANY_PACE, gathering
from stress.neighbour import Neighbour

SOURCE = r"""
__global__ void shift(unsigned* a, unsigned k) { a[blockIdx.x] += k; }
__global__ void scale(unsigned* a, unsigned k) { a[blockIdx.x] *= k | 1; }
__global__ void add(const char* x, char* y, unsigned* calls, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] += x[i];
    if (!threadIdx.x) *calls += 1;
}
__global__ void tally(unsigned* a, unsigned at) { a[at] += 1; }
"""
m = cudrv.module(SOURCE, ["shift", "scale", "tally", "add"])
pytestmark = pytest.mark.skipif(is_watched(), reason="gathering is off under profilers and the sanitizer")
BURST = 45  # which leaves some unsent


@pytest.fixture
def alarm(state):
    with gathering(AT_ANY_PACE) as manual:
        yield manual
        state.close()


def unsent():
    return sum(len(each._pending) for each in cudrv.state.get_state()._runtime.memory.streams._own)


def burst(array=None, count=BURST, stream=None):
    """Adds `count` to the first element."""
    array = cudrv.zeros(4, np.uint32) if array is None else array
    for _ in range(count):
        m["shift"].configure(1, 1, stream=stream)(array, 1)
    return array


def on_host(steps):
    values = np.ones(4, np.uint32)
    for name, grid, k in steps:
        values[:grid] = values[:grid] + np.uint32(k) if name == "shift" else values[:grid] * np.uint32(k | 1)
    return values.tolist()


_choose = random.Random(0).choice
PROGRAMS = {
    "the same calls": [("shift", 4, 5), ("scale", 4, 7)] * 150,
    "a cycle of three": [("shift", 4, 5), ("scale", 2, 7), ("shift", 1, 1)] * 100,
    "a changing scalar": [(("shift", "scale")[step % 2], 4, step) for step in range(300)],
    "random order": [(_choose(["shift", "scale"]), _choose([1, 2, 4]), step) for step in range(300)],
}


@pytest.mark.parametrize("on_a_stream", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_most_launches_of_a_loop_go_in_graphs_and_keep_their_order(state, alarm, program, on_a_stream):
    driver, steps = state._runtime.driver, PROGRAMS[program]
    values, stream = cudrv.asarray(np.ones(4, np.uint32)), cudrv.Stream() if on_a_stream else None
    with mock.patch.object(driver, "send_graph", wraps=driver.send_graph) as graphs:
        for name, grid, k in steps:
            m[name].configure(grid, 1, stream=stream)(values, k)
        assert np.asarray(values).tolist() == on_host(steps)
    assert graphs.call_count >= 7
    assert cudrv.stats().launches == len(steps)


def test_a_lone_launch_and_a_short_run_are_sent_at_once(alarm):
    values = burst()
    for count in (1, 4, 1):
        cudrv.synchronize()
        burst(values, count)
        assert not unsent() and not alarm.checks


def test_launches_with_time_between_them_are_sent_at_once(state):
    values = cudrv.zeros(4, np.uint32)
    for _ in range(20):
        burst(values, 1)
        assert not unsent()
        time.sleep(0.0001)


def test_the_first_lists_are_short_so_that_the_device_has_work(alarm):
    values, lengths = burst(), []
    cudrv.synchronize()
    for _ in range(100):
        lengths.append((unsent(), burst(values, 1), unsent())[::2])
    assert [before for before, after in lengths if after < before] == [8, 16, 32, 32]


def test_a_program_that_goes_quiet_leaves_nothing_waiting(state):
    with mock.patch.object(timeline, "_LONGEST_GAP", 1.0):
        values, bursts = cudrv.zeros(4, np.uint32), 0
        while not unsent():  # the alarm may have been quicker
            burst(values)
            assert (bursts := bursts + 1) < 100
    deadline = time.monotonic() + 20
    while unsent():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert values[0] == bursts * BURST


def test_the_alarm_leaves_a_busy_loop_alone_and_never_waits_for_the_lock(state, alarm):
    values = burst()
    for _ in range(3):
        burst(values, 32)
        alarm.ring(1)
        assert unsent()
    with state._runtime.memory.lock.raw, ThreadPoolExecutor(1) as other:
        other.submit(alarm.ring).result(timeout=20)
    assert unsent()
    alarm.ring()
    assert not unsent() and not alarm.checks


def test_eager_turns_it_off_at_any_time(alarm):
    values = burst()
    assert unsent()
    cudrv.configure(flags="eager")
    assert not unsent()
    burst(values), burst(values, stream=cudrv.Stream())
    assert not unsent()
    cudrv.configure(flags=None)
    burst(values)
    assert unsent() and values[0] == 4 * BURST


@pytest.mark.parametrize(
    ("variable", "value", "gathers"),
    [
        ("CUDA_LAUNCH_BLOCKING", "1", False),
        ("CUDA_LAUNCH_BLOCKING", "0", True),
        ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "/opt/ncu", False),  # as ncu 2025.3 sets
        ("NV_SANITIZER_INJECTION_PORT_BASE", "49152", False),  # as compute-sanitizer 13.0 does
        ("CUDA_INJECTION64_PATH", "", False),
    ],
)
def test_it_is_off_for_those_who_watch_each_launch(alarm, monkeypatch, variable, value, gathers):
    monkeypatch.setenv(variable, value)
    with contextlib.closing(cudrv.state.State()) as watched, watched:
        burst()
        assert bool(unsent()) == gathers


def test_a_bad_argument_raises_from_its_own_call_and_loses_nothing(alarm):
    values = burst()
    with pytest.raises((OverflowError, ValueError), match="Parameter 1"):
        m["shift"].configure(1, 1)(values, -1)
    with pytest.raises(ValueError, match="threads"):
        m["shift"][1, 4096](values, 1)
    assert values[0] == BURST


@pytest.mark.sim
def test_a_launch_that_the_driver_refuses_raises_from_its_own_call(alarm, simulator):
    values = burst()
    while unsent() != batches.LENGTHS[-1]:  # a full list goes as a graph
        burst(values, 1)
    made = cudrv.stats().launches
    simulator.fail("cuLaunchKernelEx", Status.INVALID_VALUE)
    with pytest.raises(cudrv.CudaError, match="cuLaunchKernelEx"):
        m["shift"][3, 1](values, 1000)
    assert values[0] == made


@pytest.mark.sim
@pytest.mark.parametrize("symbol", ["cuGraphCreate", "cuGraphInstantiateWithFlags", "cuGraphLaunch"])
@pytest.mark.parametrize("status", [Status.OUT_OF_MEMORY, Status.INVALID_VALUE])
def test_with_no_graph_to_be_had_they_go_one_by_one(alarm, simulator, symbol, status):
    simulator.fail(symbol, status, times=1000)
    assert burst(count=100)[0] == 100
    assert simulator.calls[symbol] and not simulator.resources()["graphs"]


@pytest.mark.sim
def test_a_later_fault_names_the_gathered_kernels(alarm, simulator):
    values = burst()
    for _ in range(3):
        m["scale"].configure(1, 1)(values, 3)
    burst(values)
    m["scale"].configure(1, 1)(values, 3)
    assert unsent()
    simulator.fail("cuStreamQuery", Status.ILLEGAL_ADDRESS)
    with pytest.raises(cudrv.CudaError, match="newest last: shift, scale"):
        cudrv.synchronize()


@pytest.mark.sim
def test_graphs_are_bounded_and_keep_no_array_alive(alarm, simulator):
    values = cudrv.zeros(4, np.uint32)
    with mock.patch.multiple(batches, _MOST_GRAPHS=5, _SIGHTINGS=2):
        for k in range(4):
            for step in range(300):
                m["shift"][1, 1](values, k + step % 3)
    assert simulator.calls["cuGraphInstantiateWithFlags"] > 10
    assert simulator.resources()["graphs"] == 2 * 5  # each has an executable too
    assert values[0] == 300 * sum(range(1, 5))
    dropped = weakref.ref(values)
    del values
    assert dropped() is None and cudrv.stats().live_bytes == 0


@pytest.mark.sim
def test_a_list_that_comes_only_a_few_times_gets_no_graph_of_its_own(alarm, simulator):
    values = cudrv.zeros(4, np.uint32)
    for k in range(5):
        for step in range(200):
            m["shift"][1, 1](values, k + step % 3)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == len(batches.LENGTHS)


def test_the_block_of_an_array_that_is_dropped_meanwhile_is_reused_only_after_its_launches(alarm):
    burst()
    assert unsent()
    assert np.asarray(cudrv.asarray(np.full(4, 7, np.uint32))).tolist() == [7] * 4
    burst()
    cudrv.reclaim()
    assert not unsent() and cudrv.stats().nursery_bytes == 0


def test_a_kernel_that_is_dropped_meanwhile_still_runs(alarm):
    values, kernel = cudrv.zeros(4, np.uint32), cudrv.kernel(SOURCE, "shift")
    for _ in range(100):
        kernel[1, 1](values, 1)
    assert unsent()
    del kernel
    gc.collect()
    cudrv.synchronize()
    assert burst(values, 100)[0] == 200


def test_other_streams_and_threads_see_what_was_gathered(alarm):
    first, second = cudrv.Stream(), cudrv.Stream()
    values = burst(stream=first)
    burst(values, stream=second)
    with ThreadPoolExecutor(1) as other:
        other.submit(contextvars.copy_context().run, burst, values).result()
    assert unsent()
    assert values[0] == 3 * BURST


def test_module_variables_are_read_and_set_in_order(alarm):
    counter = cudrv.module("__device__ int count, step; __global__ void tick() { count += step; }", ["tick"])
    for step in (1, 100):
        counter.set("step", np.int32(step))
        for _ in range(BURST):
            counter["tick"][1, 1]()
        assert unsent()
    assert counter.get("count") == 101 * BURST


def test_a_stream_whose_handle_was_given_out_holds_nothing_back(alarm):
    values = burst(stream=(stream := cudrv.Stream()))
    assert unsent()
    stream.__cuda_stream__()
    assert not unsent()
    burst(values, stream=stream)
    assert not unsent() and values[0] == 2 * BURST


@pytest.mark.parametrize("share", [lambda d: d.ptr, lambda d: d.__dlpack__(), lambda d: d.__cuda_array_interface__])
def test_memory_that_another_library_may_use_holds_nothing_back(alarm, share):
    values = burst()
    assert unsent()
    _shared = share(values)
    assert not unsent()
    burst(values)
    assert not unsent() and values[0] == 2 * BURST


def test_work_on_another_librarys_stream_or_memory_is_not_held_back(state, alarm):
    other = Neighbour(state._runtime.driver.api.library, state.device.ordinal)
    theirs = other.array(np.zeros(4, np.uint32))
    for array, stream in [(None, other), (theirs, None), (cudrv.asarray(theirs), None)]:
        burst(array, stream=stream)
        assert not unsent() and not alarm.checks
    assert other.read(theirs.ptr, 16).view(np.uint32)[0] == 2 * BURST
    cudrv.synchronize()
    other.close()


@pytest.fixture
def graphs(state):
    """The graphs that are launched, once a few plain calls have been made."""
    x, driver = np.ones(8, np.int8), state._runtime.driver
    with mock.patch.object(round_trips, "_CALLS_BEFORE_LOADING", 2):
        for _ in range(5):
            m["add"][1, 4](x, x.copy(), cudrv.zeros(1, np.uint32), 8)
    with mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as launched:
        yield launched


def test_a_small_plain_call_in_a_long_loop_goes_as_one_graph(graphs):
    calls, sizes, rng = cudrv.zeros(1, np.uint32), [1, 7, 7, 7, 256, 1000, 1, 5001, 5001] * 3, np.random.default_rng(0)
    for number, n in enumerate(sizes):
        x, y = rng.integers(0, 50, (2, n), np.int8)
        expected = x + y
        burst(calls, 12 * (number % 2))
        m["add"][1, 4](x, y, calls, n)
        assert y.tolist() == expected.tolist()
    assert graphs.call_count > 20 and calls[0] == len(sizes) + 12 * (len(sizes) // 2)


def test_such_a_graph_still_notices_an_overrun_and_heeds_eager(graphs):
    x, y, calls = np.ones(8, np.int8), np.zeros(8, np.int8), cudrv.zeros(1, np.uint32)
    with pytest.raises(cudrv.BoundsError, match="past the end"):
        m["add"][1, 4](x, y, calls, 9)
    assert graphs.call_count == 1 and not y.any()
    cudrv.configure(flags="eager")
    m["add"][1, 4](x, y, calls, 8)
    assert graphs.call_count == 1 and y.all()


@pytest.mark.sim
def test_a_plain_call_whose_graph_is_refused_is_made_once_without_it(graphs, simulator):
    x, y, calls = np.ones(8, np.int8), np.zeros(8, np.int8), cudrv.zeros(1, np.uint32)
    simulator.fail("cuGraphLaunch", Status.OUT_OF_MEMORY)
    m["add"][1, 4](x, y, calls, 8)
    assert (graphs.call_count, y.tolist(), calls[0]) == (1, [1] * 8, 1)


SCRIPT = """
import os, sys, numpy as np, cudrv
from stress.gathering import AT_ANY_PACE, gathering
controlled = gathering(AT_ANY_PACE)
controlled.__enter__()
say = cudrv.kernel('__global__ void say(int i) { printf("%d ", i); }', "say")
for i in range(45):
    say[1, 1](i)
assert cudrv.state.get_state()._runtime.memory.streams.home._pending
if sys.argv[1] == "fork":
    if not os.fork():
        sys.exit()
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("ending", ["exit", "fork"])
def test_what_is_unsent_runs_once_before_exit_and_never_in_a_forked_child(python, ending):
    result = python(SCRIPT, ending, PYTHONWARNINGS="ignore:This process:DeprecationWarning")
    assert (result.stdout.split(), result.stderr) == ([str(i) for i in range(45)], "")


@pytest.mark.gpu  # the simulator's calls can be interrupted half way, so there the fault sweep stands in for this
def test_ctrl_c_loses_and_repeats_no_launch(state):
    counts, tally, interrupted, at = cudrv.zeros(1 << 22, np.uint32), m["tally"][1, 1], [], 0
    tally(cudrv.zeros(1, np.uint32), 0)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for trial in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + trial * 1e-6)
                while True:
                    tally(counts, at)
                    at += 1
            except KeyboardInterrupt:
                interrupted.append(at)
                at += 1
    finally:
        signal.signal(signal.SIGALRM, before)
    found = np.asarray(counts)
    assert found.max() == 1 and not found[at:].any() and np.delete(found[:at], interrupted).all()
