"""What only a whole process can show: threads under a watchdog, fork, exit, Ctrl-C and a sticky error."""

import re
import textwrap

import numpy as np
import pytest

PRELUDE = '''
import os, signal, sys, threading, time, warnings
import numpy as np
import cudrv

module = cudrv.module("""
__global__ void bump(int* y) { y[threadIdx.x] += 1; }
__global__ void spin(int* y, long long cycles) { for (long long t = clock64(); clock64() - t < cycles;) {} *y += 1; }
__global__ void wild(int* y, unsigned long long address) { *y = *(volatile int*)address; }
""", ["bump", "spin", "wild"])
FOREVER = 10**11  # about a minute
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

def bump(y):
    module["bump"][1, len(y)](y)
    return y

def in_child(action):
    if not (child := os.fork()):
        action()
        sys.exit()  # through the exit hooks and finalizers
    assert os.waitpid(child, 0)[1] == 0
'''


@pytest.fixture
def output(python):
    """What a script prints. It must end with status 0 and an empty stderr."""

    def run(source, **options):
        result = python(PRELUDE + textwrap.dedent(source), **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


@pytest.mark.parametrize("route", ["small", "ring and locked"])
def test_eight_threads_with_constant_collection(output, route):
    printed = output(f"from stress import threads; threads.main({route!r}, rounds=8)")
    assert int(re.fullmatch(r"Passed: \d+ launches, (\d+) evictions\n", printed)[1]) > 0


def test_free_from_a_finalizer_in_a_copying_thread(output):
    """The collector runs in whichever thread allocates, and the thread that waits for this one has the lock."""
    printed = output("""
        import faulthandler, gc
        from cudrv._transfer import ring
        from stress.threads import FreesWhenCollected

        def copied(*arguments, real=ring._ChunkCopier._copy_by_driver):
            if threading.get_ident() == threading.main_thread().ident:
                helper_started.wait()
            else:
                helper_started.set()
                gc.collect()
            return real(*arguments)

        faulthandler.dump_traceback_later(20, exit=True)
        os.sched_getaffinity = lambda _: {0, 1}
        ring._ChunkCopier._copy_by_driver, helper_started, held = copied, threading.Event(), np.zeros(2, np.int32)
        gc.disable()
        FreesWhenCollected(bump(cudrv.use(held)))
        cudrv.asarray(np.zeros(1 << 20, np.int32))
        cudrv.stats()
        print(held, held.flags.writeable)
    """)
    assert printed == "[1 1] True\n"


def test_fork_before_first_use(output):
    printed = output("""
        in_child(lambda: print(bump(np.zeros(2, np.int32))))
        print(bump(np.ones(2, np.int32)))
    """)
    assert printed == "[1 1]\n[2 2]\n"


def test_fork_after_first_use(output):
    printed = output("""
        mapped = np.memmap("results", np.int32, "w+", shape=2)
        cudrv.use(mapped)
        device = bump(cudrv.zeros(2, np.int32))
        bump(mapped)

        def child():
            for action in (lambda: bump(device), lambda: bump(np.zeros(2, np.int32)), lambda: cudrv.zeros(1)):
                try:
                    action()
                except cudrv.CudaError as error:
                    print("spawn" in str(error))

        in_child(child)
        print(np.asarray(bump(device)), cudrv.peek(bump(mapped)))
    """)
    assert printed == "True\nTrue\nTrue\n[2 2] [2 2]\n"


UNFINISHED_AT_EXIT = {
    "live arrays": """
        host, device = np.zeros(2, np.int32), bump(cudrv.zeros(2, np.int32))
        export, stream, block = device.__dlpack__(), cudrv.Stream(), cudrv.run(host)
        block.__enter__()
        with cudrv.capture() as graph:
            bump(host)
        graph.launch(stream)
    """,
    "queued work": """
        device = cudrv.zeros(2, np.int32)
        module["spin"][1, 1](device, FOREVER)
        bump(device)
    """,
    "daemon threads": """
        started = threading.Semaphore(0)

        def loop(length):
            while True:
                np.asarray(bump(cudrv.asarray(np.zeros(length, np.int32))[:2]))
                started.release()

        for length in (2, 2, 1 << 20):
            threading.Thread(target=loop, args=[length], daemon=True).start()
        for _ in range(30):
            started.acquire()
    """,
    "a running build": """
        cudrv.device()
        unique = f"__global__ void k(long long* y) {{ *y = {time.time_ns()}; }}"
        kernel = cudrv.kernel("#include <cuda/std/complex>\\n" + unique, "k")
        time.sleep(0.1)
    """,
}


@pytest.mark.parametrize("unfinished", UNFINISHED_AT_EXIT)
def test_exit_is_clean(output, unfinished):
    assert output(textwrap.dedent(UNFINISHED_AT_EXIT[unfinished]) + "print('done')", timeout=45) == "done\n"


def test_exit_delivers_what_a_hook_from_before_the_first_launch_writes(output, tmp_path):
    output("""
        import atexit

        mapped = np.memmap("results", np.int32, "w+", shape=2)
        atexit.register(bump, mapped)
        bump(np.zeros(2, np.int32))
        cudrv.use(mapped)
    """)
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [1, 1]


def test_exit_hooks_that_follow_ours_still_reach_a_file(python, tmp_path):
    first = "import atexit\natexit.register(lambda: (held[1:].fill(7), bump(mapped), graph.launch(), bump(held)))\n"
    rest = """
        held = cudrv.use(mapped := np.memmap("results", np.int32, "w+", shape=2))
        with cudrv.capture() as graph:
            bump(mapped)
        bump(bump(mapped))
    """
    result = python(first + PRELUDE + textwrap.dedent(rest))
    assert (result.returncode, result.stderr) == (0, "")
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [5, 10]


def test_an_exit_hook_that_makes_the_first_state_reaches_a_file(python, tmp_path):
    hook = "bump(cudrv.use(np.memmap('results', np.int32, 'w+', shape=2)))"
    result = python(f"import atexit\natexit.register(lambda: {hook})\n{PRELUDE}")
    assert (result.returncode, result.stderr) == (0, "")
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [1, 1]


def test_exit_outwaits_another_threads_call_if_results_are_due(output, tmp_path):
    output("""
        def long_call():
            begun.set()
            time.sleep(0.5)

        from cudrv._exit import _EXIT_PATIENCE  # so that a rename cannot make the next line do nothing
        cudrv._exit._EXIT_PATIENCE, begun = 0.01, threading.Event()
        never_left = cudrv.run(mapped := np.memmap("results", np.int32, "w+", shape=2))
        never_left.__enter__()
        bump(mapped)
        threading.Thread(target=cudrv.state.get_state()._runtime.memory.lock.run, args=[long_call], daemon=True).start()
        begun.wait()
    """)
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [1, 1]


def test_a_forked_workers_late_thread_may_make_the_first_state(output, tmp_path):
    output("""
        import multiprocessing

        def job():
            threading.main_thread().join()
            bump(cudrv.use(np.memmap("results", np.int32, "w+", shape=2)))

        worker = multiprocessing.get_context("fork").Process(target=lambda: threading.Thread(target=job).start())
        worker.start()
        worker.join()
    """)
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("method", "on_import"), [("spawn", False), ("fork", False), ("forkserver", False), ("forkserver", True)]
)
def test_a_worker_delivers_results_to_a_file(output, tmp_path, method, on_import):
    output(f"""
        import multiprocessing

        def work():
            cudrv.use(mapped := np.memmap("results", np.int32, "w+", shape=2))
            bump(mapped)
            # A thread that outlives the worker's function, which the worker waits for after its finalizers.
            threading.Timer(0.2, bump, [mapped]).start()

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload([])
            worker = multiprocessing.get_context({method!r}).Process(target=work)
            worker.start()
            worker.join()
        elif {on_import}:
            cudrv.device()
    """)
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [2, 2]


@pytest.mark.parametrize("start", ["bump(np.zeros(2, np.int32))", "cudrv.state.get_state()"])
def test_a_finalizer_at_shutdown_can_still_call(output, start):
    printed = output(f"""
        class Model:
            def __del__(self):
                print(cudrv.asarray(np.ones(1 << 21, np.int32))[-1].item())

        {start}
        model = Model()
    """)
    assert printed == "1\n"


def test_threads_race_to_the_first_launch(output):
    printed = output("""
        from concurrent.futures import ThreadPoolExecutor

        firsts = [lambda: np.zeros(2, np.int32), lambda: cudrv.zeros(2, np.int32)] * 4
        with ThreadPoolExecutor(8) as pool:
            print(sum(pool.map(lambda make: np.asarray(bump(make())), firsts)))
    """)
    assert printed == "[8 8]\n"


def test_exit_delivers_results_to_a_file(output, tmp_path):
    output("""
        mapped = np.memmap("results", np.int32, "w+", shape=2)
        cudrv.use(mapped)
        bump(mapped)
        del mapped
    """)
    assert np.fromfile(tmp_path / "results", np.int32).tolist() == [1, 1]


def test_ctrl_c_answers_within_half_a_second(output):
    """The best of up to five tries counts: a busy machine may delay any one, but a blocking wait delays them all."""
    printed = output("""
        def delay(wait):
            sent = []
            timer = threading.Timer(0.05, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT)))
            try:
                timer.start()
                wait()
            except KeyboardInterrupt:
                return time.monotonic() - sent[0]
            raise SystemExit("the wait outlasted the kernel")

        def run_block():
            with cudrv.run(held):
                bump(held)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        device, held = cudrv.zeros(1 << 20, np.int32), np.zeros(2, np.int32)
        waits = {
            "synchronize": cudrv.synchronize,
            "small read": lambda: device[0].item(),
            "large read": lambda: np.asarray(device),
            "plain call": lambda: bump(np.zeros(2, np.int32)),
            "run": run_block,
        }
        module["spin"][1, 1](device, 0)
        for wait in waits.values():
            wait()
        module["spin"][1, 1](device, FOREVER)
        print([name for name, wait in waits.items() if not any(delay(wait) < 0.5 for _ in range(5))])
    """)
    assert printed == "[]\n"


def test_an_illegal_address_is_sticky_and_names_what_was_lost(output):
    first, later, flags = output("""
        lost, safe = np.zeros(3, np.int32), np.zeros(5, np.int32)
        device = bump(cudrv.zeros(7, np.int32))
        cudrv.use(safe)
        try:
            with cudrv.run(lost):
                bump(lost)
                module["wild"][1, 1](lost, 16)
        except cudrv.CudaError as error:
            print(error.sticky, error, end="|")
        try:
            bump(np.zeros(2, np.int32))
        except cudrv.CudaError as error:
            print(error.sticky, error, end="|")
        print(lost.flags.writeable, safe.flags.writeable)
    """).split("|")
    assert re.match(r"True .*ILLEGAL_ADDRESS.*wild.*must restart", first)
    assert "int32[3], held by run" in first and "a DeviceArray of 28 B" in first and "int32[5]" not in first
    assert later == first
    assert flags == "True True\n"
