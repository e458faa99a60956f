"""A stand-in for PyTorch's CUDA tensors, which runs wherever the tests do."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np


class Storage:
    def __init__(self, ptr, nbytes):
        self.data_ptr, self.nbytes = lambda: ptr, lambda: nbytes


class Tensor:
    """One dimension. Its library works on `current_stream`."""

    __module__ = "torch"
    is_cuda, ordinal, contiguous, negated = True, 0, True, False
    current_stream = 0

    def __init__(self, ptr, count, dtype="float32"):
        self.ptr, self.size, self.shape = ptr, count, (count,)
        self.dtype = sys.intern(f"torch.{np.dtype(dtype)}")
        self.nbytes = count * np.dtype(dtype).itemsize
        self.storage = Storage(ptr, self.nbytes)
        self.counter = SimpleNamespace(version=0)

    def __len__(self):
        return self.size

    def detach(self):
        return SimpleNamespace(counter=self.counter)

    def get_device(self):
        return self.ordinal

    def is_contiguous(self):
        return self.contiguous

    def stride(self):
        return (1,) if self.contiguous else (2,)

    def element_size(self):
        return self.nbytes // self.size

    def is_neg(self):
        return self.negated

    def is_conj(self):
        return False

    is_inference = storage_offset = is_conj

    def data_ptr(self):
        return self.ptr

    def untyped_storage(self):
        return self.storage


def _increment_version(tensor):
    tensor.counter.version += 1


def _current_stream(_ordinal):
    return Tensor.current_stream


@contextlib.contextmanager
def as_torch(stream, ordinal=0):
    torch = SimpleNamespace(
        Tensor=Tensor,
        _C=SimpleNamespace(_cuda_getCurrentRawStream=_current_stream),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=_increment_version)),
    )
    real = sys.modules.get("torch")
    sys.modules["torch"] = torch
    try:
        with mock.patch.multiple(Tensor, current_stream=stream, ordinal=ordinal):
            yield
    finally:
        sys.modules.pop("torch") if real is None else sys.modules.update(torch=real)
