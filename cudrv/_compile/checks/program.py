"""A program's checked copy, which is built, cached and loaded as any other program is."""

from typing import NamedTuple, cast

from cudrv._compile import embedded, process
from cudrv._compile.builds import Build
from cudrv._compile.model import Binary, PtxTarget, Target
from cudrv._compile.program import Program
from cudrv._compile.request import Request


class CheckedTarget(NamedTuple):
    """A target that builds as `inner` does, with the checks added to the PTX half way."""

    inner: PtxTarget
    races: bool

    @property
    def arch(self) -> str:
        """A name that no embedded module has code for, so that its PTX or its source is built instead."""
        return f"checked {self.inner.arch}"

    @property
    def environment(self) -> tuple[str, ...]:
        return getattr(self.inner, "environment", ())

    def identity(self, request: Request) -> str:
        return f"checked {self.races} {self.inner.identity(request)}"

    def build(self, request: Request) -> Binary:
        with process.undisturbed():
            from cudrv._compile.checks import rewrite

        binary = embedded.unpack_binary(request.source) if embedded.holds_ptx(request) else self.inner.to_ptx(request)
        return self.inner.from_ptx(rewrite.with_checks(binary, request, self.races))


class CheckedProgram(NamedTuple):
    inner: Program
    races: bool

    @property
    def names(self) -> tuple[str, ...]:
        return self.inner.names

    def start(self, target: Target) -> Build:
        return self.inner.start(CheckedTarget(cast(PtxTarget, target), self.races))
