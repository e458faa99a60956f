"""check-bounds: what it finds, what it says, and what it leaves alone."""

import re

import numpy as np
import pytest

import cudrv
from cudrv.state import get_runtime

SOURCE = r"""
#include <cudrv.h>
#define EACH(i) for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
struct Pair { float* values; long long at; };
struct Shape { __device__ virtual float area() const = 0; };
struct Square : Shape { float side; __device__ float area() const override { return side * side; } };
__constant__ float weights[4] = {1, 2, 3, 4};
__device__ float total[2];
__device__ float* allocated;
extern __shared__ float dynamic[];
__device__ __noinline__ float load(const float* p, int i) { return p[i]; }
__device__ __noinline__ float measure(const Shape* shape) { return shape->area(); }
__device__ float twice(float v) { return 2 * v; }
__device__ float (*chosen)(float) = twice;

__global__ void copy(const float* x, float* y, long long n) {
    EACH(i) y[i] = x[i];  // the copy
}
__global__ void put(float* y, long long i) { y[i] = 1; }
__global__ void bump(int* bins, int i) { atomicAdd(bins + i, 1); }
__global__ void wide(const float* x, int i, float* y) { *y = ((const float4*)x)[i].x + ((const float4*)x)[i].w; }
__global__ void odd(char* y, int i) { *(int*)(y + i) = 1; }
__global__ void either(float* x, float* y, int which, int i) { (which ? y : x)[i] = 1; }
__global__ void tiles(float* y, int i) {
    __shared__ float first[8], second[8];
    second[threadIdx.x] = 5, first[threadIdx.x] = 4;
    __syncthreads();
    if (threadIdx.x == 0) first[i] = 1;
    __syncthreads();
    y[threadIdx.x] = first[threadIdx.x] + second[threadIdx.x];
}
__global__ void sized(float* y, int i, int j) { dynamic[i] = 3; *y = load(dynamic, j); }
__global__ void locals(float* y, int i, int j) {
    float own[6];
    for (int k = 0; k < 6; k++) own[k] = k;
    own[i] = 10;
    *y = load(own, j);
}
__global__ void variables(float* y, int i, int j) { *y = total[j] += weights[i]; }
__global__ void indirect(const float* x, float* y, int i) { *y = load(x, i); }
__global__ void rows(float** table, int row, int i) { table[row][i] += 1; }
__global__ void wild(unsigned long long address) { *(float*)address = 1; }
__global__ void boxed(Pair pair) { pair.values[pair.at] = 1; }
__global__ void allocate() { allocated = new float[4]; allocated[3] = 100; }
__global__ void everything(float* y, const __grid_constant__ float4 given) {
    Square square;
    square.side = 3;
    *y = load(weights, 1) + load(total, 0) + load(allocated, 3) + measure(&square) + chosen(1) + load(&given.x, 2);
    delete[] allocated;
}
__global__ void narrow(unsigned char* y, int i) {
    unsigned *word = (unsigned*)((size_t)(y + i) & ~3ull), old = *word, seen;
    while ((seen = atomicCAS(word, old, old + (1 << 8 * (i % 4)))) != old) old = seen;
}
__global__ void viewed(cudrv::view<float, 2> a, int i, int j) { a(i, j) = 1; }
__global__ void endless(const float* x, int* y) { int i = 0; while (x[i] != 7) i++; *y = i; }
"""
kernels = cudrv.module(
    SOURCE, [line.split()[2].partition("(")[0] for line in SOURCE.splitlines() if line.startswith("__global__")]
)


@pytest.fixture(autouse=True)
def _checked(state):
    cudrv.configure(flags="check-bounds")


def floats(n=1):
    return np.zeros(n, np.float32)


def raises(pattern):
    return pytest.raises(cudrv.BoundsError, match=re.compile(pattern, re.DOTALL))


@pytest.mark.parametrize("place", [np.asarray, cudrv.asarray, cudrv.use])
def test_the_report_has_all_that_is_needed_and_the_process_carries_on(place):
    x, y = place(np.arange(41, dtype=np.float32)), place(floats(40))
    line = 1 + SOURCE.splitlines().index("    EACH(i) y[i] = x[i];  // the copy")
    with pytest.raises(cudrv.BoundsError) as caught:
        kernels["copy"][2, 32](x, y, 41)
    assert str(caught.value).startswith(
        "copy wrote index 40 of parameter 1 (float* y), whose length is 40, in block (1, 0, 0), thread (8, 0, 0), "
        f"at <kernel>:{line}:\n    EACH(i) y[i] = x[i];"
    )
    assert isinstance(caught.value, cudrv.Error)
    kernels["copy"][2, 32](x[1:], y, 40)
    assert np.asarray(y).tolist() == list(range(1, 41))


def test_a_view_is_judged_by_its_own_extent_even_beside_another_argument():
    d = cudrv.zeros(12, np.float32)
    assert d.ptr  # so kernels may reach all of it by address
    with raises("wrote index 4 .*length is 4"):
        kernels["copy"][1, 1](d[8:], d[4:8], 4), kernels["put"][1, 1](d[4:8], 4)
    with raises("wrote index -1 "):
        kernels["put"][1, 1](d[4:8], -1)
    with raises(r"read index 4 of parameter 0 \(const float\* x\)"):
        kernels["copy"][1, 1](d[:4], d[4:], 5)
    assert not np.asarray(d).any()


def test_atomics_wide_loads_and_misaligned_accesses():
    with raises("bump updated index 3 .*bins"):
        kernels["bump"][1, 1](np.zeros(3, np.int32), 3)
    with raises("read index 7 .*length is 7"):
        kernels["wide"][1, 1](floats(7), 1, floats())
    with raises("4 bytes at an address that is no multiple of 4: index 2 "):
        kernels["odd"][1, 1](np.zeros(16, np.int8), 2)
    with raises(r"index 2 of parameter 1 \(float\* y\)"):
        kernels["either"][1, 1](floats(100), floats(2), 1, 2)
    with raises(r"index 3 of parameter 0 \(float\* y\), which is None"):
        kernels["put"][1, 1](None, 3)


def test_shared_memory():
    with raises("wrote index 8 of the __shared__ variable first, whose length is 8"):
        kernels["tiles"][1, 8](y := floats(8), 8)
    assert (y == 9).all()
    launch = kernels["sized"].configure(1, 1, shared=16)
    launch(y, 3, 3)
    assert y[0] == 3
    with raises("wrote index 4 of the extern __shared__ variable dynamic, whose length is 4"):
        launch(y, 4, 0)
    for j in (4, 100_000):
        with raises("sized read .*return p.i."):
            launch(y, 0, j)


def test_locals_and_variables():
    kernels["locals"][1, 1](y := floats(), 5, 5)
    assert y[0] == 10
    with raises("its local variables"):
        kernels["locals"][1, 1](y, 1000, 0)
    with raises("read index 4 of the __constant__ variable weights"):
        kernels["variables"][1, 1](y, 4, 0)
    with raises("index 2 of the __device__ variable total"):
        kernels["variables"][1, 1](y, 0, 2)


def test_variables_keep_their_values_as_the_flag_comes_and_goes():
    launch, y = kernels["variables"][1, 1], floats()
    for number, flags in enumerate([None] * 3 + ["check-bounds"] * 2 + [None, "check", None], 1):
        cudrv.configure(flags=flags)
        launch(y, 1, 1)
        assert y[0] == kernels.get("total")[1] == 2 * number
    cudrv.configure(flags="check-bounds")
    with raises("weights"):
        launch(y, 4, 0)


def test_pointers_that_cannot_be_followed():
    d = cudrv.asarray(np.arange(8, dtype=np.float32))
    kernels["indirect"][1, 1](d[:4], y := floats(), 3)
    assert y[0] == 3
    with raises("indirect read address"):
        kernels["indirect"][1, 1](d[:4], y, 4)
    arrays = [cudrv.zeros(3, np.float32) for _ in range(20)]
    table = np.array([each.ptr for each in arrays], np.uint64)
    for row in range(20):
        kernels["rows"][1, 1](table, row, 2)
    kernels["wild"][1, 1](arrays[0].ptr)
    kernels["boxed"][1, 1](np.array([(arrays[0].ptr, 1)], "u8,i8")[0])
    assert np.asarray(arrays[0]).tolist() == [1, 1, 1]
    with raises("in no argument"):
        kernels["rows"][1, 1](table, 7, 3)
    with raises("in no argument"):
        kernels["boxed"][1, 1](np.array([(arrays[0].ptr, 3)], "u8,i8")[0])
    with raises("wild wrote address 0xdeadbeef000"):
        kernels["wild"][1, 1](0xDEADBEEF000)
    with raises("null pointer"):
        kernels["wild"][1, 1](0)


def test_views_dicts_and_lists():
    d = cudrv.zeros((4, 4), np.float32)
    kernels["viewed"][1, 1](d[2:0:-1], 1, 3)
    with raises(r"index -1 of parameter 0 \(cudrv::view<float, 2> a\), whose length is 8"):
        kernels["viewed"][1, 1](d[2:0:-1], 2, 3)
    kernels["boxed"][1, 1]({"values": d[0], "at": 3})
    with raises(r"index 4 of parameter 0 \(float\* pair.values\), whose length is 4"):
        kernels["boxed"][1, 1]({"values": d[0], "at": 4})
    kernels["rows"][1, 1]([plain := floats(2), d[2]], 0, 1)
    with raises("in no argument"):
        kernels["rows"][1, 1]([plain, d[2]], 1, 4)
    assert plain.tolist() == [0, 1] and np.flatnonzero(np.asarray(d)).tolist() == [3, 7]


def test_memory_that_another_library_allocated_may_be_reached_by_address():
    driver = get_runtime().driver
    theirs = driver.malloc(4096)
    kernels["wild"][1, 1](theirs + 4092)
    kernels["rows"][1, 1](np.array([theirs], np.uint64), 0, 1023)
    driver.free(theirs)
    with raises("in no argument"):
        kernels["wild"][1, 1](theirs)


def test_correct_code_draws_no_complaint():
    kernels.set("total", floats(2) + 5)
    kernels["allocate"][1, 1]()
    kernels["everything"][1, 1](y := floats(), (0, 0, 1000, 0))
    assert y[0] == 2 + 5 + 100 + 9 + 2 + 1000
    kernels["narrow"][1, 3](counts := np.zeros(5, np.uint8), 4)
    assert counts[4] == 3


def test_a_search_that_runs_off_the_end_still_ends():
    with raises("read index 3 "):
        kernels["endless"][1, 1](floats(3), np.zeros(1, np.int32))


def test_streams_and_graphs_are_checked():
    d = cudrv.zeros(4, np.float32)
    with raises("index 4 "):
        kernels["put"].configure(1, 1, stream=cudrv.Stream())(d, 4)
    with cudrv.capture() as graph:
        kernels["put"][1, 1](d, 0)
        kernels["put"][1, 1](d[:2], 2)
        d[3:] = 5
    with raises("index 2 "):
        graph.launch()
    assert np.asarray(d).tolist() == [1, 0, 0, 5]


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_a_file_is_named_with_its_line(tmp_path, options):
    (tmp_path / "store.h").write_text("\n\ninline __device__ void store(int* p) {\n    *p = 1;\n}\n")
    (tmp_path / "k.cu").write_text('#include "store.h"\n__global__ void k(int* y) { store(y + 2); }\n')
    with raises(re.escape(f"{tmp_path}/store.h:4:\n    *p = 1;")):
        cudrv.kernel(tmp_path / "k.cu", "k", options=options)[1, 1](np.zeros(2, np.int32))


def test_an_embedded_module_is_checked_and_the_checked_copy_is_cached(python, tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(int* y) { y[2] = 1; }\n")
    script = """
        import subprocess, sys, cudrv, numpy as np
        if len(sys.argv) > 1:
            subprocess.run([sys.executable, *"-m cudrv embed k.cu -k k --arch sm_80 -o made.py".split()], check=True)
        import made
        try:
            made.k[1, 1](np.zeros(2, "i4"))
        except cudrv.BoundsError as error:
            print(cudrv.stats().compiles, error)
    """
    first = python(script, "embed", CUDRV_FLAGS="check-bounds")
    assert "k wrote index 2 of parameter 0 (int* y)" in first.stdout, first.stderr
    assert python(script, CUDRV_FLAGS="check-bounds").stdout.startswith("0 k wrote index 2")


@pytest.mark.gpu
def test_a_tensor_is_judged_by_its_own_extent():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), raises("index 4 .*length is 4"):
        kernels["put"][1, 1](tensor[:4], 4)
    kernels["wild"][1, 1](tensor.data_ptr())
    assert tensor.tolist() == [1] + [0] * 7
