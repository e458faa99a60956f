"""DeviceArray, whether it has its own storage or stands for a host array."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import CHUNK, addresses, counting, inc, ramp, seen

import cudrv

pytestmark = pytest.mark.usefixtures("state")


def spilled(a):
    d = cudrv.asarray(a)
    cudrv.configure(memory_limit=1)
    cudrv.configure(memory_limit=None)
    return d


@pytest.fixture(params=[cudrv.asarray, spilled, cudrv.use])
def place(request):
    return request.param


def test_it_describes_itself(place):
    d = place(np.zeros((2, 3), np.int16))
    assert isinstance(d, cudrv.DeviceArray)
    assert (d.shape, d.dtype, d.size, d.ndim, d.nbytes, len(d)) == ((2, 3), np.int16, 6, 2, 12, 2)
    assert repr(d) == "DeviceArray(shape=(2, 3), dtype=int16)"
    with pytest.raises(TypeError, match="no length"):
        len(d[0, 0, ...])


@pytest.mark.parametrize("shape", [5, (), (2, 0), [2, 3], np.int64(3), np.array([1, 2])], ids=repr)
def test_zeros_takes_the_shapes_that_numpy_does_and_moves_nothing(shape):
    with counting() as change:
        d = cudrv.zeros(shape, np.int32)
    assert (change.uploads, change.downloads) == (0, 0)
    assert_array_equal(np.asarray(d), np.zeros(shape, np.int32), strict=True)
    assert cudrv.empty(shape, np.int32).shape == d.shape


def test_zeros_clears_a_reused_block():
    cudrv.empty(100, np.uint8).fill(7)
    assert not np.asarray(cudrv.zeros(100, np.uint8)).any()
    assert cudrv.stats().nursery_hits == 1


@pytest.mark.parametrize("make", [cudrv.empty, cudrv.zeros])
@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [(-1, "f4", ValueError), (4.5, "f4", TypeError), (4, object, TypeError), (4, ">f4", TypeError)],
)
def test_a_bad_shape_or_dtype_is_refused(make, shape, dtype, error):
    with pytest.raises(error, match=r"shape|dtype"):
        make(shape, dtype)


@pytest.mark.parametrize(("given", "ints"), [(41.0, (41,)), ((2, 43.0), (2, 43))])
def test_a_whole_float_is_the_same_shape_before_and_after_the_equal_int(given, ints):
    assert [repr(cudrv.empty(shape, np.float32).shape) for shape in (given, ints, given)] == [repr(ints)] * 3


@pytest.mark.parametrize(
    "a",
    [ramp(), ramp().reshape(4, 4).T, ramp()[::-3], ramp().astype(">i8"), [[1, 2]], 2.5, np.int8(3), ramp(0)],
    ids=["plain", "fortran", "strided", "swapped", "list", "float", "scalar", "empty"],
)
def test_asarray_takes_any_host_data(a):
    back = np.asarray(cudrv.asarray(a))
    assert_array_equal(back, a)
    assert (back.shape, back.dtype) == (np.shape(a), np.asarray(a).dtype.newbyteorder("="))


def test_asarray_copies_and_freezes_nothing():
    a = ramp()
    d = cudrv.asarray(a)
    a[:] = 0
    inc(d)
    assert_array_equal(np.asarray(d), ramp() + 1)
    assert not a.any()
    assert cudrv.asarray(d) is d


def test_a_held_array_is_copied_as_the_device_has_it():
    a, d = ramp(), cudrv.empty(16, np.float32)
    with cudrv.run(a):
        inc(a)
        assert_array_equal(np.asarray(cudrv.asarray(a)), ramp() + 1)
        inc(a)
        d[...] = a[::-1]
    assert_array_equal(np.asarray(d), ramp()[::-1] + 2)


def test_np_asarray_is_a_fresh_current_copy(place):
    d = place(ramp())
    first = np.asarray(d)
    first[0] = 99
    inc(d)
    assert_array_equal(np.asarray(d), ramp() + 1)
    assert first[:2].tolist() == [99, 1]
    assert np.asarray(d, np.int64).dtype == np.int64
    with pytest.raises(ValueError, match="copy"):
        d.__array__(copy=False)


@pytest.mark.parametrize(
    "key",
    [1, -1, np.s_[1:], np.s_[1, 1:], np.s_[1, 2, 3, ...], np.s_[None, 0], np.s_[...], np.s_[2:], np.int64(1)],
    ids=str,
)
def test_contiguous_indexing_gives_a_sharing_view(place, key):
    expected = ramp(24).reshape(2, 3, 4)
    d = place(expected.copy())
    view = d[key]
    for _ in range(3):
        inc(view)
    expected[key] += 3
    assert_array_equal(np.asarray(view), expected[key], strict=True)
    assert_array_equal(np.asarray(d), expected)


@pytest.mark.parametrize(
    ("key", "error"),
    [([0], TypeError), (True, TypeError), (4, IndexError)],
    ids=str,
)
def test_other_indexing_is_refused(key, error):
    with pytest.raises(error):
        cudrv.zeros((4, 4))[key]


def test_reshape_and_view_share_memory(place):
    d = place(ramp())
    inc(d.reshape(4, -1)[1])
    d.reshape((2, 8)).view(np.int64)[1, 3] = 0
    assert np.asarray(d).tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 8, 9, 10, 11, 12, 13, 0, 0]
    with pytest.raises(ValueError, match="reshape"):
        d.reshape(5)
    with pytest.raises(TypeError):
        d.view(">f4")


def test_a_view_keeps_the_memory_alive():
    view = cudrv.asarray(ramp())[4:][2:]
    cudrv.zeros(16, np.float32)
    assert_array_equal(np.asarray(view), ramp()[6:])
    assert cudrv.stats().live_bytes == CHUNK
    del view
    assert cudrv.stats().live_bytes == 0


def test_a_copy_is_independent(place):
    d = place(ramp())
    inc(d)
    part = d[4:].copy()
    inc(d)
    inc(part[:1])
    assert np.asarray(part)[:2].tolist() == [6, 6]
    assert d[4].item() == 6


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("?", True), ("i1", -3), ("f2", 1.5), ("f4", -0.0), ("f8", 0.1), ("c16", 1 - 2j), ("u1,u2", (1, 513))],
)
def test_fill_sets_exactly_the_views_elements(place, dtype, value):
    expected = np.zeros(12, dtype)
    d = place(expected.copy())
    d[1:8].fill(value)
    expected[1:8] = value
    assert np.asarray(d).tobytes() == expected.tobytes()


@pytest.mark.parametrize("value", [300, np.int64(300)])
def test_a_value_out_of_range_is_refused(value):
    d = cudrv.zeros(4, np.int8)
    with pytest.raises(OverflowError):
        d.fill(value)
    with pytest.raises(OverflowError):
        d[0] = value


@pytest.mark.parametrize("value", [np.ma.array(4), np.array(4, object)])
def test_fill_takes_values_that_could_not_be_held(value):
    d = cudrv.zeros(2, np.int32)
    d.fill(value)
    assert np.asarray(d).tolist() == [4, 4]


def test_fill_reads_a_held_value_as_the_device_has_it():
    d, value = cudrv.zeros(2, np.float32), np.zeros((), np.float32)
    with cudrv.run(value):
        inc(value)
        d.fill(value)
    assert np.asarray(d).tolist() == [1, 1]


@pytest.mark.parametrize("held", [False, True])
def test_assignment_to_some_fields_keeps_the_others(held):
    a = np.ones(4, [("x", "i4"), ("y", "i4"), ("z", "i4")])
    whole = a if held else cudrv.asarray(a)
    some = cudrv.use(a[["x", "z"]]) if held else whole.view(a[["x", "z"]].dtype)
    some.fill((2, 3))
    some[1] = (4, 5)
    some[2:] = [(6, 7), (8, 9)]
    some[3] = some[0]
    assert np.asarray(cudrv.peek(whole)).tolist() == [(2, 1, 3), (4, 1, 5), (6, 1, 7), (2, 1, 3)]


@pytest.mark.parametrize(
    "value",
    [7, [1, 2, 3], np.arange(6).reshape(3, 2).T, ramp(3).astype(">f4"), np.ones((1, 2, 3))],
    ids=["scalar", "list", "fortran", "swapped", "leading axis"],
)
def test_assignment_converts_and_broadcasts_as_numpy_does(place, value):
    expected = ramp(12).reshape(4, 3)
    d = place(expected.copy())
    d[1:3] = value
    expected[1:3] = value
    assert_array_equal(seen(d), expected.ravel())
    assert_array_equal(np.asarray(d), expected)


def test_assignment_of_the_wrong_shape_changes_nothing():
    d = cudrv.asarray(ramp())
    with pytest.raises(ValueError, match="shape"):
        d[...] = np.zeros(15)
    assert_array_equal(np.asarray(d), ramp())


def test_assignment_between_device_arrays_stays_on_the_device_and_may_overlap():
    for d in (cudrv.asarray(ramp(6)), cudrv.use(ramp(6))):
        with counting() as change:
            d[1:] = d[:-1]
            d[:1] = d[5:]
        assert (change.uploads, change.downloads) == (0, 0)
        assert np.asarray(d).tolist() == [4, 0, 1, 2, 3, 4]


def test_assignment_from_its_own_host_array_reads_before_it_writes():
    a = ramp()
    d = cudrv.use(a)
    inc(d)
    d[...] = a[::-1]
    assert_array_equal(cudrv.peek(a), ramp()[::-1] + 1)


def test_one_element_converts_to_python_values(place):
    d = place(ramp(3))
    assert (d[2].item(), float(d[1]), int(d[2:]), bool(d[0])) == (2.0, 1.0, 2, False)
    assert [element.item() for element in d] == [0, 1, 2]
    with pytest.raises(ValueError, match="one element"):
        d.item()


@pytest.mark.parametrize(
    "operation", [lambda d: d + 1, lambda d: -d, lambda d: d == 0, lambda d: d != 0, lambda d: d[:1] == d[:1]]
)
def test_there_is_no_arithmetic(operation):
    with pytest.raises(TypeError):
        operation(cudrv.zeros(1))


def test_ptr_is_the_address_that_kernels_get(place):
    d = place(ramp())
    assert [d.ptr, d[3:].ptr] == addresses(d, d[3:]) == [d.ptr, d.ptr + 12]


def test_the_holding_functions_take_device_arrays(place):
    d = place(ramp())
    assert cudrv.use(d) is d
    with cudrv.run(d):
        inc(d)
        with cudrv.modify(d[4:8]) as view:
            view[:] = -view
    assert cudrv.peek(d)[3:9].tolist() == [4, -5, -6, -7, -8, 9]
    assert_array_equal(seen(d), cudrv.peek(d))


def test_a_freed_array_gives_its_memory_back_and_raises_on_a_warm_kernel():
    d = cudrv.zeros(16, np.float32)
    view = d[2:]
    for _ in range(3):
        inc(d)
    cudrv.free(d)
    cudrv.free(d)
    assert cudrv.stats().live_bytes == 0
    for action in (inc, np.asarray, lambda d: d.copy(), lambda d: d[0]):
        for each in (d, view):
            with pytest.raises(ValueError, match="freed"):
                action(each)


def test_it_cannot_be_constructed_directly():
    with pytest.raises(TypeError, match=r"cudrv\.empty"):
        cudrv.DeviceArray()


def test_an_element_is_a_value_as_in_numpy(place):
    d, history = place(ramp(6).reshape(2, 3)), []
    for _ in range(2):
        inc(d)
        history += [d[0, 1], *d[1]]
    assert history == [2, 4, 5, 6, 3, 5, 6, 7]
    assert {type(value) for value in history} == {np.float32}
    d[0, 0] += 10
    assert (type(d[0, 0, ...]), d[0, 0, ...][()]) == (cudrv.DeviceArray, 12)


def test_a_write_to_a_copy_of_the_contents_is_refused_where_it_looks_like_a_view():
    records = cudrv.zeros(2, "f4,i4")
    for copy in (records[0], cudrv.peek(records)):
        with pytest.raises(ValueError, match="read-only"):
            copy["f0"] = 1


ARITHMETIC = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift"]


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", *(f"i{name}" for name in ARITHMETIC)])
def test_comparisons_and_operators_in_place_lead_to_numpy(name):
    d = cudrv.zeros(2, np.int32)
    for other in (d, d.copy(), [0, 0], np.zeros(2, np.int32), 0):
        with pytest.raises(TypeError, match=r"np\.asarray"):
            getattr(operator, name)(d, other)
