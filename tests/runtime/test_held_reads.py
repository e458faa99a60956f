"""A host read of a held array gives what the calls so far have left."""

import copy
import functools
import gc
import hashlib
import importlib
import io
import itertools
import operator
import os
import pickle
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import counting, inc, ramp

import cudrv
from cudrv._held import guards, retyping

pytestmark = pytest.mark.usefixtures("state")

N = 16
DTYPE = ramp().dtype


def saved(a):
    np.save(file := io.BytesIO(), a)
    return file.getvalue()


def assigned(a):
    (frames := np.zeros((2, *a.shape), a.dtype))[0] = a
    return frames


def added_to(a):
    total = np.ones(a.shape, a.dtype)
    total += a
    return total


def using(module, read):
    return lambda a: read(pytest.importorskip(module), a)


def figure(module):
    return module.Figure().subplots()


READS = {
    "element": lambda a: a[3],
    "last element": lambda a: a[-1],
    "item": lambda a: (a.item(3), a.item(-2), a.reshape(4, 4).item(1, 2), a.reshape(4, 4).item(7), a[2:3].item()),
    "flat": lambda a: (a.flat[3], *a.flat),
    "mask": lambda a: a[a > 4],
    "fancy": lambda a: a[[1, 2]],
    "as an index": lambda a: np.arange(99)[a.astype(int)],
    "loop": list,
    "rows": lambda a: [row.sum() for row in a.reshape(4, 4)],
    "reversed": lambda a: list(reversed(a)),
    "contains": lambda a: N in a,
    "0-d": lambda a: (float(a[3, ...]), int(a[3, ...]), bool(a[0, ...]), f"{a[3, ...]:.1f}", a[3, ...][()]),
    "operators": lambda a: [a + 1, 1 - a, a * a, a / 2, a // 2, a % 3, a**2, 2**a, -a, abs(a), a == 2, a < 4, a != 1],
    "matmul": lambda a: a @ a,
    "divmod": lambda a: divmod(a, 3),
    "reflected": lambda a: operator.sub(np.ones(N), a),
    "in place on another": added_to,
    "methods": lambda a: (a.sum(), a.max(), a.mean(), a.argmin(), a.std(), a.all(), a.dot(a)),
    "copy": lambda a: [a.copy(), copy.copy(a), copy.deepcopy(a), a.flatten(), np.copy(a)],
    "astype": lambda a: [a.astype(float), a.astype(a.dtype), a.astype(a.dtype, copy=False)],
    "tolist": lambda a: a.tolist(),
    "tobytes": lambda a: a.tobytes(),
    "reshape that copies": lambda a: a.reshape(4, 4).T.reshape(-1),
    "other dtype": lambda a: a.view(np.uint8)[4:8].tolist(),
    "transposed": lambda a: a.reshape(4, 4).T[1, 2],
    "functions": lambda a: (np.max(a), np.linalg.norm(a), np.median(a), np.einsum("i->", a), np.count_nonzero(a)),
    "ufuncs": lambda a: [np.sqrt(a), np.add.accumulate(a), np.add(1, 2, where=a > 1, out=np.zeros(N))],
    "keyword": lambda a: np.average(np.arange(N), weights=a),
    "concatenate": lambda a: np.concatenate([a, a]),
    "in a deque": lambda a: np.concatenate(importlib.import_module("collections").deque([a, a])),
    "split": lambda a: np.split(a, 2)[1],
    "full_like": lambda a: np.full_like(np.zeros(N), a),
    "array": lambda a: [np.array(a), np.asarray(a), np.asanyarray(a), np.ascontiguousarray(a, float), np.require(a)],
    "nested": lambda a: np.array([a, a]),
    "stride tricks": lambda a: np.lib.stride_tricks.sliding_window_view(a, 3),
    "assignment": assigned,
    "printing": lambda a: (str(a), repr(a), f"{a}"),
    "save": saved,
    "pickle": lambda a: [pickle.loads(pickle.dumps(a, protocol)) for protocol in (2, 4, 5)],
    "dlpack": np.from_dlpack,
    "data": lambda a: hashlib.sha256(a.data).digest(),
    "masked": lambda a: (np.ma.masked_less(a, 3).mean(), np.ma.array(a, mask=a > 9).sum()),
    "random": lambda a: np.random.default_rng(0).normal(a),
    "pandas": using("pandas", lambda m, a: (m.Series(a).sum(), m.DataFrame({"a": a}).a.max())),
    "pandas frame": using("pandas", lambda m, a: m.DataFrame(a.reshape(4, 4)).to_numpy()),
    "ndimage": using("scipy.ndimage", lambda m, a: m.uniform_filter(a, 3)),
    "fft": using("scipy.fft", lambda m, a: m.fft(a)),
    "blas": using("scipy.linalg.blas", lambda m, a: m.dnrm2(a)),
    "solve": using("scipy.linalg", lambda m, a: m.solve(np.eye(N), a)),
    "sparse": using("scipy.sparse", lambda m, a: m.eye(N) @ a),
    "stats": using("scipy.stats", lambda m, a: m.zscore(a)),
    "imshow": using("matplotlib.figure", lambda m, a: np.asarray(figure(m).imshow(a.reshape(4, 4)).get_array())),
    "plot": using("matplotlib.figure", lambda m, a: figure(m).plot(a)[0].get_xydata()),
    "torch": using("torch", lambda m, a: m.from_dlpack(a).tolist()),
}


class Tagged(np.ndarray):
    def __array_finalize__(self, parent):
        self.tag = getattr(parent, "tag", "none")


class Slotted(np.ndarray):
    """Its layout has no out-of-date counterpart."""

    __slots__ = ()


@pytest.fixture(params=["ndarray", "view", "memmap", "subclass", "slotted"])
def a(request, tmp_path):
    if request.param == "memmap":
        (mapped := np.memmap(tmp_path / "a", DTYPE, "w+", shape=N))[:] = ramp(N)
        return mapped
    made = {"ndarray": ramp(N), "view": ramp(2 * N)[:N]}
    return (made | {"subclass": ramp(N).view(Tagged).copy(), "slotted": ramp(N).view(Slotted)})[request.param]


@pytest.mark.parametrize("a", ["ndarray", "memmap"], indirect=True)
@pytest.mark.parametrize("name", READS)
def test_every_everyday_read_is_right(a, name):
    read = READS[name]
    with cudrv.run(a):
        inc(a)
        out_of_date = copy.deepcopy(read(a))
        current = copy.deepcopy(read(a))
    for found in (out_of_date, current):
        np.testing.assert_equal(found, read(a))
        assert type(found) is type(read(a))
    assert_array_equal(a, ramp(N) + 1)


@pytest.mark.parametrize("read", [io.BytesIO().write, memoryview, operator.attrgetter("__array_interface__")])
def test_code_that_insists_on_the_raw_buffer_is_led_to_peek(read):
    with cudrv.run(a := ramp()):
        inc(a)
        with pytest.raises((TypeError, AttributeError), match="peek"):
            read(a)
        assert bytes(memoryview(cudrv.peek(a))) == (ramp() + 1).tobytes()


VIEWS = {
    "slice": lambda a: a[2:10],
    "reshape": lambda a: a.reshape(4, 4).T,
    "function": lambda a: np.flip(np.reshape(a, (4, 4))),
    "bytes": lambda a: a.view(np.uint8),
    "field": lambda a: a.view([("x", a.dtype), ("y", a.dtype)])["y"],
    "record array": lambda a: a.view([("x", a.dtype), ("y", a.dtype)]).view(np.recarray).x,
    "row": lambda a: list(a.reshape(4, 4))[2],
    "asarray": np.asarray,
    "slice of asarray": lambda a: np.asarray(a[2:])[3:],
    "subok": lambda a: np.array(a, copy=None, subok=True, ndmin=2),
    "flat": lambda a: a.flat,
    "data": lambda a: np.asarray(a.data),
    "dlpack": np.from_dlpack,
    "masked": np.ma.array,
    "strided": lambda a: np.lib.stride_tricks.as_strided(a, (8,), (8,)),
    "broadcast": lambda a: np.broadcast_to(a, (2, N)),
}


@pytest.mark.parametrize(("a", "out_of_date"), [("ndarray", False), ("view", True), ("subclass", True)], indirect=["a"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_made_during_the_hold_follows_later_calls(a, name, out_of_date):
    with cudrv.run(a):
        for _ in range(3):
            inc(a)
        out_of_date or cudrv.peek(a)
        view = VIEWS[name](a)
        for total in range(4, 8):
            inc(a)
            assert_array_equal(np.array(view[:]), np.array(VIEWS[name](ramp(N) + total)))


def test_the_owner_and_views_that_cudrv_has_seen_are_guarded():
    owner = ramp(2 * N)
    named, passed, peeked = owner[:N], owner[2:6], owner[6:8]
    with cudrv.run(named):
        inc(passed)
        cudrv.peek(peeked)
        inc(named)
        assert (passed[0], peeked[0], owner[0], owner[N]) == (4, 7, 1, N)


def test_a_tensor_over_held_memory_gets_the_results_of_its_own_call():
    tensor = pytest.importorskip("torch").from_numpy(a := ramp())
    with cudrv.run(a):
        inc(a)
        inc(tensor, a.size)
        assert tensor.tolist() == (ramp() + 2).tolist()


def test_holding_a_tensor_by_its_numpy_view_writes_through():
    tensor = pytest.importorskip("torch").tensor(ramp())
    with cudrv.run(a := tensor.numpy()):
        inc(a)
        assert tensor.tolist() == (ramp() + 1).tolist()


def test_a_helper_that_converts_its_argument_works_every_time(a):
    def helper(x):
        x = np.ascontiguousarray(x, DTYPE)
        inc(x)
        return x.sum()

    with cudrv.run(a):
        for turn in range(1, 20, 2):
            assert helper(a) == (ramp(N) + turn).sum()
            inc(a)
    assert_array_equal(a, ramp(N) + 20)


def test_results_are_written_through_only_while_an_ordinary_view_lives():
    with cudrv.run(a := ramp()):
        view = np.asarray(a)
        inc(a)
        del view
        with counting() as change:
            for _ in range(5):
                inc(a)
        assert change.downloads == 0


def test_describing_and_viewing_move_nothing():
    with cudrv.run(a := ramp(N)):
        inc(a)
        with counting() as change:
            facts = a.shape, a.dtype, len(a), a.size, a.ndim, a.flags.owndata, a.base, np.shape(a)
            rows, like = list(a.reshape(4, 4).T[1:]), np.zeros_like(a)
            assert not hasattr(a, "__cuda_array_interface__")
            inc(a[4:8])
        assert change.downloads == 0
        assert facts == ((N,), DTYPE, N, N, 1, True, None, (N,))
        assert type(like) is np.ndarray and like.flags.writeable and rows[0][1] == 7


def test_an_element_or_a_row_moves_about_that_much():
    with cudrv.run(a := ramp(1 << 20).reshape(1024, 1024)):
        for turn in (1, 2):
            inc(a[5])
            with counting() as change:
                assert (a[5, 1], a.item(5, 2), a[5].min()) == (5121 + turn, 5122 + turn, 5120 + turn)
            assert change.bytes_downloaded == 8 + 4096


def test_a_row_that_was_fetched_alone_follows_later_calls():
    with cudrv.run(a := ramp(1 << 20).reshape(1024, 1024)):
        row = a[0]
        for turn in range(1, 8):
            inc(row)
            assert row.min() == turn


def test_reading_every_element_does_not_fetch_each():
    with cudrv.run(a := ramp(1 << 15)):
        inc(a)
        with counting() as change:
            assert [*a] == [*(ramp(1 << 15) + 1)]
        assert change.downloads < 10


def test_types_flags_and_bases_come_back(a):
    before = type(a), a.flags.owndata, a.base
    with cudrv.run(a):
        inc(a)
        view, broadcast = a[1:], np.broadcast_to(a, (2, N), subok=True)
        assert isinstance(a, np.ndarray) and isinstance(view, before[0]) and not view.flags.writeable
        inc(a)
    assert (type(a), a.flags.owndata) == before[:2] and a.base is before[2] and type(view) is type(a)
    assert a.flags.writeable and not broadcast.flags.writeable
    assert view.flags.writeable or type(a) is Slotted


def test_an_ordinary_view_keeps_the_memory_after_the_hold_and_the_array():
    with cudrv.run(a := ramp(1 << 16)):
        inc(a)
        view = np.asarray(a)
    cudrv.use(b := ramp(1 << 16))
    other = np.asarray(b)
    inc(b)
    del a, b
    _reusing = [np.zeros(1 << 16, DTYPE) for _ in range(4)]
    inc(other.copy())
    assert_array_equal(view, ramp(1 << 16) + 1)
    assert_array_equal(other, view)


def test_a_subclass_keeps_its_attributes():
    a = ramp().view(Tagged)
    a.tag = "before"
    with cudrv.run(a):
        inc(a)
        assert (a.tag, a[1:].tag, (a + 1).tag) == ("before",) * 3
        inc(a)
        a.tag = "during"
    assert a.tag == "during"


def test_a_subclass_keeps_its_type_base_and_flags_while_it_is_held(a):
    def facts():
        return a.flags.owndata, id(a.base), np.asanyarray(a).__class__, type(np.asarray(a))

    before = facts()
    with cudrv.run(a):
        inc(a)
        assert facts() == before


def test_attributes_keep_their_names_whatever_order_they_were_set_in():
    class Ordered(Tagged):
        def __array_finalize__(self, parent):
            self.first, self.second = 1, 2

    attributes = vars(a := ramp().view(Ordered))
    with cudrv.run(a):
        derived = np.array(a, subok=True)
        inc(a)
        a.third = 3
        assert (a.second, a.first, derived.second, derived.first) == (2, 1, 2, 1)
    assert vars(a) is attributes and attributes == {"first": 1, "second": 2, "third": 3}


def test_a_property_is_never_computed_from_old_values():
    class Summed(np.ndarray):
        total = functools.cached_property(lambda self: int(self.sum()))

    with cudrv.run(a := ramp(N).view(Summed)):
        inc(a)
        assert a.total == (ramp(N) + 1).sum()


def test_a_subclass_may_finalize_an_array_again():
    (other := ramp().view(Tagged)).tag = "other"
    with cudrv.run(a := ramp().view(Tagged).copy()):
        inc(a)
        a.__array_finalize__(other)
        assert (a.tag, a[1]) == ("other", 2)
    assert a.flags.owndata


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_subclass_keeps_its_own_reflected_operators():
    with cudrv.run(a := np.matrix(ramp(4).reshape(2, 2))):
        inc(a)
        assert (np.ones((2, 2)) * a).tolist() == [[4, 6], [4, 6]]


def test_a_view_that_cannot_be_retyped_begins_current():
    with cudrv.run(a := ramp()):
        inc(a)
        view = a.view(Slotted)
        assert view[1] == 2
        inc(a)
        assert view[1] == 3


def test_the_type_of_an_out_of_date_array_makes_ordinary_arrays():
    with cudrv.run(a := ramp()):
        inc(a)
        made = type(a)((2, 3), DTYPE)
        with pytest.raises(TypeError, match="shape"):
            type(a)()
    assert type(made) is np.ndarray and made.shape == (2, 3)


def test_a_callback_gets_the_users_own_list():
    with cudrv.run(a := ramp(4).reshape(2, 2)):
        inc(a)
        np.apply_along_axis(lambda row, sums: sums.append(row.sum()) or 0, 1, a, sums := [])
    assert sums == [3, 7]


def test_an_empty_copy_is_not_frozen():
    with cudrv.run(a := ramp(4).reshape(2, 2)):
        assert a[:, []].flags.writeable and not a[:, :0].flags.writeable


def test_a_debugger_never_sees_an_array_half_retyped():
    a, states = ramp(), set()

    def trace(frame, _event, _argument):
        if frame.f_code is not retyping.hand_over.__code__:
            return None
        base, flags = (retyping.WORDS[retyping.word_of(a) + word] for word in (retyping._BASE, retyping._FLAGS))
        states.add((type(a) is np.ndarray, not base, bool(flags & retyping._OWNDATA)))
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        with cudrv.run(a):
            pass
    finally:
        sys.settrace(earlier)
    assert states == {(True,) * 3, (False,) * 3}


def test_an_interrupt_at_any_line_of_joining_leaves_the_array_as_it_was():
    def trace(frame, event, _argument):
        if frame.f_code is not guards._add.__code__:
            return None
        if event == "line" and next(lines) == last:
            raise KeyboardInterrupt
        return trace

    a, earlier = ramp(), sys.gettrace()
    for last in itertools.count():
        lines = itertools.count()
        try:
            sys.settrace(trace)
            with cudrv.run(a):
                break
        except KeyboardInterrupt:
            assert (type(a), a.base, a.flags.owndata, a.flags.writeable) == (np.ndarray, None, True, True), last
        finally:
            sys.settrace(earlier)
    assert last > 10


def test_a_shape_can_be_assigned_and_the_memory_cannot_be_replaced():
    with cudrv.run(a := ramp(N)):
        inc(a)
        with pytest.raises(ValueError, match="End the hold"):
            a.resize(99, refcheck=False)
        with pytest.warns() if np.lib.NumpyVersion(np.__version__) >= "2.5.0" else counting():
            a.shape = (4, 4)
        inc(a)
        assert a[1, 1] == 7
    assert a.shape == (4, 4)


def test_an_exported_array_is_fetched_at_every_read():
    with cudrv.run(a := ramp()):
        export = cudrv.use(a).__dlpack__()
        with counting() as change:
            a.sum(), a.sum(), memoryview(cudrv.peek(a))
        assert change.downloads == 3
        del export
        cudrv.free(a)


def test_an_array_can_die_while_it_is_out_of_date(tmp_path):
    for a in (ramp(), np.memmap(tmp_path / "a", DTYPE, "w+", shape=N), ramp().view(Tagged).copy()):
        cudrv.use(a)
        inc(a)
        reference = weakref.ref(a)
    del a
    assert reference() is None and cudrv.stats().live_bytes == 0


def test_readers_in_other_threads_never_see_older_values():
    a, launched, done = np.zeros(64, DTYPE), [0], threading.Event()

    def read(how):
        while not done.is_set():
            least = launched[0]
            assert how(a) >= least

    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, how) for how in (lambda a: a[3], np.min, lambda a: a[8:16].max())]
        try:
            sys.setswitchinterval(1e-5)
            for _ in range(30):
                with cudrv.run(a):
                    for _ in range(5):
                        inc(a)
                        launched[0] += 1
        finally:
            done.set()
            sys.setswitchinterval(interval)
        for reader in readers:
            reader.result()
    assert type(a) is np.ndarray and a.flags.writeable


def test_rows_made_during_other_threads_holds_can_be_written():
    a = np.zeros((400, 32), DTYPE)

    def work(index):
        with cudrv.run(row := a[index]):
            inc(row)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(len(a))))
    assert (a == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_current_values():
    with cudrv.run(a := ramp()):
        inc(a)
        if (child := os.fork()) == 0:
            os._exit(int(a[1]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_holds_leak_nothing_with_the_collector_at_its_busiest(a):
    def hold():
        with cudrv.run(a):
            inc(a)
            return a[1:][0], np.asarray(a).sum()

    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(1)
        for _ in range(20):
            hold()
    finally:
        gc.set_threshold(*thresholds)
    counts = sys.getrefcount(a), sys.getrefcount(type(a)), len(guards._by_alias)
    tracemalloc.start()
    try:
        for _ in range(100):
            hold()
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/_held/*")])
    finally:
        tracemalloc.stop()
    assert (sys.getrefcount(a), sys.getrefcount(type(a)), len(guards._by_alias)) == counts
    assert len(kept.traces) < 50


def test_results_are_written_through_if_arrays_cannot_be_retyped(monkeypatch):
    assert retyping.POSSIBLE
    monkeypatch.setattr(retyping, "POSSIBLE", False)
    with cudrv.run(a := ramp()):
        for turn in range(1, 5):
            inc(a[:])
            assert type(a) is np.ndarray and a[0] == turn
        with cudrv.modify(a) as view:
            view[0] = 9
        inc(a)
    assert a[0] == 10 and a.flags.writeable
