"""The limits: the driver's own calls with their arguments prebuilt, made from ctypes or from a loop in C."""

import ctypes
import functools
import subprocess
import tempfile
from typing import Any

import numpy as np

from benchmarks import peers
from cudrv._driver import abi

_C_LOOP = """
void loop(int (*launch)(void*, void*, void*, void*), int (*wait)(void*), void* stream, void** calls, int count,
          int waits_after) {
    for (int made = 1; made <= count; made++, calls += 3) {
        launch(calls[0], calls[1], calls[2], 0);
        if (waits_after && made % waits_after == 0) wait(stream);
    }
}
"""


@functools.cache
def stream() -> int:
    return peers.driver().create_stream()


class Block:
    """Device memory that cudrv knows nothing of."""

    def __init__(self, values: np.ndarray[Any, Any]) -> None:
        self._like, self.ptr = values, peers.driver().malloc(values.nbytes)
        self.put(values)

    def put(self, values: np.ndarray[Any, Any]) -> None:
        peers.driver().upload(self.ptr, values.ctypes.data, values.nbytes, stream())
        peers.synchronize()

    def get(self) -> np.ndarray[Any, Any]:
        peers.synchronize()
        out = np.empty_like(self._like)
        peers.driver().download(out.ctypes.data, self.ptr, out.nbytes, stream())
        peers.synchronize()
        return out


class Call:
    """One launch. `values` are ctypes scalars or blocks, and `arguments` the first three of `launch_function()`."""

    def __init__(self, name: str, grid: int, *values: Any) -> None:
        self._values = [ctypes.c_uint64(value.ptr) if isinstance(value, Block) else value for value in values]
        self._config = abi.LaunchConfig(grid, 1, 1, peers.BLOCK, 1, 1, 0, stream())
        self._pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self._values))
        function = peers.ours[name]._plan().function.handle
        self.addresses = ctypes.addressof(self._config), function, ctypes.addressof(self._pointers)
        self.arguments = ctypes.byref(self._config), abi.handle_reference(function), ctypes.byref(self._pointers)


def launch_function() -> Any:
    return peers.driver().api.functions["cuLaunchKernelEx"]


def wait_function() -> Any:
    return peers.driver().api.functions["cuStreamSynchronize"]


@functools.cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as directory:
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{directory}/loop.so"]
        subprocess.run(command, input=_C_LOOP, text=True, check=True)
        return ctypes.CDLL(f"{directory}/loop.so")


def c_loop(calls: list[Call], waits_after: int = 0) -> Any:
    """A function that makes all the calls. The caller keeps them alive."""
    table = (ctypes.c_void_p * (3 * len(calls)))(*(address for call in calls for address in call.addresses))
    arguments = launch_function(), wait_function(), ctypes.c_void_p(stream()), table, len(calls), waits_after
    return functools.partial(_library().loop, *arguments)
