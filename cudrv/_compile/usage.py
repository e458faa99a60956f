"""Finds what a kernel's code does with its pointers and its shared memory."""

from collections.abc import Sequence

from cudrv._compile import ptx
from cudrv._compile.dataflow import Flow, Word, instructions_of, reachable
from cudrv._compile.model import Parameter, PointerUse, Usage
from cudrv._signals import tolerating


def flow_of(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Flow:
    pointers = {each.position for each in signature if each.pointer}
    structs = {each.position for each in signature if not each.pointer and each.element.kind == "struct"}
    return Flow(module, kernel, pointers, structs)


def analyse(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Usage:
    """Nothing is claimed of code that cannot be read, since the driver may still run it."""
    with tolerating(ptx.PtxError):
        if len(kernel.parameters) == len(signature):
            return _analyse(module, kernel, signature)
    return Usage()


def _analyse(module: ptx.Module, kernel: ptx.Function, signature: Sequence[Parameter]) -> Usage:
    flow = flow_of(module, kernel, signature)
    instructions = (each for function in reachable(module, kernel) for each in instructions_of(function))
    operands = ptx.leaves(operand for instruction in instructions for operand in instruction.operands)
    names = {each.name for each in operands if isinstance(each, ptx.Symbol)}
    variables = [module.variables[name] for name in names & module.variables.keys()]
    return Usage(
        _pointer_uses(flow, signature),
        any(variable.space == "shared" and not variable.size for variable in variables),
        all(_is_confined(flow if each is kernel else Flow(module, each)) for each in reachable(module, kernel)),
    )


def _is_confined(flow: Flow) -> bool:
    return all(flow.only_origins(access.address.base) for _, access in flow.accesses if access.space in ("", "global"))


def _pointer_uses(flow: Flow, signature: Sequence[Parameter]) -> tuple[PointerUse, ...]:
    uses = {Word(each.position, 0): PointerUse(each.position, 0) for each in signature if each.pointer}
    for _, access in flow.accesses:
        for word in flow.origins(access.address.base):
            if isinstance(word, Word):
                use = uses.get(word) or PointerUse(*word)
                uses[word] = use._replace(
                    reads=use.reads or access.reads,
                    writes=use.writes or access.writes,
                    widest=max(use.widest, access.size),
                )
    # Code that computes with an address may be testing it, to use wide accesses only where they are aligned.
    return tuple(
        use._replace(
            escapes=word in flow.escaped or word.position in flow.opaque,
            widest=1 if word in flow.computed_with else use.widest,
        )
        for word, use in sorted(uses.items())
    )
