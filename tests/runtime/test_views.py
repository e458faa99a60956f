"""cudrv::view, spans and mdspans."""

import ctypes

import numpy as np
import pytest
from shared_kernels import is_repeated

import cudrv

pytestmark = pytest.mark.usefixtures("state")

SOURCE = r"""
#include <cudrv.h>
using cudrv::view;
__global__ void add(view<const int, 2> a, view<int, 2> b) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (b.contains(y, x)) b(y, x) += a(y, x) + 1000 * y;
}
__global__ void put(view<int, 2> b) { for (int i = 0; i < b.size(); i++) b(i / b.shape[1], i % b.shape[1]) = i; }
__global__ void describe(view<const int, 2> a, long long* out) {
    out[0] = a.shape[0], out[1] = a.shape[1], out[2] = a.strides[0], out[3] = a.strides[1], out[4] = !a.data;
}
__global__ void green(view<const uchar4, 2> image, int* out) { *out = image(1, 2).y; }
"""
m = cudrv.module(SOURCE, ["add", "put", "describe", "green"], options=["-DN=3", "-DT=nothing"])
standard = cudrv.module(
    r"""
#include <cuda/std/mdspan>
#include <cuda/std/span>
using namespace cuda::std;
template <class M> __global__ void mark(M m) {
    for (int i = 0; i < m.extent(0); i++) for (int j = 0; j < m.extent(1); j++) m(i, j) += 100 * i + j;
}
typedef mdspan<int, extents<short, dynamic_extent, 4>> Right;
typedef mdspan<int, dextents<size_t, 2>, layout_left> Left;
typedef mdspan<int, extents<int, 3, dynamic_extent>, layout_stride> Strided;
__global__ void spans(span<const int, 3> weights, span<int> out) { for (int& each : out) each += weights.back(); }
""",
    ["mark<Right>", "mark<Left>", "mark<Strided>", "spans"],
)

WINDOWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "inside": lambda a: a[1:-1, 2:-1],
    "reversed": lambda a: a[::-1, ::-2],
    "column": lambda a: a[:, 3:4],
    "empty": lambda a: a[:, :0],
}


def grid(rows=6, columns=8):
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns).copy()


def add(a, b):
    m["add"].over(b)(a, b)


def add_on_host(a, b):
    b += a + 1000 * np.arange(len(b), dtype=np.int32)[:, None]


def moved():
    stats = cudrv.stats()
    return stats.bytes_uploaded, stats.bytes_downloaded


class Foreign:
    """Another library's array, over a window of ours."""

    def __init__(self, window, **changes):
        self.window, self.shape = window, changes.get("shape", window.shape)
        self.__cuda_array_interface__ = window.__cuda_array_interface__ | changes


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("where", ["plain", "swapped", "device", "use", "held", "foreign"])
def test_any_layout_is_read_and_written(window, where):
    expected, source = grid(), 3 * grid()
    a, b = (each.astype(">i4" if where == "swapped" else "i4") for each in (source, expected))
    if where in ("device", "foreign", "use"):
        a, b = map(cudrv.use if where == "use" else cudrv.asarray, (a, b))
    wrap = Foreign if where == "foreign" else lambda each: each
    with cudrv.run(*[a, b] * (where == "held")):
        for _ in range(4):
            add(wrap(window(a)), wrap(window(b)))
            add_on_host(window(source), window(expected))
    assert np.array_equal(b, expected) and np.array_equal(a, source)


@pytest.mark.parametrize("make", [cudrv.asarray, cudrv.use, lambda a: (cudrv.use(a), a)[1]])
@pytest.mark.parametrize("window", list(WINDOWS.values())[:-1], ids=list(WINDOWS)[:-1])
def test_a_window_of_a_resident_array_moves_nothing_and_is_repeated(window, make):
    a, b, expected = make(grid()), make(grid()), grid()
    before = moved()
    assert is_repeated(lambda: add(window(a), window(b)))
    assert moved() == before and not cudrv.stats().evictions
    for _ in range(4):
        add_on_host(window(grid()), window(expected))
    assert np.array_equal(cudrv.peek(b), expected)


@pytest.mark.parametrize("make", [cudrv.asarray, lambda a: (cudrv.use(a), a)[1], lambda a: a])
def test_a_warm_launcher_notices_another_shape_or_strides(make):
    a, out = make(grid(8, 8)), cudrv.zeros(5, np.int64)
    describe = m["describe"][1, 1]
    for window in [a, a.T, a[::2], a[:4], a[:, ::-1]] * 3:
        describe(window, out)
        assert np.asarray(out)[:2].tolist() == [*window.shape]
        if window.shape == (8, 8):
            assert np.asarray(out)[2:4].tolist() == [each // 4 for each in window.strides]
    with pytest.raises(TypeError, match=r"takes 2 dimension.*has 1"):
        describe(a[0], out)
    with pytest.raises(TypeError, match="takes int32, but the array is float32"):
        describe(a.view(np.float32), out)


def test_a_window_is_repeated_while_tracing(tmp_path):
    a, b = grid(), grid()
    with cudrv.run(a, b), cudrv.tracing(tmp_path / "trace.jsonl"):
        assert is_repeated(lambda: add(a[:1, ::2], b[:1, ::-2]))
    assert b[0].tolist() == [0, 25, 2, 19, 4, 13, 6, 7]


def test_a_broadcast_is_read_and_only_its_own_bytes_go_up():
    row, b, before = np.arange(8, dtype=np.int32), cudrv.zeros((6, 8), np.int32), moved()
    add(np.broadcast_to(row, (6, 8)), b)
    assert moved()[0] == before[0] + row.nbytes
    assert np.array_equal(b, row + 1000 * np.arange(6)[:, None])
    for broadcast in (np.broadcast_to(row, (6, 8)), Foreign(b, strides=(0, 4))):
        with pytest.raises(ValueError, match="its elements overlap"):
            add(grid(), broadcast)


def test_the_gaps_of_a_plain_window_do_not_travel():
    b, before = grid(), moved()
    m["put"][1, 1](b[:, 1:3])
    assert moved()[1] == before[1] + 6 * 2 * 4


@pytest.mark.parametrize("flags", ["", "check-host"])
def test_writeonly_spares_the_gaps(flags):
    cudrv.configure(flags=flags)
    b, expected = cudrv.asarray(grid()), grid()
    m["put"][1, 1](cudrv.writeonly(b[:, ::7]))
    expected[:, ::7] = np.arange(12).reshape(6, 2)
    assert np.array_equal(b, expected)
    with pytest.raises(TypeError, match="const, so it cannot be writeonly"):
        m["add"][1, 1](cudrv.writeonly(b), b)


def test_a_field_of_records_whose_stride_is_no_whole_number_of_elements_is_packed():
    records = np.zeros((2, 3), "u1,i4")
    m["put"][1, 1](records["f1"])
    assert records["f1"].tolist() == [[0, 1, 2], [3, 4, 5]] and not records["f0"].any()


def test_none_is_an_empty_view():
    m["describe"][1, 1](None, out := np.ones(5, np.int64))
    assert out.tolist() == [0, 0, 0, 0, 1]


def test_the_lanes_of_a_vector_are_the_last_axis():
    image, out = np.arange(48, dtype=np.uint8).reshape(3, 4, 4), np.zeros(1, np.int32)
    for each in (image, image[::-1], image[..., ::-1], cudrv.asarray(image)[:, ::-1]):
        m["green"][1, 1](each, out)
        assert out[0] == each[1, 2, 1]
    with pytest.raises(ValueError, match=r"last axis of 4.*\(3, 4, 3\)"):
        m["green"][1, 1](image[..., :3], out)


def test_the_signature_names_the_view_and_gives_its_dtype():
    a, b = m["add"].signature
    assert (a.ctype, b.ctype, a.dtype) == ("cudrv::view<const int, 2>", "cudrv::view<int, 2>", np.int32)


def test_nvcc_finds_the_header():
    from cudrv._compile import toolkit

    if toolkit.find_nvcc() is None:
        pytest.skip("nvcc is not installed")
    cudrv.kernel(SOURCE.replace("<cudrv.h>", '"cudrv.h"'), "put", compiler="nvcc")[1, 1]((b := grid(2, 2)).T)
    assert b.tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("layout", ["Right", "Left", "Strided"])
def test_an_mdspan_takes_a_host_array_in_any_layout(layout):
    for a in (grid(3, 4), grid(4, 3).T, grid(3, 8)[::-1, ::2], grid(3, 4).astype(">i4")):
        expected = a + 100 * np.arange(3)[:, None] + np.arange(4)
        standard[f"mark<{layout}>"][1, 1](a)
        assert np.array_equal(a, expected)


def test_an_mdspan_takes_a_device_array_whose_strides_it_can_express():
    for layout, suits, does_not in [("Right", "C", "F"), ("Left", "F", "C"), ("Strided", "window", "reversed")]:
        arrays = {name: cudrv.zeros((3, 4), np.int32) for name in ("C", "reversed")}
        arrays |= {"F": cudrv.zeros((4, 3), np.int32).T, "window": cudrv.zeros((3, 8), np.int32)[:, ::2]}
        arrays["reversed"] = arrays["reversed"][::-1]
        mark, a = standard[f"mark<{layout}>"], arrays[suits]
        assert is_repeated(lambda: mark[1, 1](a))  # noqa: B023
        assert np.array_equal(a, 4 * (100 * np.arange(3)[:, None] + np.arange(4)))
        with pytest.raises(ValueError, match="strides are"):
            mark[1, 1](arrays[does_not])


def test_a_static_extent_and_a_narrow_index_are_checked():
    with pytest.raises(ValueError, match="extent 1 is fixed at 4, but the array's is 5"):
        standard["mark<Right>"][1, 1](grid(3, 5))
    with pytest.raises(OverflowError, match="40000 elements"):
        standard["mark<Right>"][1, 1](grid(10000, 4))
    with pytest.raises(ValueError, match="fixed at 3, but the array's is 2"):
        standard["spans"][1, 1](np.ones(2, np.int32), grid())


def test_a_span_takes_an_array_or_the_struct_itself():
    class Span(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))

    weights, out, d = np.array([1, 2, 7], np.int32), grid(), cudrv.zeros(5, np.int32)
    assert is_repeated(lambda: standard["spans"][1, 1](weights, out))
    assert np.array_equal(out, grid() + 28)
    standard["spans"][1, 1](weights[::-1], Span(d.ptr, 4))
    assert np.asarray(d).tolist() == [1, 1, 1, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_real_libraries_windows_are_repeated(library):
    module = pytest.importorskip(library)
    make = module.asarray if library == "cupy" else lambda a: module.tensor(a, device="cuda")
    a, b, expected = make(grid()), make(grid()), grid()
    for window in (WINDOWS[name] for name in ("whole", "transposed", "inside", "column")):
        assert is_repeated(lambda: add(window(a), window(b)))  # noqa: B023
        for _ in range(4):
            add_on_host(window(grid()), window(expected))
    assert b.tolist() == expected.tolist()
