"""Reads the body of a function, and resolves each name in it to its declaration."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cudrv._compile.ptx import syntax
from cudrv._compile.ptx.syntax import Operand, Register, SourceLine, Span, Special, Symbol
from cudrv._compile.ptx.tokens import IDENTIFIER, MAX_NESTING, STRING, Tokens, is_name
from cudrv._compile.ptx.variables import SPACES, Variable, read_declaration

_BRACE_OR_LABEL = re.compile(rf"[{{}}]|{STRING}|(?<![\w$%.:])(?P<label>(?>{IDENTIFIER}))\s*+:(?!:)", re.ASCII)
_MOST_DIGITS = 10


class Body(NamedTuple):
    statements: list[syntax.Statement]
    variables: dict[Symbol, Variable]  # all that it declares, but for registers


class _Scope:
    def __init__(self, number: int, labels: Iterable[str]) -> None:
        self.number = number
        self.names: dict[str, Register | Symbol] = {label: Symbol(label, number) for label in labels}
        self.numbered: dict[str, Variable] = {}

    def find(self, name: str) -> Register | Symbol | None:
        if found := self.names.get(name):
            return found
        stem = name.rstrip("0123456789")
        if 0 < len(name) - len(stem) <= _MOST_DIGITS:
            for end in range(len(stem), len(name)):
                declared = self.numbered.get(name[:end])
                if declared and int(name[end:]) < declared.count:
                    self.names[name] = register = Register(name, self.number, declared.type, declared.lanes)
                    return register
        return None


def _labels_by_brace(text: str, span: Span) -> dict[int, list[str]]:
    """Find the labels, by the position of the brace that encloses them. A branch can come before its label."""
    labels: dict[int, list[str]] = {}
    opened = [span.start - 1]
    for match in _BRACE_OR_LABEL.finditer(text, *span):
        if match["label"]:
            labels.setdefault(opened[-1], []).append(match["label"])
        elif match[0] == "{":
            opened.append(match.start())
        elif match[0] == "}":
            opened.pop()
    return labels


class _Reader:
    def __init__(self, text: str, span: Span, files: Mapping[int, str], parameters: Iterable[Variable]) -> None:
        self._tokens = Tokens(text, span)
        self._files = files
        self._labels = _labels_by_brace(text, span)
        self._scopes = [_Scope(1, self._labels.get(span.start - 1, ()))]
        self._scope_count = 1
        self._source: SourceLine | None = None
        self._sources: dict[tuple[int, int, int], SourceLine] = {}
        self._body = Body([], {})
        for parameter in parameters:
            self._declare(parameter)

    def read(self) -> Body:
        tokens = self._tokens
        while token := tokens.next:
            start = tokens.start
            if token == "{":
                if len(self._scopes) > MAX_NESTING:
                    raise tokens.error("blocks are nested too deeply")
                self._scope_count += 1
                self._scopes.append(_Scope(self._scope_count, self._labels.get(start, ())))
                tokens.take()
            elif token == "}" and len(self._scopes) > 1:
                self._scopes.pop()
                tokens.take()
            elif tokens.accept(".loc"):
                self._read_location()
            elif token in SPACES:
                for variable in read_declaration(tokens, start):
                    self._declare(variable)
            elif tokens.accept(".pragma"):
                tokens.string()
                while tokens.accept(","):
                    tokens.string()
            elif not tokens.accept(";"):
                self._body.statements.append(self._read_statement(start))
        return self._body

    def _declare(self, variable: Variable) -> None:
        scope, name = self._scopes[-1], variable.name
        if variable.space != "reg":
            scope.names[name] = symbol = Symbol(name, scope.number)
            self._body.variables[symbol] = variable
        elif variable.numbered:
            scope.numbered[name] = variable
        else:
            scope.names[name] = Register(name, scope.number, variable.type, variable.lanes)

    def _resolve(self, name: str) -> Register | Special | Symbol:
        whole, dot, _ = name.partition(".")
        for scope in reversed(self._scopes):
            if found := scope.find(whole):
                return Register(name, found.scope, found.type) if dot and isinstance(found, Register) else found
        return Special(name) if name[0] == "%" else Symbol(name)

    def _read_location(self) -> None:
        tokens = self._tokens
        place, caller = (tokens.literal(), tokens.literal(), tokens.literal()), None
        while tokens.accept(","):
            if tokens.accept("inlined_at"):
                outer = tokens.literal(), tokens.literal(), tokens.literal()
                caller = self._sources.get(outer) or SourceLine(self._files.get(outer[0], ""), outer[1], None)
            else:
                tokens.expect("function_name")
                tokens.take()
                if tokens.accept("+"):
                    tokens.literal()
        self._sources[place] = SourceLine(self._files.get(place[0], ""), place[1], caller)
        if place[1] or caller:  # line 0 marks code that the compiler made up, which stays with the line before
            self._source = self._sources[place]

    def _read_statement(self, start: int) -> syntax.Statement:
        tokens = self._tokens
        guard: Register | syntax.Negated | None = None
        if tokens.accept("@"):
            guard = syntax.Negated(self._read_register()) if tokens.accept("!") else self._read_register()
        if not is_name(tokens.next):
            raise tokens.unexpected("an instruction")
        word = tokens.take()
        if guard is None and tokens.accept(":"):
            return self._read_label(Symbol(word, self._scopes[-1].number), start)
        opcode, *modifiers = word.split(".")
        while tokens.next.startswith(".") and not tokens.next[1:2].isdigit():
            modifiers.append(tokens.take()[1:])
        operands = self._read_operands(";", 0, opcode == "call")
        span = Span(start, tokens.taken_end)
        return syntax.Instruction(opcode, tuple(modifiers), operands, guard, self._source, span)

    def _read_label(self, symbol: Symbol, start: int) -> syntax.Statement:
        tokens = self._tokens
        targets: list[Symbol] = []
        if tokens.accept(".callprototype"):
            tokens.skip_to(";")
        elif tokens.accept(".branchtargets") or tokens.accept(".calltargets"):
            while not targets or tokens.accept(","):
                if not isinstance(target := self._resolve(tokens.name()), Symbol):
                    raise tokens.error(f"{target.name} is neither a label nor a function")
                targets.append(target)
        else:
            return syntax.Label(symbol, Span(start, tokens.taken_end))
        tokens.expect(";")
        return syntax.TargetList(symbol, tuple(targets), Span(start, tokens.taken_end))

    def _read_register(self) -> Register:
        if not isinstance(found := self._resolve(self._tokens.name()), Register):
            raise self._tokens.error(f"{found.name} is not a declared register")
        return found

    def _read_operands(self, closer: str, depth: int, in_call: bool = False) -> tuple[Operand, ...]:
        tokens = self._tokens
        if depth > MAX_NESTING:
            raise tokens.error("operands are nested too deeply")
        operands: list[Operand] = []
        while not tokens.accept(closer):
            if operands and not tokens.accept(","):
                raise tokens.unexpected(f"',' or {closer!r}")
            if in_call and tokens.accept("("):
                operand: Operand = syntax.Group(self._read_operands(")", depth + 1))
            else:
                operand = self._read_operand(depth)
            operands.append(syntax.Pair((operand, self._read_operand(depth))) if tokens.accept("|") else operand)
        return tuple(operands)

    def _read_operand(self, depth: int) -> Operand:
        tokens = self._tokens
        if tokens.accept("_"):
            return syntax.Sink()
        if is_name(tokens.next) and tokens.next != "WARP_SZ":
            found = self._resolve(tokens.take())
            return syntax.Address(found, tokens.integer()) if tokens.next in ("+", "-") else found
        if tokens.accept("{"):
            return syntax.Vector(self._read_operands("}", depth + 1))
        if tokens.accept("["):
            first, *rest = self._read_operands("]", depth + 1) or (None,)
            if isinstance(first, syntax.Integer):
                return syntax.Address(None, first.value, tuple(rest))
            if isinstance(first, syntax.Address):
                return syntax.Address(first.base, first.offset, tuple(rest))
            if not isinstance(first, Register | Special | Symbol):
                raise tokens.error("the brackets hold no address")
            return syntax.Address(first, 0, tuple(rest))
        if tokens.next in ("!", "-"):
            start = tokens.start
            tokens.take()
            if is_name(tokens.next) and tokens.next != "WARP_SZ":
                return syntax.Negated(self._read_register())
            tokens.seek(start)
        return tokens.constant()


def read_body(text: str, span: Span, files: Mapping[int, str], parameters: Iterable[Variable]) -> Body:
    """Read the statements in `span`, which lies between a pair of braces, and whose own braces are balanced."""
    return _Reader(text, span, files, parameters).read()
