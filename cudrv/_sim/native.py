"""The Python side of the executor, which runs each kernel on a native thread of its own."""

import ctypes
import mmap
import struct
from ctypes import c_char, c_char_p, c_double, c_int, c_void_p

from cudrv._sim import libc

LAUNCH = struct.Struct("=QQQ5I3I3II")  # `Launch` in executor/state.h


class _Progress(ctypes.Structure):
    _fields_ = (
        ("worker", c_void_p),
        ("seconds", c_double),
        ("finished", c_int),
        ("status", c_int),
        ("message", c_char * 300),
    )


class Heap:
    """The memory behind the kernels' `malloc`. It is unmapped when its context and its last launch have dropped it."""

    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(c_char.from_buffer(self._pages))
        self.size = size


class Executor:
    def __init__(self, code: bytes) -> None:
        library = libc.open_library(code)
        self.run = library.cudrv_run
        self.run.argtypes = (ctypes.POINTER(_Progress), c_char_p, c_int, c_double)
        self.cancel = library.cudrv_cancel
        self.cancel.argtypes = (ctypes.POINTER(_Progress),)


_executors: dict[bytes, Executor] = {}  # never unloaded: they own threads and signal handlers


def executor(code: bytes) -> Executor:
    return _executors.get(code) or _executors.setdefault(code, Executor(code))


class Job:
    """One run of a kernel. Its progress is recorded by native code, where no interrupt can split a step."""

    __slots__ = ("_executor", "_launch", "progress")

    def __init__(self, executor: Executor, launch: bytes) -> None:
        self._executor = executor
        self._launch = launch
        self.progress = _Progress()

    def run(self, timeout: float) -> bool:
        """Start the kernel unless it is running, and wait up to `timeout` seconds. Return whether it has finished."""
        return bool(self._executor.run(self.progress, self._launch, len(self._launch), timeout))

    def cancel(self) -> None:
        """Stop the kernel wherever it is."""
        self._executor.cancel(self.progress)
