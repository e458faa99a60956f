"""A program is something that can be built for a target: a source, an embedded module, or the checked copy of one."""

import weakref
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cudrv._compile.request import Request

if TYPE_CHECKING:
    from cudrv._compile.builds import Build
    from cudrv._compile.model import Target


class Program(Protocol):
    """Something that can be built for a target. It pickles, with all that it needs where its files are gone."""

    @property
    def names(self) -> tuple[str, ...]:
        """The keys of `Binary.kernels`."""

    def start(self, target: "Target") -> "Build":
        """Start the build, and return at once. The build is shared for as long as somebody holds it."""


# The programs that were defined before any device was known, by holder. Their builds start with the first state.
waiting: "weakref.WeakKeyDictionary[object, Program]" = weakref.WeakKeyDictionary()


class SourceProgram(NamedTuple):
    request: Request

    @property
    def names(self) -> tuple[str, ...]:
        return self.request.names

    def start(self, target: "Target") -> "Build":
        from cudrv._compile import builds

        return builds.start(self.request, target)
