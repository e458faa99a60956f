"""Finds what a kernel's code does with its pointers, its shared memory, its textures and the heap."""

import math
from collections.abc import Iterator, Sequence

from cudrv._compile import ptx
from cudrv._compile.dataflow import Flow, Word, instructions_of, reachable
from cudrv._compile.model import CType, Entry, Parameter, PointerUse, Usage
from cudrv._signals import tolerating

_SAMPLERS = {
    "1d": "tex1D",
    "2d": "tex2D",
    "3d": "tex3D",
    "a1d": "tex1DLayered",
    "a2d": "tex2DLayered",
    "cube": "texCubemap",
    "acube": "texCubemapLayered",
}


def flow_of(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Flow:
    pointers = {each.position for each in signature if each.pointer}
    structs = {each.position for each in signature if not each.pointer and each.element.kind == "struct"}
    return Flow(module, kernel, pointers, structs)


def entry_for(module: ptx.Module, symbol: str, signature: tuple[Parameter, ...]) -> Entry:
    """Describe the kernel `symbol`, which `module` defines."""
    kernel = module.functions[symbol]
    return Entry(symbol, signature, "blocksareclusters" in kernel.directives, analyse(module, kernel, signature))


def entries_for(module: ptx.Module, kernels: Sequence[Entry]) -> list[Entry]:
    """Describe each of the module's `kernels`, of which only the symbols and signatures are known."""
    return [entry_for(module, each.symbol, each.signature) for each in kernels]


def entries_in(text: str, kernels: Sequence[Entry]) -> list[Entry]:
    """Do as `entries_for` in another process, which is sent the module as text."""
    return entries_for(ptx.read(text), kernels)


def analyse(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Usage:
    """Find what a kernel does. Code that cannot be read claims nothing, and raises nothing: the driver may run it."""
    with tolerating(ptx.PtxError):
        if len(kernel.parameters) == len(signature):
            return _analyse(module, kernel, signature)
    return Usage()


def unseen(signature: Sequence[Parameter], dynamic_shared: bool) -> Usage:
    """Assume the worst of code with no PTX: it reads and writes through all that may be a pointer, even a const one."""
    words = [(each.position, 0) for each in signature if each.pointer]
    for each in signature:
        if not each.pointer and each.element.kind == "struct":
            words += [(each.position, offset) for offset in range(0, each.element.size - 7, 8)]
    uses = (PointerUse(*word, reads=True, writes=True, escapes=True, unseen=True) for word in sorted(words))
    return Usage(tuple(uses), dynamic_shared)


def _analyse(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Usage:
    flow = flow_of(module, kernel, signature)
    functions = list(reachable(module, kernel))
    instructions = [each for function in functions for each in instructions_of(function)]
    operands = ptx.leaves(operand for instruction in instructions for operand in instruction.operands)
    names = {each.name for each in operands if isinstance(each, ptx.Symbol)}
    variables = [module.variables[name] for name in names & module.variables.keys()]
    return Usage(
        _pointer_uses(flow, signature),
        any(variable.space == "shared" and not variable.size for variable in variables),
        all(_is_confined(flow if each is kernel else Flow(module, each)) for each in functions),
        tuple(sorted({_sampler(each) for each in instructions if each.opcode in ("tex", "tld4")})),
        "malloc" in names,
    )


def _sampler(instruction: ptx.Instruction) -> str:
    geometry = next(filter(None, map(_SAMPLERS.get, instruction.modifiers)), instruction.name)
    return "tex1Dfetch" if geometry == "tex1D" and instruction.modifiers[-1] == "s32" else geometry


def _is_confined(flow: Flow) -> bool:
    """Does every access to global memory go through a parameter or a variable, and never a loaded address?"""
    return all(flow.only_origins(access.address.base) for _, access in flow.accesses if access.space in ("", "global"))


def _declared_pointers(parameter: Parameter) -> Iterator[tuple[Word, bool]]:
    """Give each pointer in a parameter, those in its fields too, with whether it points to const."""

    def within(ctype: CType, offset: int) -> Iterator[tuple[Word, bool]]:
        if ctype.target is not None and ctype.lanes == 1:  # a pointer, or a view, which begins with one
            if not offset % 8:
                yield Word(parameter.position, offset), ctype.const
            return
        for field in ctype.fields:
            for index in range(math.prod(field.shape) if field.type.target or field.type.fields else 0):
                yield from within(field.type, offset + field.offset + index * field.type.size)

    if parameter.pointer:
        yield Word(parameter.position, 0), parameter.const
    elif parameter.element.kind == "struct":
        yield from within(parameter.element, 0)


def _pointer_uses(flow: Flow, signature: Sequence[Parameter]) -> tuple[PointerUse, ...]:
    """Find what happens through each pointer. One that escapes may be read and, unless it is const, written."""
    declared = {word: const for parameter in signature for word, const in _declared_pointers(parameter)}
    writable = {word for word, const in declared.items() if not const}
    uses = {word: PointerUse(*word) for word in declared}
    for _, access in flow.accesses:
        for word in flow.origins(access.address.base):
            if isinstance(word, Word):
                use = uses.get(word) or PointerUse(*word)
                uses[word] = use._replace(
                    reads=use.reads or access.reads,
                    writes=use.writes or access.writes,
                    widest=max(use.widest, access.size),
                )
    for word, use in uses.items():
        if word in flow.escaped or word.position in flow.opaque:
            uses[word] = use._replace(reads=True, writes=use.writes or word in writable, escapes=True)
        if word in flow.computed_with:  # the code may be testing it, to use wide accesses only where they are aligned
            uses[word] = uses[word]._replace(widest=1)
    return tuple(sorted(uses.values()))
