"""The compilers for a GPU. Each is imported when it is asked for, since a cache hit needs only one's identity."""

from collections.abc import Sequence
from typing import Protocol

from cudrv._compile.arch import Arch
from cudrv._compile.model import Output
from cudrv._compile.request import Request


class Compiler(Protocol):
    """What the modules `nvrtc` and `nvcc` both provide."""

    NAME: str

    def identity(self) -> str: ...

    def version(self) -> tuple[int, int]: ...

    def architectures(self) -> Sequence[int]: ...

    def translate(self, request: Request, after: str, arch: Arch) -> Output:
        """Compiles the request, followed by `after`, and lowers its names."""


def for_request(request: Request) -> Compiler:
    if request.compiler == "nvcc":
        from cudrv._compile import nvcc

        return nvcc
    from cudrv._compile import nvrtc

    return nvrtc
