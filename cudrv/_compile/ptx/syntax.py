"""The statements of a function's body, and their operands.

Names are already resolved. Braces open a scope in PTX, and inline assembly uses the same name in many of
them, so a name comes with the number of the scope that declares it. Scope 0 is the module, and scope 1 is
the function with its parameters. Two operands are equal exactly when they mean the same thing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """A range of characters in the module's text."""

    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class SourceLine:
    """Where an instruction comes from. PTX has these only if it was built with -lineinfo or -G."""

    file: str
    line: int
    caller: "SourceLine | None"  # where the function that holds this line was inlined

    def chain(self) -> Iterator["SourceLine"]:
        """This line, and then each call that led to it."""
        source: SourceLine | None = self
        while source:
            yield source
            source = source.caller

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Register:
    name: str
    scope: int
    type: str  # as declared, such as "b32" or "pred"
    lanes: int = 1  # more for a whole vector register; `v.x` is a register of its own

    def __hash__(self) -> int:
        return hash(self.name) + self.scope  # the name's hash is cached, and the analyses ask for this constantly


@dataclass(frozen=True, slots=True)
class Special:
    """A register that the hardware provides, such as `%tid.x`."""

    name: str


@dataclass(frozen=True, slots=True)
class Symbol:
    """The address of a variable, a parameter, a function or a label."""

    name: str
    scope: int = 0


@dataclass(frozen=True, slots=True)
class Integer:
    value: int


@dataclass(frozen=True, slots=True)
class Float:
    """A floating-point constant, as bits, so that a NaN keeps its payload."""

    bits: int
    width: int  # 32 or 64

    def bits_as(self, width: int) -> int:
        """Its bits where it is used as a float of this width."""
        if width == self.width:
            return self.bits
        with np.errstate(all="ignore"):
            value = np.array(self.bits, f"u{self.width // 8}").view(f"f{self.width // 8}")
            return int(value.astype(f"f{width // 8}").view(f"u{width // 8}"))


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `symbol + offset` as a value. Texture instructions put more inside the brackets."""

    base: Register | Special | Symbol | None
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`."""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Group:
    """`(a, b)`: the arguments or the results of a call."""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Pair:
    """`a|b`: two destinations."""

    items: tuple["Operand", "Operand"]


@dataclass(frozen=True, slots=True)
class Negated:
    """`!p` for a predicate, or `-r` in a video instruction."""

    register: Register


@dataclass(frozen=True, slots=True)
class Sink:
    """`_`: a result that is thrown away."""


Operand = Register | Special | Symbol | Integer | Float | Address | Vector | Group | Pair | Negated | Sink


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "v2", "f32")
    operands: tuple[Operand, ...]
    guard: Register | Negated | None  # the predicate after `@`
    source: SourceLine | None
    span: Span  # from the guard to the semicolon

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True, slots=True)
class Label:
    symbol: Symbol
    span: Span


@dataclass(frozen=True, slots=True)
class TargetList:
    """The places that an indirect branch or call may go. A call's prototype names none."""

    symbol: Symbol
    targets: tuple[Symbol, ...]
    span: Span


Statement = Instruction | Label | TargetList


_WITH_ITEMS = (Vector, Group, Pair)


def leaves(operands: Iterable[Operand | None]) -> list[Operand]:
    """The registers, symbols and constants that these operands are made of."""
    found: list[Operand] = []
    for operand in operands:
        if isinstance(operand, _WITH_ITEMS):
            found += leaves(operand.items)
        elif isinstance(operand, Address):
            found += leaves((operand.base, *operand.coordinates))
        elif isinstance(operand, Negated):
            found.append(operand.register)
        elif operand is not None:
            found.append(operand)
    return found
