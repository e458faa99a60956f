"""Pointer arguments: what moves, what suits, and what is refused."""

import array
import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import SHAPE, addresses, copy, counting, inc, kernels, nothing_happens, ramp, seen

import cudrv

pytestmark = pytest.mark.usefixtures("state")

POINTEES = {
    "bool": (["?"], ["u1", "i1"]),
    "char": (["i1", "u1", "S3"], ["?", "i2"]),
    "unsigned char": (["u1"], ["i1", "?"]),
    "int": (["i4", ">i4"], ["u4", "f4", "i8"]),
    "long": (["l", "q"], ["u8", "i4", "M8[s]"]),
    "unsigned long long": (["L", "Q"], ["i8"]),
    "double": (["f8"], ["f4", "c8", "i8"]),
    "float2": (["f4", "c8", "f4,f4"], ["f8", "i4", "c16", "i4,i4"]),
    "float4": (["f4", "f4,f4,f4,f4"], ["c16", "f8"]),
    "int2": (["i4"], ["c8", "i8"]),
    "__half": (["f2"], ["u2", "f4"]),
    "__half2": (["f2"], ["f4"]),
    "Pair": (["i4,f4", "V8"], ["f4", "i4,f8"]),
    "void": (["?", "f2", "c16", "M8[s]", "U2", "i4,f8"], []),
}
typed = cudrv.module(
    """
    #include <cuda_fp16.h>
    #include <cuda_bf16.h>
    struct Pair { int key; float value; };
    typedef const float* input;
    template <class T> __global__ void take(const T* values) {}
    __global__ void swap(Pair* p) { *p = Pair{(int)p->value, (float)p->key}; }
    __global__ void widen(const __nv_bfloat16* x, const __half* y, float* out) {
        *out = __bfloat162float(*x) + __half2float(*y);
    }
    #define OUTPUT(name) float* __restrict__ const name
    __global__ void disguised(input x, /* const int* decoy, */ OUTPUT(y)) { *y = *x; }
    """,
    [*(f"take<{ctype}>" for ctype in POINTEES), "swap", "widen", "disguised"],
)


def test_the_opening_example():
    axpy = cudrv.kernel(
        r"""
        __global__ void axpy(float a, const float* x, float* y, long long n) {
            long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
            if (i < n) y[i] += a * x[i];
        }""",
        "axpy",
    )
    x, y = np.ones(1000, np.float32), np.zeros(1000, np.float32)
    axpy.over(y.size)(2.0, x, y, y.size)
    assert (y == 2).all()
    with counting() as change, cudrv.run(x, y):
        for _ in range(20):
            axpy.over(y.size)(2.0, x, y, y.size)
    assert (y == 42).all()
    assert (change.uploads, change.downloads, change.launches) == (2, 1, 20)


def test_a_plain_array_goes_up_in_every_call_and_stays_writeable():
    a = ramp()
    for value in range(3):
        a[:] = value
        inc(a)
        assert (a == value + 1).all()
    assert cudrv.stats().live_bytes == 0


@pytest.mark.parametrize(
    ("name", "promise", "up", "down"),
    [("iota", np.asarray, 1, 1), ("iota", cudrv.writeonly, 0, 1), ("glance", np.asarray, 1, 0)],
)
def test_the_code_and_the_promise_decide_what_moves(name, promise, up, down):
    y = ramp(1 << 19)
    with counting() as change:
        kernels[name][SHAPE](promise(y), 0)
    assert (change.bytes_uploaded, change.bytes_downloaded) == (up * y.nbytes, down * y.nbytes)


def test_writeonly_skips_the_upload_of_a_held_array():
    a = np.zeros(1 << 19, np.float32)
    with counting() as change, cudrv.run(a):
        kernels["iota"][SHAPE](cudrv.writeonly(a), a.size)
    assert change.uploads == 0
    assert_array_equal(a, ramp(a.size))


def test_writeonly_on_part_of_a_held_array_keeps_the_rest():
    a = np.full(8, 9, np.float32)
    with cudrv.run(a):
        kernels["iota"][SHAPE](cudrv.writeonly(a[2:5]), 3)
    assert a.tolist() == [9, 9, 0, 1, 2, 9, 9, 9]


def test_a_kernel_that_only_reads_leaves_a_held_array_clean():
    a = ramp()
    with counting() as change, cudrv.run(a):
        for _ in range(3):
            kernels["glance"][SHAPE](a, 0)
    assert (change.uploads, change.downloads) == (1, 0)


def test_contradictory_promises_are_refused():
    with pytest.raises(ValueError, match="both readonly and writeonly"):
        cudrv.readonly(cudrv.writeonly(ramp()))
    with pytest.raises(TypeError, match="const"):
        copy(cudrv.writeonly(ramp()), ramp(), 16)


def test_none_is_a_null_pointer():
    first, second = addresses(None, ramp())
    assert first == 0 != second


def test_empty_and_zero_dimensional_arrays_work():
    with counting() as change:
        inc(np.empty((0, 3), np.float32))
    assert (change.launches, change.uploads) == (1, 0)
    scalar = np.array(4, np.float32)
    inc(scalar)
    assert scalar == 5


@pytest.mark.parametrize("ctype", POINTEES)
def test_a_pointee_takes_the_dtypes_one_would_expect(ctype):
    kernel = typed[f"take<{ctype}>"]
    suitable, unsuitable = POINTEES[ctype]
    with counting() as change:
        for dtype in [*suitable, kernel.signature[0].dtype]:
            kernel[1, 1](np.zeros(4, dtype))
    assert change.launches == len(suitable) + 1
    for dtype in unsuitable:
        with pytest.raises(TypeError, match="Parameter 0"):
            kernel[1, 1](np.zeros(4, dtype))


def test_a_wrong_dtype_names_the_parameter_both_types_and_the_fix():
    with pytest.raises(
        TypeError, match=r"Parameter 0 \(const float\* x\) of copy.*float32.*float64.*astype\('float32'\)"
    ):
        copy(np.zeros(16), ramp())


def test_a_struct_of_the_wrong_size_gives_both_sizes():
    with pytest.raises(TypeError, match=r"8 bytes.*12.*signature\[0\]\.dtype"):
        typed["swap"][1, 1](np.zeros(1, "i4,f4,f4"))


def test_an_array_of_structs_is_read_and_written():
    pairs = np.array([(3, 7.0)], "i4,f4")
    typed["swap"][1, 1](pairs)
    assert pairs.tolist() == [(7, 3.0)]


def test_half_and_bfloat16_arrays_keep_their_values():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    out = np.zeros(1, np.float32)
    typed["widen"][1, 1](np.array([1.5], bfloat16), np.array([0.25], np.float16), out)
    assert out[0] == 1.75
    with pytest.raises(TypeError, match="bfloat16"):
        typed["widen"][1, 1](np.zeros(1, np.float16), np.zeros(1, np.float16), out)


def test_types_are_seen_through_typedefs_macros_and_comments():
    kernel, y = typed["disguised"], np.zeros(1, np.float32)
    assert [parameter.ctype for parameter in kernel.signature] == ["const float*", "float*"]
    kernel[1, 1](np.ones(1, np.float32), y)
    assert y[0] == 1


def read_only():
    a = ramp()
    a.flags.writeable = False
    return a


BAD_OUTPUTS = {
    "dtype": (lambda: np.zeros(16), TypeError, "allocate it as float32"),
    "device dtype": (lambda: cudrv.zeros(16, np.int32), TypeError, "int32"),
    "held dtype": (lambda: cudrv.use(np.zeros(16, np.int32)), TypeError, "int32"),
    "read-only": (read_only, ValueError, "read-only.*const"),
    "held read-only": (lambda: cudrv.use(read_only()), ValueError, "read-only"),
    "broadcast": (lambda: np.broadcast_to(np.float32(1), 16), ValueError, "broadcast"),
    "self-overlap": (lambda: np.lib.stride_tricks.as_strided(ramp(), (4, 4), (4, 4)), ValueError, "overlap"),
    "objects": (lambda: np.zeros(16, object), TypeError, "object"),
    "masked": (lambda: np.ma.array(ramp()), TypeError, "masked.*a.data"),
    "list": (lambda: [0.0] * 16, TypeError, r"list.*np\.array"),
    "address": (lambda: 4096, TypeError, "address"),
    "zero": (lambda: 0, TypeError, "None"),
    "numpy scalar": (lambda: np.float32(1), TypeError, "float32"),
    "text": (lambda: "abcd", TypeError, "str"),
}


@pytest.mark.parametrize("case", BAD_OUTPUTS)
@pytest.mark.parametrize("warm", [False, True])
def test_a_bad_argument_is_refused_before_anything_moves(case, warm):
    make, error, message = BAD_OUTPUTS[case]
    bad, x, y = make(), ramp(), ramp()
    with cudrv.run(x, y) if warm else contextlib.nullcontext():
        for _ in range(3 * warm):
            copy(x, y)
        with nothing_happens(), pytest.raises(error, match=f"Parameter 1 .*{message}"):
            copy(x, bad)
    assert x.flags.writeable


@pytest.mark.parametrize("extra", [(), (16, 16)])
def test_a_wrong_count_names_the_kernel_and_what_it_takes(extra):
    d = cudrv.zeros(16, np.float32)
    for _ in range(3):
        inc(d)
    with nothing_happens(), pytest.raises(TypeError, match=r"inc\(float\* y, long long n\) takes 2"):
        kernels["inc"][SHAPE](d, *extra)


def test_void_pointers_refuse_objects_and_masks():
    addresses(ramp())
    for bad in (np.zeros(2, "i4,O"), np.ma.array(ramp())):
        with pytest.raises(TypeError, match=r"objects|masked"):
            addresses(bad)


def test_a_held_read_only_array_is_refused_on_a_warm_kernel_even_after_a_readonly_promise():
    a, fixed = ramp(), read_only()
    with cudrv.run(a, fixed):
        for _ in range(3):
            inc(a)
            inc(cudrv.readonly(fixed), 0)
        with pytest.raises(ValueError, match="read-only"):
            inc(fixed)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_held_array_whose_dtype_was_assigned_is_checked_again():
    a = ramp()
    with cudrv.run(a):
        for _ in range(3):
            inc(a)
        a.dtype = np.int32
        with pytest.raises(TypeError, match="int32"):
            inc(a)


def test_a_misaligned_device_view_is_refused_on_a_warm_kernel():
    d = cudrv.zeros(16, np.float32)
    for _ in range(3):
        kernels["inc4"][1, 1](d[4:], 1)
    with pytest.raises(ValueError, match="multiple of 16"):
        kernels["inc4"][1, 1](d[1:], 1)
    assert d[7].item() == 3


@pytest.mark.parametrize("place", [np.asarray, cudrv.asarray])
def test_a_struct_that_needs_more_alignment_than_a_block_has_is_never_misaligned(place):
    source = """
    struct alignas(8192) Page { char bytes[8192]; };
    __global__ void k(const char* before, const Page* page, size_t* out) { *out = (size_t)page; }
    """
    k, out, kept = cudrv.kernel(source, "k"), np.zeros(1, np.uint64), []
    for length in [1, 300, 600, 5000] * 3:
        kept += [place(np.zeros(length, np.uint8)), place(np.zeros(1, k.signature[1].dtype))]
        uploads = cudrv.stats().uploads
        try:
            k[1, 1](*kept[-2:], out)
        except ValueError as error:
            assert "Parameter 1" in str(error) and "alignas" in str(error)
            assert cudrv.stats().uploads == uploads
        assert out[0] % 8192 == 0


def test_a_misaligned_view_of_a_used_array_works_on_a_warm_kernel():
    d = cudrv.use(np.zeros(16, np.float32))
    shifted = d[1:]
    for view in (d, d, d, shifted, shifted, d):
        kernels["inc4"][1, 1](view, 1)
    assert np.asarray(d)[3:5].tolist() == [4, 2]


def test_buffers_count_as_host_arrays():
    values = array.array("f", [1, 2])
    inc(values, 2)
    assert values.tolist() == [2, 3]
    target = bytearray(3)
    kernels["copy_bytes"][SHAPE](b"abc", target, 3)
    assert target == b"abc"
    with pytest.raises(ValueError, match="read-only"):
        kernels["copy_bytes"][SHAPE](target, b"abc", 3)


def test_an_object_that_only_gives_copies_cannot_be_written():
    class Copier:
        def __array__(self, dtype=None, copy=None):
            return ramp()

    assert_array_equal(seen(Copier(), 16), ramp())
    with pytest.raises(ValueError, match="results would not reach it"):
        inc(Copier(), 16)


def test_a_pandas_column_is_an_input_and_can_be_held():
    frame = pytest.importorskip("pandas").DataFrame({"x": ramp(), "y": -ramp()})
    assert_array_equal(seen(frame["y"]), -ramp())
    with counting() as change, cudrv.run(frame["x"]):
        for _ in range(3):
            assert_array_equal(seen(frame["x"]), ramp())
    assert change.uploads == 1 + 3  # the column, and each result
    frame.loc[0, "x"] = 5
    assert seen(frame["x"])[0] == 5


@pytest.mark.parametrize("place", [cudrv.asarray, cudrv.use])
def test_pointers_inside_data_are_written_through_uses(place):
    rows = [place(np.full(4, value, np.float32)) for value in range(3)]
    table = np.array([row.ptr for row in rows], np.uint64)
    for turn in (1, 2):
        kernels["inc_rows"].configure(*SHAPE, uses=rows)(table, 3)
        assert [row[0].item() for row in rows] == [turn, 1 + turn, 2 + turn]
        assert [np.asarray(row)[0] for row in rows] == [turn, 1 + turn, 2 + turn]


def test_uses_takes_only_a_list_of_live_device_arrays():
    d = cudrv.zeros(4, np.float32)
    for bad in (d, [ramp()], ramp()):
        with pytest.raises(TypeError, match="DeviceArray"):
            kernels["inc"].configure(*SHAPE, uses=bad)(None, 0)
    cudrv.free(d)
    with pytest.raises(ValueError, match="freed"):
        kernels["inc"].configure(*SHAPE, uses=[d])(None, 0)


def test_advice_on_dates_and_on_tables_of_pointers_loses_nothing():
    k = cudrv.kernel("__global__ void k(long long* t, float** rows) { t[0] += 1; if (rows) **rows = 5; }", "k")[1, 1]
    dates, row = np.zeros(1, "M8[s]"), cudrv.zeros(1, np.float32)
    with pytest.raises(TypeError, match=r"a\.view\('int64'\)"):
        k(dates, None)
    with pytest.raises(TypeError, match="pass a list of arrays"):
        k(dates.view("int64"), np.zeros((1, 1), np.float32))
    k(dates.view("int64"), np.array([d.ptr for d in [row]], np.uint64))
    assert (dates[0], row[0]) == (np.datetime64(1, "s"), 5)
