"""Repeated calls on tensors, with a stand-in for PyTorch that runs wherever the tests do."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from interop_kernels import Other, add

import cudrv

DELAY = 100_000


class Storage:
    pass


class Tensor(Other):
    __module__ = "torch"
    is_cuda, dtype, shape, nbytes = True, "torch.float32", (8,), 32
    ordinal, contiguous, negated = 0, True, False
    current_stream = 0

    stream = property(lambda self: Tensor.current_stream, lambda self, unused: None)

    def __len__(self):
        return self.count

    def get_device(self):
        return self.ordinal

    def is_contiguous(self):
        return self.contiguous

    def is_conj(self):
        return False

    def is_neg(self):
        return self.negated

    def data_ptr(self):
        return self.ptr

    def untyped_storage(self):
        return vars(self).setdefault("storage", Storage())


@pytest.fixture(autouse=True)
def _torch(state, monkeypatch):
    internals = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: Tensor.current_stream)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, _C=internals))
    monkeypatch.setattr(Tensor, "current_stream", Other().stream)
    for x in (Tensor().fill(0), cudrv.zeros(8, np.float32)):
        add(x, Tensor().fill(0))
        add(Tensor().fill(0), x)


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("default_stream", [False, True])
def test_they_are_ordered_both_ways_off_the_general_path(state, monkeypatch, own_stream, default_stream):
    if default_stream:
        Tensor.current_stream = 0
    x, y, d = Tensor(), Tensor().fill(0), cudrv.asarray(np.zeros(8, np.float32))
    stream = cudrv.Stream() if own_stream else None
    monkeypatch.setattr(state._memory, "call", None)
    for step in range(1, 4):
        add(x.fill(2), d, DELAY, stream)
        x.fill(-1)
        add(d, y, DELAY, stream)
        assert y.read() == [step * (step + 1)] * 8
        assert np.asarray(d).tolist() == [2 * step] * 8


def test_a_tensor_is_held_until_the_work_is_done():
    x, y = Tensor().fill(3), Tensor().fill(1)
    alive = weakref.ref(x)
    add(x, y, DELAY)
    del x
    assert alive() is not None
    cudrv.synchronize()
    assert (alive(), y.read()) == (None, [4] * 8)


def test_asarray_holds_the_storage_that_a_tensor_swaps_for_another():
    x = Tensor()
    shared, storage = cudrv.asarray(x), weakref.ref(x.untyped_storage())
    x.storage = Storage()
    assert storage() is not None
    del shared
    cudrv.synchronize()
    assert storage() is None


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("dtype", "torch.float64", "float32.*float64"),
        ("ordinal", 5, "on device 5"),
        ("contiguous", False, "contiguous"),
        ("negated", True, "resolve_neg"),
        ("ptr", 4098, "multiple of 4"),
    ],
)
def test_unsuitable_tensors_are_still_refused(name, value, message):
    x, y = Tensor(), Tensor()
    setattr(y, name, value)
    with pytest.raises((TypeError, ValueError), match=f"Parameter 1.*{message}"):
        add(x, y)


def test_a_capturing_stream_is_still_refused():
    x = Tensor().fill(1)
    cudrv.synchronize()
    x.driver.begin_capture(x.stream)
    with pytest.raises(cudrv.Error, match="another library's graph capture"):
        add(x, x)
    x.driver.destroy_graph(x.driver.end_capture(x.stream))
