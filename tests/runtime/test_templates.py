"""Deduced template arguments, keywords, kernels with no name, and `over` an array."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from shared_kernels import is_repeated

import cudrv
from cudrv._compile import deduction, inputs

pytestmark = pytest.mark.usefixtures("state")

AXPY = r"""
template <int Times, class T> __global__ void axpy(T a, const T* __restrict__ x, T y[]) {
    y[threadIdx.x] += T(Times) * a * x[threadIdx.x];
}"""
axpy = cudrv.kernel(AXPY, "axpy<3>")
scale = cudrv.kernel("__global__ void scale(float* target, float in, int, int timeline) { *target *= in + timeline; }")


@pytest.mark.parametrize("make", [np.asarray, cudrv.asarray])
def test_one_launcher_serves_every_dtype_and_scalars_follow(make):
    launch = axpy[1, 2]
    for dtype, a in [(np.float64, 0.1), (np.int32, 2), (np.float64, 0.1)]:
        x, y = make(np.array([1, 2], dtype)), make(np.zeros(2, dtype))
        assert is_repeated(lambda: launch(a, x, y))  # noqa: B023
        assert np.allclose(y, [12 * a, 24 * a], rtol=1e-14)
    with pytest.raises(TypeError, match=r"\(int a\) of axpy<3, int>: got the float"):
        launch(0.5, np.ones(2, np.int32), np.ones(2, np.int32))


def test_an_instance_is_built_once_and_takes_every_form_of_launch():
    x, y, stream = np.ones(2, np.int32), cudrv.zeros(2, np.int32), cudrv.Stream()
    axpy[1, 2](1, x, y)
    before = cudrv.stats()
    axpy.configure(1, 2, stream=stream)(y=y, a=1, x=cudrv.readonly(x))
    axpy.over(y, block=2)(1, x, y)
    resident = cudrv.asarray(x)
    assert is_repeated(lambda: axpy.configure(1, 2, stream=stream)(1, resident, y=y))
    assert np.asarray(y).tolist() == [21, 21]
    assert (cudrv.stats().compiles, cudrv.stats().cache_hits) == (before.compiles, before.cache_hits)
    pickle.loads(pickle.dumps(axpy))[1, 2](1, x, x)
    assert x.tolist() == [4, 4]


def test_held_arrays_that_are_out_of_date_are_not_fetched():
    x, y = np.ones(2, np.int32), np.zeros(2, np.int32)
    with cudrv.run(x, y):
        before = cudrv.stats().downloads
        assert is_repeated(lambda: axpy.over(y, block=2)(1, x, y))
        assert cudrv.empty_like(y).shape == (2,) and cudrv.stats().downloads == before
    assert y.tolist() == [12, 12]


def test_views_lists_halves_and_defaults():
    k = cudrv.kernel(
        r"""#include <cudrv.h>
        namespace deep {
        template <typename T, int N, int Twice = 2 * N, class U = int>
        __global__ void k(cudrv::view<const T, N> v, U** out) { *out[0] = U(float(*v.data) + Twice + sizeof(T)); }
        }"""
    )
    k[1, 1](np.full((1, 1, 1), 0.5, np.float16), [out := np.zeros(1)])
    assert out[0] == 8.5 and k.name == "deep::k"


def test_what_cannot_be_deduced_is_named():
    x = np.ones(2, np.float32)
    with pytest.raises(cudrv.CompileError, match=r"Times of axpy cannot be deduced.*axpy<Times, T>"):
        cudrv.kernel(AXPY)[1, 1](1, x, x)
    with pytest.raises(TypeError, match=r"T of axpy cannot be deduced: it is float32 for x and float64 for y"):
        axpy[1, 1](1, x, np.ones(2))
    with pytest.raises(TypeError, match=r"T of axpy cannot be deduced: x or y would decide it"):
        axpy[1, 1](1, None, None)
    with pytest.raises(TypeError, match=r"T of axpy cannot be deduced: x has the dtype"):
        axpy[1, 1](1, x.view("f4,f4"), None)
    with pytest.raises(TypeError, match="Missing: y"):
        axpy[1, 1](1, x)
    with pytest.raises(cudrv.CompileError, match=r"no signature until a call decides T.*axpy<3, T>"):
        axpy.signature  # noqa: B018


@pytest.mark.parametrize(
    ("source", "name", "options", "expected"),
    [
        ("template <class T> __global__ void k(T* a);", "k<float>", [], None),
        ("template <int N, class T = float4> __global__ void k(T* a);", "k<2>", [], None),
        ("template <int N, class T> __global__ void k(T* a);", "k<BOTH>", ["-DBOTH=2,int"], None),
        ("template <class... T> __global__ void k(T*... a);", "k<>", [], None),
        ("template <class T> __global__ void k(T* a); __global__ void k(int* a);", "k", [], None),
        ("template <class T> __global__ void k(T* a); template __global__ void k<int>(int*);", "k", [], [[0]]),
        ("template <class T> __global__ void __launch_bounds__(8) k(T a, Of<T>* b, T const *const c);", "k", [], [[2]]),
        ("template <class T> __global__ void k(cuda::std::complex<T>* a, ::cuda::std::span<T> b);", "k", [], [[0, 1]]),
        (
            "template <class T, class U> __global__ void k(mdspan<U, dextents<int, 2>> a, T m[][4]);",
            "k",
            [],
            [[1], [0]],
        ),
    ],
)
def test_which_parameters_decide(source, name, options, expected):
    found = deduction.for_name(inputs.from_source(source, [name], options).request, name)
    assert (found and [[clue.position for clue in each.clues] for each in found.unknowns]) == expected


def test_a_template_is_in_no_cycle():
    k, x = cudrv.kernel(AXPY, "axpy<3>"), np.ones(1, np.int32)
    k[1, 1](1, x, x)
    instances = weakref.ref(k._instances)
    gc.disable()
    try:
        del k
        assert instances() is None
    finally:
        gc.enable()


def test_keywords_are_the_names_in_the_source():
    d, launch = cudrv.asarray(np.ones(1, np.float32)), scale[1, 1]
    assert is_repeated(lambda: launch(d, 1, 0, timeline=1))
    assert d[0] == 16
    with pytest.raises(TypeError, match=r"takes 4 argument.*got 3. Missing: int\."):
        launch(timeline=1, target=d, **{"in": 1})
    with pytest.raises(TypeError, match=r"scale\(\) got an unexpected keyword argument 'a3'"):
        launch(d, 1, 0, a3=1)
    with pytest.raises(TypeError, match="multiple values for argument 'target'"):
        launch(d, 1, 0, 1, target=d)
    with pytest.raises(TypeError, match=r"takes 4 argument.*got 5"):
        launch(d, 1, 0, 1, 1)


def test_a_name_is_needed_unless_there_is_one_kernel():
    one = (
        "// __global__ void old();\n#define K(name) __global__ void name()\n__global__ void k(); __global__ void k() {}"
    )
    assert cudrv.kernel(one).name == "k"
    with pytest.raises(TypeError, match="2 kernels: k, a::b::other"):
        cudrv.kernel(one + "namespace a::b { namespace { __global__ void other() {} } }")
    with pytest.raises(TypeError, match="no __global__ function"):
        cudrv.kernel("__device__ int f();")


@pytest.mark.parametrize(
    ("n", "threads"),
    [
        (np.zeros((2, 3, 5)), (5, 3, 2)),
        (np.zeros((2, 3, 4, 5)), (5, 4, 6)),
        (np.array([7, 9]), (2, 1, 1)),
        (np.array(2.5), (1, 1, 1)),
        (np.array(7), (7, 1, 1)),
        (np.int64(7), (7, 1, 1)),
        ((2, 3), (2, 3, 1)),
    ],
)
def test_over_puts_an_arrays_last_axis_on_x(n, threads):
    k = cudrv.kernel("__global__ void k(int* out) { out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z; }")
    for each in (n, cudrv.asarray(n)) if getattr(n, "ndim", 0) else (n,):
        k.over(each, block=1)(out := np.zeros(3, np.int32))
        assert tuple(out) == threads
