"""Declarations of variables, parameters and registers, and the initial values of variables."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cudrv._compile.ptx.syntax import Float, Span
from cudrv._compile.ptx.tokens import Tokens, is_name

SPACES = frozenset((".reg", ".global", ".const", ".shared", ".local", ".param", ".tex"))
_TYPE = re.compile(r"\.(?:(?:[bsuf]|bf|tf)(8|16|32|64|128)(x2)?|pred|texref|samplerref|surfref)")
_BYTE = r"\s*+(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\s*+"
_PLAIN_BYTES = re.compile(rf"\{{(?:{_BYTE},)*+{_BYTE}\}}\s*", re.ASCII)


class Relocation(NamedTuple):
    """Part of an initial value that is an address, which is known only once the module is loaded."""

    offset: int  # in the variable
    size: int
    symbol: str
    addend: int
    first_byte: int  # of the address; a packed struct holds a pointer one byte at a time


class Initializer(NamedTuple):
    data: bytes  # the rest of the variable is zero
    relocations: tuple[Relocation, ...]


@dataclass(frozen=True)
class Variable:
    name: str
    space: str  # "global", "const", "shared", "local", "param" or "reg"
    type: str  # of one element, such as "b8"
    element_size: int
    lanes: int  # of a vector type
    count: int  # of elements in an array, or of registers in `%r<count>`; 0 for `[]`
    numbered: bool  # declared as `%r<count>`
    alignment: int
    linkage: str  # "visible", "extern", "weak", "common" or ""
    span: Span
    text: str = field(repr=False, compare=False)
    value_span: Span | None = field(repr=False, compare=False)

    @property
    def size(self) -> int:
        if self.count or self.value_span is None:
            return self.element_size * self.lanes * self.count
        return len(self.initializer.data)

    @property
    def has_storage(self) -> bool:
        """Does this module give it device memory? A texture or surface reference has none."""
        return self.space in ("global", "const") and self.linkage != "extern" and not self.type.endswith("ref")

    @cached_property
    def initializer(self) -> Initializer:
        if self.value_span is None:
            return Initializer(b"", ())
        tokens = Tokens(self.text, self.value_span)
        # Tables can have a million bytes, and compilers write them all in this one form.
        if self.element_size == 1 and (plain := _PLAIN_BYTES.fullmatch(self.text, *self.value_span)):
            found = Initializer(bytes(map(int, plain[0].strip()[1:-1].split(","))), ())
        else:
            found = _read_initializer(tokens, self)
        if self.count and len(found.data) > self.size:
            raise tokens.error(f"{self.name} has more initial values than elements")
        return found


def _read_initializer(tokens: Tokens, variable: Variable) -> Initializer:
    data, relocations, size = bytearray(), [], variable.element_size
    braced = tokens.accept("{")
    while True:
        mask, value = 0, 0
        if tokens.next[:2].lower() == "0x":
            start, mask = tokens.start, tokens.literal()
            if not tokens.accept("("):
                mask = 0
                tokens.seek(start)
        first_byte = max(mask.bit_length() // 8 - 1, 0)
        if is_name(tokens.next):
            symbol = tokens.take()
            if symbol == "generic" and tokens.accept("("):
                symbol = tokens.name()
                tokens.expect(")")
            addend = tokens.integer() if tokens.next in ("+", "-") else 0
            relocations.append(Relocation(len(data), size, symbol, addend, first_byte))
        elif isinstance(constant := tokens.constant(), Float):
            if size not in (4, 8):
                raise tokens.error(f"a floating-point number cannot be a .{variable.type}")
            value = constant.bits_as(8 * size)
        elif variable.type in ("f32", "f64"):
            raise tokens.error(f"an integer cannot be a .{variable.type}")
        else:
            value = constant.value >> 8 * first_byte
        if mask:
            tokens.expect(")")
        data += (value % 256**size).to_bytes(size, "little")
        if not (braced and tokens.accept(",")):
            break
    if braced:
        tokens.expect("}")
    if tokens.next:
        raise tokens.unexpected("';'")
    return Initializer(bytes(data), tuple(relocations))


def read_declaration(tokens: Tokens, start: int, linkage: str = "", parameter: bool = False) -> list[Variable]:
    """Reads from the state space on. A parameter declares one name and has no semicolon."""
    if tokens.next not in SPACES:
        raise tokens.unexpected("a state space such as .param")
    space = tokens.take()[1:]
    kind, alignment, lanes, points = None, 0, 1, False
    while tokens.next.startswith("."):
        if tokens.accept(".align"):
            given = tokens.literal()
            if given.bit_count() != 1:
                raise tokens.error(f"the alignment {given} is not a power of two")
            alignment = alignment if points else given  # after .ptr, it describes what is pointed to
        elif tokens.accept(".attribute"):
            skip_parentheses(tokens)
        elif tokens.next in (".v2", ".v4", ".v8"):
            lanes = int(tokens.take()[2])
        elif tokens.next == ".ptr" or (points and tokens.next in SPACES):
            points = bool(tokens.take())
        elif kind is None and (kind := _TYPE.fullmatch(tokens.next)):
            tokens.take()
        else:
            raise tokens.unexpected("a name" if kind else "a type")
    if kind is None:
        raise tokens.unexpected("a type")
    size = int(kind[1] or 64) // 8 * (2 if kind[2] else 1)
    declarators = [_read_declarator(tokens)]
    if not parameter:
        while tokens.accept(","):
            declarators.append(_read_declarator(tokens))
        tokens.expect(";")
    span, aligned = Span(start, tokens.taken_end), alignment or size * lanes
    return [
        Variable(name, space, kind[0][1:], size, lanes, count, numbered, aligned, linkage, span, tokens.text, value)
        for name, count, numbered, value in declarators
    ]


def _read_declarator(tokens: Tokens) -> tuple[str, int, bool, Span | None]:
    name, count = tokens.name(), 1
    if numbered := tokens.accept("<"):
        count = tokens.literal()
        tokens.expect(">")
    while tokens.accept("["):
        count *= 0 if tokens.next == "]" else tokens.integer()
        if not 0 <= count < 2**64:
            raise tokens.error(f"{name} cannot have {count} elements")
        tokens.expect("]")
    return name, count, numbered, tokens.skip_to(";") if tokens.accept("=") else None


def skip_parentheses(tokens: Tokens) -> None:
    tokens.expect("(")
    depth = 1
    while depth:
        if not tokens.next:
            raise tokens.unexpected("')'")
        token = tokens.take()
        depth += (token == "(") - (token == ")")
