"""One path for every launch: what the generated launcher repeats, and what it must leave to the general path."""

import ctypes
import gc
import random
import signal
import sys
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from shared_kernels import inc, ramp

import cudrv
from cudrv._launch.plan import Target
from cudrv._marshal import kinds
from cudrv._marshal.binding import Binding
from cudrv._residency.span import host_span
from cudrv._streams.timeline import Timeline

pytestmark = pytest.mark.usefixtures("state")

m = cudrv.module(
    r"""
struct Affine { float scale, shift; };
struct Slice { float* data; long long length; };
__global__ void affine(const float* x, float* y, Affine by) { y[0] += (x ? x[0] : 100) * by.scale + by.shift; }
__global__ void count(Slice slice) { slice.data[0] += slice.length; }
__global__ void wait_for(volatile int* flag, float* out) { while (!*flag) {} *out = 7; }
""",
    ["affine", "count", "wait_for"],
)
BY = np.array([(2, 1)], "f4,f4")[0]


class Affine(ctypes.Structure):
    _fields_ = (("scale", ctypes.c_float), ("shift", ctypes.c_float))


@pytest.fixture(autouse=True)
def _leave_the_last_tests_state(state):
    assert all(m[name].attributes for name in ("affine", "wait_for"))


def general_calls():
    return mock.patch.object(Target, "call", autospec=True, side_effect=Target.call)


WAYS = {
    "resident": lambda x, y: (cudrv.asarray(x), y, BY),
    "None": lambda x, y: (None, y, BY),
    "promise": lambda x, y: (cudrv.readonly(cudrv.asarray(x)), cudrv.packed(y), BY),
    "view": lambda x, y: (cudrv.asarray(np.tile(x, 2))[1:], y[:1], BY),
    "ctypes struct": lambda x, y: (cudrv.asarray(x), y, Affine(2, 1)),
    "held": lambda x, y: ((cudrv.use(x), x)[1], y, BY),
    "result of use": lambda x, y: (cudrv.use(x), y, BY),
    "plain": lambda x, y: (x, y, BY),
}


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_is_generated_from_its_third_call_even_beside_an_open_modify(way, on_stream):
    x, y, other = np.full(1, 3, np.float32), cudrv.zeros(2, np.float32), cudrv.zeros(2)
    args = WAYS[way](x, y)
    launch = m["affine"].configure(1, 1, stream=cudrv.Stream() if on_stream and way != "plain" else None)
    with cudrv.modify(other), general_calls() as general:
        for _ in range(6):
            launch(*args)
    assert (general.call_count, y[0]) == (2, 6 * (201 if way == "None" else 7))


def test_ways_and_streams_may_take_turns():
    x, y, streams = np.full(1, 3, np.float32), cudrv.zeros(2, np.float32), [None, cudrv.Stream(), cudrv.Stream()]
    calls = [WAYS[way](x, y) for way in ("resident", "None", "promise")]
    with general_calls() as general:
        for turn in range(30):
            m["affine"].configure(1, 1, stream=streams[turn // 2 % 3])(*calls[turn % 3])
    assert (general.call_count, y[0]) == (6, 10 * (7 + 201 + 7))


def test_a_new_kind_may_come_to_several_values_and_spans():
    def bind(parameter, value):
        return Binding("Qq", (host_span(value, 3, 4, parameter), value.size))

    kind = types.SimpleNamespace(RANK=1, matches=lambda parameter, value: type(value) is np.ndarray, bind=bind)
    with mock.patch.object(kinds, "load", return_value=[kind]):
        a = np.zeros(5, np.float32)
        for _ in range(4):
            m["count"][1, 1](a)
    assert a[0] == 20


class Growing:
    """Like a tensor, it stands for a number that can change, and hashes by its identity."""

    value = 0

    def __index__(self):
        return self.value


def test_nothing_is_remembered_by_the_identity_of_what_can_change():
    k, n = cudrv.kernel("__global__ void k(int* total) { atomicAdd(total, 1); }", "k"), Growing()
    for n.value in (1, 2, 3):
        launchers = [k[n, 1], k[1, (n, 1)], k.configure((1, n), 1), k.over(n, block=1), k.over(1, block=n)]
        for launcher in launchers:
            launcher(total := np.zeros(1, np.int32))
            assert total[0] == n.value
        assert cudrv.empty(n).shape == cudrv.empty((n,)).shape == (n.value,)


class HandlersError(ValueError, KeyError, TypeError, RuntimeError, OverflowError):
    pass


@pytest.mark.parametrize("call", ["warm", "plain", "empty"])
def test_a_signal_handlers_exception_reaches_the_caller_as_it_is(call):
    def handler(*_):
        fired.append(True)
        raise HandlersError

    d, a, fired = cudrv.zeros(16, np.float32), ramp(), []
    calls = {"warm": lambda: inc(d), "plain": lambda: inc(a[::2]), "empty": lambda: cudrv.empty([4], "f4")[1:]}
    calls[call]()
    gc.collect()  # Python ignores an exception in a finalizer, such as that of an earlier test's state
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for _ in range(100):
            fired.clear()
            sender = threading.Timer(
                random.uniform(1e-4, 5e-4), signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]
            )
            ready = threading.Event()
            starter = threading.Thread(target=lambda: (ready.wait(), sender.run()))  # noqa: B023
            starter.start()
            with pytest.raises(HandlersError):
                ready.set()
                while not fired:
                    calls[call]()
            starter.join()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handlers_out_of_memory_error_is_not_taken_for_the_launchs(state, monkeypatch):
    def handler(*_):
        raise cudrv.OutOfMemoryError("from the handler")

    def interrupted(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)

    d = cudrv.zeros(16, np.float32)
    for _ in range(3):
        inc(d)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        monkeypatch.setattr(Timeline, "submit", interrupted)
        with pytest.raises(cudrv.OutOfMemoryError, match="from the handler"):
            inc(d)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert np.asarray(d).tolist() == [3] * 16


@pytest.mark.parametrize("size", [1, 1 << 19], ids=["small", "large"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_thread_that_waits_for_plain_results_holds_nobody_up(state, size, warm):
    flag, out, stream = cudrv.zeros(1, np.int32), np.zeros(size, np.float32), cudrv.Stream()
    release = cudrv.kernel("__global__ void release(int* flag) { *flag = 1; }", "release").configure(
        1, 1, stream=stream
    )
    other, launch = cudrv.zeros(16, np.float32), m["wait_for"][1, 1]
    inc(other, stream=stream), release(flag)
    for _ in range(3 * warm):
        launch(cudrv.readonly(flag), out)
    flag.fill(0), out.fill(0), cudrv.synchronize()
    memory, launches = state._runtime.memory, cudrv.stats().launches

    def wait():
        with state:
            launch(cudrv.readonly(flag), out)

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    try:
        while cudrv.stats().launches == launches:
            time.sleep(0.001)
        cudrv.empty(1000), inc(other, stream=stream)
        assert waiter.is_alive() and cudrv.stats().launches == launches + 2
    finally:  # behind cudrv's back, which would order this write after the kernel's read
        memory.driver.memset(flag._view.buffer.ptr, 1, 4, 1, stream.__cuda_stream__()[1])
        memory.driver.synchronize_stream(stream.__cuda_stream__()[1])
    waiter.join()
    assert (out[0], other[0]) == (7, 2)


def test_a_call_that_needs_a_waiting_threads_memory_gets_it(state):
    # The difference is unsigned, since other tests that share the GPU can set the clock back.
    slow = cudrv.kernel("__global__ void k(float* x) { for (size_t t = clock64(); clock64() - t < 3e8;) {} *x = 7; }")
    launch, out = slow[1, 1], np.zeros(1 << 19, np.float32)
    cudrv.configure(memory_limit=out.nbytes)

    def wait():
        with state:
            launch(out)

    (waiter := threading.Thread(target=wait)).start()
    while not cudrv.stats().launches:
        time.sleep(0.001)
    cudrv.zeros(out.size, np.float32)
    waiter.join()
    assert (out[0], cudrv.stats().downloads) == (7, 1)


def test_a_finalizer_that_launches_in_a_copying_thread_is_refused(monkeypatch):
    from cudrv._transfer import ring

    d, outcomes, real, state = cudrv.zeros(16, np.float32), [], ring._Job.run, cudrv.state.get_state()
    inc(d), inc(d), inc(d)

    def run(job, lane):
        if threading.current_thread() is threading.main_thread():
            while not outcomes:
                time.sleep(0.001)
        elif not outcomes:
            with state, pytest.raises(cudrv.Error, match="finalizer") as caught:
                inc(d)
            outcomes.append(caught.type)
        real(job, lane)

    monkeypatch.setattr(ring._Job, "run", run)
    monkeypatch.setattr(ring, "_lanes_for", lambda nbytes, hashing: 2)
    cudrv.asarray(np.zeros(8 << 20, np.uint8))
    assert (outcomes, d[0]) == ([cudrv.Error], 3)


def test_a_launch_counts_as_writing_every_array_whose_ptr_was_taken():
    k = cudrv.kernel("__global__ void k(unsigned long long at, float v) { *(float*)at = v; }", "k")
    a, streams = np.zeros(4, np.float32), [None, cudrv.Stream()]
    held, device = cudrv.use(a), cudrv.zeros(4, np.float32)
    for value in range(1, 7):
        for d in (held, device):
            k.configure(1, 1, stream=streams[value % 2])(d.ptr, value)
        assert (cudrv.peek(a)[0], device[0]) == (value, value)


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "_sim" not in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def test_arrays_whose_ptr_was_taken_cost_a_launch_nothing_each():
    d, arrays = cudrv.zeros(16, np.float32), [cudrv.use(ramp()) for _ in range(50)]

    def cost():
        inc(d), inc(d), inc(d), cudrv.synchronize()
        return lines_run(lambda: inc(d))

    assert arrays[0].ptr
    with_one = cost()
    assert all(array.ptr for array in arrays)
    assert cost() == with_one


def rows_of_a_used_array(n):
    cudrv.use(a := np.zeros((n, 4), np.float32))

    def work():
        with cudrv.run(*a):
            pass

    return work


def windows(order):
    def job(n):
        a = np.zeros(4 * n + 2, np.float32)
        views = [a[4 * i : 4 * i + 6] for i in order(range(n))]

        def work():
            with cudrv.run(*views):
                for view in views:
                    inc(view), cudrv.peek(view)

        return work

    return job


def graphs_on_one_array(n):
    d = cudrv.zeros(16, np.float32)

    def work():
        graphs = []
        for _ in range(n):
            with cudrv.capture() as graph:
                inc(d)
            graphs.append(graph)
        for graph in graphs:
            graph.launch(), graph.close()

    return work


def parameters(step):
    def job(n):
        k = cudrv.kernel(f"__global__ void k({', '.join(f'float* p{i}' for i in range(n))}) {{}}", "k").compile()
        arrays = [np.zeros(4, np.float32)[::step] for _ in range(n)]
        return lambda: [k[1, 1](*arrays) for _ in range(3)]

    return job


def shuffled(numbers):
    return random.Random(0).sample(numbers, len(numbers))


JOBS = {"rows": rows_of_a_used_array, "graphs": graphs_on_one_array, "plain": parameters(1), "strided": parameters(2)}
JOBS |= {f"{order.__name__} windows": windows(order) for order in (list, reversed, shuffled)}


@pytest.mark.sim  # on a GPU, the lines that poll it would count too
@pytest.mark.parametrize("job", JOBS)
def test_the_work_grows_no_faster_than_the_job(job):
    inc(ramp())
    small, large = (lines_run(JOBS[job](n)) for n in (20, 200))
    assert large < 13 * small


def test_a_launcher_does_not_keep_every_type_that_it_has_seen():
    y, alive = cudrv.zeros(1, np.float32), weakref.WeakSet()
    for _ in range(2000):
        alive.add(fresh := type("Fresh", (Affine,), {}))
        m["affine"][1, 1](None, y, fresh(0, 1))
    gc.collect()
    assert (y[0], len(alive) < 1000) == (2000, True)
