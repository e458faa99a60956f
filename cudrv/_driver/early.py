"""A head start for the driver, which takes several times as long to start as cudrv takes to import.

Failures are ignored here: the state makes the same calls again, and reports them.
"""

import _thread
import contextlib
import ctypes
from collections.abc import Iterator

from cudrv._signals import tolerating

SONAME = "libcuda.so.1"  # the unversioned name may be a link stub

# Imports beside the driver's first steps slow it by 10 to 20 ms. Later ones cost it next to nothing.
_UNDISTURBED_SECONDS = 0.05


@contextlib.contextmanager
def head_start(ordinal: int | None) -> Iterator[None]:
    """Start the driver on another thread, and the device's context too unless there is a device to choose."""
    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    started = ended = False
    running = _thread.allocate_lock()  # importing `threading` first would delay the driver
    running.acquire()

    def start() -> None:
        nonlocal ended
        try:
            if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
                return
            chosen = ordinal is not None or count.value == 1
            if chosen and not library.cuDeviceGet(ctypes.byref(device), ordinal or 0):
                library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        finally:
            ended = True
            running.release()

    try:
        with tolerating(OSError, RuntimeError):  # no driver; or no thread, as in an exit hook
            library = ctypes.CDLL(SONAME)
            _thread.start_new_thread(start, ())
            started = True
            running.acquire(timeout=_UNDISTURBED_SECONDS)
        yield
    finally:
        if started and not ended:
            running.acquire()
        if context.value:
            library.cuDevicePrimaryCtxRelease_v2(device)
