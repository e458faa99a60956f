"""A simulator that delivers one fault, at a chosen point."""

import contextlib
import dis
import itertools
import os
import struct
import sys
import threading
import traceback

import cudrv
from cudrv._driver.abi import Status
from stress.device import Meter


class HandlersError(
    ValueError, TypeError, KeyError, IndexError, OverflowError, RuntimeError, BufferError, struct.error
):
    """What a signal handler raises: it is of every type that cudrv catches for reasons of its own."""


SIGNALS = {"interrupt": KeyboardInterrupt, "handler's error": HandlersError}
FAULTS = {**dict.fromkeys(SIGNALS), "error": Status.INVALID_VALUE, "no memory": Status.OUT_OF_MEMORY}
FAULTS["sticky error"] = Status.ILLEGAL_ADDRESS

_PACKAGE = os.path.dirname(cudrv.__file__) + os.sep
# From Python 3.13, closing a generator looks like resuming it, so only a function's start counts there.
_ENTRY = bytes([dis.opmap["RESUME"], *[0] * (sys.version_info >= (3, 13))])


def _handler(kind, _interrupted_frame):
    raise kind


class Tripwire(Meter):
    def __init__(self):
        super().__init__(simulated=True)
        self.stack = None  # where the fault struck
        self._fault = None
        self._in_driver = False
        self._arming = threading.Lock()

    @contextlib.contextmanager
    def armed(self, fault, point):
        self._points, self._point, self._fault = itertools.count(), point, fault
        if fault in SIGNALS:
            sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(None)
            with self._arming:
                self._fault = None

    def _due(self):
        if next(self._points) != self._point:
            return False
        self.stack = traceback.extract_stack(sys._getframe(2), limit=14)
        return True

    def _profile(self, frame, event, _argument):
        """CPython looks for signals on entering a frame and after a C call, but not when it closes a generator."""
        if event == "c_return" or (event == "call" and frame.f_code.co_code.startswith(_ENTRY, frame.f_lasti)):
            ours = not self._in_driver and frame.f_code.co_filename.startswith(_PACKAGE)
            if ours and self._due():
                _handler(SIGNALS[self._fault], sys._getframe())

    def function(self, symbol):
        real = super().function(symbol)
        if symbol.startswith("cuGetError"):
            return self._shielded(real)

        def failing(*arguments):
            with self._arming:  # a copy's helper thread may call at any time
                if FAULTS.get(self._fault) and self._due():
                    self.simulator.fail(symbol, FAULTS[self._fault])
                    return real(*arguments)
            return real(*arguments)

        return self._shielded(failing)

    def _shielded(self, function):
        """To the runtime a driver call is one C call, which a signal can only follow."""

        def call(*arguments):
            if self._fault not in SIGNALS or threading.current_thread() is not threading.main_thread():
                return function(*arguments)
            self._in_driver = True
            status = function(*arguments)
            self._in_driver = False
            if self._due():
                _handler(SIGNALS[self._fault], sys._getframe())
            return status

        return call
