"""Rewrites a module's PTX with a check around every load, store and atomic."""

import re

from cudrv._compile import declarations, lines, ptx, symbols
from cudrv._compile.checks import bounds, races, runtime, table
from cudrv._compile.dataflow import Access, Flow, Word, accesses, instructions_of, reachable
from cudrv._compile.model import Binary, Checks, CType, Site, Variable
from cudrv._compile.request import Request
from cudrv._compile.usage import flow_of

# With so many registers any block size can be launched, and with the second, any cooperative grid.
_MOST_REGISTERS, _MOST_IN_A_COOPERATIVE_GRID = 64, 32


def with_checks(binary: Binary, request: Request, with_races: bool) -> Binary:
    """Return a copy of `binary` with the checks added. The images of both are PTX."""
    module = ptx.read(binary.image.rstrip(b"\0").decode(errors="replace"))
    rewriter = _Rewriter(module, request, with_races)
    signatures = {entry.symbol: entry.signature for entry in binary.kernels.values()}
    for name, function in module.functions.items():
        if function.name == name and function.body_span and (name in signatures or not function.is_kernel):
            rewriter.rewrite(function, flow_of(module, function, signatures.get(name, ())))
    words = len(rewriter.words)
    heading = re.search(r"^\s*\.address_size\s+64", module.text, re.MULTILINE)
    assert heading is not None
    rewriter.edits.append((ptx.Span(heading.end(), heading.end()), runtime.declarations(module, words)))
    text = module.rewritten(rewriter.edits) + runtime.definitions(module, words, with_races)
    relocated = (
        name for name, each in binary.variables.items() if module.variables[each.symbol].initializer.relocations
    )
    reading_y = tuple(
        name for name, entry in binary.kernels.items() if rewriter.reads_y(module.functions[entry.symbol])
    )
    checks = Checks(
        tuple(rewriter.sites), tuple(rewriter.words), rewriter.follows_unknown_pointers, tuple(relocated), reading_y
    )
    size = table.pair_offset(words + table.MOST_RANGES)
    variables = {
        **binary.variables,
        table.SYMBOL: Variable(table.SYMBOL, CType("checks", "struct", size, 16), (), False),
    }
    return binary._replace(image=text.encode() + b"\0", variables=variables, checks=checks)


def _title(variable: ptx.Variable) -> str:
    """Say what an error calls a variable."""
    if variable.space == "local":
        return "its local variables"
    kind = {"shared": "__shared__", "const": "__constant__", "global": "__device__"}[variable.space]
    static = re.fullmatch(r"_ZZ.*E\d+(\w+?)(_\d+)?", variable.name)
    name = static[1] if static else symbols.variable_name(variable.name) or variable.name
    return f"the {'extern ' * (not variable.size)}{kind} variable {name}"


class _Rewriter:
    def __init__(self, module: ptx.Module, request: Request, with_races: bool) -> None:
        self._module, self._with_races = module, with_races
        self._lines = lines.Lines(request)
        # The compiler may move an instruction to another line, so the source must name the axis too.
        self._names_y = bool(re.search(r"\b(thread|block)Idx\s*\.\s*y\b", declarations.code(request)))
        self.edits: list[tuple[ptx.Span, str]] = []
        self.sites: list[Site] = []
        self.words: dict[Word, int] = {}
        self.follows_unknown_pointers = False

    def reads_y(self, kernel: ptx.Function) -> bool:
        """Does the user's own code read threadIdx.y or blockIdx.y? Libraries read every axis, whatever the shape."""
        instructions = (each for function in reachable(self._module, kernel) for each in instructions_of(function))
        operands = [each.operands[-1] for each in instructions if each.operands and self._lines.is_users(each.source)]
        return self._names_y and (ptx.Special("%tid.y") in operands or ptx.Special("%ctaid.y") in operands)

    def rewrite(self, function: ptx.Function, flow: Flow) -> None:
        assert function.body_span is not None
        start = function.body_span.start
        if function.is_kernel and not {"maxntid", "reqntid", "maxnreg"} & function.directives.keys():
            most = _MOST_IN_A_COOPERATIVE_GRID if "%envreg1" in self._module.text else _MOST_REGISTERS
            self.edits.append((ptx.Span(start - 1, start - 1), f".maxnreg {most}\n"))
        self.edits.append((ptx.Span(start, start), f"\n{bounds.REGISTERS}"))
        guesses = races.first_guesses(flow)
        for instruction in instructions_of(function):
            old = self._module.text[slice(*instruction.span)]
            if (new := self._checked(instruction, old, flow, guesses)) != old:
                self.edits.append((instruction.span, new))

    def _checked(self, instruction: ptx.Instruction, text: str, flow: Flow, guesses: set[object]) -> str:
        """Return the PTX that takes the place of one instruction, whose own is `text`."""
        if instruction.opcode == "call" and ptx.Symbol("malloc") in instruction.operands:
            return re.sub(r"\bmalloc\b", "cudrv_malloc", text)
        if instruction.opcode == "cvta" and "param" in instruction.modifiers and "to" not in instruction.modifiers:
            result = instruction.operands[0]
            assert isinstance(result, ptx.Register)
            return f"{text} st.global.u64 [{table.field('parameters')}], {result.name};"
        guards, checked = [], text
        for access in accesses(instruction):
            is_guess = not guesses.isdisjoint((access.address.base, *flow.origins(access.address.base)))
            # An atomic on one or two bytes is a loop over the word that holds them, which may outlast the array.
            if (guard := self._guard(instruction, access, flow, is_guess and access.size == 4)) is None:
                continue
            guards.append(guard)
            if self._with_races and access.size and access.space in ("", "global", "shared"):
                checked = races.around_access(instruction, checked, guard.site, access, is_guess)
        if guards:
            return bounds.guarded(instruction, checked, guards)
        if self._with_races and (ordered := races.around_synchronisation(instruction, text)):
            return bounds.when_active(instruction, ordered, f"cudrv_ordered{instruction.span.start}")
        return text

    def _guard(
        self, instruction: ptx.Instruction, access: Access, flow: Flow, may_straddle: bool
    ) -> bounds.Guard | None:
        """Record the site of an access, and return its guard. Return None if the access cannot be judged."""
        base, space = access.address.base, access.space
        if space in ("param", "cluster") or (isinstance(base, ptx.Symbol) and not flow.variable(base)):
            return None
        if instruction.opcode == "cp" and access.reads and not _copies_all(instruction, access.size):
            return None
        if isinstance(base, ptx.Symbol) and not space and (named := flow.variable(base)):
            access = access._replace(space=(space := named.space))
        origins = flow.only_origins(base)
        words = sorted(each for each in origins if isinstance(each, Word))
        variables = [found for each in origins if isinstance(each, ptx.Symbol) and (found := flow.variable(each))]
        judged = (each.space == (space or each.space) and (each.size or each.space == "shared") for each in variables)
        if not all(judged) or (words and space not in ("", "global")):
            words, variables = [], []
        if not (words or variables):
            if space in ("local", "const"):
                return None
            self.follows_unknown_pointers |= space != "shared"
        variables.sort(key=lambda each: each.name)
        indexes = tuple(self.words.setdefault(word, len(self.words)) for word in words)
        verb = "updated" if access.reads and access.writes else "wrote" if access.writes else "read"
        line, text = self._lines.find(instruction.source)
        title = _title(variables[-1]) if variables else ""
        self.sites.append(Site(line, text, verb, space, max(access.size, 1), indexes, title))
        return bounds.Guard(len(self.sites) - 1, access, indexes, variables, may_straddle)


def _copies_all(copy: ptx.Instruction, size: int) -> bool:
    """Does a `cp.async` read its whole size? Where it is told to copy less, its source need not be valid."""
    given = copy.operands[3 : len(copy.operands) - ("L2::cache_hint" in copy.modifiers)]
    return given in ((), (ptx.Integer(size),))
