"""The memory table alone, over memory that is only numbers."""

import gc
import itertools

import numpy as np
import pytest

import cudrv
from cudrv.remote import BindingsMemory
from cudrv.table import MemoryTable, make_stable_array, make_weak_array_data

CHUNK = 1024


class Remote:
    chunk_size = CHUNK

    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = {}
        self.log = []
        self._pointers = itertools.count(CHUNK, CHUNK)

    def malloc(self, nbytes):
        if nbytes > self.available_memory():
            self.log.append("refuse")
            return None
        self.log.append("malloc")
        self.blocks[ptr := next(self._pointers)] = nbytes
        return ptr

    def free(self, ptr):
        self.log.append("free")
        del self.blocks[ptr]

    def available_memory(self):
        return self.capacity - sum(self.blocks.values())

    def total_memory(self):
        return self.capacity


@pytest.fixture
def remote():
    return Remote(16 * CHUNK)


@pytest.fixture
def table(remote):
    return MemoryTable(remote)


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def sized(chunks):
    return np.empty(chunks * CHUNK, np.uint8)


def test_lookup_finds_what_malloc_gave_through_any_view_of_the_same_bytes(table):
    a = np.zeros(8)
    assert table.lookup(a) is None
    ptr = table.malloc(a)
    assert table.lookup(a) == table.lookup(a.reshape(2, 4)) == ptr
    assert table.lookup(a[1:]) is table.lookup(a.copy()) is None


def test_lookup_rejects_a_changed_dtype_until_the_entry_is_freed(table):
    a = np.zeros(8, np.float32)
    table.malloc(a)
    with pytest.raises(TypeError, match=r"float32.*int32"):
        table.lookup(a.view(np.int32))
    table.free(a)
    assert table.malloc(a.view(np.int32)) == table.lookup(a.view(np.int32))


@pytest.mark.parametrize(("n", "blocks"), [(None, [CHUNK]), (256, [CHUNK]), (257, [2 * CHUNK]), (0, [])])
def test_requests_are_rounded_up_to_chunks_once(table, remote, n, blocks):
    assert table.malloc(np.zeros(1, np.float32), n) == (CHUNK if blocks else 0)
    assert list(remote.blocks.values()) == blocks


def test_bad_requests_are_refused(table, remote):
    with pytest.raises(ValueError, match="negative"):
        table.malloc(sized(1), -1)
    with pytest.raises(ValueError, match="contiguous"):
        table.malloc(sized(1)[::2])
    with pytest.raises(TypeError, match="list"):
        table.malloc([1])
    assert remote.log == []


def test_a_live_entry_is_never_overwritten(table, remote):
    a = sized(1)
    ptr = table.malloc(a)
    assert table.malloc(a) == ptr
    for action in (lambda: table.insert_unmanaged(a, 7), lambda: table.malloc(a, 2 * CHUNK)):
        with pytest.raises(ValueError, match="Free it first"):
            action()
    assert (table.lookup(a), remote.log) == (ptr, ["malloc"])


@pytest.mark.parametrize("by_name", [False, True])
def test_a_freed_block_is_reused_once_however_often_it_is_freed(table, by_name):
    a, b, c = sized(1), sized(1), sized(1)
    ptr = table.malloc(a)
    for _ in range(2):
        if by_name:
            table.free_stable(make_stable_array(a))
        else:
            table.free(a)
    assert table.lookup(a) is None
    assert table.malloc(b) == ptr
    del a
    assert table.malloc(c) != ptr


def test_an_entry_lasts_as_long_as_the_owner_and_not_the_view(table):
    a, b, c = sized(2), sized(1), sized(1)
    ptr = table.malloc(a[:CHUNK])
    assert table.malloc(b) != ptr == table.lookup(a[:CHUNK])
    del a
    assert table.malloc(c) == ptr


def test_a_reused_address_gets_a_new_name_and_no_entry(table):
    names = set()
    for _ in range(50):
        a = sized(1)
        assert table.lookup(a) is None
        table.malloc(a)
        names.add(make_stable_array(a))
        del a
    assert len(names) == 50


@pytest.mark.parametrize("freed", [False, True])
def test_unmanaged_memory_is_never_reused_or_released(table, remote, freed):
    a = sized(1)
    table.insert_unmanaged(a, 7)
    assert table.lookup(a) == 7
    if freed:
        table.free(a)
    del a
    table.clean()
    assert (table.malloc(sized(0)), table.malloc(sized(1))) == (0, CHUNK)
    table.reclaim()
    assert remote.log == ["malloc", "free"]


@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.parametrize(
    ("wanted", "log", "granted"),
    [(2, ["refuse"], True), (3, ["refuse", "free", "malloc"], True), (4, ["refuse", "free", "refuse"], False)],
    ids=["clean", "purge", "fail"],
)
def test_the_ladder_cleans_then_purges_then_fails(table, remote, wanted, log, granted):
    kept, cycle, a = [sized(8), sized(5)], [sized(2)], sized(wanted)
    for each in (*kept, cycle[0]):
        table.malloc(each)
    cycle.append(cycle)
    del cycle, each
    remote.log.clear()
    assert (table.malloc(a) is not None) == (table.lookup(a) is not None) == granted
    assert remote.log == log


@pytest.mark.usefixtures("no_automatic_collection")
def test_clean_stashes_and_purge_releases(table, remote):
    cycle = [sized(1)]
    table.malloc(cycle[0])
    cycle.append(cycle)
    del cycle
    table.purge()
    table.clean()
    assert len(remote.blocks) == 1
    table.purge()
    assert remote.blocks == {}


def test_a_size_class_never_causes_a_failure():
    assert MemoryTable(Remote(9 * CHUNK)).malloc(sized(9)) is not None


def test_log_uniform_sizes_are_served_by_the_nursery_nine_times_in_ten():
    remote, generator, alive = Remote(16 << 30), np.random.default_rng(0), [None] * 32
    table = MemoryTable(remote)
    for size in (2 ** generator.uniform(12, 26, 3000)).astype(int).tolist():
        alive[generator.integers(32)] = a = np.empty(1, np.uint8)
        assert size <= remote.blocks[table.malloc(a, size)] <= 1.25 * size
    assert remote.log.count("malloc") <= 300


def test_live_arrays_do_not_keep_a_table_alive_and_it_releases_their_blocks(remote):
    released, a = [], sized(1)
    table = MemoryTable(remote, released.append)
    ptr = table.malloc(a)
    del table
    assert released == [ptr]
    assert "free" not in remote.log


def test_an_array_that_dies_inside_an_operation_is_finalised_later(table, remote, monkeypatch):
    doomed, a, b, malloc = [sized(1)], sized(2), sized(1), remote.malloc
    ptr = table.malloc(doomed[0])
    monkeypatch.setattr(remote, "malloc", lambda nbytes: doomed.clear() or malloc(nbytes))
    table.malloc(a)
    assert table.malloc(b) == ptr


def test_weak_array_data_follows_the_owner_and_runs_its_finalizer_once():
    a, calls = sized(1), []
    weak = make_weak_array_data(a[1:], lambda: calls.append("died"))
    assert weak() is a
    assert calls == []
    del a
    assert (weak(), calls) == (None, ["died"])


@pytest.mark.gpu
def test_the_table_works_over_cuda_bindings(state):
    from cuda.bindings import driver

    driver.cuCtxPushCurrent(driver.CUcontext(state.context))
    try:
        table, a, back = MemoryTable(BindingsMemory()), np.arange(100), np.zeros(100, int)
        driver.cuMemcpyHtoD(table.malloc(a), a.ctypes.data, a.nbytes)
        driver.cuMemcpyDtoH(back.ctypes.data, table.lookup(a), a.nbytes)
        assert table.malloc(sized(1), 2**50) is None
    finally:
        driver.cuCtxPopCurrent()
    assert back.tolist() == list(range(100))


def test_a_states_table_has_the_entries_of_its_resident_arrays(state):
    table, a = state.memory_table, np.ones(1 << 12, np.float32)
    assert table.lookup(a) is None
    d = cudrv.use(a)
    assert table.lookup(a) == table.malloc(a) == table.lookup(a[4:]) - 16 == d.ptr
    assert cudrv.stats().live_bytes == a.nbytes
    d.fill(2)
    table.free(a)
    assert (a.flags.writeable, a[0], table.lookup(a), cudrv.stats().live_bytes) == (True, 2, None, 0)


def test_a_pointer_from_lookup_stays_good_until_the_hold_ends(state):
    table, a = state.memory_table, np.ones(1024, np.float32)
    cudrv.configure(memory_limit=2 * a.nbytes)
    with cudrv.run(a):
        ptr = table.lookup(a)
        others = [cudrv.zeros(1024, np.float32) for _ in range(3)]
        assert table.lookup(a) == ptr
        state._runtime.driver.memset(ptr, 0, 4, 1, state._runtime.memory.streams.home.handle)
        cudrv.kernel("__global__ void k(long long at) { ((float*)at)[1] = 5; }", "k")[1, 1](ptr)
    assert (a[:3].tolist(), a.flags.writeable) == ([0, 5, 1], True)
    del others
    assert cudrv.stats().live_bytes == 0


def test_the_table_and_the_runtime_see_each_others_work(state):
    table, a = state.memory_table, np.ones(1024, np.float32)
    table.malloc(a)
    assert cudrv.stats().live_bytes == a.nbytes
    del a
    cudrv.use(np.ones(2048, np.float32))
    table.reclaim()
    assert cudrv.stats()[:2] == (0, 0)
