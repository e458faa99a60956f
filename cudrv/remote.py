"""What a memory table needs from a device (Accelerate's Remote.Class)."""

from typing import Any, Protocol

from cudrv._errors import CudaError

__all__ = ["BindingsMemory", "RemoteMemory"]


class RemoteMemory(Protocol):
    """Memory that is not the host's. Pointers are ints, and any thread may call."""

    @property
    def chunk_size(self) -> int:
        """Requests are rounded up to a multiple of this."""

    def malloc(self, nbytes: int) -> int | None:
        """A new block of `nbytes` (never 0), or None if memory is exhausted. Other failures raise."""

    def free(self, ptr: int) -> None:
        """Give back a block that `malloc` returned."""

    def available_memory(self) -> int:
        """The bytes that could still be allocated."""

    def total_memory(self) -> int:
        """The bytes that the device has."""


class BindingsMemory:
    """`cuMemAlloc` and `cuMemFree` through `cuda.bindings.driver`, in the context that is current when made."""

    chunk_size = 4096

    def __init__(self) -> None:
        from cuda.bindings import driver

        self._cuda = driver
        status, self._context = driver.cuCtxGetCurrent()
        if status or not int(self._context):
            raise CudaError("BindingsMemory needs a current context: call cuInit and cuCtxSetCurrent first.")

    def _call(self, name: str, *args: object, tolerate: tuple[str, ...] = ()) -> Any:
        """The call's results; None after a tolerated status."""
        (status,) = self._cuda.cuCtxPushCurrent(self._context)
        if not status:
            try:
                status, *results = getattr(self._cuda, name)(*args)
            finally:
                self._cuda.cuCtxPopCurrent()
            if not status:
                return results
        if status.name.removeprefix("CUDA_ERROR_") in tolerate:
            return None
        raise CudaError(f"{name} failed with {status.name}.", int(status))

    def malloc(self, nbytes: int) -> int | None:
        results = self._call("cuMemAlloc", nbytes, tolerate=("OUT_OF_MEMORY",))
        return None if results is None else int(results[0])

    def free(self, ptr: int) -> None:
        self._call("cuMemFree", ptr, tolerate=("DEINITIALIZED", "CONTEXT_IS_DESTROYED"))

    def available_memory(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def total_memory(self) -> int:
        return int(self._call("cuMemGetInfo")[1])
