import gc
import os
import signal
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudrv._compile import builds, nvrtc_pool, usage
from cudrv._compile.inputs import from_source
from cudrv._errors import CompileError

SLOW = """
SLOW = "__global__ void k(float* x) {" + "*x = sinf(*x + 1);" * 5000 + "}"
"""


def start(target, text="a;"):
    return from_source(text, ["k"]).start(target)


def until(condition):
    while not condition():
        time.sleep(0.005)


def test_one_build_however_many_threads_ask(echo, events):
    echo.gate.clear()
    before = builds.counters()
    with ThreadPoolExecutor(8) as pool:
        started = list(pool.map(lambda _: start(echo), range(32)))
        assert not started[0].done()
        echo.gate.set()
        assert {binary.image for binary in pool.map(builds.Build.wait, started)} == {b"a;"}
    assert echo.built == ["a;"]
    assert builds.counters() == (before[0] + 1, before[1])
    [(kind, fields)] = events
    assert (kind, fields["names"], fields["arch"], fields["cached"]) == ("build", ["k"], "host", False)


def test_builds_fill_the_cores_and_a_wait_jumps_the_queue(echo, monkeypatch):
    monkeypatch.setattr(builds, "_cores", lambda: 16)
    until(lambda: not builds._running)
    echo.gate.clear()
    held = [start(echo, f"{index};") for index in range(20)]
    until(lambda: len(echo.built) == 16)
    assert start(type(echo)(), "urgent;").wait().image == b"urgent;"
    assert len(echo.built) == 16
    del held[-1]
    echo.gate.set()
    until(lambda: all(build.done() for build in held))
    assert sorted(echo.built) == sorted(f"{index};" for index in range(19))


def test_a_failure_is_raised_anew_and_not_remembered(echo, cache_dir):
    def fail(request):
        raise CompileError("no", "the log")

    echo.build = fail
    failed = start(echo)
    with pytest.raises(CompileError) as first:
        failed.wait()
    with pytest.raises(CompileError) as second:
        failed.wait()
    assert first.value is not second.value
    assert (str(second.value), second.value.log) == ("no", "the log")
    assert not cache_dir.exists()
    del echo.build
    assert start(echo).wait().image == b"a;"


def test_a_crash_in_a_target_reaches_the_waiter(echo):
    echo.build = lambda request: 1 / 0
    with pytest.raises(CompileError, match="ZeroDivisionError"):
        start(echo).wait()


def test_redefinitions_leave_nothing_behind(echo):
    seen = weakref.WeakSet()
    for index in range(300):
        build = start(echo, f"{index % 7};")
        build.wait()
        seen.add(build)
    del build
    until(lambda: not builds._running)
    gc.collect()
    assert not seen
    assert not [key for key in builds._table if key[1] is echo]
    assert not builds._queue


def test_ctrl_c_ends_the_wait_but_not_the_build(echo, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    echo.gate.clear()
    build = start(echo)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        build.wait()
    echo.gate.set()
    assert build.wait().image == b"a;"
    assert echo.built == ["a;"]


def test_concurrent_nvrtc_builds_get_a_process_each(python, output, needs_nvrtc):
    script = """
    builds._cores = lambda: 3
    held = [from_source(SLOW + ";" * n, ["k"]).start(CudaTarget("sm_90")) for n in range(3)]
    while len(process._children) < 3:
        time.sleep(0.01)
    print([build.done() for build in held])
    """
    assert output(python(SLOW + textwrap.dedent(script))) == "[False, False, False]"


@pytest.mark.parametrize("delay", [0, 0.05, 0.3, 0.8])
def test_exit_does_not_wait_and_leaves_nothing(python, output, compiler, tmp_path, delay):
    script = f"""
held = [from_source(SLOW + ";" * n, ["k"], compiler={compiler!r}).start(CudaTarget("sm_90")) for n in (1, 2)]
time.sleep({delay})
print(*process._children)
assert not any(build.done() for build in held)
"""
    for pid in output(python(SLOW + script)).split():
        assert not os.path.exists(f"/proc/{pid}")
    assert not list((tmp_path / "tmp").iterdir())


def test_a_forked_child_finishes_the_parents_build(python, output, compiler):
    script = f"""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    build = from_source("__global__ void k() {{}}", ["k"], compiler={compiler!r}).start(CudaTarget("sm_90"))
    while not process._children:
        time.sleep(0.001)
    if (pid := os.fork()) == 0:
        sys.exit(0 if "k" in build.wait().kernels else 1)
    print(os.waitpid(pid, 0)[1], *build.wait().kernels)
    """
    assert output(python(script)) == "0 k"


def test_an_exit_hook_can_still_build(python, output, needs_nvrtc):
    script = """
    import atexit
    program = from_source("__global__ void k() {}", ["k"])
    atexit.register(lambda: print(*program.start(CudaTarget("sm_90")).wait().kernels))
    atexit.register(process.at_exit)
    """
    assert output(python(script)) == "k"


def test_a_server_that_died_while_idle_is_replaced(build):
    build("__global__ void k(int) {}")
    assert nvrtc_pool._idle
    for server in list(nvrtc_pool._idle):
        os.kill(server.pid, signal.SIGKILL)
    assert build("__global__ void k(float) {}").kernels["k"].signature[0].ctype == "float"


def test_a_large_kernel_among_others_is_analysed_in_a_child_with_the_same_result(build, monkeypatch):
    source = "__global__ void k(float* x, float* unused, float* y) { *y = *x; }"
    here = build(source).kernels
    monkeypatch.setattr(nvrtc_pool, "size", lambda: 10_000)
    monkeypatch.delattr(usage, "analyse")
    assert build(source + "\n").kernels == here
    assert [(use.reads, use.writes) for use in here["k"].usage.pointers] == [(1, 0), (0, 0), (0, 1)]


def test_idle_servers_are_reaped(python, output, needs_nvrtc):
    script = """
    from cudrv._compile import nvrtc_pool
    nvrtc_pool.IDLE_SECONDS = 0.2
    from_source("__global__ void k() {}", ["k"]).start(CudaTarget("sm_90")).wait()
    while any(os.path.exists(f"/proc/{pid}") for pid in list(process._children)) or nvrtc_pool._retiring:
        time.sleep(0.01)
    try:
        os.wait()
    except ChildProcessError:
        print("no children")
    """
    assert output(python(script)) == "no children"


def test_nvrtc_runs_in_process_where_there_is_no_python_to_start(python, output, needs_nvrtc):
    script = """
    sys.executable = sys.base_exec_prefix = "/nowhere"
    binary = from_source("__global__ void k() {}", ["k"]).start(CudaTarget("sm_90")).wait()
    print(*binary.kernels, len(process._children))
    """
    assert output(python(script)) == "k 0"
