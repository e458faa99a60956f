"""Branches, calls and the ways in which a thread ends.

A function takes the thread, and then a pointer to each of its results and parameters, which the caller holds.
"""

from cudrv._compile import ptx
from cudrv._sim.translate.operation import Handlers, Operation, Unsupported, require

handles = Handlers()

MISSING_RETURN = 0xCD5A  # the events by which missing_returns.py marks the end of a function

# The functions that the driver provides: the service, its result, and its parameters.
SYSTEM_CALLS = {
    "vprintf": ("print", "s32", ("u64", "u64")),
    "malloc": ("allocate", "u64", ("u64",)),
    "free": ("release", "", ("u64",)),
    "__assertfail": ("fail_assertion", "", ("u64", "u64", "u32", "u64")),
}

# How many operands each event of `observe` has, after the address of the report.
_RACE_EVENTS = {
    "access": 5,
    "contents": 3,
    "allocation": 2,
    "arrive": 2,
    "acquire": 1,
    "release": 1,
    "warp": 1,
    "depart": 0,
    "fence": 0,
}


def _goto(op: Operation, target: ptx.Operand) -> str:
    if not isinstance(target, ptx.Symbol) or target not in op.frame.labels:
        raise Unsupported
    return f"goto {op.frame.labels[target]};"


@handles("bra")
def _branch(op: Operation) -> str:
    op.flag("uni")
    return _goto(op, op.operands(1)[0])


@handles("brx")
def _branch_by_index(op: Operation) -> str:
    op.choice("idx")
    op.flag("uni")
    index, table = op.operands(2)
    targets = op.frame.target_lists.get(table, ()) if isinstance(table, ptx.Symbol) else ()
    require(targets)
    cases = "".join(f"case {i}: {_goto(op, target)}" for i, target in enumerate(targets))
    wild = 'fail(t, invalid_program_counter, "branched past the end of a table");'
    return f"switch ({op.read(index, 'u32')}) {{{cases} default: {wild}}}"


@handles("call")
def _call(op: Operation) -> str:
    op.flag("uni")
    operands = list(op.operands(1, 2, 3, 4))
    results = operands.pop(0) if isinstance(operands[0], ptx.Group) else ptx.Group(())
    require(operands)
    target = operands.pop(0)
    arguments = operands[0] if operands and isinstance(operands[0], ptx.Group) else ptx.Group(())
    assert isinstance(results, ptx.Group)
    pointers = []
    for each in (*results.items, *arguments.items):
        if not isinstance(each, ptx.Symbol):
            raise Unsupported("an argument in a register")
        pointers.append(op.frame.place(each).address)
    if not isinstance(target, ptx.Symbol):
        callee = f"((void (*)(Thread&{', u8*' * len(pointers)}))find_function(t, {op.read(target, 'u64')}))"
    elif not (callee := op.frame.callee(target.name)):
        service, result, parameters = SYSTEM_CALLS[target.name]
        require(len(results.items) == bool(result) and len(arguments.items) >= len(parameters))
        values = (f"*({kind}*){each}" for kind, each in zip(parameters, pointers[bool(result) :], strict=False))
        return f"{f'*({result}*){pointers[0]} = ' if result else ''}t.block.services->{service}({', '.join(values)});"
    return f"{callee}({', '.join(['t', *pointers])}); if (UNLIKELY(t.exited)) return;"


@handles("ret", "exit")
def _leave(op: Operation) -> str:
    op.flag("uni")
    op.operands(0)
    return "return;" if op.opcode == "ret" else "t.exited = true; return;"


@handles("trap", "brkpt")
def _trap(op: Operation) -> str:
    op.operands(0)
    return "t.block.services->trap(); __builtin_unreachable();"


@handles("pmevent")
def _count_event(op: Operation) -> str:
    """Only a profiler sees these."""
    if op.flag("mask") and op.operands(1) == (ptx.Integer(MISSING_RETURN),):
        return 'fail(t, misaligned_address, "left a function without returning a value");'
    return ""


@handles("observe")
def _observe(op: Operation) -> str:
    """Call the detector in races.h. `observe` is no instruction of NVIDIA's: check-races adds it."""
    op.frame.headers.add("races.h")
    event = op.choice(*_RACE_EVENTS)
    report, *operands = op.operands(1 + _RACE_EVENTS[event])
    result = operands.pop(0) if event == "contents" else None
    arguments = "".join(f", {op.read(operand, 'u64')}" for operand in operands)
    call = f"races::{event}(t, (races::Report*){op.read(report, 'u64')}{arguments})"
    return f"{call};" if result is None else op.write(result, "u64", call)
