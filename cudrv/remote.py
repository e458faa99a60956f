"""What a memory table needs from a device (Accelerate's Remote.Class)."""

from typing import Any, Protocol

from cudrv._errors import CudaError

__all__ = ["BindingsMemory", "RemoteMemory"]


class RemoteMemory(Protocol):
    """The protocol through which a `cudrv.table.MemoryTable` gets device memory. Implement it for your own.

    Pointers are ints, and any thread may call.
    """

    @property
    def chunk_size(self) -> int:
        """The number of bytes to a multiple of which requests are rounded up."""

    def malloc(self, nbytes: int) -> int | None:
        """Return a new block of `nbytes` (never 0), or None if memory is exhausted. Other failures raise."""

    def free(self, ptr: int) -> None:
        """Give back the block at `ptr`, which `malloc` returned."""

    def available_memory(self) -> int:
        """Return the bytes that could still be allocated."""

    def total_memory(self) -> int:
        """Return the bytes that the device has."""


class BindingsMemory:
    """A `RemoteMemory` that calls `cuda.bindings.driver`, in the context that is current when it is made.

    Its `chunk_size` is 4096 bytes.

    Raises:
        CudaError: No context is current, or one of the driver's calls fails.
    """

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
        """Return a block of `nbytes` from `cuMemAlloc`, or None if memory is exhausted."""
        results = self._call("cuMemAlloc", nbytes, tolerate=("OUT_OF_MEMORY",))
        return None if results is None else int(results[0])

    def free(self, ptr: int) -> None:
        """Give the block at `ptr` to `cuMemFree`. It does nothing once the context has gone."""
        self._call("cuMemFree", ptr, tolerate=("DEINITIALIZED", "CONTEXT_IS_DESTROYED"))

    def available_memory(self) -> int:
        """Return the device's free bytes, as `cuMemGetInfo` counts them."""
        return int(self._call("cuMemGetInfo")[0])

    def total_memory(self) -> int:
        """Return the bytes that the device has."""
        return int(self._call("cuMemGetInfo")[1])
