"""Asynchronous copies, and the barriers in shared memory that report on them.

A copy is made as soon as it is issued, which is one of the timings that a GPU may have.
"""

from cudrv._compile import ptx
from cudrv._sim.translate.memory import SCOPES, pointer, state_space, without_cache_policy
from cudrv._sim.translate.operation import Handlers, Operation, Unsupported

handles = Handlers()


def _barrier(op: Operation, operand: ptx.Operand, space: str) -> str:
    return f"((MemoryBarrier*){pointer(op, operand, space, 8)})"


@handles("cp")
def _copy(op: Operation) -> str:
    op.choice("async")
    bulk = op.flag("bulk")
    if op.option("commit_group", "wait_group", "wait_all", "prefetch"):
        op.ignore("read|L2|global|L2::cache_hint")
        return ""
    if op.flag("mbarrier"):
        op.choice("arrive")
        op.choice("b64")
        barrier = _barrier(op, op.operands(1)[0], state_space(op))
        # Without .noinc, it adds one to the pending count and takes it off again when the copies are done.
        return f"{barrier}->advance({op.flag('noinc'):d}, 0);"
    spaces = state_space(op), state_space(op)
    if bulk:
        reports = op.choice("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group"
        target, source, count, *barrier_operand = without_cache_policy(op, 3 + reports)
        size = op.read(count, "u32")
        to, start = pointer(op, target, spaces[0], 16), pointer(op, source, spaces[1], 16)
        done = "".join(f"{_barrier(op, each, 'shared')}->advance(0, -{size});" for each in barrier_operand)
        return f"copy_bulk(t, {to}, {start}, {size});{done}"
    target, source, count, *given = without_cache_policy(op, 3, 4)
    if not isinstance(count, ptx.Integer) or count.value not in (4, 8, 16):
        raise Unsupported
    copied = str(count.value)
    if given:
        skips = isinstance(given[0], ptx.Register) and given[0].type == "pred"
        copied = f"({op.read(given[0], 'pred')} ? 0 : {copied})" if skips else op.read(given[0], "u32")
    to, start = pointer(op, target, spaces[0], count.value), pointer(op, source, spaces[1], count.value)
    return f"copy_padded({to}, {copied} ? {start} : nullptr, {count.value}, {copied});"


@handles("mbarrier")
def _memory_barrier(op: Operation) -> str:
    actions = ("init", "inval", "expect_tx", "complete_tx", "arrive", "arrive_drop", "test_wait", "try_wait")
    action, space = op.choice(*actions, "pending_count"), state_space(op)
    op.choice("b64")
    op.ignore(f"relaxed|acquire|release|noComplete|{SCOPES}")
    if action == "pending_count":
        return op.result("u32", f"BITS(MemoryBarrier, {op.sources('b64')[0]}).pending")
    if action == "inval":
        return f"*{_barrier(op, op.operands(1)[0], space)} = {{}};"
    if action.endswith("wait"):
        address, phase = op.operands(3, 4)[1:3]  # the fourth is a hint for how long to wait
        parity = op.read(phase, "u32") if op.flag("parity") else f"BITS(MemoryBarrier, {op.read(phase, 'b64')}).phase"
        return op.result("pred", f"has_left_phase(t, {_barrier(op, address, space)}, {parity})")
    if action.startswith("arrive"):
        _, address, *given = op.operands(2, 3)
        count, size = op.read(given[0], "u32") if given else "1", "0"
        if op.flag("expect_tx"):
            count, size = "1", count
        barrier = _barrier(op, address, space)
        drop = f"{barrier}->expected -= {count};" if action == "arrive_drop" else ""
        return drop + op.result("b64", f"{barrier}->advance({count}, {size})")
    address, operand = op.operands(2)
    barrier, count = _barrier(op, address, space), op.read(operand, "u32")
    if action == "init":
        return f"*{barrier} = {{{count}, {count}}};"
    return f"{barrier}->advance(0, {'-' * (action == 'complete_tx')}{count});"
