"""The real driver library, bound through ctypes."""

import ctypes
import functools
from collections.abc import Callable

from cudrv._compile.cuda import CudaTarget
from cudrv._compile.model import Target
from cudrv._driver.abi import PROTOTYPES
from cudrv._driver.api import no_device
from cudrv._driver.early import SONAME
from cudrv._signals import reraise_if_signalled


class LibCuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(SONAME)
        except OSError as error:
            reraise_if_signalled(error)
            raise no_device(f"the NVIDIA driver could not be loaded ({error})", "Install the driver") from None

    def function(self, symbol: str) -> Callable[..., int] | None:
        try:
            function = self._library[symbol]
        except AttributeError as error:
            reraise_if_signalled(error)
            return None
        if (argtypes := PROTOTYPES[symbol]) is not None:
            function.argtypes = argtypes
        return function

    def target(self, capability: tuple[int, int], driver_version: int) -> Target:
        return CudaTarget("sm_{}{}".format(*capability), driver_version)


load = functools.cache(LibCuda)
