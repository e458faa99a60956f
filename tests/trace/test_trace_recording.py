"""Writing trace files: processes, threads, kills and full disks."""

import gc
import json
import signal
import threading

import numpy as np
import pytest

import cudrv
from cudrv import _trace
from cudrv._report.reader import Trace
from cudrv._report.summary import summarise


def allocations(path):
    return [event["nbytes"] for event in Trace(path) if event["event"] == "op/allocate"]


def test_the_summary_of_a_whole_program_equals_its_stats(format1, python, tmp_path, report):
    program = (format1.parent / "pipeline.py").read_text() + "print(__import__('json').dumps(cudrv.stats()._asdict()))"
    done = python(program, CUDRV_TRACE="trace.jsonl")
    assert done.stderr == ""
    assert json.loads(done.stdout.splitlines()[-1]).items() <= report("summary", tmp_path / "trace.jsonl").items()


def test_events_carry_time_thread_stream_size_and_line(blend, tmp_path):
    with cudrv.tracing(tmp_path / "trace.jsonl") as path:
        cudrv.asarray(np.ones(5, np.uint8))
    trace = Trace(path)
    [upload] = [event for event in trace if event["event"] == "upload"]
    assert (upload["thread"], upload["stream"], upload["sizes"]) == (threading.get_native_id(), 0, [5])
    assert 0 < upload["time"] < _trace.now()
    assert trace.place(upload["site"]).source == "cudrv.asarray(np.ones(5, np.uint8))"


def test_files_nest_and_tracing_stops_with_the_last(state, tmp_path):
    outer, inner, callbacks = tmp_path / "outer", tmp_path / "inner", list(gc.callbacks)
    cudrv.configure(trace=outer)
    cudrv.empty(1, np.uint8)
    with pytest.raises(KeyError), cudrv.tracing(inner):
        cudrv.empty(2, np.uint8)
        raise KeyError
    cudrv.configure(memory_limit="1GiB")
    cudrv.empty(3, np.uint8)
    cudrv.configure(trace=None)
    cudrv.empty(4, np.uint8)
    assert (allocations(outer), allocations(inner)) == ([1, 2, 3], [2])
    assert (_trace.on, gc.callbacks) == (False, callbacks)


def test_a_name_in_use_is_not_shared_and_a_finished_one_is_replaced(state, tmp_path):
    with cudrv.tracing(tmp_path / "t.jsonl") as first:
        cudrv.empty(1, np.uint8)
        with cudrv.tracing(tmp_path / "t.jsonl") as second:
            cudrv.empty(2, np.uint8)
    assert (allocations(first), allocations(second)) == ([1, 2], [2])
    with cudrv.tracing(first):
        cudrv.empty(3, np.uint8)
    assert allocations(first) == [3]


def test_a_file_that_cannot_be_made_changes_nothing(state, tmp_path):
    cudrv.configure(trace=tmp_path / "good")
    cudrv.empty(1, np.uint8)
    with pytest.raises(cudrv.Error, match=r"cannot be written to .*missing.*No such file"):
        cudrv.configure(trace=tmp_path / "missing" / "bad")
    with pytest.raises(TypeError, match="name of a file"), cudrv.tracing(3):
        pass
    cudrv.empty(2, np.uint8)
    cudrv.configure(trace=None)
    assert allocations(tmp_path / "good") == [1, 2]


def test_threads_and_finalizers_lose_and_tear_no_lines(tmp_path):
    class Noisy:
        def __del__(self):
            _trace.emit("finalizer")

    def work():
        for number in range(500):
            noisy = Noisy()
            noisy.cycle = noisy
            _trace.emit("work", number=number)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with cudrv.tracing(tmp_path / "trace.jsonl") as path:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        gc.collect()
    events = list(Trace(path))
    assert sum(event["event"] == "finalizer" for event in events) == 2000
    for thread in threads:
        numbers = [event["number"] for event in events if event["thread"] == thread.native_id and "number" in event]
        assert numbers == list(range(500))


def test_what_was_written_before_a_kill_opens(python, tmp_path):
    script = """
        import os, signal, time, cudrv
        arrays = [cudrv.empty(1) for _ in range(300)]
        while open("trace.jsonl").read().count('"insert"') < 300:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert python(script, CUDRV_TRACE="trace.jsonl", timeout=60).returncode == -signal.SIGKILL
    assert summarise(Trace(tmp_path / "trace.jsonl"))["driver_allocs"] == 300


@pytest.mark.parametrize("action", ["default", "error"])
def test_a_full_disk_costs_one_warning(python, tmp_path, action):
    script = """
        import resource, cudrv
        cudrv.empty(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for _ in range(500):
            cudrv.empty(1)
        print("finished")
    """
    done = python(script, CUDRV_TRACE="trace.jsonl", PYTHONWARNINGS=f"{action}::RuntimeWarning")
    assert (done.returncode, done.stdout, done.stderr.count("stops here: File too large")) == (0, "finished\n", 1)
    assert summarise(Trace(tmp_path / "trace.jsonl"))["nursery_hits"] > 0


def test_processes_that_share_the_setting_get_a_file_each(python, tmp_path):
    script = """
        import multiprocessing, subprocess, sys, cudrv

        def work(size):
            cudrv.empty(size, "u1")

        def in_a_worker(method, size):
            worker = multiprocessing.get_context(method).Process(target=work, args=(size,))
            worker.start()
            worker.join()

        if __name__ == "__main__":
            if sys.argv[1:]:
                sys.exit(work(int(sys.argv[1])))
            subprocess.run([sys.executable, __file__, "1"])
            subprocess.run([sys.executable, __file__, "2"])
            cudrv.configure()  # this process's file is open at the fork
            in_a_worker("fork", 3)
            work(4)
            in_a_worker("spawn", 5)
    """
    done = python(script, CUDRV_TRACE="trace.jsonl")
    assert done.returncode == 0, done.stderr
    assert sorted(map(allocations, tmp_path.glob("trace*.jsonl"))) == [[1], [2], [3], [4], [5]]
    assert python(script, 6, CUDRV_TRACE="trace.jsonl").stderr == ""  # a new job takes the name again
    assert allocations(tmp_path / "trace.jsonl") == [6]


def test_importing_cudrv_loads_no_sink(python):
    script = "import sys, cudrv; print({'cudrv._trace.writer', 'cudrv._report', 'nvtx', 'bokeh'} & set(sys.modules))"
    assert python(script).stdout == "set()\n"
