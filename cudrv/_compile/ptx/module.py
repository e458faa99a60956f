"""A whole PTX text: its variables, and the headings of its functions."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from cudrv._compile.ptx.bodies import Body, read_body
from cudrv._compile.ptx.syntax import Span
from cudrv._compile.ptx.tokens import IDENTIFIER, Tokens, without_comments
from cudrv._compile.ptx.variables import SPACES, Variable, read_declaration, skip_parentheses

PRINTING_FUNCTIONS = ("vprintf", "__assertfail", "__assert_fail")  # what printf and assert call in the driver
_LINKAGES = (".visible", ".extern", ".weak", ".common")


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    parameters: tuple[Variable, ...]
    results: tuple[Variable, ...]
    directives: Mapping[str, tuple[int, ...]]  # such as {"maxntid": (256, 1, 1)}
    span: Span
    body_span: Span | None  # between the braces; None where the function is only declared
    text: str = field(repr=False, compare=False)
    files: Mapping[int, str] = field(repr=False, compare=False)

    @cached_property
    def body(self) -> Body:
        """Its `variables` include the parameters and the results."""
        return read_body(self.text, self.body_span or Span(0, 0), self.files, (*self.results, *self.parameters))


@dataclass
class Module:
    text: str = field(repr=False)
    version: str = ""
    target: tuple[str, ...] = ()
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)  # an alias leads to the function that it names
    files: dict[int, str] = field(default_factory=dict)

    @property
    def kernels(self) -> dict[str, Function]:
        return {name: found for name, found in self.functions.items() if found.is_kernel and found.body_span}

    @property
    def prints(self) -> bool:
        return any(name in self.functions for name in PRINTING_FUNCTIONS)

    @cached_property
    def mentions(self) -> Counter[str]:
        """How often each name occurs, its declaration included. This reads no function's body."""
        return Counter(re.findall(rf"(?<![\w$.%]){IDENTIFIER}", without_comments(self.text)))

    def rewritten(self, edits: Iterable[tuple[Span, str]]) -> str:
        """The text with each span replaced. An empty span inserts, and spans must not overlap."""
        parts: list[str] = []
        position = 0
        for (start, end), replacement in sorted(edits, key=lambda edit: edit[0]):
            if start < position:
                raise ValueError(f"Two edits of the PTX overlap at position {start}.")
            parts += self.text[position:start], replacement
            position = end
        return "".join([*parts, self.text[position:]])


def read(text: str) -> Module:
    """Read a module's declarations, or raise PtxError. The text may end with the NUL that the driver wants."""
    module = Module(text)
    tokens = Tokens(without_comments(text), Span(0, len(text.rstrip("\0"))))
    while tokens.next:
        start = tokens.start
        linkage = tokens.take()[1:] if tokens.next in _LINKAGES else ""
        if tokens.next in SPACES:
            module.variables |= {variable.name: variable for variable in read_declaration(tokens, start, linkage)}
        elif tokens.next in (".entry", ".func"):
            function = _read_function(tokens, start, module.files)
            if function.body_span or function.name not in module.functions:
                module.functions[function.name] = function
        else:
            _read_directive(tokens, module)
    return module


def _read_directive(tokens: Tokens, module: Module) -> None:
    if tokens.accept(".version"):
        module.version = tokens.take()
    elif tokens.accept(".target"):
        targets = [tokens.name()]
        while tokens.accept(","):
            targets.append(tokens.name())
        module.target = tuple(targets)
    elif tokens.accept(".address_size"):
        tokens.expect("64")
    elif tokens.accept(".file"):
        number = tokens.literal()
        module.files[number] = tokens.string()
        while tokens.accept(","):  # its time and its size
            tokens.literal()
    elif tokens.accept(".section"):
        tokens.take()
        tokens.skip_block()
    elif tokens.accept(".pragma"):
        tokens.string()
        while tokens.accept(","):
            tokens.string()
    elif tokens.accept(".alias"):
        alias = tokens.name()
        tokens.expect(",")
        if tokens.next not in module.functions:
            raise tokens.unexpected("a function's name")
        module.functions[alias] = module.functions[tokens.take()]
    elif not tokens.accept(";"):
        raise tokens.unexpected("a declaration")


def _read_function(tokens: Tokens, start: int, files: Mapping[int, str]) -> Function:
    is_kernel = tokens.take() == ".entry"
    if tokens.accept(".attribute"):
        skip_parentheses(tokens)
    results = _read_parameters(tokens)
    name = tokens.name()
    parameters = _read_parameters(tokens)
    directives = {}
    while tokens.next.startswith("."):
        directive, numbers = tokens.take()[1:], []
        if directive == "pragma":
            tokens.skip_to(";")
            tokens.take()
        while tokens.next[:1].isdigit():
            numbers.append(tokens.literal())
            tokens.accept(",")
        directives[directive] = tuple(numbers)
    body = None if tokens.accept(";") else tokens.skip_block()
    span = Span(start, tokens.taken_end)
    return Function(name, is_kernel, parameters, results, directives, span, body, tokens.text, files)


def _read_parameters(tokens: Tokens) -> tuple[Variable, ...]:
    parameters: list[Variable] = []
    if tokens.accept("("):
        while not tokens.accept(")"):
            if parameters:
                tokens.expect(",")
            parameters += read_declaration(tokens, tokens.start, parameter=True)
    return tuple(parameters)
