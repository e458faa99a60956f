"""Another library in the process. It uses the driver directly, on a stream of its own, and never waits for cudrv."""

import ctypes
import math

import numpy as np

_NON_BLOCKING = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_in(capsule):
    """A DLTensor starts with its data pointer, and a versioned one comes 32 bytes into its struct."""
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + 32).value


class Neighbour:
    def __init__(self, driver, ordinal):
        self._driver, self._ordinal, context = driver, ordinal, ctypes.c_void_p()
        driver.function("cuDevicePrimaryCtxRetain")(context, ordinal)
        self._context = context.value
        self._blocks = []
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", stream, _NON_BLOCKING)
        self.stream = stream.value

    def __cuda_stream__(self):
        return 0, self.stream

    def _call(self, symbol, *arguments):
        self._driver.function("cuCtxPushCurrent_v2")(self._context)
        status = self._driver.function(symbol)(*arguments)
        self._driver.function("cuCtxPopCurrent_v2")(ctypes.c_void_p())
        assert not status, f"the other library's {symbol} failed with status {status}"

    def close(self):
        self._call("cuCtxSynchronize")
        while self._blocks:
            self._call("cuMemFree_v2", self._blocks.pop())
        self._call("cuStreamDestroy_v2", self.stream)
        self._driver.function("cuDevicePrimaryCtxRelease_v2")(self._ordinal)

    def synchronize(self):
        self._call("cuStreamSynchronize", self.stream)

    def fill(self, ptr, nbytes, byte):
        self._call("cuMemsetD8Async", ptr, byte, nbytes, self.stream)

    def read(self, ptr, nbytes):
        data = np.empty(nbytes, np.uint8)
        self._call("cuMemcpyDtoHAsync_v2", data.ctypes.data, ptr, nbytes, self.stream)
        self.synchronize()
        return data

    def array(self, data):
        ptr = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ptr, data.nbytes)
        self._blocks.append(ptr.value)
        self._call("cuMemcpyHtoDAsync_v2", ptr.value, data.ctypes.data, data.nbytes, self.stream)
        return ForeignArray(self, ptr.value, data.nbytes, data.dtype)


class ForeignArray:
    """One dimension of the neighbour's memory."""

    def __init__(self, neighbour, ptr, nbytes, dtype, names_stream=True):
        self.neighbour, self.ptr, self.dtype, self.names_stream = neighbour, ptr, np.dtype(dtype), names_stream
        self.shape = (nbytes // self.dtype.itemsize,)
        self.size = math.prod(self.shape)

    @property
    def __cuda_array_interface__(self):
        if not self.names_stream:  # which promises that no work is pending
            self.neighbour.synchronize()
        stream = self.neighbour.stream if self.names_stream else None
        return dict(version=3, shape=self.shape, typestr=self.dtype.str, data=(self.ptr, False), stream=stream)  # noqa: C408
