"""Splits PTX into tokens, and reads its constants.

No pattern here looks at a character more than a fixed number of times, and all nesting has a limit. That is
what keeps reading linear, and free of recursion errors, on any text.
"""

import operator
import re
import struct
from collections.abc import Callable

from cudrv._compile.ptx.syntax import Float, Integer, Span
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

MAX_NESTING = 64

IDENTIFIER = r"[A-Za-z_$%][\w$]*"
STRING = r'"(?:[^"\\\n]|\\[^\n])*+"'
_COMMENT_OR_STRING = re.compile(rf'{STRING}|//[^\n]*|/\*.*?\*/|(?P<unclosed>/\*|")', re.DOTALL)
_SUFFIX = r"\.\w+(?:::\w+)*"
_TOKEN = re.compile(
    rf"""\s*+(
        (?:%(?=[\w$])|[A-Za-z_$])[\w$]*(?:{_SUFFIX})*       # a name, or an opcode with its modifiers
        | (?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?   # a decimal fraction
        | \d\w* | {_SUFFIX} | {STRING} | << | >> | \S | \Z
    )""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(r"%?[A-Za-z_$]|%\d")
_INTEGER = re.compile(r"(?:0[xX](?P<hex>[0-9a-fA-F]{1,32})|0[bB](?P<binary>[01]{1,128})|(?P<digits>[0-9]{1,40}))U?")
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_FRACTION = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_BRACE_OR_STRING = re.compile(rf"[{{}}]|{STRING}")


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


# Each with its precedence, as in C.
_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda left, right: left << (right & 63)),
    ">>": (4, lambda left, right: left >> (right & 63)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, _quotient),
    "%": (6, lambda left, right: left % 2**64 % (right % 2**64)),
}


class PtxError(CompileError):
    """The text is not PTX that the reader knows."""


def error_at(text: str, position: int, problem: str) -> PtxError:
    start = text.rfind("\n", 0, position) + 1
    line = text[max(start, position - 60) : position + 60].partition("\n")[0].strip()
    shown = "".join(character if character.isprintable() else " " for character in line)
    number = text.count("\n", 0, position) + 1
    return PtxError(f"The PTX cannot be read at its line {number}: {problem}.\n    {shown}".rstrip())


def without_comments(text: str) -> str:
    """Replace the comments with spaces, so that every position and line stays the same."""

    def blank(match: re.Match[str]) -> str:
        if match["unclosed"]:
            raise error_at(text, match.start(), f"this {match[0]} is never closed")
        if match[0][0] == '"':
            return match[0]
        return "\n".join(" " * len(line) for line in match[0].split("\n"))

    return _COMMENT_OR_STRING.sub(blank, text)


def is_name(token: str) -> bool:
    return _NAME.match(token) is not None


class Tokens:
    """A cursor over part of a text that has no comments. `next` is the token under it, or "" at the end."""

    def __init__(self, text: str, span: Span) -> None:
        self.text = text
        self._limit = span.end
        self._depth = 0
        self.seek(span.start)

    def seek(self, position: int) -> None:
        self._next_end = position
        self.next = ""
        self.take()

    def take(self) -> str:
        taken, self.taken_end = self.next, self._next_end
        match = _TOKEN.match(self.text, self._next_end, self._limit)
        assert match is not None
        self.next = match[1]
        self.start, self._next_end = match.span(1)
        return taken

    def accept(self, token: str) -> bool:
        if self.next != token:
            return False
        self.take()
        return True

    def error(self, problem: str) -> PtxError:
        return error_at(self.text, self.start, problem)

    def unexpected(self, wanted: str) -> PtxError:
        return self.error(f"expected {wanted}, but found {ascii(self.next[:40]) if self.next else 'nothing more'}")

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def name(self) -> str:
        if not is_name(self.next):
            raise self.unexpected("a name")
        return self.take()

    def string(self) -> str:
        if not self.next.startswith('"'):
            raise self.unexpected("a string")
        escaped = self.take()[1:-1].encode(errors="replace")
        # Compilers write the bytes of a path that are not ASCII in octal.
        plain = re.sub(rb"\\([0-3][0-7][0-7])|\\(.)", lambda match: match[2] or bytes([int(match[1], 8)]), escaped)
        return plain.decode(errors="replace")

    def skip_to(self, character: str) -> Span:
        """Stops on the next such character, and gives what was passed over."""
        span = Span(self.start, self.text.find(character, self.start, self._limit))
        if span.end < 0:
            raise self.error(f"no {character!r} follows")
        self.seek(span.end)
        return span

    def skip_block(self) -> Span:
        """Passes a pair of braces, and gives what lies between them."""
        if self.next != "{":
            raise self.unexpected("'{'")
        start, depth = self.start, 0
        for match in _BRACE_OR_STRING.finditer(self.text, start, self._limit):
            depth += (match[0] == "{") - (match[0] == "}")
            if not depth:
                self.seek(match.end())
                return Span(start + 1, match.start())
        raise self.error("this '{' is never closed")

    def literal(self) -> int:
        """An integer with no sign and no operator."""
        match = _INTEGER.fullmatch(self.next)
        if match is None or (self.next[0] == "0" and match["digits"] and match["digits"].strip("01234567")):
            raise self.unexpected("an integer")
        self.take()
        if digits := match["digits"]:
            return int(digits, 8 if digits[0] == "0" else 10)
        return int(match["hex"], 16) if match["hex"] else int(match["binary"], 2)

    def integer(self) -> int:
        constant = self.constant()
        if not isinstance(constant, Integer):
            raise self.error("a floating-point number stands where an integer must")
        return constant.value

    def constant(self, precedence: int = 1) -> Integer | Float:
        """A number, or an expression of integers."""
        left = self._unary()
        while self.next in _OPERATORS and _OPERATORS[self.next][0] >= precedence:
            own, apply = _OPERATORS[self.take()]
            right = self.constant(own + 1)
            if isinstance(left, Float) or isinstance(right, Float):
                raise self.error("arithmetic on floating-point constants is not supported")
            try:
                left = Integer((apply(left.value, right.value) + 2**63) % 2**64 - 2**63)
            except ZeroDivisionError as error:
                reraise_if_signalled(error)
                raise self.error("a constant is divided by zero") from None
        return left

    def _unary(self) -> Integer | Float:
        token = self.next
        if token in ("(", "-", "+", "~", "!"):
            self._depth += 1
            if self._depth > MAX_NESTING:
                raise self.error("an expression is nested too deeply")
            self.take()
            inner = self.constant() if token == "(" else self._unary()
            self._depth -= 1
            if token == "(":
                self.expect(")")
            if token in "(+":
                return inner
            if isinstance(inner, Integer):
                return Integer({"-": -inner.value, "~": ~inner.value, "!": int(not inner.value)}[token])
            if token != "-":
                raise self.error(f"{token!r} needs an integer")
            return Float(inner.bits ^ 1 << inner.width - 1, inner.width)
        if self.accept("WARP_SZ"):
            return Integer(32)
        if _INTEGER.fullmatch(token):
            return Integer(self.literal())
        if _FLOAT_BITS.fullmatch(token):
            return Float(int(self.take()[2:], 16), 4 * (len(token) - 2))
        if _FRACTION.fullmatch(token) and not token.isdigit():
            return Float(int.from_bytes(struct.pack("<d", float(self.take())), "little"), 64)
        raise self.unexpected("a number")
