"""Strided slices and transposes of DeviceArrays, against NumPy's."""

import pickle

import numpy as np
import pytest

import cudrv

pytestmark = pytest.mark.usefixtures("state")

WINDOWS = {
    "transposed": lambda a: a.T,
    "inside": lambda a: a[1:-1, 2:-1],
    "every other": lambda a: a[::2, ::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "column": lambda a: a[:, 1, 2],
    "of a window": lambda a: a.T[::-2, 1:][:, ::2],
}


def numbers(dtype="i4", shape=(5, 6, 7)):
    return np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def moved():
    stats = cudrv.stats()
    return stats.bytes_uploaded, stats.bytes_downloaded


@pytest.mark.parametrize("make", [cudrv.asarray, cudrv.use])
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_a_window_is_read_assigned_and_copied_as_in_numpy(window, make):
    model = numbers()
    d = make(model.copy())
    part, expected = window(d), window(model)
    assert (part.shape, part.strides, part.nbytes) == (expected.shape, expected.strides, expected.nbytes)
    for found in (part, part.copy(), pickle.loads(pickle.dumps(part))):
        assert np.array_equal(found, expected)
    new = numbers(shape=expected.shape)[::-1]
    for value in (7, new, cudrv.asarray(new + 1), cudrv.asarray(new.T).T, new[0]):
        part[...] = value
        expected[...] = np.asarray(value)
        assert np.array_equal(d, model)
    with cudrv.modify(part) as view:
        view += 3
    expected += 3
    assert np.array_equal(d, model)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "V3", "V16", "i2,u1,i4"])
def test_elements_of_any_size_are_copied(dtype):
    model = numbers(dtype)
    d = cudrv.asarray(model)
    d[::2, 1:] = d[::-2, :-1]  # they overlap
    model[::2, 1:] = model[::-2, :-1].copy()
    assert np.asarray(d).tobytes() == model.tobytes()


def test_copying_and_filling_move_nothing_and_a_column_comes_down_alone():
    d = cudrv.zeros((300, 300), np.float32)
    before = moved()
    d[:, 3] = 5
    d[:, 4] = d[3].copy()
    assert moved() == before
    assert np.asarray(d[:, 4]).tolist() == [0, 0, 0, 5] + [0] * 296
    assert moved() == (before[0], before[1] + 1200)


def test_a_window_of_a_spilled_array():
    model = numbers()
    cudrv.configure(memory_limit=3 * 4096)
    d = cudrv.asarray(model)
    cudrv.zeros(3 * 4096, np.uint8)
    assert cudrv.stats().bytes_downloaded == model.nbytes
    d[:, ::2] = d[:, 1::2]
    model[:, ::2] = model[:, 1::2]
    assert np.array_equal(d.T, model.T)


def test_a_strided_copy_is_captured():
    source, target = cudrv.zeros((3, 4), np.int32), cudrv.zeros((4, 6), np.int32)
    with cudrv.capture() as graph:
        target[:, ::2] = source.T
        target[:, 1] = 9
    source[...] = values = numbers(shape=(3, 4))
    graph.launch()
    assert np.array_equal(target[:, ::2], values.T) and np.asarray(target[:, 1]).tolist() == [9] * 4


def test_an_empty_window_can_be_modified():
    with cudrv.modify(cudrv.zeros((3, 4))[:, :0]) as view:
        view[...] = 1
        assert view.shape == (3, 0)


def test_reshape_never_copies():
    d = cudrv.asarray(model := numbers())
    assert np.array_equal(d[::2].reshape(3, 42), model[::2].reshape(3, 42))
    with pytest.raises(ValueError, match=r"Reshape d.copy\(\)"):
        d.T.reshape(-1)


def test_a_pointer_refuses_a_strided_array_even_when_warm():
    first = cudrv.kernel("__global__ void k(float* a) { a[1] = 1; }", "k")[1, 1]
    d = cudrv.zeros((4, 4), np.float32)
    for _ in range(3):
        first(d)
    with pytest.raises(ValueError, match=r"not C-contiguous.*cudrv::view"):
        first(d.T)


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_exports_carry_the_strides(window):
    from cudrv._foreign import dlpack

    model = numbers()
    d = cudrv.asarray(model)
    part, expected = window(d), window(model)
    address = d.ptr + expected.ctypes.data - model.ctypes.data
    interface = part.__cuda_array_interface__
    assert (part.ptr, interface["data"][0], interface["strides"]) == (address, address, expected.strides)
    tensor, _ = dlpack.open_capsule(capsule := part.__dlpack__())
    assert (tensor.data, tuple(4 * each for each in tensor.strides[: tensor.ndim])) == (address, expected.strides)
    del capsule


def test_pytorch_is_refused_a_reversed_array_that_would_abort_it():
    consumer = {"__name__": "torch.utils.dlpack", "d": cudrv.zeros(4)[::-1]}
    with pytest.raises(BufferError, match="negative strides"):
        eval("d.__dlpack__()", consumer)
    assert eval("d.__dlpack__(copy=True)", consumer) is not None


@pytest.mark.gpu
def test_pytorch_shares_a_window():
    torch = pytest.importorskip("torch")
    d = cudrv.asarray(model := numbers())
    torch.from_dlpack(d.T[::2]).add_(1)
    model.T[::2] += 1
    assert np.array_equal(d, model)
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(d[::-1])


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_cupy_shares_a_window(window):
    cupy = pytest.importorskip("cupy")
    d = cudrv.asarray(model := numbers())
    for share in (cupy.asarray, cupy.from_dlpack):
        share(window(d))[...] += 1
        window(model)[...] += 1
        assert np.array_equal(d, model)


def test_empty_like_and_zeros_like_take_any_array():
    swapped = np.ones((2, 3), ">f4").T
    for a in (swapped, cudrv.asarray(swapped.T).T, memoryview(np.ones((3, 2), np.float32))):
        empty, zeros = cudrv.empty_like(a), cudrv.zeros_like(a)
        assert (empty.shape, empty.dtype, empty.strides) == ((3, 2), np.float32, (8, 4))
        assert np.array_equal(zeros, np.zeros((3, 2))) and zeros.dtype == np.float32
    assert cudrv.zeros_like(swapped, np.int8).dtype == np.int8
    with pytest.raises(TypeError, match=r"cudrv\.empty"):
        cudrv.empty_like((2, 3))
