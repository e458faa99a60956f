"""Modules and their variables, from every kind of source."""

import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shared_kernels import inc, ramp

import cudrv
from cudrv._compile import nvrtc

pytestmark = pytest.mark.usefixtures("state")

SOURCE = """
struct Range { int low, high; };
__constant__ float weights[2][2] = {{1, 2}, {3, 4}};
__constant__ Range range;
__device__ float4 corner;
__device__ int count = 5;
static __device__ int hidden = 6;
namespace tally { __device__ long long total; }

__global__ void step(int by) { count += by; hidden += by; tally::total += range.high - range.low; corner.w += 1; }
extern "C" __global__ void weigh(float* out) { *out = weights[1][0] + count; }
namespace ns { template <class T, int N> __global__ void put(T* out) { *out = N; } }
"""
NAMES = ["step", "weigh", "ns::put<float, 4>"]
CONSTANT_SOURCE = "__constant__ float gain; __global__ void get(float* out) { *out = gain; }"

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")


@pytest.fixture
def m():
    return cudrv.module(SOURCE, NAMES)


def result(kernel):
    out = np.zeros(1, np.float32)
    kernel[1, 1](out)
    return out[0]


def test_variables_come_with_their_type_shape_and_initial_value(m):
    assert_array_equal(m.get("weights"), np.array([[1, 2], [3, 4]], np.float32), strict=True)
    assert_array_equal(m.get("count"), np.array(5, np.int32), strict=True)
    assert_array_equal(m.get("corner"), np.zeros(4, np.float32), strict=True)


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_kernels_share_variables_of_every_linkage(compiler):
    m = cudrv.module(SOURCE, NAMES, compiler=compiler)
    m.set("range", np.array((2, 9), "i4,i4"))
    m.set("tally::total", 2**40)
    m.set("hidden", 20)
    m.set("corner", (1, 2, 3, 4))
    m["step"][1, 1](10)
    assert (m.get("hidden"), m.get("tally::total"), m.get("corner")[3]) == (30, 2**40 + 7, 5)
    assert (result(m["weigh"]), result(m["ns::put<float, 4>"])) == (18, 4)
    with pytest.raises(TypeError, match="float32"):
        m["weigh"][1, 1](np.zeros(1))


def test_each_module_has_its_own_variables(m):
    other = cudrv.module(SOURCE, NAMES)
    m["step"][1, 1](1)
    assert (m.get("count"), other.get("count")) == (6, 5)


def test_device_variables_are_reached_in_launch_order_across_streams(m):
    out = cudrv.zeros(6, np.float32)
    streams = [None, cudrv.Stream(), cudrv.Stream()]
    for turn in range(6):
        m.set("count", 100 * turn)
        m["step"].configure(1, 1, stream=streams[turn % 3])(1)
        m["step"][1, 1](1)
        m["weigh"].configure(1, 1, stream=streams[turn // 2])(out[turn, ...])
    assert m.get("count") == 502
    assert np.asarray(out).tolist() == [100 * turn + 5 for turn in range(6)]


def test_constants_are_set_in_launch_order_across_streams():
    m = cudrv.module(CONSTANT_SOURCE, ["get"])
    outs, streams = [cudrv.zeros(1, np.float32) for _ in range(9)], [None, cudrv.Stream(), None]
    for turn, out in enumerate(outs):
        m.set("gain", turn)
        m["get"].configure(1, 1, stream=streams[turn % 3])(out)
    assert [out.item() for out in outs] == list(range(9))


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda a: a.astype(">f4"), np.ravel, cudrv.asarray])
def test_set_takes_any_layout_and_copies_at_once(m, convert):
    value = convert(ramp(4).reshape(2, 2))
    m.set("weights", value)
    value[...] = 0
    assert m.get("weights").tolist() == [[0, 1], [2, 3]]


def test_set_writes_a_part_and_leaves_the_rest(m):
    m.set("weights", np.float32([7, 8]), offset=1)
    m.set("weights", 9, offset=2)
    assert result(m["weigh"]) == 9 + 5
    for offset, values in [(3, np.float32([0, 0])), (-1, 0), (4, 0)]:
        with pytest.raises(ValueError, match="has 4 elements"):
            m.set("weights", values, offset=offset)
    with pytest.raises(TypeError, match="float64"):
        m.set("weights", np.zeros(1), offset=0)
    assert m.get("weights").tolist() == [[1, 7], [9, 4]]


def test_parts_that_were_set_travel_in_their_order(m):
    for offset, values in [(0, [5, 5]), (1, [6, 6]), (0, [7, 7])]:
        m.set("weights", np.float32(values), offset=offset)
    first, second = pickle.loads(pickle.dumps(m)), pickle.loads(pickle.dumps(m))
    first.set("weights", 8, offset=3)
    assert second.get("weights").tolist() == [[7, 7], [6, 4]]
    assert first.get("weights").tolist() == [[7, 7], [6, 8]]
    m.set("weights", np.zeros(4, np.float32))
    assert not pickle.loads(pickle.dumps(m)).get("weights").any()


def test_set_reads_a_held_array_as_the_device_has_it(m):
    a = ramp(4)
    with cudrv.run(a):
        inc(a)
        inc(a)
        m.set("weights", a)
    assert m.get("weights").tolist() == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("symbol", "value", "error", "message"),
    [
        ("weights", ramp(3), ValueError, "16 bytes.*12"),
        ("weights", ramp(5), ValueError, "16 bytes.*20"),
        ("weights", np.zeros(2), TypeError, "float32.*float64"),
        ("weights", [1, 2, 3, 4], TypeError, r"np\.array"),
        ("count", 1.5, TypeError, "Pass an int"),
        ("count", 2**31, OverflowError, "range"),
        ("wieghts", ramp(4), KeyError, "Did you mean weights"),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(m, symbol, value, error, message):
    with pytest.raises(error, match=f"{symbol}.*{message}"):
        m.set(symbol, value)
    assert (m.get("weights").sum(), m.get("count")) == (10, 5)


@pytest.fixture(params=["nvrtc", pytest.param("nvcc", marks=needs_nvcc), "host compiler alone"])
def compiler(request, monkeypatch):
    if request.param == "nvcc":
        return "nvcc"
    if request.param != "nvrtc":
        monkeypatch.setattr(nvrtc, "available", lambda: False)
    return "nvrtc"


def test_a_const_variable_can_be_read_but_not_set(compiler):
    source = """
    __constant__ const int table[2] = {1, 2};
    __device__ const int one = 1;
    __device__ constexpr int two = 2;
    __device__ int* const nowhere = nullptr;
    template <class T> __device__ const T three = 3;
    __device__ const int* pointer;
    __device__ const volatile int watched = 0;
    __global__ void sum(float* out) {
        const void* volatile keep[] = {table, &one, &two, &nowhere, &three<int>, pointer};
        *out = table[1] + watched + !keep[0];
    }"""
    m = cudrv.module(source, ["sum"], compiler=compiler)
    for name in ("table", "one", "two", "nowhere", "three<int>"):
        before = m.get(name)
        with pytest.raises(ValueError, match=f"{name} cannot be set: it is const.*Remove"):
            m.set(name, before + 1)
        assert_array_equal(m.get(name), before)
    m.set("pointer", np.zeros((), np.uint64))
    m.set("watched", 10)
    assert result(m["sum"]) == 12


def test_a_variable_templates_instance_has_its_cxx_name(compiler):
    source = """
    struct Tag {};
    template <class T> __device__ T vt = T(3);
    namespace ns { template <class T, int N, bool B> __constant__ float row[2] = {N, B}; }
    __global__ void sum(float* out) { *out = vt<int>++ + vt<unsigned char> + ns::row<Tag, -4, true>[0]; }
    """
    m = cudrv.module(source, ["sum"], compiler=compiler)
    assert_array_equal(m.get("ns::row<Tag,-4,true>"), np.array([-4, 1], np.float32), strict=True)
    m.set("vt<int>", 10)
    m.set("vt<unsigned char>", 20)
    assert (result(m["sum"]), m.get("vt<int>")) == (26, 11)


def test_a_misspelt_kernel_lists_those_that_exist(m):
    with pytest.raises(KeyError, match=r"stpe.*step, weigh"):
        m["stpe"]


def test_a_variable_larger_than_a_staging_slot_makes_the_round_trip():
    m = cudrv.module(
        "__device__ float big[1 << 19]; __global__ void last() { big[(1 << 19) - 1] = -big[1]; }", ["last"]
    )
    expected = ramp(1 << 19)
    m.set("big", expected)
    m["last"][1, 1]()
    expected[-1] = -1
    assert_array_equal(m.get("big"), expected)


def test_a_path_is_read_anew_in_each_call_with_its_options_and_headers(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "base.h").write_text("#define BASE 10")
    path, made = tmp_path / "put.cu", []
    for value in (1, 2):
        path.write_text(f'#include "base.h"\n__global__ void put(float* out) {{ *out = BASE * SCALE + {value}; }}')
        made.append(cudrv.kernel(path, "put", options=["-DSCALE=3"], include_dirs=[tmp_path / "include"]))
    assert [result(kernel) for kernel in made] == [31, 32]


def test_an_embedded_module_of_format_1_launches():
    embedded = runpy.run_path(Path(__file__).parents[1] / "compile" / "data" / "format1.py")
    y, bins = np.zeros(40, np.float32), np.zeros(16, np.uint32)
    embedded["module"].set("bias", np.array([0.5, 0], np.float32))
    embedded["axpy"].over(40)(2, ramp(40), y, 40)
    embedded["hist_i32"].over(40)(np.arange(40, dtype=np.int32), bins, 40)
    assert_array_equal(y, 2 * ramp(40) + 0.5)
    assert bins.tolist() == [3] * 8 + [2] * 8
    with pytest.raises(TypeError, match="uint32"):
        embedded["hist_i32"].over(40)(np.arange(40, dtype=np.int32), bins.view(np.int32), 40)


def test_device_printf_shows(python):
    finished = python(r"""
        import cudrv
        cudrv.kernel('__global__ void hello(int n) { printf("hello %d\\n", n); }', "hello")[1, 1](7)
    """)
    assert (finished.stdout, finished.stderr) == ("hello 7\n", "")
