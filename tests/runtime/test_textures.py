"""Texture: what kernels read from one, what is refused, and how long its memory lasts."""

import pickle

import numpy as np
import pytest

import cudrv
from cudrv._sim import Simulator
from cudrv.state import State

pytestmark = pytest.mark.usefixtures("state")

MIB = 1 << 20
SOURCE = r"""
template <class T, int N> __global__ void sample(cudaTextureObject_t t, const float* at, T* out) {
    const float* p = at + N * blockIdx.x;
    if constexpr (N == 1) out[blockIdx.x] = tex1D<T>(t, p[0]);
    if constexpr (N == 2) out[blockIdx.x] = tex2D<T>(t, p[0], p[1]);
    if constexpr (N == 3) out[blockIdx.x] = tex3D<T>(t, p[0], p[1], p[2]);
}
__global__ void fetch(cudaTextureObject_t t, float* out) { *out = tex1Dfetch<float>(t, 0); }
"""
SAMPLERS = [("float", 1), ("float", 2), ("float", 3), ("float2", 1), ("float4", 3), ("uchar4", 2), ("int", 2)]
kernels = cudrv.module(SOURCE, ["fetch", *(f"sample<{kind}, {n}>" for kind, n in SAMPLERS)])
line = kernels["sample<float, 1>"]


def sample(texture, at, kind="float"):
    """Each row of `at` is a position, x first."""
    at = np.array(at, np.float32).reshape(len(at), -1)
    kernel = kernels[f"sample<{kind}, {at.shape[1]}>"]
    lanes = (int(kind[-1]),) if kind[-1].isdigit() else ()
    kernel[len(at), 1](texture, at, out := np.zeros((len(at), *lanes), kernel.signature[2].dtype))
    return out


def read(texture, shape, kind="float"):
    out = sample(texture, [np.add(index[::-1], 0.5) for index in np.ndindex(shape)], kind)
    return out.reshape(shape + out.shape[1:])


def ramp(shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) - 3).reshape(shape).astype(dtype)


@pytest.mark.parametrize("place", [np.asarray, cudrv.asarray, cudrv.use])
@pytest.mark.parametrize(
    ("shape", "ndim", "dtype", "kind"),
    [
        ((7,), 1, "f4", "float"),
        ((1,), 1, "f4", "float"),
        ((5, 7), 2, "f4", "float"),
        ((1, 7), 2, "f2", "float"),
        ((3, 5, 7), 3, "f4", "float"),
        ((1, 1, 7), 3, "f4", "float"),
        ((7, 2), 1, "f4", "float2"),
        ((3, 5, 7, 4), 3, "f4", "float4"),
        ((5, 7, 4), 2, "u1", "uchar4"),
        ((5, 7), 2, "i1", "int"),
        ((5, 7), 2, "u2", "int"),
        ((5, 7), 2, "i4", "int"),
    ],
)
def test_every_texel_is_read(place, shape, ndim, dtype, kind):
    a = ramp(shape, dtype)
    np.testing.assert_array_equal(read(cudrv.Texture(place(a.copy())), shape[:ndim], kind), a)


def test_any_layout_is_copied_as_it_stands():
    a = ramp((6, 7))
    d, small = cudrv.asarray(a), cudrv.asarray(a.astype("i1"))
    textures = [cudrv.Texture(each) for each in (a.T, a.astype(">f4"), d.T, d[1:], d[::2])]
    expected = [each.copy() for each in (a.T, a, a.T, a[1:], a[::2])]
    np.testing.assert_array_equal(read(cudrv.Texture(small[1:]), (5, 7), "int"), a[1:])
    a[...] = d[...] = 0
    for texture, texels in zip(textures, expected, strict=True):
        np.testing.assert_array_equal(read(texture, texels.shape), texels)


def test_a_held_array_gives_its_results_and_a_device_array_stays_on_the_device():
    a = ramp(5)
    with cudrv.run(a):
        cudrv.use(a).fill(9)
        assert read(cudrv.Texture(a), (5,)).tolist() == [9] * 5
    d = cudrv.asarray(a)
    before = cudrv.stats().downloads
    cudrv.Texture(d)
    assert cudrv.stats().downloads == before


@pytest.mark.parametrize(
    ("settings", "at", "expected"),
    [
        ({}, [-3, 1.9, 9], [10, 20, 80]),
        ({"filter": "linear"}, [0, 1, 1.75, 9], [10, 15, 25, 80]),
        ({"address": "border"}, [-0.5, 0.5, 4.5], [0, 10, 0]),
        ({"address": "border", "filter": "linear"}, [0, 0.5, 2, 4], [5, 10, 30, 40]),
        ({"normalized": True}, [0.3, 0.6, 1.3], [20, 40, 80]),
        ({"normalized": True, "address": "wrap"}, [-0.1, 1.3], [80, 20]),
        ({"normalized": True, "address": "mirror"}, [-0.1, 1.3], [10, 40]),
    ],
)
def test_filters_and_address_modes(settings, at, expected):
    a = np.float32([10, 20, 40, 80])
    assert sample(cudrv.Texture(a, **settings), at).tolist() == expected
    middle = 0.5 if settings.get("normalized") else 1.5
    rows, volume = np.tile(a[:, None], 3), np.tile(a[:, None, None], (3, 3))
    assert sample(cudrv.Texture(rows, **settings), [(middle, y) for y in at]).tolist() == expected
    assert sample(cudrv.Texture(volume, **settings), [(middle, middle, z) for z in at]).tolist() == expected


@pytest.mark.parametrize(
    ("array", "settings", "error", "words"),
    [
        (np.zeros(3), {}, TypeError, "cannot hold float64.*float32"),
        (np.zeros(3, "u1"), {"filter": "linear"}, TypeError, "Only floats"),
        ([1.0], {}, TypeError, "not a list"),
        (ramp(3), {"filter": "liner"}, ValueError, "Did you mean linear"),
        (ramp(3), {"address": "wrap"}, ValueError, "normalized=True"),
        (ramp(3), {"channels": 3}, ValueError, "1, 2 or 4"),
        (ramp(3), {"channels": 2}, ValueError, "last axis"),
        (ramp((2, 2, 2, 3)), {}, ValueError, "one to three axes"),
        (ramp((0, 3)), {}, ValueError, "not empty"),
        (np.zeros(MIB, "u1"), {}, ValueError, "too large.*allows"),
    ],
)
def test_what_cannot_be_a_texture(array, settings, error, words):
    with pytest.raises(error, match=words):
        cudrv.Texture(array, **settings)
    assert cudrv.stats().live_bytes == 0


def test_wrong_arguments_are_refused_even_when_warm():
    texture, square = cudrv.Texture(ramp(3)), ramp((4, 4))
    at, out = cudrv.zeros(1, "f4"), cudrv.zeros(1, "f4")
    for _ in range(4):
        line[1, 1](texture, at, out)
    for array in (square, at):
        with pytest.raises(TypeError, match=r"cudrv\.Texture\(a\)"):
            line[1, 1](array, at, out)
    with pytest.raises(TypeError, match="Declare the parameter as a cudaTextureObject_t"):
        line[1, 1](texture, texture, out)
    with pytest.raises(TypeError, match="read with tex2D, but the kernel uses only tex1D"):
        line[1, 1](cudrv.Texture(ramp((3, 3))), at, out)
    with pytest.raises(TypeError, match="write tex1D"):
        kernels["fetch"][1, 1](texture, out)
    with pytest.raises(TypeError, match="pass channels=1"):
        read(cudrv.Texture(square), (4, 4))
    np.testing.assert_array_equal(read(cudrv.Texture(square, channels=1), (4, 4)), square)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(texture)
    with State() as other:
        foreign = cudrv.Texture(ramp(3))
    with pytest.raises(ValueError, match="belongs to"):
        line[1, 1](foreign, at, out)
    other.close()


@pytest.mark.parametrize("flags", ["", "check"])
def test_a_texture_may_be_a_field(flags):
    cudrv.configure(flags=flags)
    in_struct = cudrv.kernel("""struct Job { float* out; cudaTextureObject_t t; };
        __global__ void in_struct(Job job) { *job.out = tex1D<float>(job.t, 1.5f); }""")
    for value in range(4):
        job = {"out": np.zeros(1, "f4"), "t": cudrv.Texture(np.float32([-1, value]))}
        in_struct[1, 1](job)
        assert job["out"] == value


def test_memory_summary_lists_it_under_its_line_until_it_is_freed():
    texture = cudrv.Texture(np.zeros((512, 512), np.float32))
    (line,) = cudrv.memory_summary().lines
    assert line[2:] == ("texture = cudrv.Texture(np.zeros((512, 512), np.float32))", 1, MIB, 0, MIB)
    assert cudrv.memory_summary().live_bytes == cudrv.stats().live_bytes
    del texture
    cudrv.synchronize()
    assert cudrv.memory_summary().lines == []


def test_it_counts_towards_the_limit_and_makes_room():
    cudrv.configure(memory_limit=3 * MIB)
    a = np.full((512, 512), 7, np.float32)
    arrays = [cudrv.asarray(a + index) for index in range(3)]
    textures = [cudrv.Texture(a), cudrv.Texture(arrays[1])]
    assert cudrv.stats().evictions >= 2
    textures.append(cudrv.Texture(arrays[2]))  # there is no room for its source as well
    assert cudrv.stats().live_bytes == cudrv.stats().peak_bytes == 3 * MIB
    for make in (cudrv.Texture, cudrv.asarray):
        with pytest.raises(cudrv.OutOfMemoryError, match="textures"):
            make(a)
    with pytest.raises(cudrv.OutOfMemoryError):
        cudrv.configure(memory_limit=MIB)
    cycle = [textures.pop(0)]
    cycle.append(cycle)
    del cycle
    cudrv.Texture(a)
    assert [sample(texture, [(0, 0)]).item() for texture in textures] == [8, 9]
    assert [array[0, 0] for array in arrays] == [7, 8, 9]


@pytest.mark.sim
@pytest.mark.parametrize("simulator", [Simulator(capacity=MIB + MIB // 2)])
def test_it_makes_room_on_a_full_device(simulator):
    a = np.ones((512, 512), np.float32)
    d = cudrv.asarray(a)
    assert sample(cudrv.Texture(a), [(0, 0)]) == 1
    assert cudrv.stats().evictions == 1
    with pytest.raises(cudrv.OutOfMemoryError):
        cudrv.Texture(np.tile(a, 2))
    assert (d[0, 0], cudrv.stats().live_bytes, simulator.violations) == (1, 0, [])


def test_it_outlasts_the_work_and_the_graph_that_read_it():
    at, outs = cudrv.zeros(1, "f4"), [cudrv.zeros(1, "f4") for _ in range(6)]
    before = cudrv.stats().live_bytes
    with cudrv.Stream() as stream:
        for value, out in enumerate(outs):
            line.configure(1, 1, stream=stream)(cudrv.Texture(np.float32([value])), at, out)
        assert [out.item() for out in outs] == list(range(6))
    texture = cudrv.Texture(np.float32([42]))
    with cudrv.capture() as graph:
        line[1, 1](texture, at, outs[0])
        with pytest.raises(cudrv.Error, match="cannot be captured"):
            cudrv.Texture(ramp(3))
    del texture
    cudrv.synchronize()
    cudrv.reclaim()
    assert cudrv.stats().live_bytes > before
    graph.launch()
    graph.close()
    assert outs[0].item() == 42
    cudrv.synchronize()
    cudrv.reclaim()
    assert cudrv.stats().live_bytes == before


@pytest.mark.sim
def test_closing_a_state_frees_its_textures(state, simulator):
    keeper = State("sim", _library_used=simulator)  # or the context's end would free them
    texture = cudrv.Texture(ramp(3))
    assert simulator.allocations()
    state.close()
    assert not simulator.allocations(), texture
    keeper.close()


@pytest.mark.gpu
def test_a_tensor_may_be_the_source_but_its_graph_cannot_take_a_texture():
    torch = pytest.importorskip("torch")
    texture = cudrv.Texture(torch.arange(5, device="cuda", dtype=torch.float32) + 1)
    at, out = torch.full((1,), 2.5, device="cuda"), torch.zeros(1, device="cuda")
    for _ in range(4):
        line[1, 1](texture, at, out)
    assert out.item() == 3
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        out += 1
        with pytest.raises(cudrv.Error, match="takes a Texture"):
            line[1, 1](texture, at, out)
