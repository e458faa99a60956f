"""Every exception that cudrv defines. Each message names the cause and what to do."""


class Error(Exception):
    """The base of cudrv's own errors. It is also raised itself, for misuse such as a write to a held array.

    Bad arguments raise TypeError, ValueError or OverflowError instead.
    """

    __module__ = "cudrv"


class CudaError(Error):
    """The CUDA driver reported a failure.

    Attributes:
        code: The driver's `CUresult`, or 0 if the failure has none.
        sticky: Whether the context is dead, as after an illegal address. The process must then restart.

    `message` says what failed and what to do about it.
    """

    __module__ = "cudrv"

    def __init__(self, message: str, code: int = 0, sticky: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.sticky = sticky


class NoDeviceError(Error):
    """There is no usable driver or GPU. `cudrv info` shows what is missing, and CUDRV_DEVICE=sim needs no GPU."""

    __module__ = "cudrv"


class OutOfMemoryError(Error, MemoryError):
    """A call does not fit on the device, even with every other array spilled to the host.

    It is also a MemoryError, and the device is still usable. `cudrv.memory_summary()` shows what holds the memory, and
    `cudrv.tiles` cuts up arrays that are too large.
    """

    __module__ = "cudrv"


class BoundsError(Error):
    """A kernel reached outside its memory. The device is still usable.

    A write just past a plain array is always found. CUDRV_FLAGS=check-bounds checks every access, and names the line.
    """

    __module__ = "cudrv"


class RaceError(Error):
    """Two of a kernel's threads made conflicting accesses, and nothing ordered them. The device is still usable.

    It is raised under CUDRV_FLAGS=check-races, on the simulator, and names both threads and both lines.
    """

    __module__ = "cudrv"


class CompileError(Error):
    """A kernel could not be built or loaded. Builds run in the background, so its first use raises this.

    `message` gives the most useful error. The attribute `log` is the compiler's whole output, or empty if none ran.
    """

    __module__ = "cudrv"

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class CompileWarning(UserWarning):
    """The compiler found something that usually means a bug, such as an unset variable or a missing return.

    Its other warnings stay in `Kernel.log`.
    """

    __module__ = "cudrv"
