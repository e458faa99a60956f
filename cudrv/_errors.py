"""Every exception that cudrv defines. Each message names the cause and what to do."""


class Error(Exception):
    """The base of cudrv's own errors."""

    __module__ = "cudrv"


class CudaError(Error):
    """The driver reported a failure. After a `sticky` one the process must restart."""

    __module__ = "cudrv"

    def __init__(self, message: str, code: int = 0, sticky: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.sticky = sticky


class NoDeviceError(Error):
    """There is no usable driver or GPU."""

    __module__ = "cudrv"


class OutOfMemoryError(Error, MemoryError):
    """A call does not fit on the device, even with everything else spilled."""

    __module__ = "cudrv"


class BoundsError(Error):
    """A kernel reached outside its memory. The device is still usable."""

    __module__ = "cudrv"


class RaceError(Error):
    """Two of a kernel's threads made conflicting accesses, and nothing ordered them. The device is still usable."""

    __module__ = "cudrv"


class CompileError(Error):
    """A kernel could not be built. `log` is the compiler's output, where it ran."""

    __module__ = "cudrv"

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class CompileWarning(UserWarning):
    """The compiler found something in a kernel that usually means a bug."""

    __module__ = "cudrv"
