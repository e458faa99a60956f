"""The Python side of executor.cpp, which runs each kernel on a native thread of its own."""

import ctypes
import struct
from ctypes import c_char, c_char_p, c_double, c_int, c_void_p

from cudrv._sim import libc

# `Launch` in executor.cpp: entry, built-ins, anchor, static end, grid, block, dynamic bytes, flags, clock.
LAUNCH = struct.Struct("=QQII3I3IIII4x")
HAS_DYNAMIC_SHARED, COOPERATIVE = 1, 2


class _Progress(ctypes.Structure):
    _fields_ = (
        ("worker", c_void_p),
        ("seconds", c_double),
        ("finished", c_int),
        ("status", c_int),
        ("message", c_char * 200),
    )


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
        """Start it if need be, and wait this long. True once it has finished."""
        return bool(self._executor.run(self.progress, self._launch, len(self._launch), timeout))

    def cancel(self) -> None:
        """Stop it wherever it is."""
        self._executor.cancel(self.progress)
