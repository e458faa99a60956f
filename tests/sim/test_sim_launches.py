import gc
import pickle
import signal
import subprocess
import sys
from ctypes import c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

from cudrv._driver.abi import (
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    FunctionAttribute,
    Status,
)
from cudrv._driver.api import Api

pytestmark = pytest.mark.sim

COOPERATIVE = [(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, (1,))]


def freed(raw):
    pointer, _ = raw.ints()
    raw.cuMemFree_v2(pointer)
    return pointer


def stale_table(raw):
    table, view = raw.ints(2)
    view.view(np.uint64)[0] = freed(raw)
    return table


PAGEABLE = np.zeros(1, np.int32)
FAULTS = {
    "null": (lambda raw: raw.launch("add", 0, 1), Status.ILLEGAL_ADDRESS, "illegal address 0,"),
    "wild": (lambda raw: raw.launch("poke", 1 << 63, 0, block=64), Status.ILLEGAL_ADDRESS, "kernel poke"),
    "overrun": (lambda raw: raw.launch("poke", raw.ints(64)[0], 64), Status.ILLEGAL_ADDRESS, "kernel poke"),
    "freed": (lambda raw: raw.launch("add", freed(raw), 1), Status.ILLEGAL_ADDRESS, "use after free"),
    "stale": (lambda raw: raw.launch("follow", stale_table(raw)), Status.ILLEGAL_ADDRESS, "kernel follow"),
    "host": (lambda raw: raw.launch("add", PAGEABLE.ctypes.data, 1), Status.ILLEGAL_ADDRESS, "kernel add"),
    "shared": (lambda raw: raw.launch("stage", raw.ints()[0], 9), Status.ILLEGAL_ADDRESS, "dynamic shared"),
    "misaligned": (
        lambda raw: raw.launch("wide", raw.ints(8)[0] + 4),
        Status.MISALIGNED_ADDRESS,
        "misaligned",
    ),
    "atomic": (lambda raw: raw.launch("bump", raw.ints(2)[0] + 1), Status.MISALIGNED_ADDRESS, "misaligned"),
    "deadlock": (lambda raw: raw.launch("mismatched", block=32), Status.LAUNCH_FAILED, "deadlocks"),
    "grid": (lambda raw: raw.launch("meet"), Status.LAUNCH_FAILED, "not cooperative"),
    "trap": (lambda raw: raw.launch("trap"), Status.LAUNCH_FAILED, None),
}


@pytest.mark.parametrize(("launch", "status", "words"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_ends_its_context_and_no_other(make_raw, launch, status, words):
    raw = make_raw()
    assert launch(raw) == 0
    later, untouched = raw.ints()
    raw.launch("add", later, 1)
    assert [raw.cuCtxSynchronize(), raw.cuStreamQuery(0), raw.cuMemFree_v2(later)] == [status] * 3
    assert untouched[0] == 0
    assert [words in text for text in raw.sim.violations] == [True] * bool(words)
    other = make_raw()
    pointer, view = other.ints()
    other.launch("stage", pointer, 0, block=64, shared=4)
    assert (other.cuCtxSynchronize(), view[0]) == (0, 7)


def test_the_error_says_what_the_kernel_did(raw):
    raw.launch("mismatched", block=32)
    api = Api(raw.sim)
    assert "on device 0, kernel mismatched deadlocks" in api.explain(raw.cuCtxSynchronize())
    assert "deadlocks" not in api.explain(Status.ILLEGAL_ADDRESS)


def test_a_failed_assert_says_where(raw, capfd):
    raw.launch("check", 0)
    assert raw.cuCtxSynchronize() == Status.ASSERT
    assert "thread: [0,0,0] Assertion `value > 0` failed." in capfd.readouterr().err


def test_each_load_has_its_own_variables(raw):
    pointer, view = raw.ints()
    seen = []
    for launches in (2, 1):
        raw.load()
        for _ in range(launches):
            raw.launch("count", pointer)
        raw.cuCtxSynchronize()
        seen.append(view[0])
    assert seen == [7, 6]


def test_unloading_releases_the_code(raw):
    def mapped():
        return Path("/proc/self/maps").read_text().count("cudrv-sim")

    raw.cuModuleUnload(raw.load())
    gc.collect()
    before = mapped()
    for _ in range(50):
        module = raw.load()
        raw.launch("stage", raw.ints()[0], 0, shared=4)
        assert raw.cuCtxSynchronize() == raw.cuModuleUnload(module) == 0
    assert mapped() == before


def test_unloading_under_a_running_kernel_stops_it(raw):
    flags, state = raw.ints(2)
    raw.launch("wait_for", flags)
    while not state[1]:
        raw.cuStreamQuery(0)
    raw.cuModuleUnload(raw.module)
    assert "unloaded while kernel wait_for" in raw.sim.violations[0]
    assert raw.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS


def test_a_damaged_image_is_refused(raw):
    image = raw.basics().image
    for damaged in (b"ptx", image[:-1], image[:-1] + bytes([image[-1] ^ 1])):
        assert raw.cuModuleLoadData(c_void_p(), damaged) == Status.INVALID_IMAGE
    assert raw.cuModuleGetFunction(c_void_p(), raw.load(), b"absent") == Status.NOT_FOUND


def test_shapes_are_checked(raw):
    for shape in ({"grid": 0}, {"block": 1025}, {"grid": 2**31}):
        assert raw.launch("trap", **shape) == Status.INVALID_VALUE
    assert raw.launch("add", 0) == Status.INVALID_VALUE
    for grid, size, status in ((6, 3, 0), (7, 3, 912), (16, 16, 912)):
        cluster = [(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (size, 1, 1))]
        assert raw.launch("nap", 0, grid=grid, attributes=cluster) == status


def test_shared_memory_above_48_kib_needs_an_opt_in(raw):
    pointer, view = raw.ints()
    limit = FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
    most = 227 * 1024
    assert raw.launch("stage", pointer, 0, shared=48 * 1024 + 1) == Status.INVALID_VALUE
    assert raw.cuFuncSetAttribute(raw.kernel("stage"), limit, most + 1) == Status.INVALID_VALUE
    assert raw.cuFuncSetAttribute(raw.kernel("stage"), limit, most) == 0
    assert raw.launch("stage", pointer, most // 4 - 1, shared=most) == raw.cuCtxSynchronize() == 0
    assert view[0] == 7


def test_a_cooperative_grid_must_be_resident(raw):
    grid, block = c_int(), c_int()
    assert raw.cuOccupancyMaxPotentialBlockSize(grid, block, raw.kernel("meet"), None, 0, 64) == 0
    assert (grid.value, block.value) == (4 * 32, 64)
    too_many = raw.launch("meet", grid=grid.value + 1, block=64, attributes=COOPERATIVE)
    assert too_many == Status.COOPERATIVE_LAUNCH_TOO_LARGE
    assert raw.launch("meet", grid=grid.value, block=2, attributes=COOPERATIVE) == raw.cuCtxSynchronize() == 0


@pytest.fixture
def run_script(raw, tmp_path):
    """Runs code in a new process that has `raw` and no C++ compiler."""
    (tmp_path / "binary").write_bytes(pickle.dumps(raw.basics()))
    start = f"""
import ctypes, faulthandler, os, pickle, runpy, signal, threading
raw = runpy.run_path({str(Path(__file__).with_name("conftest.py"))!r})["Raw"]()
raw.load(pickle.load(open({str(tmp_path / "binary")!r}, "rb")))
"""
    environment = {"CXX": "none", "PYTHONPATH": ":".join(sys.path)}
    return lambda code: subprocess.run(
        [sys.executable, "-c", start + code], env=environment, capture_output=True, text=True, timeout=60
    )


def test_ctrl_c_ends_a_wait_and_exit_leaves_the_kernel_behind(run_script):
    result = run_script("""
signal.signal(signal.SIGINT, signal.default_int_handler)
flags, state = raw.ints(2)
raw.launch("wait_for", flags)
def interrupt():
    while not state[1]: pass
    os.kill(os.getpid(), signal.SIGINT)
try:
    threading.Thread(target=interrupt).start()
    raw.cuCtxSynchronize()
except KeyboardInterrupt:
    print(raw.cuStreamQuery(0))
""")
    assert (result.returncode, result.stdout, result.stderr) == (0, "600\n", "")


def test_faulthandler_sees_pythons_crashes_and_not_a_kernels(run_script):
    result = run_script("""
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
raw.launch("nap", 0)
raw.cuCtxSynchronize()
faulthandler.enable()
raw.launch("add", 0, 1)
print(raw.cuCtxSynchronize(), flush=True)
ctypes.string_at(8)
""")
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "700\n")
    assert result.stderr.count("Fatal Python error") == 1
    assert "string_at" in result.stderr
