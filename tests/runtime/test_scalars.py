"""Arguments that are passed by value. The output is resident, so repeated launches take the quick path."""

import ctypes
import enum
import math

import numpy as np
import pytest
from shared_kernels import nothing_happens

import cudrv

pytestmark = pytest.mark.usefixtures("state")

INTEGERS = {
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "size_t": "u8",
}
OTHERS = ["bool", "float", "double", "__half", "__nv_bfloat16", "float2", "int3", "Colour", "Record"]
echoes = cudrv.module(
    """
    #include <cuda_fp16.h>
    #include <cuda_bf16.h>
    enum class Colour : unsigned char { red, green };
    struct Record { char tag; double weight; short counts[2]; };
    template <class T> __global__ void echo(T value, void* out) { *(T*)out = value; }
    __global__ void mixed(char a, double b, short c, float4 d, bool e, double* out, char f, long long g) {
        double all[] = {(double)a, b, (double)c, d.w, (double)e, (double)f, (double)g};
        for (int i = 0; i < 7; ++i) out[i] = all[i];
    }
    __global__ void nothing() {}
    """,
    [*(f"echo<{ctype}>" for ctype in [*INTEGERS, *OTHERS]), "mixed", "nothing"],
)
RECORD = np.dtype([("tag", "i1"), ("weight", "f8"), ("counts", "i2", 2)], align=True)


def echo(ctype, value, dtype):
    """What the kernel receives, which must be the same in a first launch and in later ones."""
    out, results = cudrv.zeros(1, dtype), []
    for _ in range(3):
        out.view(np.uint8).fill(0x55)
        echoes[f"echo<{ctype}>"][1, 1](value, out)
        results.append(np.asarray(out)[0])
    assert repr(results[0]) == repr(results[1]) == repr(results[2])
    return results[0]


def refusal(ctype, good, bad, error):
    """The message, which must be the same before and after good launches."""
    out, launch, messages = cudrv.zeros(8), echoes[f"echo<{ctype}>"][1, 1], []
    for _ in range(3):
        with nothing_happens(), pytest.raises(error, match="Parameter 0") as caught:
            launch(bad, out)
        messages.append(str(caught.value))
        launch(good, out)
    assert len(set(messages)) == 1
    return messages[0]


@pytest.mark.parametrize(("ctype", "dtype"), INTEGERS.items())
def test_integers_take_their_whole_range_and_no_more(ctype, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert (echo(ctype, low, dtype), echo(ctype, high, dtype)) == (low, high)
    for bad in (low - 1, high + 1):
        assert f"{low} to {high}" in refusal(ctype, 1, bad, OverflowError)


@pytest.mark.parametrize("value", [np.int8(1), np.uint64(1), True, np.True_, enum.IntEnum("Mode", "one").one])
def test_any_kind_of_integer_converts(value):
    assert echo("int", value, "i4") == 1
    assert echo("double", value, "f8") == 1


@pytest.mark.parametrize(("ctype", "value"), [("int", np.int64(2**31)), ("unsigned", np.int8(-1)), ("bool", 2)])
def test_narrowing_never_wraps(ctype, value):
    assert str(value) in refusal(ctype, True, value, OverflowError)


@pytest.mark.parametrize("value", [2.0, np.float32(2), np.float64(2.5)])
@pytest.mark.parametrize("ctype", ["int", "bool"])
def test_a_float_for_an_integer_is_a_type_error(ctype, value):
    assert "Pass an int" in refusal(ctype, True, value, TypeError)


@pytest.mark.parametrize("value", [None, "1", 1j, np.complex64(1), [1], np.ones(1), np.array(1)], ids=repr)
@pytest.mark.parametrize("ctype", ["int", "float", "bool"])
def test_what_is_not_a_real_number_is_a_type_error(ctype, value):
    assert "Pass " in refusal(ctype, True, value, TypeError)


@pytest.mark.parametrize(("ctype", "dtype"), [("__half", "f2"), ("float", "f4"), ("double", "f8")])
def test_floats_round_as_numpy_does_and_keep_special_values(ctype, dtype):
    for value in (0.1, 3, np.float16(0.1), np.float64(1 / 3), -0.0, math.inf, 1e-300, np.finfo(dtype).max):
        assert echo(ctype, value, dtype).tobytes() == np.array(value, dtype).tobytes()
    assert np.isnan(echo(ctype, math.nan, dtype))


@pytest.mark.parametrize(
    ("ctype", "value"),
    [("float", 1e39), ("float", np.float64(-1e39)), ("__half", 70000), ("__nv_bfloat16", 1e39), ("double", 10**400)],
    ids=["float", "numpy", "half", "bfloat16", "double"],
)
def test_a_finite_number_never_becomes_infinite(ctype, value):
    assert "too large" in refusal(ctype, 1.0, value, OverflowError)


def test_bfloat16_rounds_to_nearest_even():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for value in (1 + 2**-8, 1 + 3 * 2**-8, -0.1, 2.0**-130, bfloat16(3)):
        assert echo("__nv_bfloat16", value, "u2") == np.array(value, bfloat16).view("u2")


def test_an_enum_takes_its_underlying_type():
    assert echo("Colour", 1, "u1") == 1
    assert "0 to 255" in refusal("Colour", 1, 256, OverflowError)


def test_vectors_take_tuples_and_complex_numbers():
    assert echo("int3", (1, -2, 3), "i4,i4,i4").item() == (1, -2, 3)
    assert echo("float2", 1 - 2j, "c8") == 1 - 2j
    assert "tuple of 3" in refusal("int3", (1, 2, 3), (1, 2), TypeError)
    assert "int(x)" in refusal("int3", (1, 2, 3), (1, 2, 3.0), TypeError)


class Record(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_byte), ("weight", ctypes.c_double), ("counts", ctypes.c_short * 2))


class SwappedRecord(ctypes.BigEndianStructure):
    _fields_ = Record._fields_


@pytest.mark.parametrize(
    "value",
    [
        np.array((1, 2.5, [3, 4]), RECORD)[()],
        np.array((1, 2.5, [3, 4]), RECORD.newbyteorder(">"))[()],
        Record(1, 2.5, (3, 4)),
        SwappedRecord(1, 2.5, (3, 4)),
    ],
    ids=["numpy", "byte-swapped", "ctypes", "big-endian ctypes"],
)
def test_a_struct_passes_by_value(value):
    result = echo("Record", value, RECORD)
    assert (result["tag"], result["weight"], result["counts"].tolist()) == (1, 2.5, [3, 4])


def test_a_struct_without_its_padding_is_refused_with_the_fix():
    unpadded = np.zeros((), [("tag", "i1"), ("weight", "f8"), ("counts", "i2", 2)])[()]
    assert "align=True" in refusal("Record", Record(), unpadded, TypeError)
    assert "ctypes.Structure" in refusal("Record", Record(), (1, 2.5, (3, 4)), TypeError)


def test_parameters_of_mixed_alignment_all_arrive():
    out = cudrv.zeros(7)
    for turn in range(3):
        echoes["mixed"][1, 1](turn, 2.5, -3, (0, 0, 0, 4), True, out, 6, -(2**40))
        assert np.asarray(out).tolist() == [turn, 2.5, -3, 4, 1, 6, -(2**40)]


def test_queued_launches_each_keep_their_own_values():
    out = cudrv.zeros(20, np.int32)
    for index in range(20):
        echoes["echo<int>"][1, 1](index, out[index, ...])
    assert np.asarray(out).tolist() == list(range(20))


def test_a_kernel_may_have_no_parameters():
    for _ in range(2):
        echoes["nothing"][1, 1]()
    assert cudrv.stats().launches == 2
