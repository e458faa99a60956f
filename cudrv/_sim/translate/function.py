"""Translates one function."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from cudrv._compile import ptx
from cudrv._sim.translate import (
    control,
    conversions,
    copies,
    floats,
    fusion,
    integers,
    matrices,
    memory,
    selection,
    textures,
    threads,
)
from cudrv._sim.translate.operation import FLOATS, Frame, Handler, Operation, Place, Unsupported

# Many opcodes serve both integers and floats, so the floats' handlers are kept apart.
HANDLERS: dict[str, Handler] = {
    opcode: handler
    for family in (control, conversions, copies, integers, matrices, memory, selection, textures, threads)
    for opcode, handler in family.handles.items()
}


class UnsupportedInstruction(NamedTuple):
    """The first thing in a function that the simulator cannot run."""

    instruction: ptx.Instruction
    detail: str


class Surroundings(NamedTuple):
    """What a function needs from its module. See `Frame`."""

    locate: Callable[[str], Place]
    callee: Callable[[str], str]
    shared: Mapping[ptx.Symbol, Place]  # the shared variables that the function itself declares
    next_place: Callable[[], int]
    headers: set[str]


def parameter_offsets(kernel: ptx.Function) -> list[int]:
    offsets, end = [], 0
    for parameter in kernel.parameters:
        offsets.append(end + -end % parameter.alignment)
        end = offsets[-1] + parameter.size
    return offsets


def heading(function: ptx.Function, name: str) -> str:
    count = 0 if function.is_kernel else len(function.results) + len(function.parameters)
    return f"static void {name}(Thread& t{''.join(f', u8* a{i}' for i in range(count))})"


def translate_body(function: ptx.Function, around: Surroundings) -> str | UnsupportedInstruction:
    statements = function.body.statements
    instructions = [each for each in statements if isinstance(each, ptx.Instruction)]
    places, storage = _place_variables(function, around.shared)
    frame = Frame(
        around.locate,
        around.callee,
        places,
        {each.symbol: f"l{i}" for i, each in enumerate(statements) if isinstance(each, ptx.Label)},
        {each.symbol: each.targets for each in statements if isinstance(each, ptx.TargetList)},
        floats.registers_that_show_nans(instructions),
        fusion.find(statements),
        around.next_place,
        around.headers,
    )
    lines = []
    for position, statement in enumerate(statements):
        if isinstance(statement, ptx.Label):
            lines.append(f"l{position}:;")
        elif isinstance(statement, ptx.Instruction):
            try:
                lines.append(_translate_instruction(statement, position, frame))
            except Unsupported as error:
                return UnsupportedInstruction(statement, str(error))
    registers = [f"{kind} {name} = {{}};" for kind, name in frame.locals.values()]
    return "\n".join(["{", *storage, *registers, *lines, "}"])


def _place_variables(
    function: ptx.Function, shared: Mapping[ptx.Symbol, Place]
) -> tuple[dict[ptx.Symbol, Place], list[str]]:
    """Where each variable is, and the declarations of those that are on the stack."""
    if function.is_kernel:
        addresses = [f"(u8*)t.block.parameters + {offset}" for offset in parameter_offsets(function)]
    else:
        addresses = [f"a{i}" for i in range(len(function.results) + len(function.parameters))]
    given = zip((*function.results, *function.parameters), addresses, strict=True)
    places = {ptx.Symbol(each.name, 1): Place("param", f"({address})") for each, address in given} | dict(shared)
    storage: list[str] = []
    for symbol, variable in function.body.variables.items():
        if symbol not in places and variable.space in ("local", "param"):
            name = f"stack{len(storage)}"
            storage.append(f"alignas({variable.alignment}) u8 {name}[{max(variable.size, 1)}];")
            places[symbol] = Place(variable.space, name)
    return places, storage


def _translate_instruction(instruction: ptx.Instruction, position: int, frame: Frame) -> str:
    op = Operation(instruction, position, frame)
    on_floats = any(modifier in FLOATS for modifier in instruction.modifiers)
    handler = (floats.handles.get(op.opcode) if on_floats else None) or HANDLERS.get(op.opcode)
    if handler is None:
        raise Unsupported
    code = handler(op)
    if op.modifiers:
        raise Unsupported
    return f"if ({op.read(instruction.guard, 'pred')}) {{{code}}}" if instruction.guard else code
