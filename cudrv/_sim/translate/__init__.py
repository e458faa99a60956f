"""Translates PTX to C++ for the executor.

A PTX function becomes a C++ function with a local variable for each register and a `goto` for each branch.
`module` decides what to translate, and `function` does one function. The other files each handle a family of
instructions, by calling on the headers in ../include.

Nothing is run approximately. A handler must account for every modifier and operand of its instruction, and
whatever is left over makes the instruction unsupported. The C++ holds only numbers and names of our own
making, so none of the user's text reaches the host's compiler.
"""

from cudrv._sim.translate.control import MISSING_RETURN
from cudrv._sim.translate.function import UnsupportedInstruction
from cudrv._sim.translate.module import Kernel, Translation, translate

__all__ = ["MISSING_RETURN", "Kernel", "Translation", "UnsupportedInstruction", "translate"]
