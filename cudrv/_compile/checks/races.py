"""Tells the simulator's race detector of each access and each synchronisation, through its own `observe` instruction.

Every `observe` takes the address of the report first. An access is "strong" if it is atomic or volatile: two strong
accesses never race, and they are how one thread tells another that its earlier work is done.
"""

from cudrv._compile import ptx
from cudrv._compile.checks.bounds import load_address
from cudrv._compile.checks.table import field
from cudrv._compile.dataflow import Access, Flow

_REPORT = field("race")
_STRONG = {"volatile", "relaxed", "acquire", "release", "cv"}
_RELEASES = {"release", "acq_rel"}
_FENCE = f"observe.fence {_REPORT};"
_ACROSS_THE_WARP = ("shfl", "vote", "match", "redux", "elect")


def _spelt(operand: ptx.Operand) -> str:
    return str(operand.value) if isinstance(operand, ptx.Integer) else getattr(operand, "name", "0")


def _generic_address(access: Access) -> str:
    return load_address(access) + " cvta.shared.u64 %cudrv_address, %cudrv_address;" * (access.space == "shared")


def first_guesses(flow: Flow) -> set[object]:
    """Find the addresses whose plain loads an atomic then confirms, as in a loop around `atomicCAS`.

    Such a load only makes a first guess, so it is no race.
    """
    confirmed = (access for each, access in flow.accesses if {"cas", "min", "max"} & {*each.modifiers})
    return {place for access in confirmed for place in (access.address.base, *flow.origins(access.address.base))}


def around_access(instruction: ptx.Instruction, text: str, site: int, access: Access, is_guess: bool) -> str:
    """Surround `text`, the PTX of an access, with the events that tell the detector of it."""
    modifiers, is_atomic = {*instruction.modifiers}, instruction.opcode in ("atom", "red")
    strong = is_atomic or bool(modifiers & _STRONG) or (is_guess and not access.writes)
    flags = access.reads + 2 * access.writes + 4 * strong
    at, old = f"%cudrv_at{site}", f"%cudrv_old{site}"
    setup = f".reg .b64 {at}, {old}; {_generic_address(access)} mov.u64 {at}, %cudrv_address; mov.u64 {old}, 0;"
    if access.writes and not is_atomic:
        setup += f" observe.contents {_REPORT}, {old}, {at}, {access.size};"
    events = [
        f"observe.acquire {_REPORT}, {at};" * (strong and access.reads),
        _FENCE * bool(modifiers & _RELEASES),
        f"observe.access {_REPORT}, {at}, {access.size}, {flags}, {site}, {old};",
        f"observe.release {_REPORT}, {at};" * (strong and access.writes),
    ]
    # The simulator may run other threads just after an atomic, and just before any other access.
    first, second = (" ".join(events), text) if is_atomic else (text, " ".join(events))
    return f"{{ {setup}\n{first}\n{second} }}"


def around_synchronisation(instruction: ptx.Instruction, text: str) -> str | None:
    """Surround `text` with the events of a barrier or a fence. Return None if the instruction orders nothing."""
    opcode, modifiers, operands = instruction.opcode, instruction.modifiers, instruction.operands
    addresses = [each for each in operands if isinstance(each, ptx.Address)]
    if opcode in ("membar", "fence"):
        return f"{text} {_FENCE}"
    if (opcode in _ACROSS_THE_WARP and "sync" in modifiers) or (opcode == "bar" and "warp" in modifiers):
        return f"observe.warp {_REPORT}, {_spelt(operands[-1])}; {text}"
    if opcode in ("bar", "barrier") and "cluster" not in modifiers:
        index, *count = operands[1:-1] if "red" in modifiers else operands
        arrive = f"observe.arrive {_REPORT}, {_spelt(index)}, {int(not count)};"
        return f"{arrive} {text}" + f" observe.depart {_REPORT};" * ("arrive" not in modifiers)
    if addresses and (opcode == "mbarrier" or "mbarrier" in modifiers) and "bulk" not in modifiers:
        space = "shared" if any(each.startswith("shared") for each in modifiers) else ""
        address = _generic_address(Access(addresses[0], space, 8, True, True))
        if {"test_wait", "try_wait"} & {*modifiers}:
            return f"{address} {text} @{_spelt(operands[0])} observe.acquire {_REPORT}, %cudrv_address;"
        return f"{address} {_FENCE} observe.release {_REPORT}, %cudrv_address; {text}"
    return None
