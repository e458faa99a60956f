"""Repeated calls on tensors, with a stand-in for PyTorch that runs wherever the tests do."""

import weakref

import numpy as np
import pytest
from interop_kernels import Other, add

import cudrv
from stress import tensors
from stress.tensors import Storage

DELAY = 100_000


class Tensor(tensors.Tensor, Other):
    __module__ = "torch"
    stream = property(lambda self: tensors.Tensor.current_stream, lambda self, unused: None)

    def __init__(self):
        Other.__init__(self)
        super().__init__(self.ptr, self.count)


@pytest.fixture(autouse=True)
def _torch(state):
    with tensors.as_torch(Other().stream):
        for x in (Tensor().fill(0), cudrv.zeros(8, np.float32)) * 2:
            add(x, Tensor().fill(0))
            add(Tensor().fill(0), x)
        yield


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("default_stream", [False, True])
def test_they_are_ordered_both_ways(state, monkeypatch, own_stream, default_stream):
    if default_stream:
        tensors.Tensor.current_stream = 0
    x, y, d = Tensor(), Tensor().fill(0), cudrv.asarray(np.zeros(8, np.float32))
    stream = cudrv.Stream() if own_stream else None
    if not own_stream:
        monkeypatch.setattr("cudrv._launch.plan.Target.call", None)
    for step in range(1, 4):
        add(x.fill(2), d, DELAY, stream)
        x.fill(-1)
        add(d, y, DELAY, stream)
        assert y.read() == [step * (step + 1)] * 8
        assert np.asarray(d).tolist() == [2 * step] * 8


@pytest.mark.parametrize("calls", [1, 4])
def test_on_another_stream_a_tensors_storage_is_held_until_the_work_is_done(calls):
    y, stream = Tensor().fill(1), cudrv.Stream()
    for _ in range(calls):
        x = Tensor().fill(3)
        alive = weakref.ref(x.storage)
        add(x, y, DELAY, stream)
        x.storage = Storage(0, 0)  # as `x.data = ...` does
        assert alive() is not None
    cudrv.synchronize()
    assert (alive(), y.read()) == (None, [1 + 3 * calls] * 8)


@pytest.mark.sim
def test_on_their_own_stream_tensors_need_no_event_and_synchronize_still_waits(simulator):
    x, y = Tensor().fill(3), Tensor().fill(1)
    recorded = simulator.calls["cuEventRecord"]
    for _ in range(50):
        add(x, y)
    assert simulator.calls["cuEventRecord"] == recorded
    cudrv.synchronize()
    assert (simulator.pending(), y.read()) == (0, [151] * 8)


def test_autograd_hears_of_each_write_and_of_no_read():
    x, y = Tensor().fill(0), Tensor().fill(0)
    shared = cudrv.asarray(y)
    for version, (output, stream) in enumerate(
        [(y, None), (y, cudrv.Stream()), (shared, None), (shared[2:], None)] * 3, 1
    ):
        add(x, output, 0, stream)
        assert (x.counter.version, y.counter.version) == (0, version)
    shared.fill(1)
    shared[:2] = [1, 2]
    assert y.counter.version == 14


def test_asarray_holds_the_storage_that_a_tensor_swaps_for_another():
    x = Tensor()
    shared, storage = cudrv.asarray(x), weakref.ref(x.untyped_storage())
    x.storage = Storage(0, 0)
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
        ("ptr", 0, "no memory"),
        ("nbytes", 1 << 20, "no memory"),
    ],
)
def test_unsuitable_tensors_are_still_refused(name, value, message):
    x, y = Tensor(), Tensor()
    setattr(y, name, value)
    y.storage = Storage(y.ptr, 2 * x.nbytes)  # enough for every other element
    with pytest.raises((TypeError, ValueError), match=f"Parameter 1.*{message}"):
        add(x, y)


def test_a_launch_in_their_capture_is_recorded_and_what_cannot_be_is_refused():
    x, y, ours = Tensor().fill(1), Tensor().fill(0), cudrv.zeros(8, np.float32)
    stream = cudrv.Stream()
    cudrv.synchronize()
    with x.capturing() as replay:
        add(x, y)
        for refused in (lambda: add(ours, y), lambda: add(np.ones(8, np.float32), y), lambda: add(x, y, 0, stream)):
            with pytest.raises(cudrv.Error, match="another library's graph capture"):
                refused()
        add(x, y)
    assert y.read() == [0] * 8
    replay(), replay()
    assert y.read() == [4] * 8
