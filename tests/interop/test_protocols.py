"""DLPack and the CUDA Array Interface, with a small library of the tests' own as the other party."""

import array
import ctypes
import gc
import itertools
import threading
import types
import weakref

import numpy as np
import pytest
from interop_kernels import SLOW, Other, add, apply

import cudrv
from cudrv._array import export
from cudrv._driver.abi import Status
from cudrv._driver.driver import Driver
from cudrv._foreign import dlpack
from cudrv._host import address_of
from cudrv._residency import deferred
from cudrv._sim import machine

pytestmark = pytest.mark.usefixtures("state")
ONES = np.ones(8, np.float32)
DELAY = 100_000


class WithInterface(Other):
    changes = ()

    def __len__(self):
        return self.count

    @property
    def __cuda_array_interface__(self):
        fields = {"version": 3, "shape": (self.count,), "typestr": "<f4", "data": (self.ptr, False)}
        return fields | {"stream": self.stream} | dict(self.changes)


class WithDLPack(Other):
    writeable, ordinal = True, 0

    def __len__(self):
        return self.count

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, stream=None, max_version=None):
        event = self.driver.create_event()
        self.driver.record(event, self.stream)
        self.driver.stream_wait(stream, event)
        dtype = np.dtype(np.float32)
        return export.capsule(export.Loan(self), self.ptr, (self.count,), dtype, self.writeable, 0, max_version)


class WithOldDLPack(WithDLPack):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


PRODUCERS = pytest.mark.parametrize("producer", [WithInterface, WithDLPack, WithOldDLPack])


@PRODUCERS
@pytest.mark.parametrize("own_stream", [False, True])
def test_an_argument_is_ordered_both_ways_with_no_copy(producer, own_stream):
    x, y = cudrv.asarray(ONES), producer().fill(5)
    add(x, y, DELAY, cudrv.Stream() if own_stream else None)
    assert y.read() == [6] * 8
    assert (cudrv.stats().uploads, cudrv.stats().downloads) == (1, 0)


@PRODUCERS
def test_two_producers_in_one_call(producer):
    x, y = producer().fill(2), WithInterface().fill(5)
    add(x, y, DELAY)
    x.fill(100)
    assert x.read() == [100] * 8
    assert y.read() == [7] * 8


@PRODUCERS
def test_asarray_shares_the_memory(producer):
    other = producer().fill(1)
    shared = cudrv.asarray(other)
    assert (shared.ptr, shared.shape, shared.dtype, cudrv.stats().live_bytes) == (other.ptr, (8,), np.float32, 0)
    for value in (2, 3, 4):
        other.fill(value)
        add(ONES, shared, DELAY)
        assert other.read() == [value + 1] * 8
    other.fill(9)
    assert np.asarray(shared[2:4]).tolist() == [9, 9]


@PRODUCERS
@pytest.mark.parametrize("wrap", [lambda array: array, cudrv.asarray])
def test_a_guest_is_held_until_the_work_is_done_and_never_reused(producer, wrap):
    other, y = producer().fill(3), cudrv.zeros(8, np.float32)
    alive, ptr = weakref.ref(other), other.ptr
    add(wrap(other), y, DELAY)
    del other
    assert alive() is not None or producer is not WithInterface
    cudrv.synchronize()
    cudrv.reclaim()
    assert alive() is None
    assert np.asarray(y).tolist() == [3] * 8
    assert cudrv.empty(8, np.float32).ptr != ptr


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"strides": (8,)}, ValueError, "not C-contiguous.*ascontiguousarray"),
        ({"typestr": "<f8"}, TypeError, "float32.*float64"),
        ({"typestr": ">f4"}, TypeError, "byte-swapped"),
        ({"mask": object()}, TypeError, "mask"),
        ({"data": (address_of(ONES), False)}, ValueError, "not in any device's memory"),
    ],
)
def test_unsuitable_arrays_are_refused(changes, kind, message):
    y = WithInterface()
    y.changes = changes
    with pytest.raises(kind, match=f"Parameter 1 .*{message}"):
        add(ONES, y)
    assert cudrv.stats().uploads == 0


def test_read_only_misaligned_and_distant_arrays_are_refused():
    frozen, distant, odd = WithDLPack().fill(1), WithDLPack(), WithInterface()
    frozen.writeable, distant.ordinal = False, 3
    odd.ptr += 2
    for array_, message in [(frozen, "read-only"), (cudrv.asarray(frozen), "read-only"), (distant, "on device 3")]:
        with pytest.raises(ValueError, match=message):
            add(ONES, array_)
    for array_ in (odd, cudrv.asarray(odd)):
        with pytest.raises(ValueError, match="multiple of 4"):
            add(ONES, array_)
    y = ONES.copy()
    add(frozen, y)
    assert y.tolist() == [2] * 8


def test_another_librarys_stream():
    other, y = Other(), cudrv.zeros(8, np.float32)
    for stream in (other, None, other):
        add(ONES, y, DELAY, stream)
    assert np.asarray(y).tolist() == [3] * 8
    with pytest.raises(TypeError, match="stream must be"):
        add(ONES, y, stream="fast")
    other.__cuda_stream__ = lambda: 5
    with pytest.raises(TypeError, match=r"gave 5, not \(version, handle\)"):
        add(ONES, y, stream=other)


def test_buffers_are_host_arrays():
    buffer = array.array("f", [1, 2, 3])
    add(memoryview(array.array("f", [10, 10, 10])).toreadonly(), buffer)
    assert buffer.tolist() == [11, 12, 13]
    in_ctypes = (ctypes.c_float * 3)(1, 1, 1)
    add(buffer, in_ctypes)
    assert list(in_ctypes) == [12, 13, 14]


def test_something_that_numpy_can_only_copy_is_never_written():
    class Copying:
        def __len__(self):
            return 8

        def __array__(self, dtype=None, copy=None):
            return ONES.copy()

    y = ONES.copy()
    add(Copying(), y)
    assert y.tolist() == [2] * 8
    with pytest.raises(ValueError, match="results would not reach it"):
        add(ONES, Copying())


def test_pandas_columns():
    pandas = pytest.importorskip("pandas")
    y = ONES.copy()
    add(pandas.DataFrame({"x": ONES * 2})["x"], y)
    assert y.tolist() == [3] * 8


@pytest.mark.parametrize("cut", [slice(4, 12), slice(None, None, 2)], ids=["dense", "strided"])
def test_a_tensor_whose_storage_has_shrunk_is_refused(cut):
    tensor = pytest.importorskip("torch").ones(16)[cut]
    tensor.untyped_storage().resize_(44)
    with pytest.raises(ValueError, match="no memory"):
        add(tensor, np.zeros(8, np.float32))


def test_cpu_tensors():
    torch = pytest.importorskip("torch")
    pytest.importorskip("ml_dtypes")
    y, small = torch.ones(8), torch.ones(8, dtype=torch.bfloat16)
    with cudrv.run(y):
        add(torch.ones(8, requires_grad=True), y)
        add(ONES, y)
    apply("twice_bfloat", small)
    assert (y.tolist(), small.tolist()) == ([3] * 8, [2] * 8)


def test_bfloat16_never_passes_for_integers_unannounced(python):
    pytest.importorskip("torch")
    result = python(
        """
        import sys; sys.modules["ml_dtypes"] = None
        import numpy as np, pytest, torch, cudrv
        ones, d = torch.ones(4, dtype=torch.bfloat16), cudrv.zeros(4, np.float32)
        with pytest.raises(TypeError, match="install ml_dtypes"):
            d[...] = ones
        with pytest.warns(RuntimeWarning, match="install ml_dtypes"):
            bits = cudrv.asarray(ones)
        bits[:2] = 2 * ones[:2]
        print(*np.asarray(d), *np.asarray(bits))
        """
    )
    assert result.stdout == "0.0 0.0 0.0 0.0 16384 16384 16256 16256\n", result.stderr


# Arrays out


def consume(d):
    capsule = d.__dlpack__(max_version=(1, 0))
    tensor, _ = dlpack.open_capsule(capsule)
    other = Other(tensor.data, tensor.shape[0])
    other.capsule = capsule
    return other


def test_the_capsule_describes_the_view():
    d = cudrv.zeros((4, 3, 2), np.int16)
    for max_version in (None, (1, 0)):
        capsule = d[1:3].__dlpack__(max_version=max_version)
        tensor, writeable = dlpack.open_capsule(capsule)
        assert (tensor.data, tensor.device_type, tensor.device_id, writeable) == (d.ptr + 12, dlpack.CUDA, 0, True)
        assert (tensor.shape[:3], tensor.strides[:3], tensor.dtype()) == ([2, 3, 2], [6, 2, 1], np.int16)
    capsule = cudrv.empty(0, np.float32).__dlpack__()
    assert dlpack.open_capsule(capsule)[0].data is None
    assert np.from_dlpack(d, device="cpu").shape == (4, 3, 2)
    with pytest.raises(BufferError, match="cannot describe"):
        cudrv.empty(3, "i4,f4").__dlpack__()


@pytest.mark.parametrize("make", [lambda: cudrv.zeros(8, np.float32), lambda: cudrv.use(np.zeros(8, np.float32))])
@pytest.mark.parametrize("share", [consume, lambda d: Other(d.__cuda_array_interface__["data"][0])])
def test_each_side_sees_the_others_writes(make, share):
    d, x = make(), cudrv.asarray(ONES)
    add(x, d, DELAY)
    other = share(d)
    assert other.read() == [1] * 8
    for value in (10, 20, 30):
        other.fill(value)
        assert np.asarray(d).tolist() == [value] * 8
        other.fill(value + 1)
        add(x, d, DELAY)
        assert other.read() == [value + 2] * 8


def test_an_export_is_neither_spilled_nor_reused_nor_freed():
    cudrv.configure(memory_limit=2 * 4096)
    d = cudrv.zeros(1024, np.float32)
    other = consume(d).fill(7)
    with pytest.raises(cudrv.Error, match="export holds it"):
        cudrv.free(d)
    del d
    rest = [cudrv.zeros(1024, np.float32) for _ in range(3)]
    assert other.read() == [7] * 1024
    with pytest.raises(cudrv.OutOfMemoryError, match="4 KiB pinned"):
        cudrv.empty(2048, np.float32)
    del other.capsule, rest
    assert np.asarray(cudrv.zeros(2048, np.float32)).sum() == 0


def test_reuse_waits_for_the_consumers_queued_work():
    other = consume(cudrv.zeros(8, np.float32)).fill(7)
    del other.capsule
    fresh = cudrv.zeros(8, np.float32)
    cudrv.synchronize()
    other.read()
    assert (fresh.ptr, np.asarray(fresh).tolist()) == (other.ptr, [0] * 8)


def test_an_export_is_a_hold_on_the_host_array():
    a = np.zeros(8, np.float32)
    other = consume(cudrv.use(a)).fill(4)
    with pytest.raises(cudrv.Error, match="export"):
        cudrv.free(a)
    with pytest.raises(ValueError, match="pinned"):
        add(ONES[:4], a[::2])
    del other
    gc.collect()
    cudrv.free(a)
    assert (a.tolist(), a.flags.writeable) == ([4] * 8, True)


def test_a_read_only_array_is_exported_read_only():
    a = ONES.copy()
    a.flags.writeable = False
    d = cudrv.use(a)
    capsule = d.__dlpack__(max_version=(1, 0))
    assert dlpack.open_capsule(capsule)[1] is False
    assert d.__cuda_array_interface__["data"][1] is True


def test_rounding_is_given_back_before_a_block_is_pinned_under_a_limit():
    cudrv.configure(memory_limit=100 * 4096)
    d = cudrv.asarray(np.arange(41 * 1024, dtype=np.float32))
    other = consume(d)
    assert cudrv.empty(59 * 1024, np.float32).nbytes == 59 * 4096
    assert other.read() == list(range(41 * 1024))


@pytest.mark.parametrize(("wrap", "most"), [(lambda array: array, 2), (cudrv.asarray, 3)])
def test_dropped_guests_do_not_pile_up_behind_the_device(monkeypatch, wrap, most):
    monkeypatch.setattr(deferred, "_BORROWED_BYTES", 0)
    y, alive = cudrv.zeros(8, np.float32), weakref.WeakSet()
    for _ in range(20):
        other = WithInterface().fill(1)
        alive.add(other)
        add(wrap(other), y, SLOW)
        assert len(alive) <= most
    assert np.asarray(y).tolist() == [20] * 8


@pytest.mark.parametrize("need", ["room", "a lower limit", "free", "close"])
def test_an_export_that_only_our_queued_work_holds_is_not_in_the_way(state, need):
    cudrv.configure(memory_limit=4 * 4096)
    d, plain = cudrv.zeros(3 * 1024, np.float32), np.zeros(3 * 1024, np.float32)
    theirs = WithInterface()
    theirs.capsule = d.__dlpack__()
    theirs.ptr = dlpack.open_capsule(theirs.capsule)[0].data
    add(theirs, theirs, SLOW)
    alive = weakref.ref(theirs)
    del theirs
    {
        "room": lambda: add(plain, plain),
        "a lower limit": lambda: cudrv.configure(memory_limit=4096),
        "free": lambda: cudrv.free(d),
        "close": state.close,
    }[need]()
    assert alive() is None


def test_empty_guests_leave_no_entry(state):
    for _ in range(3):
        empty = WithInterface(count=0)
        empty.ptr = 0
        assert np.asarray(cudrv.asarray(empty)).shape == (0,)
    cudrv.reclaim()
    assert not state._runtime.memory.table.entries


@pytest.mark.parametrize("order", ["after its own work", "after ours"])
def test_a_new_stream_may_have_the_handle_of_one_that_is_still_busy(monkeypatch, order):
    x, y, z = cudrv.asarray(ONES), cudrv.zeros(8, np.float32), cudrv.zeros(8, np.float32)
    first = WithInterface().fill(0)
    if order == "after ours":
        add(x, y, SLOW)
    add(y if order == "after ours" else x, z if order == "after ours" else y, SLOW, stream=first)
    first.driver.destroy_stream(first.stream)
    monkeypatch.setattr(machine, "handles", itertools.chain([first.stream], machine.handles))  # as libcuda may
    second = WithInterface().fill(0)
    add(y, second)
    assert second.read() == [1] * 8


@pytest.mark.sim
def test_the_timer_starts_before_work_on_another_librarys_stream(simulator):
    x = cudrv.zeros(8, np.float32)
    add(x, x)
    with cudrv.timer():
        assert simulator.pending() == 0


def test_another_librarys_own_error_names_the_parameter():
    class Sharded(WithDLPack):
        def __dlpack__(self, **_options):
            raise BufferError("sharded")

    with pytest.raises(BufferError, match="sharded") as raised:
        add(ONES, Sharded())
    assert raised.value.__notes__[0].startswith("Parameter 1 (float* y)")


@pytest.mark.sim
def test_a_foreign_stream_may_be_destroyed_after_a_failed_launch(simulator):
    other, y = Other(), cudrv.zeros(8, np.float32)
    add(y, y)
    simulator.fail("cuLaunchKernelEx", Status.LAUNCH_OUT_OF_RESOURCES)
    with pytest.raises(cudrv.CudaError):
        add(y, y, stream=other)
    other.driver.destroy_stream(other.stream)
    add(ONES, y)
    assert np.asarray(y).tolist() == [1] * 8


def test_a_producer_that_is_capturing_is_refused():
    y = WithInterface().fill(1)
    add(ONES, y)
    cudrv.synchronize()
    with cudrv.Stream() as stream:
        with y.capturing(), pytest.raises(cudrv.Error, match="another library's graph capture"):
            add(ONES, y, stream=stream)
        add(ONES, y, stream=stream)
    assert y.read() == [3] * 8


def test_each_thread_has_its_own_per_thread_stream(state):
    class PerThread:
        def __cuda_stream__(self):
            return 0, 2

    def launch(source, target, delay):
        with state:
            add(source, target, delay, PerThread())

    x, y, z = cudrv.asarray(ONES), cudrv.zeros(8, np.float32), cudrv.zeros(8, np.float32)
    for args in [(x, y, 50 * DELAY), (y, z, 0)]:
        thread = threading.Thread(target=launch, args=args)
        thread.start()
        thread.join()
    assert np.asarray(z).tolist() == [1] * 8


def test_assignment_from_an_overlapping_foreign_alias():
    d = cudrv.asarray(np.arange(8, dtype=np.float32))
    d[1:] = WithInterface(d.__cuda_array_interface__["data"][0], count=7)
    assert np.asarray(d).tolist() == [0, 0, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("edited", ["ours", "theirs"])
def test_modify_follows_work_that_is_done_through_an_alias(edited):
    ours = cudrv.zeros(8, np.float32)
    foreign = WithInterface(ours.__cuda_array_interface__["data"][0], count=8)
    theirs = cudrv.asarray(foreign)
    target, alias = (ours, theirs) if edited == "ours" else (theirs, ours)
    with cudrv.modify(target) as view:
        view[:] = 10
        add(ONES, alias)
        add(ONES, foreign)
        assert view.tolist() == [12] * 8
        view[0] = 20
        assert alias[0].item() == 20
        alias[1:3] = [30, 40]
    assert np.asarray(target)[:4].tolist() == [20, 30, 40, 12]


@pytest.mark.parametrize("part", [slice(0, 4), slice(None, None, 2), slice(None, None, -1)])
def test_a_kernel_writes_the_modify_view_of_an_exported_array(part):
    d = cudrv.zeros(8, np.float32)
    _export = d.__dlpack__()
    expected = np.zeros(8)
    expected[part] = 1
    with cudrv.modify(d) as view:
        add(ONES[part].copy(), view[part])
    assert np.asarray(d).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "work", ["on a private array", "on another library's", "on the rest", "reading it", "assigning", "another edit"]
)
@pytest.mark.parametrize("exported", [False, True])
def test_work_that_does_not_write_an_open_edit_never_overwrites_it(state, monkeypatch, exported, work):
    """The editor writes just before each download, as another thread might."""
    d, private, theirs = cudrv.zeros(16, np.float32), cudrv.zeros(8, np.float32), WithInterface(count=8)
    _export = d.__dlpack__() if exported else None
    transfer, writes = state._runtime.memory.copies.transfer, []
    download = transfer.download

    def write_then_download(*args):
        view[len(writes)] = 1
        writes.append(1)
        download(*args)

    def edit_all():
        with cudrv.modify(d):
            pass

    with cudrv.modify(d[:8]) as view, monkeypatch.context() as patch:
        add(ONES, d[8:])
        patch.setattr(transfer, "download", write_then_download)
        {
            "on a private array": lambda: add(ONES, private),
            "on another library's": lambda: add(ONES, theirs),
            "on the rest": lambda: add(ONES, d[8:]),
            "reading it": lambda: add(d[:8], private),
            "assigning": lambda: d.__setitem__(slice(8, None), ONES),
            "another edit": edit_all,
        }[work]()
    assert np.asarray(d).tolist() == [*writes, *[0] * (8 - len(writes)), *[1 + (work == "on the rest")] * 8]


def test_an_array_can_be_freed_once_our_own_import_of_it_is_gone():
    class Lent:
        def __init__(self, d):
            self.__dlpack__, self.__dlpack_device__ = d.__dlpack__, d.__dlpack_device__

    d = cudrv.zeros(8, np.float32)
    imported = cudrv.asarray(Lent(d))
    add(ONES, imported)
    cudrv.synchronize()
    del imported
    cudrv.free(d)
    assert cudrv.stats().live_bytes == 0


def test_a_state_does_not_close_under_an_export(state):
    other = consume(cudrv.zeros(8, np.float32)).fill(2)
    with pytest.raises(cudrv.Error, match="cannot close while an export"):
        state.close()
    assert other.read() == [2] * 8


def test_one_reclaim_frees_an_array_that_only_a_dead_export_kept():
    cycle = [consume(cudrv.use(ONES.copy()))]
    cycle.append(cycle)
    del cycle
    cudrv.reclaim()
    assert (cudrv.stats().live_bytes, cudrv.stats().nursery_bytes) == (0, 0)


@pytest.mark.parametrize("how", [{"copy": True}, {"dl_device": (1, 0)}, {}], ids=str)
def test_a_capsule_says_whether_it_is_over_a_copy(how):
    capsule = cudrv.zeros(4).__dlpack__(max_version=(1, 0), **how)
    assert dlpack._Versioned.from_address(dlpack._pointer(capsule, b"dltensor_versioned")).flags == 2 * bool(how)


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_wait_for_the_stream_of_an_export_finds_our_work_finished(state, protocol):
    d, consumer = cudrv.zeros(8, np.float32), Other()
    add(cudrv.asarray(ONES), d, 20_000_000, cudrv.Stream())
    if protocol == "dlpack":
        _capsule, stream = d.__dlpack__(stream=consumer.stream), consumer.stream
    else:
        stream = d.__cuda_array_interface__["stream"]
    consumer.driver.synchronize_stream(stream)
    assert not state._runtime.memory.streams.unfinished()


def test_a_producer_may_refuse_a_named_stream():
    class LikeTensorFlow(WithDLPack):
        def __dlpack__(self, *, stream=None, max_version=None):
            if stream is not None:
                raise RuntimeError("no export with a stream")
            return super().__dlpack__(stream=1)

    y = cudrv.zeros(8, np.float32)
    add(LikeTensorFlow().fill(3), y)
    assert np.asarray(y).tolist() == [3] * 8


@pytest.mark.parametrize("kind", [WithInterface, WithDLPack])
def test_an_array_of_another_context_is_refused(state, monkeypatch, kind):
    driver, attribute = state._runtime.driver, Driver._pointer_attribute
    monkeypatch.setattr(driver, "_pointer_attribute", lambda ptr, which: attribute(driver, ptr, which) + (which == 1))
    with pytest.raises(ValueError, match=r"Parameter 0.*another CUDA context"):
        add(kind(), cudrv.zeros(8, np.float32))


def test_pytorchs_generic_stream_is_taken():
    other = WithInterface().fill(2)
    facts = {"__module__": "torch", "native_handle": other.stream, "device": types.SimpleNamespace(type="cuda")}
    add(ONES, other, stream=type("Stream", (), facts)())
    assert other.read() == [3] * 8
