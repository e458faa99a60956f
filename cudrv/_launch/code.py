"""A program with one set of module variables, which the kernels of one `kernel` or `module` call share."""

import functools
import os
import weakref
from typing import TYPE_CHECKING, Any

from cudrv._compile.program import Program
from cudrv._launch.boot import define
from cudrv._launch.values import Place, overwrite

if TYPE_CHECKING:  # these bring in the whole runtime, which defining a kernel does not need
    from cudrv._compile.builds import Build
    from cudrv._compile.model import Binary
    from cudrv._launch.variables import Variables
    from cudrv._runtime import Runtime

_ORIGINALS_REMEMBERED = 32


class Holder:
    """Stands for a module in the kernel tables, whose entries last as long as it does."""


@functools.lru_cache(_ORIGINALS_REMEMBERED)
def _holder_for_copies(original: bytes) -> Holder:
    """Return the holder that a module's unpickled copies share, so that a worker does not load it for each task."""
    return Holder()


class Code:
    """A program with its variables' values.

    `original` names the module that this is an unpickled copy of, and `values` are those that were set in it.
    """

    def __init__(
        self, program: Program, original: bytes | None = None, values: dict[Place, bytes] | None = None
    ) -> None:
        self.program = program
        self.named_arch_build: Build | None = None  # from `Kernel.compile(arch)`
        self._name = original or os.urandom(16)
        self._values = dict(values or {})
        self._own = Holder()
        self._holder = self._own if original is None else _holder_for_copies(original)
        self._variables: weakref.WeakKeyDictionary[Runtime, Variables] = weakref.WeakKeyDictionary()
        define(self._holder, program)

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.program, self._name, self._values)

    def binary(self, runtime: "Runtime") -> "Binary":
        return runtime.kernels.entry(self._holder, self.program).binary()

    def variables_in(self, runtime: "Runtime") -> "Variables":
        """Return the module's variables in a state, loading it there if need be."""
        if (variables := self._variables.get(runtime)) is None:
            from cudrv._launch.variables import Variables, can_take_turns

            shared = self._holder is not self._own and can_take_turns(self.binary(runtime))
            loaded = runtime.kernels.load(runtime.kernels.entry(self._holder if shared else self._own, self.program))
            variables = self._variables.setdefault(runtime, Variables(runtime.memory, loaded, shared))
            variables.inherit(self._values)
        return variables

    def set(self, runtime: "Runtime", name: str, value: object, offset: int | None) -> None:
        """Set a variable. The value reaches every other state too, unless the variable has been set there."""
        place, data = self.variables_in(runtime).set(name, value, offset)
        overwrite(self._values, place, data)
        for variables in list(self._variables.values()):
            variables.inherit({place: data})
