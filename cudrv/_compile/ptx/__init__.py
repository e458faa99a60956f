"""A typed reader of PTX, the assembly language that NVRTC and nvcc emit.

    module = ptx.read(text)
    for statement in module.functions[symbol].body.statements:
        if isinstance(statement, ptx.Instruction):
            print(statement.opcode, statement.modifiers, statement.operands, statement.source)

Reading takes time linear in the text. The reader knows PTX's grammar and its scopes, but not what any
instruction means, so it reads instructions that are newer than itself. A function's body and a variable's
initial value are read when they are first asked for, and `PtxError` can arise then too.

Every declaration and statement has a `span` in `module.text`, and `Module.rewritten` replaces spans.
"""

from cudrv._compile.ptx.bodies import Body
from cudrv._compile.ptx.module import PRINTING_FUNCTIONS, Function, Module, read
from cudrv._compile.ptx.syntax import (
    Address,
    Float,
    Group,
    Instruction,
    Integer,
    Label,
    Negated,
    Operand,
    Pair,
    Register,
    Sink,
    SourceLine,
    Span,
    Special,
    Statement,
    Symbol,
    TargetList,
    Vector,
    leaves,
)
from cudrv._compile.ptx.tokens import PtxError
from cudrv._compile.ptx.variables import Initializer, Relocation, Variable

__all__ = [
    "PRINTING_FUNCTIONS",
    "Address",
    "Body",
    "Float",
    "Function",
    "Group",
    "Initializer",
    "Instruction",
    "Integer",
    "Label",
    "Module",
    "Negated",
    "Operand",
    "Pair",
    "PtxError",
    "Register",
    "Relocation",
    "Sink",
    "SourceLine",
    "Span",
    "Special",
    "Statement",
    "Symbol",
    "TargetList",
    "Variable",
    "Vector",
    "leaves",
    "read",
]
