"""A GPU as something to build for.

The pipeline is imported by the first build that misses the cache, on that build's own thread.
"""

import re

from cudrv._compile import arch as arches
from cudrv._compile import compilers, process, toolkit
from cudrv._compile.model import Binary
from cudrv._compile.request import Request


class CudaTarget:
    """A GPU architecture. `driver_version` is such as 13000, or None where no driver is involved."""

    def __init__(self, arch: str, driver_version: int | None = None) -> None:
        self._device = arches.parse(arch)
        self.arch = arch
        self.driver_version = driver_version

    def __repr__(self) -> str:
        return f"CudaTarget({self.arch!r}, {self.driver_version})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CudaTarget) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash((self.arch, self.driver_version))

    def identity(self, request: Request) -> str:
        # The driver does not change the output, but a hit would skip the check that it can load it.
        identity = f"{self!r} {compilers.for_request(request).identity()}"
        return f"{identity} {toolkit.linker_identity()}" if request.needs_linker else identity

    def build(self, request: Request) -> Binary:
        with process.undisturbed():
            from cudrv._compile import pipeline

        return pipeline.build(request, self._device, self.driver_version)[0]

    def to_ptx(self, request: Request) -> Binary:
        with process.undisturbed():
            from cudrv._compile import lines, pipeline

        return pipeline.build(lines.with_lines(request), self._device._replace(virtual=True), None)[0]

    def from_ptx(self, binary: Binary) -> Binary:
        """The driver finishes it. One that is older than the compiler refuses the PTX for its heading alone."""
        heading = re.search(rb"^\.version (\d+)\.(\d+)", binary.image, re.MULTILINE)
        if heading is None or self.driver_version is None:
            return binary
        version = min((int(heading[1]), int(heading[2])), arches.newest_ptx(self.driver_version))
        return binary._replace(image=binary.image.replace(heading[0], b".version %d.%d" % version, 1))
