"""`cudrv.tiles`: what the body sees, what reaches the arrays, and how a loop ends."""

import contextlib
import gc
import re
import threading
import time
from unittest import mock

import numpy as np
import pytest

import cudrv
from cudrv._driver.abi import Status
from cudrv._sim import Simulator
from cudrv._tiles import sizing
from cudrv._transfer import background
from cudrv.state import State

pytestmark = pytest.mark.usefixtures("state")

KIB = 1024
kernels = cudrv.module(
    r"""
#define EACH(n) for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
__global__ void window(const int* in, int* out, int rows, int width, int reach) {
    EACH(rows * width) {
        int row = i / width, sum = 0;
        for (int r = max(row - reach, 0); r <= min(row + reach, rows - 1); r++)
            sum += (r - row + reach + 1) * in[r * width + i % width];
        out[i] = sum;
    }
}
__global__ void add(int* x, long long n, int amount, long long cycles) {
#ifndef __CUDRV_SIM__
    for (long long start = clock64(); clock64() - start < cycles;) {}
#endif
    EACH(n) x[i] += amount;
}""",
    ["window", "add"],
)


def window(source, target, reach):
    kernels["window"][2, 32](source, target, len(source), source.size // len(source), reach)


def windowed(array, reach):
    padded = np.pad(np.asarray(array, np.int32), [(reach, reach)] + [(0, 0)] * (array.ndim - 1))
    return sum((shift + 1) * padded[shift : shift + len(array)] for shift in range(2 * reach + 1))


def add(array, amount=1, stream=None, cycles=100_000):
    kernels["add"].configure(2, 32, stream=stream)(array, array.size, amount, cycles)


def numbers(*shape):
    return np.random.default_rng(shape).integers(1, 1000, shape, np.int32)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(autouse=True)
def _small_chunks():
    with mock.patch.object(background, "CHUNK_BYTES", 4 * KIB):
        yield


class Dataset:
    """Only a shape, a dtype and slices. It notes what is asked of it."""

    def __init__(self, data, chunks=None):
        self.data, self.shape, self.dtype, self.chunks = data, data.shape, data.dtype, chunks
        self.reads, self.writes, self.threads = [], [], set()

    def __getitem__(self, rows):
        self.threads.add(threading.get_ident())
        self.reads.append((rows.start, rows.stop))
        return self.data[rows].copy()

    def __setitem__(self, rows, value):
        self.threads.add(threading.get_ident())
        self.writes.append((rows.start, rows.stop))
        self.data[rows] = value


# What the body sees


@pytest.mark.parametrize(("rows", "halo"), [(4, 0), (4, 1), (1, 3), (3, 5), (10, 2), (50, 50)])
def test_a_tile_has_its_rows_and_their_original_halo(rows, halo):
    a, b = numbers(10, 3), np.arange(10.0)
    before, seen = a.copy(), []
    for tile in cudrv.tiles(a, cudrv.readonly(b), halo=halo, rows=rows):
        low, high = max(tile.start - halo, 0), min(tile.stop + halo, 10)
        assert isinstance(tile, tuple) and all(type(each) is cudrv.DeviceArray for each in tile)
        assert np.array_equal(tile[0], before[low:high]) and np.array_equal(tile[1], b[low:high])
        assert np.array_equal(tile[0][tile.interior], before[tile.start : tile.stop])
        seen.append((tile.start, tile.stop))
        tile[0].fill(-1 - tile.start)
        tile[1].fill(-1)
    assert seen == [(start, min(start + rows, 10)) for start in range(0, 10, rows)]
    assert (-1 - np.arange(10) // rows * rows == a.T).all() and np.array_equal(b, np.arange(10))


@pytest.mark.parametrize("limit", [None, "256KiB", "64KiB", "40KiB"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_stencil_gives_what_one_call_would(limit, in_place):
    cudrv.configure(memory_limit=limit)
    a = numbers(101, 1024)
    out, expected = a if in_place else np.zeros_like(a), windowed(a, 2)
    for source, target in cudrv.tiles(cudrv.readonly(a), cudrv.writeonly(out), halo=2):
        window(source, target, 2)
    assert np.array_equal(out, expected)
    assert cudrv.stats().evictions == cudrv.stats().live_bytes == 0


def test_each_byte_crosses_the_bus_once_and_only_where_it_is_needed():
    a, b, c = numbers(40, 100), numbers(40, 200), numbers(40, 400)
    for _ in cudrv.tiles(cudrv.readonly(a), b, cudrv.writeonly(c), halo=3, rows=7):
        pass
    stats = cudrv.stats()
    assert (stats.bytes_uploaded, stats.bytes_downloaded) == (a.nbytes + b.nbytes, b.nbytes + c.nbytes)
    assert np.array_equal(b, numbers(40, 200)) and not c.any()


def test_the_next_tile_goes_up_and_the_last_comes_down_while_the_body_runs(state):
    a = np.zeros((6, 2000), np.int32)
    for tile in cudrv.tiles(a, rows=1):
        add(tile[0])
        assert cudrv.stats().bytes_uploaded == min(tile.stop + 1, 6) * 8000
        eventually(lambda tile=tile: a[: tile.start].all())  # with no further call
        assert not a[tile.start :].any()


@pytest.mark.gpu
def test_the_body_is_given_a_tile_while_the_last_ones_kernel_runs():
    a, unfinished = np.zeros((4, 1000), np.int32), []
    for tile in cudrv.tiles(a, rows=1):
        unfinished.append(tile.start and not a[tile.start - 1].any())
        add(tile[0], cycles=200_000_000)
    assert any(unfinished) and a.all()


def test_kernels_on_other_streams_are_waited_for():
    a, streams = numbers(20, 3000), [cudrv.Stream(), cudrv.Stream()]
    for (tile,) in cudrv.tiles(a, rows=3, halo=1):
        for stream in streams:
            add(tile, stream=stream)
    assert np.array_equal(a, numbers(20, 3000) + 2)


def test_tiles_spill_when_the_body_needs_all_the_memory():
    cudrv.configure(memory_limit="128KiB")
    a = numbers(40, 1024)
    for (tile,) in cudrv.tiles(a, halo=1):
        add(tile)
        cudrv.zeros(128 * KIB, np.uint8)
        add(tile[1:])
        add(tile[:1])
        cudrv.zeros(128 * KIB, np.uint8)
    assert np.array_equal(a, numbers(40, 1024) + 2) and cudrv.stats().evictions


def test_loops_nest_and_repeat_and_run_in_threads(state):
    def work(a):
        with state:
            passes = cudrv.tiles(a, rows=2)
            for _ in range(2):
                for (outer,) in passes:
                    for (inner,) in cudrv.tiles(outer, rows=1):
                        add(inner)

    arrays = [numbers(5, 1500) for _ in range(3)]
    threads = [threading.Thread(target=work, args=(a,)) for a in arrays]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert all(np.array_equal(a, numbers(5, 1500) + 2) for a in arrays)


def test_empty_arrays():
    assert list(cudrv.tiles(np.zeros((0, 5)))) == []
    assert [tile[0].shape for tile in cudrv.tiles(np.zeros((3, 0)), halo=1, rows=2)] == [(3, 0), (2, 0)]
    assert [tile[0].shape for tile in cudrv.tiles(np.zeros((3, 0)))] == [(3, 0)]


def test_the_bar_counts_bytes(capsys):
    pytest.importorskip("tqdm")
    for _ in cudrv.tiles(numbers(8, 256), cudrv.readonly(numbers(8, 512)), rows=3, halo=1, progress=True):
        pass
    assert re.search(r"100%.* 24\.0k/24\.0k .*B/s", capsys.readouterr().err)


# Sizes


def test_the_chosen_size_leaves_the_body_room_and_needs_no_new_blocks():
    cudrv.configure(memory_limit="1MiB")
    resident, a, allocations = cudrv.zeros(256 * KIB, np.uint8), numbers(500, 1024), []
    for (tile,) in cudrv.tiles(a, halo=1):
        window(tile.copy(), tile, 1)
        allocations.append(cudrv.stats().driver_allocs)
    assert np.array_equal(a, windowed(numbers(500, 1024), 1)) and not np.asarray(resident).any()
    assert cudrv.stats().evictions == 0 and allocations[3] == allocations[-2] and len(allocations) < 20


@pytest.mark.sim
def test_the_chosen_size_fits_what_other_libraries_have_left():
    a = numbers(200, 1024)
    with State("sim", _library_used=Simulator(capacity=4096 * KIB)) as small:
        small.remote.malloc(small.remote.available_memory() - 256 * KIB)
        for (tile,) in cudrv.tiles(a):
            add(tile)
        assert np.array_equal(a, numbers(200, 1024) + 1) and cudrv.stats().evictions == 0
    small.close()


def test_memory_does_not_grow_with_the_array(state):
    endless = np.broadcast_to(np.zeros(KIB, np.uint8), (1 << 40, KIB))
    with mock.patch.object(sizing, "_QUICKEST_BYTES", 8 * KIB):
        for tile in cudrv.tiles(cudrv.readonly(endless)):
            if tile.start >= 800:
                gc.collect()
                records = [each for each in gc.get_objects() if type(each) is background.Copy]
                break
    assert tile.stop - tile.start == 8 and cudrv.stats().peak_bytes == 2 * 8 * KIB
    assert len([copy for copy in records if copy.driver is state._runtime.driver]) < 10


@pytest.mark.parametrize(("rows", "needed"), [(None, 81920), (3, 114688)])
def test_a_tile_that_cannot_fit_is_reported_with_its_numbers(rows, needed):
    cudrv.configure(memory_limit="64KiB")
    a = numbers(10, 4096)
    expected = rf"\({needed} bytes\).*the limit is 64.*\n.*rows={rows or 1} and halo=2, and only 65536 bytes"
    with pytest.raises(cudrv.OutOfMemoryError, match=expected):
        next(iter(cudrv.tiles(a, halo=2, rows=rows)))
    assert a.flags.writeable


def test_a_call_that_is_too_large_points_to_tiles():
    cudrv.configure(memory_limit="64KiB")
    with pytest.raises(cudrv.OutOfMemoryError, match=r"cudrv\.tiles"):
        add(numbers(100, 1024))


# Kinds of array


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
@pytest.mark.parametrize("select", [np.s_[:], np.s_[::-2], np.s_[1:, 5::3], "T"], ids=str)
def test_memmaps_in_any_layout(tmp_path, dtype, select):
    def view(array):
        return array.T if select == "T" else array[select]

    expected = numbers(40, 900)
    expected.astype(dtype).tofile(tmp_path / "file")
    view(expected)[...] = windowed(view(expected), 1)
    mapped = np.memmap(tmp_path / "file", dtype, "r+", shape=(40, 900))
    for (tile,) in cudrv.tiles(view(mapped), halo=1, rows=len(view(mapped)) // 4):
        window(tile.copy(), tile, 1)
    assert np.array_equal(np.fromfile(tmp_path / "file", dtype).reshape(40, 900), expected)


def test_fields_of_records_leave_the_other_fields_alone():
    records = np.ones(50, [("x", "i4"), ("y", "i4"), ("z", "i4"), ("large", ">i4", 2000)])
    for _ in cudrv.tiles(cudrv.writeonly(records[["x", "z"]]), rows=8):
        pass
    for (tile,) in cudrv.tiles(records[::2], rows=8):
        add(tile.view(np.int32))
    assert records[["x", "y", "z"]].tolist() == [(1, 2, 1), (0, 1, 0)] * 25
    assert records["large"][:, -1].tolist() == [2, 1] * 25


def test_buffers_and_tensors():
    torch = pytest.importorskip("torch")
    tensor, raw = torch.arange(10, dtype=torch.int32), bytearray(10)
    version = tensor._version
    for first, second in cudrv.tiles(tensor, raw, rows=4):
        add(first)
        second.fill(7)
    assert tensor.tolist() == list(range(1, 11)) and raw == b"\7" * 10 and tensor._version > version


@pytest.mark.gpu
def test_the_body_may_be_another_librarys_and_an_array_may_be_its_own():
    torch = pytest.importorskip("torch")
    a, theirs = numbers(40, 5000), torch.ones((40, 5000), dtype=torch.int32, device="cuda")
    for tile in cudrv.tiles(a, theirs, rows=3, halo=1):
        first, second = map(torch.from_dlpack, tile)
        torch.cuda._sleep(1_000_000)
        first += second
        second *= 5
    assert np.array_equal(a, numbers(40, 5000) + 1) and (theirs == 5).all()


@pytest.mark.parametrize("flags", [None, "check-host"])
@pytest.mark.parametrize("kind", ["run", "use", "view of use", "device"])
def test_resident_arrays(kind, flags):
    cudrv.configure(flags=flags)
    a = numbers(12, 500)
    with cudrv.run(a) if kind == "run" else contextlib.nullcontext():
        held = cudrv.asarray(a) if kind == "device" else cudrv.use(a) if "use" in kind else None
        value = a if kind in ("run", "use") else held
        add(value)
        for (tile,) in cudrv.tiles(value, halo=1, rows=5):
            window(tile.copy(), tile, 1)
        add(value)
        assert np.array_equal(cudrv.peek(value), windowed(numbers(12, 500) + 1, 1) + 1)
    cudrv.free(a)
    assert a.flags.writeable


@pytest.mark.parametrize(
    ("source_chunk", "target_chunk", "rows"), [(4, 6, 12), (5, 7, 14), (1, 25, 25), (3, 40, 20), (100, 4, 24)]
)
def test_tiles_follow_chunks(source_chunk, target_chunk, rows):
    cudrv.configure(memory_limit=(6 * 20 + 2) * 4 * KIB)
    source, target = Dataset(numbers(100, 1024), (source_chunk, 64)), Dataset(numbers(100, 1024), (target_chunk, 64))
    for tile in cudrv.tiles(cudrv.readonly(source), cudrv.writeonly(target), halo=1):
        window(*tile, 1)
    assert np.array_equal(target.data, windowed(source.data, 1))
    assert target.writes == [(start, min(start + rows, 100)) for start in range(0, 100, rows)]
    assert [row for read in source.reads for row in range(*read)] == list(range(100))
    assert all(stop - start <= 2 * rows for start, stop in source.reads)
    assert source_chunk > rows or all(start % source_chunk == 0 for start, _ in source.reads)
    assert not source.writes and not target.reads and source.threads == target.threads == {threading.get_ident()}


def _filter_in_place(dataset):
    cudrv.configure(memory_limit="512KiB")
    starts = []
    for tile in cudrv.tiles(dataset, halo=2):
        window(tile[0].copy(), tile[0], 2)
        starts.append(tile.start)
    assert len(starts) > 2 and not any(start % 6 for start in starts)
    assert np.array_equal(dataset[:], windowed(numbers(100, 32, 32), 2))


def _only_as_readonly(dataset):
    with pytest.raises(ValueError, match=r"array 1: it is read-only.*cudrv\.readonly"):
        cudrv.tiles(dataset)
    assert np.array_equal(np.concatenate([np.asarray(d) for (d,) in cudrv.tiles(cudrv.readonly(dataset))]), dataset[:])


def test_h5py(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "file.h5", "w") as file:
        data = numbers(100, 32, 32).astype(">i4")
        _filter_in_place(file.create_dataset("a", data=data, chunks=(6, 16, 16), compression="gzip"))
    with h5py.File(tmp_path / "file.h5") as file:
        _only_as_readonly(file["a"])


@pytest.mark.parametrize("layout", [{"chunks": (6, 16, 16)}, {"chunks": (1, 16, 32), "shards": (6, 32, 32)}], ids=str)
def test_zarr(tmp_path, layout):
    zarr = pytest.importorskip("zarr", minversion="3")
    _filter_in_place(zarr.create_array(tmp_path / "a", data=numbers(100, 32, 32), **layout))
    _only_as_readonly(zarr.open_array(tmp_path / "a", mode="r"))


def test_columns_of_one_array_may_be_read_and_written_together():
    a = numbers(30, 2)
    for x, y in cudrv.tiles(cudrv.readonly(a), cudrv.writeonly(a[:, 1]), rows=4):
        y[...] = np.asarray(x).sum(axis=1)
    assert np.array_equal(a[:, 1], numbers(30, 2).sum(axis=1))


@pytest.mark.parametrize(
    ("call", "error", "expected"),
    [
        (lambda a: cudrv.tiles(), TypeError, "at least one array"),
        (lambda a: cudrv.tiles(a, a[1:].copy()), ValueError, r"must agree, but they are \[6, 5\]"),
        (lambda a: cudrv.tiles([a, a]), TypeError, r"cudrv.tiles\(\*arrays\)"),
        (lambda a: cudrv.tiles(a, 3), TypeError, "array 2: it is int"),
        (lambda a: cudrv.tiles(a[0, 0, ...]), ValueError, "no axis"),
        (lambda a: cudrv.tiles(a.astype(object)), TypeError, "Python objects"),
        (lambda a: cudrv.tiles(np.ma.array(a)), TypeError, "masked"),
        (lambda a: cudrv.tiles(np.frombuffer(b"abc", np.uint8)), ValueError, "read-only"),
        (lambda a: cudrv.tiles(np.lib.stride_tricks.as_strided(a, strides=(0, 4))), ValueError, "elements overlap"),
        (lambda a: cudrv.tiles(a, a), ValueError, "both would be written"),
        (lambda a: cudrv.tiles(cudrv.readonly(a[:-1]), a[1:]), ValueError, "different rows"),
        (lambda a: cudrv.tiles(cudrv.readonly((d := cudrv.asarray(a))[:-1]), d[1:]), ValueError, "different rows"),
        (lambda a: cudrv.tiles(a, halo=-1), ValueError, "halo must be at least 0"),
        (lambda a: cudrv.tiles(a, halo=(1, 1)), TypeError, "halo is a number of rows"),
        (lambda a: cudrv.tiles(a, rows=0), ValueError, "rows must be at least 1"),
    ],
)
def test_mistakes(call, error, expected):
    with pytest.raises(error, match=expected):
        call(numbers(6, 4))


def test_a_dataset_that_gives_the_wrong_rows_is_refused():
    dataset = Dataset(numbers(6, 4))
    dataset.shape = (8, 4)
    with pytest.raises(ValueError, match=r"Rows 0 to 8 of this Dataset have the shape \(6, 4\)"):
        list(cudrv.tiles(dataset))


def test_a_loop_cannot_be_captured():
    with pytest.raises(cudrv.Error, match=r"cudrv\.tiles cannot be captured"), cudrv.capture():
        list(cudrv.tiles(numbers(4)))


# Endings


@pytest.mark.parametrize("ending", ["break", RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("last", [0, 6, 18])
def test_an_early_end_keeps_the_finished_tiles_and_no_others(ending, last):
    a, dataset, constant = numbers(20, 2000), Dataset(numbers(20, 2000)), np.frombuffer(bytes(20), np.uint8)
    passes = cudrv.tiles(a, dataset, cudrv.readonly(constant), halo=1, rows=3)
    with contextlib.nullcontext() if ending == "break" else pytest.raises(ending):
        for tile in passes:
            with pytest.raises(ValueError, match="read-only"):
                a[-1] = 0
            add(tile[0])
            add(tile[1])
            if tile.start == last:
                if ending == "break":
                    break
                raise ending
    expected = numbers(20, 2000) + (np.arange(20) < last)[:, None]
    assert np.array_equal(a, expected) and np.array_equal(dataset.data, expected)
    assert a.flags.writeable and not constant.flags.writeable and cudrv.stats().live_bytes == 0


def test_arrays_of_earlier_tiles_raise():
    earlier, kept = [], []
    for (tile,) in cudrv.tiles(a := numbers(6, 10), rows=2):
        for _ in range(3):
            add(tile)
        for old in earlier:
            for use in (add, np.asarray, cudrv.DeviceArray.copy, lambda d: d[0], lambda d: d.ptr):
                with pytest.raises(ValueError, match="freed when its loop moved on"):
                    use(old)
        earlier += [tile, tile[1].reshape(2, 5)]
        kept.append(tile.copy())
    with pytest.raises(ValueError, match="freed when its loop moved on"):
        add(tile)
    assert np.array_equal(a, numbers(6, 10) + 3) and np.array_equal(np.concatenate(kept), a)


def test_an_export_keeps_its_tiles_memory_and_a_pointer_does_not():
    a, exports = numbers(4, 1024), []
    for (tile,) in cudrv.tiles(a, rows=1):
        add(tile)
        exports.append(tile.__dlpack__() if len(exports) % 2 else tile.ptr)
    del tile
    assert np.array_equal(a, numbers(4, 1024) + 1) and cudrv.stats().live_bytes == 2 * 4096
    exports.clear()
    cudrv.synchronize()
    assert cudrv.stats().live_bytes == 0


def test_freeing_a_written_tile_is_an_error():
    a = numbers(4, 10)
    with pytest.raises(ValueError, match="freed before it was written back"):
        for tile in cudrv.tiles(a, rows=2):
            add(tile[0])
            if tile.start:
                cudrv.free(tile[0])
    assert (a - numbers(4, 10))[:, 0].tolist() == [1, 1, 0, 0] and a.flags.writeable


def test_an_error_from_a_dataset_ends_the_loop():
    class Full(Dataset):
        def __setitem__(self, rows, value):
            raise OSError("No space left on device")

    a = numbers(9, 10)
    with pytest.raises(OSError, match=r"No space.*\nRows 0 to 4 were not all written back"):
        for tile in cudrv.tiles(Full(numbers(9, 10)), a, rows=2):
            add(tile[1])
    assert (a - numbers(9, 10))[:, 0].tolist() == [1] * 4 + [0] * 5
    assert a.flags.writeable and cudrv.stats().live_bytes == 0


@pytest.mark.sim
def test_a_download_that_fails_is_reported_and_made_again(simulator):
    a = numbers(4, 10)
    simulator.fail("cuMemcpyDtoHAsync_v2", Status.INVALID_VALUE)
    with pytest.raises(cudrv.CudaError, match="INVALID_VALUE"):
        for (tile,) in cudrv.tiles(a, rows=1):
            add(tile)
    assert (a - numbers(4, 10))[:, 0].tolist() == [1, 1, 0, 0]


@pytest.mark.sim
def test_a_sticky_error_says_which_finished_rows_it_has_cost(simulator):
    a = numbers(6, 10)
    simulator.fail("cuMemcpyDtoHAsync_v2", Status.ILLEGAL_ADDRESS, after=1)
    with pytest.raises(cudrv.CudaError, match=r"ILLEGAL_ADDRESS(?s:.*)Rows [01] to [23] were not all written back"):
        for _ in cudrv.tiles(a, rows=1):
            pass
    assert a.flags.writeable


def test_with_no_threads_to_be_had_the_loop_makes_its_own_copies():
    a = numbers(6, 10)
    with mock.patch.object(background._thread, "start_new_thread", side_effect=RuntimeError) as start:
        for (tile,) in cudrv.tiles(a, rows=2, halo=1):
            tile.fill(7)
    assert start.called and (a == 7).all()


def test_a_loop_that_the_collector_finds_inside_another_call_still_ends(state):
    dataset, a = Dataset(numbers(6, 10)), numbers(6)
    cycle = [iter(cudrv.tiles(dataset, a, rows=2))]
    add(next(cycle[0])[0])
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    state._runtime.memory.lock.run(gc.collect)
    eventually(lambda: a.flags.writeable and not cudrv.stats().live_bytes)
    assert (dataset.data - numbers(6, 10))[:, 0].tolist() == [1, 1, 0, 0, 0, 0]


def test_a_state_that_closes_under_a_loop_keeps_the_finished_tiles(state):
    a = numbers(6, 2000)
    with pytest.raises(cudrv.CudaError, match="closed"):
        for tile in cudrv.tiles(a, rows=2):
            add(tile[0])
            if tile.start:
                state.close()
    assert (a - numbers(6, 2000))[:, 0].tolist() == [1, 1, 0, 0, 0, 0] and a.flags.writeable


def test_an_iterator_that_is_alive_at_exit_saves_its_finished_tiles(python, tmp_path):
    result = python("""
        import numpy as np
        import cudrv

        iterator = iter(cudrv.tiles(np.memmap("file", np.uint8, "w+", shape=6), rows=2))
        next(iterator)[0].fill(1)
        next(iterator)[0].fill(2)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "file").read_bytes() == b"\1\1\0\0\0\0"
