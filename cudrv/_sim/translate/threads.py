"""Barriers, and the instructions by which the lanes of a warp exchange values."""

from cudrv._sim.translate.operation import Handlers, Operation

handles = Handlers()


@handles("bar", "barrier")
def _barrier(op: Operation) -> str:
    if op.flag("warp"):
        op.choice("sync")
        return f"sync_warp(t, {op.read(op.operands(1)[0], 'b32')});"
    op.ignore("cta|aligned")
    action = op.choice("sync", "arrive", "red")
    operands = op.operands(3, 4)[1:-1] if action == "red" else op.operands(1, 2)
    index, count = [*(op.read(operand, "u32") for operand in operands), "0"][:2]
    call = f"t.block.services->barrier({index}, {count}, {action != 'arrive':d}, {{}})"
    if action != "red":
        return f"{call.format('false')};"
    predicate, reduction = op.read(op.operands(3, 4)[-1], "pred"), op.choice("popc", "and", "or")
    value = "!" + call.format("!" + predicate) if reduction == "and" else call.format(predicate)
    return op.result(op.choice("u32", "pred"), value)


@handles("activemask")
def _active_mask(op: Operation) -> str:
    op.sources()
    return op.result(op.choice("b32"), f"t.block.services->converge({op.frame.next_place()})")


@handles("shfl")
def _shuffle(op: Operation) -> str:
    op.choice("sync")
    mode, kind = op.choice("up", "down", "bfly", "idx"), op.choice("b32")
    value = f"shuffle(t, shuffle_{mode}, {', '.join(op.sources(*[kind] * 4))}, in_range)"
    return f"{{bool in_range; {op.write_pair((kind, value), 'in_range')}}}"


def _across_warp(op: Operation, combine: str, value: str, mask: str, then: str) -> str:
    """`then` finds the lane's answer in `v`, and the lanes that took part in `group`."""
    op.choice("sync")
    return f"{{u32 group, v = across_warp(t, {combine}, {value}, {mask}, group); {then}}}"


@handles("vote")
def _vote(op: Operation) -> str:
    answers = {"ballot": "v", "any": "v", "all": "v == group", "uni": "v == group || !v"}
    predicate, mask = op.sources("pred", "b32")
    then = op.result(op.choice("pred", "b32"), answers[op.choice(*answers)])
    return _across_warp(op, "combine_ballot", predicate, mask, then)


@handles("match")
def _match(op: Operation) -> str:
    value, mask = op.sources(op.choice("b32", "b64"), "b32")
    answer = "v" if op.choice("any", "all") == "any" else "v == group ? v : 0"
    return _across_warp(op, "combine_match", value, mask, op.write_pair(("b32", answer), "v == group"))


@handles("redux")
def _reduce(op: Operation) -> str:
    name, kind = op.choice("add", "and", "or", "xor", "min", "max"), op.choice("u32", "s32", "b32")
    operation = f"reduce_{name}<{kind}>" if name in ("min", "max") else f"reduce_{name}"
    value, mask = op.sources("b32", "b32")
    return _across_warp(op, f"combine_reduction<{operation}>", value, mask, op.result(kind, "v"))


@handles("elect")
def _elect(op: Operation) -> str:
    (mask,) = op.sources("b32")
    then = op.write_pair(("u32", "__builtin_ctz(v)"), "__builtin_ctz(v) == t.rank % 32")
    return _across_warp(op, "combine_ballot", "true", mask, then)


@handles("nanosleep")
def _sleep(op: Operation) -> str:
    """The hardware sleeps for a millisecond at most."""
    return f"t.block.services->sleep(lesser({op.read(op.operands(1)[0], op.choice('u32'))}, 1000000u));"


@handles("griddepcontrol")
def _order_grids(op: Operation) -> str:
    """A kernel starts only once the one before it has ended, so there is nothing to wait for."""
    op.choice("wait", "launch_dependents")
    return ""
