"""The setting heap_size: the device memory from which kernels `malloc`. Callers hold the state's lock."""

from cudrv import _config
from cudrv._driver.driver import Driver
from cudrv._errors import CudaError, OutOfMemoryError
from cudrv._messages import show_bytes
from cudrv._residency.lru import LRU
from cudrv._signals import reraise_if_signalled

_ROUNDING = 2 << 20


class Heap:
    """The context's heap, which cudrv shares with any other library in the process."""

    def __init__(self, driver: Driver, lru: LRU, device_bytes: int) -> None:
        self._driver, self._lru, self._device_bytes = driver, lru, device_bytes
        self._size: _config.Limit | None = None  # the setting that is in force
        self._former_bytes = 0  # the context's own size, before the setting replaced it

    def resize(self, size: _config.Limit | None) -> None:
        """Apply the setting. Without one, the heap keeps or regains the size that another library may have given it."""
        if size == self._size:
            return
        present = self._driver.heap_size()
        if self._size is None:
            self._former_bytes = present
        wanted = self._former_bytes if size is None else size.bytes_of(self._device_bytes)
        # The driver rounds the size up, and refuses any change once a kernel has used the heap.
        if not 0 <= present - wanted < _ROUNDING:
            try:
                self._lru.retry(lambda: self._driver.set_heap_size(wanted))
            except (CudaError, OutOfMemoryError) as error:
                reraise_if_signalled(error)
                self._driver.check_alive()
                if size is not None and wanted > present:  # a heap that is too large does no harm
                    error.args = (
                        f"heap_size cannot change from {show_bytes(present)} to {size}: {error} Set it before "
                        "the first launch of a kernel that calls malloc or new, to a size that fits on the device.",
                    )
                    raise
        if size is not None and (given := self._driver.heap_size()) < wanted:  # the driver caps it, and says nothing
            self._driver.set_heap_size(present)
            raise OutOfMemoryError(
                f"heap_size is {size}, but this device allows a heap of at most {show_bytes(given)}. Set less."
            )
        self._size = size
