"""Arrays that are not laid out as a kernel wants them, and arguments that overlap."""

import contextlib
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import SHAPE, addresses, copy, counting, inc, kernels, nothing_happens, ramp, seen

import cudrv

pytestmark = pytest.mark.usefixtures("state")

VIEWS = {
    "strided": lambda a: a[::3],
    "reversed": lambda a: a[::-1],
    "fortran": lambda a: a.reshape(4, 6).T,
    "padded": lambda a: a.reshape(4, 6)[1:, :5],
    "column": lambda a: a.reshape(4, 6)[:, 2],
    "shuffled": lambda a: a.reshape(2, 3, 4).transpose(1, 2, 0)[::-1, ::2],
}


@pytest.fixture(params=["plain", "held"])
def holding(request):
    return cudrv.run if request.param == "held" else lambda *arrays: contextlib.nullcontext()


@pytest.mark.parametrize("layout", VIEWS)
def test_a_kernel_sees_c_order_and_only_the_views_elements_are_written(layout, holding):
    a, expected, view_of = ramp(24), ramp(24) + 1, VIEWS[layout]
    with holding(a):
        inc(a)
        view = view_of(a)
        assert_array_equal(seen(cudrv.packed(view), view.size), view_of(expected).ravel())
        kernels["iota"][SHAPE](cudrv.packed(view), view.size)
        inc(a)
    view_of(expected)[...] = ramp(view.size).reshape(view.shape)
    assert_array_equal(a, expected + 1)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-2], np.s_[3, ...]], ids=["whole", "strided", "0-d"])
def test_byte_swapped_arrays_are_converted_both_ways(index):
    a, expected = ramp().astype(">f4"), ramp()
    inc(a[index])
    expected[index] += 1
    assert_array_equal(a, expected)


@pytest.mark.parametrize(
    "dtype",
    [[("a", ">f4"), ("b", "<f4")], [("a", ">f4", 2)], [("a", [("b", ">f4")], 2)]],
    ids=["field", "subarray", "nested"],
)
def test_byte_swapped_fields_reach_the_device_in_native_order(dtype):
    native = ramp(6).view(np.dtype(dtype).newbyteorder("="))
    swapped, out = native.astype(dtype), np.zeros(6, np.float32)
    kernels["copy_bytes"][SHAPE](swapped, out, 24)
    assert_array_equal(out, ramp(6))
    assert_array_equal(np.asarray(cudrv.asarray(swapped)).view(np.float32), ramp(6))
    with pytest.raises(ValueError, match="byte-swapped"):
        cudrv.use(swapped)


def test_a_field_of_packed_records_is_written_without_its_neighbours():
    records = np.ones(5, "u1,f4,u2")
    inc(records["f1"])
    assert records.tolist() == [(1, 2.0, 1)] * 5


def test_an_array_at_an_odd_address_is_aligned_on_the_device():
    a = np.zeros(65, np.uint8)[1:].view(np.float32)
    kernels["inc4"][SHAPE](a, 4)
    assert a.tolist() == [0, 0, 0, 1] * 4


def test_broadcasts_and_sliding_windows_can_be_read():
    windows = np.lib.stride_tricks.sliding_window_view(ramp(5), 3)
    for a in (np.broadcast_to(ramp(3), (3, 3)), windows):
        assert_array_equal(seen(cudrv.packed(a), 9), a.ravel())


@pytest.mark.parametrize(("layout", "advice"), [("fortran", r"a\.T"), ("padded", "view of")])
def test_two_dimensions_that_are_not_contiguous_are_refused_in_every_call(layout, advice):
    x, y = VIEWS[layout](ramp(24)), ramp(24)
    for _ in range(3):
        kernels["copy"][SHAPE](cudrv.packed(x), y, x.size)
        with nothing_happens(), pytest.raises(ValueError, match=rf"Parameter 0.*cudrv\.packed.*{advice}"):
            kernels["copy"][SHAPE](x, y, x.size)


def test_one_dimension_a_byte_swap_and_packed_are_taken():
    fortran = VIEWS["fortran"](ramp(24))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        inc(ramp()[::2])
        inc(np.zeros((2, 2), ">f4"))
        inc(cudrv.readonly(cudrv.packed(fortran)), 0)
        kernels["iota"][SHAPE](cudrv.packed(cudrv.writeonly(fortran)), 24)
    assert caught == []


@pytest.mark.parametrize(
    ("a", "conversion"),
    [(ramp()[::2], "ascontiguousarray"), (ramp().reshape(4, 4).T, r"a\.T"), (ramp().astype(">f4"), "newbyteorder")],
    ids=["strided", "fortran", "byte-swapped"],
)
def test_holds_refuse_what_must_be_packed_and_give_the_conversion(a, conversion):
    good = ramp()
    with nothing_happens():
        with pytest.raises(ValueError, match=conversion):
            cudrv.use(a)
        with pytest.raises(ValueError, match=conversion), cudrv.run(good, a):
            pass
    assert a.flags.writeable
    assert good.flags.writeable


def test_overlapping_arguments_keep_their_distance_on_the_device(holding):
    a = ramp()
    with holding(a):
        first, second = addresses(a[5:], a[2:9])
    assert first - second == 12


def test_one_array_passed_twice_gets_both_writes(holding):
    a = ramp()
    with counting() as change, holding(a):
        kernels["inc_both"][SHAPE](a, a, 16)
    assert_array_equal(a, ramp() + 11)
    assert (change.bytes_uploaded, change.bytes_downloaded) == (64, 64)


def test_one_strided_view_passed_twice_gets_both_writes_and_moves_once():
    a = np.zeros(16, np.float32)
    with counting() as change:
        kernels["inc_both"][SHAPE](a[::2], a[::2], 8)
    assert a.tolist() == [11, 0] * 8
    assert (change.bytes_uploaded, change.bytes_downloaded) == (32, 32)


def test_partly_overlapping_writes_act_as_on_host_memory(holding):
    a = np.zeros(6, np.float32)
    with holding(a[:3]):
        kernels["inc_both"][1, 1](a[:4], a[2:], 4)
    assert a.tolist() == [1, 1, 11, 11, 10, 10]


def test_writeonly_is_uploaded_when_another_argument_overlaps_it(holding):
    a = ramp(6)
    with holding(a):
        kernels["copy"][1, 1](a[2:], cudrv.writeonly(a[:4]), 4)
        kernels["add"][SHAPE](a, a, cudrv.writeonly(a), 6)
    assert a.tolist() == [4, 6, 8, 10, 8, 10]


def test_aliases_that_numpy_cannot_trace_are_found_by_address():
    a = ramp()
    kernels["inc_both"][SHAPE](a, np.from_dlpack(a), 16)
    assert_array_equal(a, ramp() + 11)


def test_interleaved_views_do_not_overlap(holding):
    a = np.zeros(8, np.float32)
    with holding(a):
        kernels["inc_both"][SHAPE](a[::2], a[1::2], 4)
    assert a.tolist() == [1, 10] * 4


@pytest.mark.parametrize("view_of", [lambda a: a[::-1], lambda a: a[::2], lambda a: a.view(">f4")])
def test_an_overlap_that_cannot_be_shared_is_refused_only_if_written(view_of, holding):
    a, out = ramp(), np.zeros(8, np.float32)
    with holding(a):
        for x, y in ((view_of(a), a), (a, view_of(a))):
            with nothing_happens(), pytest.raises(ValueError, match=r"overlaps.*copy"):
                copy(x, y, 8)
        kernels["add"][SHAPE](a, view_of(a), out, 8)
    assert_array_equal(out, a[:8] + view_of(a)[:8])


def test_an_overlap_that_cannot_be_aligned_is_refused_only_if_written(holding):
    a, out = ramp(), np.zeros(1, np.float32)
    with holding(a):
        with nothing_happens(), pytest.raises(ValueError, match="align"):
            kernels["move4"][1, 1](a[1:], a)
        kernels["mix4"][1, 1](a[1:], a[2:], out)
    assert out[0] == 3
