"""`timer` and `bench`. The kernel waits for a known time, so that no test depends on how fast the machine is."""

import asyncio
import time
import uuid
from unittest import mock

import numpy as np
import pytest
from shared_kernels import copy, inc, late_copy

import cudrv
from cudrv._api.timing import Timing
from cudrv._compile.builds import Build
from cudrv._driver.driver import Driver

pytestmark = pytest.mark.usefixtures("state")

SOURCE = r"""
__device__ long long now() {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
__global__ void spin(double seconds) { for (long long start = now(); now() - start < seconds * 1e9;) {} }
"""
spin = cudrv.kernel(SOURCE)
SLOW = 1.0  # seconds that a build or a load is made to take; far more than anything else here does


def never_built(source=SOURCE):
    return cudrv.kernel(f"{source}// {uuid.uuid4()}")


def timed_events(simulator):
    """The others are kept in a pool, whose size depends on how far the device has got."""
    return sum(getattr(each, "timed", False) for each in list(simulator._machine.objects.values()))


def slowed(cls, name):
    original = getattr(cls, name)
    return mock.patch.object(cls, name, lambda *args: time.sleep(SLOW) or original(*args))


def test_a_timer_has_its_seconds_once_its_block_has_ended():
    x, y = cudrv.zeros(16, np.float32), cudrv.zeros(16, np.float32)
    with cudrv.timer() as timer:
        late_copy(x, y)
        with pytest.raises(cudrv.Error, match="ended"):
            timer.seconds  # noqa: B018
    assert timer.seconds > 0


@pytest.mark.sim
def test_a_timer_waits_for_every_stream_and_keeps_no_event(simulator):
    x, y = cudrv.zeros(16, np.float32), cudrv.zeros(16, np.float32)
    stream, events = cudrv.Stream(), []
    for _ in range(5):
        with cudrv.timer():
            copy(x, y, stream=stream)
            cudrv.kernel(SOURCE)[1, 1](0.0)
        assert simulator.pending() == 0
        events.append(timed_events(simulator))
    assert events == [0] * 5


@pytest.mark.parametrize("step", [(Build, "run"), (Driver, "load_module"), (Driver, "function")], ids=lambda s: s[1])
def test_timers_leave_out_a_kernels_build_and_load(step):
    with slowed(*step), cudrv.timer() as outer, cudrv.timer() as inner:
        never_built()[1, 1](0.02)
    assert 0.019 < inner.seconds <= outer.seconds < SLOW


def test_a_timer_leaves_out_the_build_of_a_deduced_template():
    with slowed(Build, "run"), cudrv.timer() as timer:
        never_built("template <class T> __global__ void one(T* y) { *y = 1; }")[1, 1](y := np.zeros(1, np.int16))
    assert y[0] == 1
    assert timer.seconds < SLOW


@pytest.mark.parametrize("on_another_stream", [False, True])
def test_a_timer_counts_a_kernel_that_runs_during_a_build(on_another_stream):
    launch = spin.configure(1, 1, stream=cudrv.Stream() if on_another_stream else None)
    with slowed(Build, "run"), cudrv.timer() as timer:
        launch(0.2)
        never_built().compile()
    assert 0.19 < timer.seconds < SLOW


def test_a_timer_outlives_a_failed_build_and_counts_the_hosts_time_after_it():
    with slowed(Build, "run"), cudrv.timer() as timer:
        with pytest.raises(cudrv.CompileError):
            never_built("__global__ void k() { nonsense; }")[1, 1]()
        time.sleep(0.1)
    assert 0.05 < timer.seconds < SLOW


@pytest.mark.sim
def test_a_task_that_outlives_a_timer_makes_no_event_for_it(simulator):
    async def later():
        before = timed_events(simulator)
        never_built().compile()
        return timed_events(simulator) - before

    async def main():
        with cudrv.timer():
            task = asyncio.create_task(later())
        return await task

    assert asyncio.run(main()) == 0


@pytest.mark.parametrize("on_another_stream", [False, True])
def test_bench_gives_the_kernels_time_and_not_the_hosts(on_another_stream, monkeypatch):
    monkeypatch.setattr("cudrv._api.timing._LONGEST_DELAY", SLOW)  # a busy machine lengthens the sleep
    launch = never_built().configure(1, 1, stream=cudrv.Stream() if on_another_stream else None)
    timing = cudrv.bench(lambda: time.sleep(0.05) or launch(0.002))
    assert 0.0019 < timing.seconds < 0.05
    assert timing.spread >= 0
    assert not timing.includes_host


@pytest.mark.sim
def test_bench_makes_shorter_rounds_if_the_drivers_queue_is_too_short():
    cudrv.configure(flags="eager")
    launch = spin[1, 1]
    limits = {"_ROUND_SECONDS": 100.0, "_MOST_CALLS": 16, "_LONGEST_DELAY": 100.0}
    with mock.patch.multiple("cudrv._api.timing", **limits), mock.patch("cudrv._sim.work.QUEUE_DEPTH", 24):
        timing = cudrv.bench(lambda: time.sleep(0.01) or launch(0.0) or launch(0.0))
    assert (timing.calls, timing.includes_host) == (4, False)


def test_one_slow_call_does_not_keep_benchs_rounds_short():
    made = []
    with mock.patch.multiple("cudrv._api.timing", _ROUND_SECONDS=SLOW / 2, _MOST_CALLS=16):
        timing = cudrv.bench(lambda: made.append(time.sleep(SLOW * (len(made) == 3))))  # the first after the warm-up
    assert timing.calls > 1


def test_bench_says_so_when_the_calls_wait_for_the_device():
    y, made = np.zeros(16, np.float32), []
    timing = cudrv.bench(lambda: made.append(inc(y)))
    assert timing.includes_host
    assert "waits for the host" in str(timing)
    assert y[0] == len(made) > timing.rounds * timing.calls


@pytest.mark.sim
def test_bench_keeps_no_event_when_the_function_raises(simulator):
    events = []
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            cudrv.bench(lambda: 1 / 0)
        events.append(timed_events(simulator))
    assert events == [0] * 3


def test_bench_refuses_the_result_of_a_launch():
    with pytest.raises(TypeError, match="lambda"):
        cudrv.bench(spin[1, 1](0.0))


@pytest.mark.parametrize(
    ("seconds", "text"), [(2.034e-6, "2.03 µs"), (0.9999e-3, "1 ms"), (0.25, "250 ms"), (12.34, "12.3 s")]
)
def test_a_timing_prints_in_a_fitting_unit(seconds, text):
    assert repr(Timing(seconds, 0.0, 5, 1, False)).startswith(f"{text} a call on the device (spread 0 ")
