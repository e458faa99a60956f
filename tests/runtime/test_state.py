"""The state, its leak check, and several states in one process."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, SHAPE, chunks, inc, kernels, ramp

import cudrv
from cudrv import _current
from cudrv._driver.abi import Status
from cudrv._residency.lru import Lease
from cudrv._sim import DeviceSpec, Simulator
from cudrv.state import State, eval_cuda, get_state, run_cuda, run_cuda_with

pytestmark = pytest.mark.usefixtures("state")


@pytest.fixture
def other(simulator):
    """A state on a second simulated device."""
    second = State("sim:1", _library_used=simulator)
    yield second
    second.close()


def test_the_global_state_is_made_once_and_only_on_first_use(python):
    finished = python("""
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        import numpy as np, cudrv
        cudrv.configure(memory_limit="1MiB")
        cudrv.peek(np.zeros(1)), cudrv.free(np.zeros(1))
        print(cudrv.state.started(), "libcuda" in Path("/proc/self/maps").read_text())
        with ThreadPoolExecutor(8) as pool:
            print(len(set(pool.map(lambda _: cudrv.state.get_state(), range(8)))))
    """)
    assert (finished.stdout, finished.stderr) == ("None False\n1\n", "")


def test_fresh_var_never_repeats(state):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: state.fresh_var(), range(200))) == list(range(200))


def test_eval_cuda_returns_the_result_and_run_cuda_the_state_too(state):
    assert eval_cuda(lambda given: given.device) == cudrv.device()
    assert run_cuda(lambda given: given is state) == (True, state)


@pytest.mark.sim
def test_run_cuda_with_makes_its_state_the_global_one(other, monkeypatch):
    monkeypatch.setattr(_current, "default", None)
    assert run_cuda_with(other, lambda _: cudrv.device().ordinal) == (1, other)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_state).result() is other
    with pytest.raises(TypeError, match="a State and then a function"):
        run_cuda_with(len, other)


def in_run(computation):
    with cudrv.run():
        computation(get_state())


@pytest.mark.parametrize("runner", [eval_cuda, run_cuda, in_run])
def test_an_unreleased_lease_fails_the_leak_check_and_is_released(runner):
    cudrv.configure(memory_limit=CHUNK)
    d = cudrv.zeros(1)
    with pytest.raises(cudrv.Error, match=r"Leak check.*1 lease"):
        runner(lambda state: Lease(state._runtime.memory.lru, [d._view.buffer]))
    inc(chunks(1))
    assert cudrv.stats().evictions == 1


def test_a_lease_protects_against_eviction_and_its_release_is_idempotent(state):
    cudrv.configure(memory_limit=2 * CHUNK)
    oldest, newer = cudrv.zeros(1, np.float32), cudrv.zeros(1, np.float32)
    lease = Lease(state._runtime.memory.lru, [oldest._view.buffer])
    eval_cuda(lambda _: cudrv.empty(1))
    for _ in range(3):
        lease.release()
    inc(oldest)
    assert cudrv.stats().uploads == 0
    inc(newer)
    assert cudrv.stats().uploads == 1


def test_a_run_that_is_never_left_fails_the_leak_check_but_other_holds_do_not():
    outer, used, leaked = ramp(), ramp(), ramp()
    block = cudrv.run(leaked)
    with cudrv.run(outer):
        eval_cuda(lambda _: cudrv.use(used))
        with pytest.raises(cudrv.Error, match=r"Leak check.*test_state\.py"):
            eval_cuda(lambda _: (block.__enter__(), inc(leaked)))
        assert [a.flags.writeable for a in (outer, used, leaked)] == [False, False, True]
    assert_array_equal(leaked, ramp() + 1)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("devices", "best"),
    [
        ([((8, 0), 100, 2000), ((9, 0), 2, 1000)], 1),
        ([((9, 0), 4, 1000), ((9, 0), 3, 2000), ((9, 0), 5, 1000)], 1),
        ([((9, 0), 4, 1000), ((9, 0), 2, 2000)], 0),
    ],
    ids=["newest", "fastest", "first"],
)
def test_the_best_device_is_chosen(devices, best):
    chosen = State("sim", _library_used=Simulator(devices=[DeviceSpec(*each) for each in devices]))
    chosen.close()
    assert chosen.device.ordinal == best


def test_a_missing_device_lists_those_that_exist():
    with pytest.raises(cudrv.NoDeviceError, match=r"no device 99.*from 0 to"):
        State(99)


@pytest.mark.sim
def test_with_state_nests_and_serves_only_this_thread(state, other, monkeypatch):
    monkeypatch.setattr(_current, "default", state)
    with other, ThreadPoolExecutor(1) as pool:
        with state:
            assert get_state() is state
        assert get_state() is other
        assert pool.submit(get_state).result() is state
    assert get_state() is state


@pytest.mark.sim
def test_one_launcher_serves_each_state_on_its_own_device(simulator, state, other):
    launch, arrays = kernels["inc"][SHAPE], {}
    for each in (state, other):
        with each:
            arrays[each] = cudrv.zeros(4, np.float32)
    for each in (state, state, other, other, state, other, other):
        with each:
            launch(arrays[each], 4)
    assert [d[0].item() for d in arrays.values()] == [3, 4]
    assert [len(simulator.allocations(ordinal)) for ordinal in (0, 1)] == [1, 1]


@pytest.mark.sim
def test_a_value_reaches_every_state_that_has_not_set_its_own(other):
    m = cudrv.module("__constant__ float gain; __global__ void get(float* out) { *out = gain; }", ["get"])

    def gain_in(state):
        with state:
            out = cudrv.zeros(1, np.float32)
            for _ in range(3):
                m["get"][1, 1](out)
            return out[0]

    first = get_state()
    for value in (3, 4):
        m.set("gain", value)
        assert (gain_in(first), gain_in(other)) == (value, value)
    with other:
        m.set("gain", 5)
    assert (gain_in(first), gain_in(other)) == (4, 5)
    m.set("gain", 6)
    assert (gain_in(first), gain_in(other)) == (6, 5)


@pytest.mark.sim
def test_what_belongs_to_one_state_is_refused_by_a_warm_kernel_in_another(other):
    a, used, d, stream = ramp(), cudrv.use(ramp()), cudrv.asarray(ramp()), cudrv.Stream()
    with cudrv.run(a):
        for each in (a, used, d) * 2:
            inc(each)
        with other:
            for each in (cudrv.asarray(ramp()), cudrv.use(ramp())) * 2:
                inc(each)
            for action in (lambda: inc(a), lambda: cudrv.use(a), lambda: inc(used), lambda: inc(d)):
                with pytest.raises(ValueError, match="State"):
                    action()
            with pytest.raises(ValueError, match="Stream belongs"):
                inc(ramp(), stream=stream)
            assert_array_equal(cudrv.peek(a), ramp() + 2)
            there = cudrv.empty(16, np.float32)
            there[...] = d
    assert_array_equal(np.asarray(there), ramp() + 2)


@pytest.mark.sim
def test_close_writes_back_thaws_and_frees_everything(simulator, state):
    a, big, stream = ramp(), np.zeros(1 << 19, np.float32), cudrv.Stream()
    cudrv.use(a)
    d = cudrv.asarray(big)
    with cudrv.capture() as graph:
        inc(d)
    graph.launch(stream)
    launch = kernels["inc"][SHAPE]
    for _ in range(3):
        launch(a, 16)
    state.close()
    state.close()
    assert a.flags.writeable
    assert_array_equal(a, ramp() + 3)
    assert (simulator.allocations(), simulator.pinned_bytes()) == ({}, 0)
    assert not any(simulator.resources().values())
    for action in (lambda: launch(d, 16), lambda: np.asarray(d), graph.launch, lambda: cudrv.empty(1)):
        with pytest.raises(cudrv.Error, match="closed"):
            action()


@pytest.mark.sim
def test_states_that_are_dropped_do_not_pile_up_behind_a_kernel(simulator):
    for _ in range(5):
        with State("sim:1", _library_used=simulator):
            inc(ramp())
        gc.collect()
    assert len(simulator.allocations(1)) <= 2


def test_stats_is_a_snapshot_taken_after_finalizers():
    before = cudrv.stats()
    inc(cudrv.asarray(chunks(2)))
    after = cudrv.stats()
    assert (before.launches, before.peak_bytes, before.uploads) == (0, 0, 0)
    assert (after.launches, after.driver_allocs, after.uploads, after.bytes_uploaded) == (1, 1, 1, 2 * CHUNK)
    assert (after.live_bytes, after.nursery_bytes, after.peak_bytes) == (0, 2 * CHUNK, 2 * CHUNK)


def test_device_gives_the_properties():
    device = cudrv.device()
    assert (device.warp_size, device.max_threads_per_block, device.max_block) == (32, 1024, (1024, 1024, 64))
    assert device.total_memory == get_state().remote.total_memory()
    assert device.name in repr(get_state())


def test_the_errors_form_one_family():
    for kind in (cudrv.CudaError, cudrv.NoDeviceError, cudrv.OutOfMemoryError, cudrv.CompileError):
        assert issubclass(kind, cudrv.Error)
    assert issubclass(cudrv.OutOfMemoryError, MemoryError)


@pytest.mark.sim
def test_the_default_device_passes_over_a_busy_one():
    simulator = Simulator(devices=2)
    simulator.fail("cuDevicePrimaryCtxRetain", Status.DEVICE_UNAVAILABLE)
    with closing(State(_library_used=simulator)) as state:
        assert state.device.ordinal == 1
    for device, times, which in ((None, 2, "every device"), (0, 1, "device 0")):
        simulator.fail("cuDevicePrimaryCtxRetain", Status.DEVICE_UNAVAILABLE, times=times)
        with pytest.raises(cudrv.NoDeviceError, match=f"{which} is busy"):
            State(device, _library_used=simulator)
