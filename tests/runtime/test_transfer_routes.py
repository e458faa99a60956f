"""The three ways between host and device: one packed copy, the ring, and page-locked memory."""

import ctypes
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import SHAPE, copy, counting, inc, kernels, ramp

import cudrv
from cudrv._driver.abi import Status
from cudrv._transfer import ring

pytestmark = pytest.mark.usefixtures("state")

MIB = 1 << 20


def noise(nbytes):
    return np.frombuffer(np.random.default_rng(nbytes).bytes(nbytes), np.uint8).copy()


def sweep(arrays, turns=3):
    """With room for one 4 MiB array only, each call moves one up and another down."""
    cudrv.configure(memory_limit=4 * MIB)
    for _ in range(turns):
        for a in arrays:
            inc(a)


@pytest.mark.parametrize("nbytes", [1, MIB, MIB + 1, 3 * MIB - 5, 33 * MIB + 3, 100 * MIB + 1])
def test_every_byte_makes_the_round_trip(nbytes):
    a = noise(nbytes)
    d = cudrv.asarray(a)
    kernels["inc_byte"][1, 1](d, nbytes - 1)
    a[-1:] += 1
    assert np.array_equal(np.asarray(d), a)


@pytest.mark.sim
def test_small_arguments_share_one_copy_each_way_and_start_no_thread(state, simulator):
    x, y = ramp(1024), ramp(1024)
    assert simulator.pinned_bytes() == 0
    inc(ramp(1024))
    for_one = simulator.calls.copy()
    kernels["inc_both"][SHAPE](x, y, 1024)
    for symbol in ("cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"):
        assert simulator.calls[symbol] == 2 * for_one[symbol] > 0
    assert state._runtime.memory.copies.transfer._ring._helpers == 0
    assert_array_equal(y - x, 9)


def test_queued_small_uploads_do_not_overwrite_each_other():
    a, targets = ramp(), [cudrv.empty(16, np.float32) for _ in range(8)]
    for value, d in enumerate(targets):
        a[:] = value
        copy(a, d)
    assert [d[15].item() for d in targets] == list(range(8))


def test_a_large_upload_waits_for_the_work_on_its_block():
    d, out = cudrv.asarray(np.ones(MIB, np.float32)), cudrv.empty(MIB, np.float32)
    kernels["late_copy"][SHAPE](d, out, MIB)
    d[...] = np.zeros(MIB, np.float32)
    assert np.asarray(out).all()


@pytest.mark.parametrize(
    "view_of",
    [
        lambda a: a[::-3],
        lambda a: a.reshape(1500, 1001).T,
        lambda a: a.reshape(3, 500, 1001)[::-1, 1:, :-2],
        lambda a: a.reshape(2, -1)[:, 1:],
        lambda a: a.view("V12")[::2],
        lambda a: a.view(f"V{300300 * 4}")[::2],
    ],
    ids=["reversed", "fortran", "padded", "long rows", "odd elements", "huge elements"],
)
def test_large_strided_arrays_are_packed_and_scattered(view_of):
    source, target, expected = ramp(1501500), np.zeros(1501500, np.float32), np.zeros(1501500, np.float32)
    nbytes = view_of(source).nbytes
    assert np.asarray(cudrv.asarray(view_of(source))).tobytes() == view_of(source).tobytes()
    kernels["copy_bytes"][SHAPE](view_of(source).copy(), cudrv.packed(view_of(target)), nbytes)
    view_of(expected)[...] = view_of(source)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("part", [slice(0, MIB + 4096), slice(MIB + 4096, None)])
def test_memory_that_another_library_has_partly_locked_is_copied(state, part):
    a, driver = noise(5 * MIB), state._runtime.memory.driver
    expected, address = a.copy(), a[part].ctypes.data
    assert driver.host_register(address, a[part].nbytes)
    try:
        kernels["inc_byte"][1, 1](a, 7)
    finally:
        driver.host_unregister(address)
    expected[7:8] += 1
    assert np.array_equal(a, expected)


@pytest.mark.gpu
def test_large_copies_do_not_wait_for_a_kernel_that_does_not_use_their_arrays(state):
    source = """__global__ void watch(unsigned long long flag, int* saw) {
        for (long long start = clock64(); !*saw && clock64() - start < 40000000000;) *saw = *(volatile char*)flag;
    }"""
    watch, ones = cudrv.kernel(source, "watch"), np.ones(100 * MIB, np.uint8)
    other, target, saw = cudrv.asarray(ones), cudrv.asarray(0 * ones), cudrv.zeros(1, np.int32)
    ctypes.memset(flag := state._runtime.memory.driver.host_malloc(1), 0, 1)
    cudrv.synchronize()
    watch[1, 1](flag, saw)
    target[...] = np.asarray(other)
    ctypes.memset(flag, int(np.asarray(target).min()), 1)
    assert saw.item() == 1


@pytest.mark.parametrize("second", [KeyboardInterrupt, TimeoutError])
def test_a_second_interrupt_leaves_no_helper_at_the_array(monkeypatch, second):
    monkeypatch.setattr(ring.os, "sched_getaffinity", lambda _: {0, 1})
    d, main, interrupts = cudrv.zeros(4 * MIB, np.uint8), threading.get_ident(), [second, KeyboardInterrupt]
    at_work, released, finished = threading.Event(), threading.Event(), []

    def unload(*_):
        if threading.get_ident() == main:
            at_work.wait()
            raise interrupts.pop()
        at_work.set()
        finished.append(released.wait(5))

    def handler(_frame):
        raise interrupts.pop()

    def under(*arguments, real=ring.under):
        if interrupts:
            handler(sys._getframe())
        released.set()
        real(*arguments)

    monkeypatch.setattr(ring._ChunkCopier, "_empty_slot", unload)
    monkeypatch.setattr(ring, "under", under)
    with pytest.raises(second):
        np.asarray(d)
    assert finished and all(finished)


def test_a_large_strided_view_passed_twice_is_written_once():
    a = np.zeros(MIB // 2, np.float32)
    for _ in range(10):
        kernels["inc_both"][SHAPE](a[::2], a[::2], a.size // 2)
    assert (a[::2] == 110).all()


def test_packing_needs_no_second_full_copy():
    a = np.ones(8 * MIB, ">f4")[::2]
    inc(a, 1)
    tracemalloc.start()
    try:
        inc(a, 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 4
    assert a[:2].tolist() == [3, 1]


@pytest.mark.parametrize("size", [16, MIB])
def test_a_read_only_memmap_is_read_plain_and_held(tmp_path, size):
    ramp(size).tofile(tmp_path / "data")
    mapped, out = np.memmap(tmp_path / "data", np.float32, "r"), np.zeros(size, np.float32)
    kernels["axpy"][SHAPE](1, mapped, out, size)
    with cudrv.run(mapped):
        for _ in range(4):
            kernels["axpy"][SHAPE](1, mapped, out, size)
            cudrv.configure(memory_limit=1)
            cudrv.configure(memory_limit=None)
    assert np.array_equal(out, 5 * ramp(size))
    with pytest.raises(ValueError, match="read-only"):
        inc(mapped)


@pytest.mark.parametrize("place", [np.asarray, cudrv.asarray])
def test_memory_that_keeps_moving_stays_right(place):
    arrays = [place(np.full(MIB, value, np.float32)) for value in range(3)]
    with cudrv.run(*arrays):
        sweep(arrays)
        with cudrv.modify(arrays[1]) as view:
            view *= 2
        inc(arrays[2][1:])
        arrays[0] = cudrv.asarray(cudrv.peek(arrays[0]))
        sweep(arrays, 1)
    assert [cudrv.peek(a)[[0, -1]].tolist() for a in arrays] == [[4, 4], [9, 9], [6, 7]]


@pytest.mark.sim
def test_user_memory_is_locked_only_while_a_run_holds_it(simulator):
    arrays = [np.zeros(MIB, np.float32) for _ in range(2)]
    for a in arrays:
        cudrv.use(a)
    sweep(arrays)
    assert simulator.registered() == {}
    with cudrv.run(*arrays):
        sweep(arrays)
        assert simulator.registered() == {a.ctypes.data: a.nbytes for a in arrays}
    assert simulator.registered() == {}
    assert all((a == 6).all() for a in arrays)
    assert simulator.pinned_bytes() < 256 * MIB


@pytest.mark.sim
def test_spill_storage_is_unlocked_when_its_array_dies(simulator):
    arrays = [cudrv.zeros(MIB, np.float32) for _ in range(2)]
    sweep(arrays)
    assert len(simulator.registered()) == 2
    del arrays
    cudrv.synchronize()
    assert simulator.registered() == {}


@pytest.mark.sim
@pytest.mark.parametrize("symbol", ["cuMemHostAlloc", "cuMemHostRegister_v2", "cuStreamCreate", "cuEventCreate"])
def test_copies_still_work_where_their_resources_cannot_be_had(simulator, symbol):
    simulator.fail(symbol, Status.OUT_OF_MEMORY, times=10**6)
    small, strided, arrays = ramp(), ramp(MIB), [ramp(MIB), ramp(MIB)]
    inc(small)
    inc(strided[::2])
    with cudrv.run(*arrays):
        sweep(arrays)
    assert simulator.calls[symbol] > 0
    assert_array_equal(small, ramp() + 1)
    assert np.array_equal(strided[::2], strided[1::2])
    assert all(np.array_equal(a, ramp(MIB) + 3) for a in arrays)


@pytest.mark.gpu
def test_an_array_past_four_gibibytes_works():
    size = 2**32 + 2**20 + 3
    if cudrv.device().total_memory < 3 * size:
        pytest.skip("this GPU is too small")
    a = np.zeros(size, np.uint8)
    a[[2**31, 2**32, -1]] = 1, 2, 3
    with counting() as change:
        kernels["inc_byte"][1, 1](a, size - 1)
    assert change.bytes_uploaded == change.bytes_downloaded == size
    d = cudrv.use(a)
    kernels["inc_byte"][1, 1](d[2**32 :], 0)
    assert np.flatnonzero(cudrv.peek(a)).tolist() == [2**31, 2**32, size - 1]
    assert a[[2**31, 2**32, -1]].tolist() == [1, 3, 4]
    d.fill(9)
    assert d.copy()[-1].item() == 9


@pytest.mark.sim
def test_part_of_an_array_is_never_page_locked(simulator):
    whole, parent = np.zeros(1 << 21, np.float32), np.zeros(1 << 22, np.float32)
    with cudrv.run(whole, part := parent[: 1 << 21]):
        for array in (whole, part) * 4:
            inc(array, 1)
            cudrv.peek(array)
        assert list(simulator.registered()) == [whole.ctypes.data]
