"""Loads, stores, atomics, fences and addresses. Every access of every instruction goes through `pointer`."""

from cudrv._compile import ptx
from cudrv._sim.translate.floats import decode, join, narrow, split
from cudrv._sim.translate.integers import LOGIC
from cudrv._sim.translate.operation import (
    BITS,
    FLOATS,
    INTEGERS,
    Handlers,
    Operation,
    c_type,
    items,
    reinterpret,
    require,
    width,
)

handles = Handlers()

SCOPES = "cta|cluster|gpu|sys"
CACHE_HINTS = r"ca|cg|cs|lu|wb|wt|nc|L[12]::(evict_\w+|no_allocate|\d+B)"

# An address of the cluster's shared memory can only be the block's own, since `mapa` is not supported.
_SPACES = (
    *("global", "local", "const", "param", "param::entry", "param::func"),
    *("shared", "shared::cta", "shared::cluster"),
)
_TYPES = (*INTEGERS, *BITS, "b128", *FLOATS)
_FENCE = "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
_ORDER = "__atomic_thread_fence(__ATOMIC_ACQ_REL);"
_UPDATES = {
    **{name: f"old{sign}value" for name, sign in LOGIC.items()},
    "add": "old + value",
    "exch": "value",
    "min": "lesser(old, value)",
    "max": "greater(old, value)",
    "inc": "old >= value ? 0 : old + 1",
    "dec": "old == 0 || old > value ? value : old - 1",
}


def state_space(op: Operation) -> str:
    """The next state space that the instruction names, or "" for a generic address."""
    return op.option(*_SPACES).partition("::")[0]


def space_of(op: Operation, operand: ptx.Operand, space: str) -> str:
    """A variable's name stands for its generic address where the instruction names no space."""
    base = operand.base if isinstance(operand, ptx.Address) else None
    return space or (op.frame.place(base).space if isinstance(base, ptx.Symbol) else "")


def pointer(op: Operation, operand: ptx.Operand, space: str, size: int) -> str:
    """A checked `u8*` for an access of `size` bytes."""
    require(isinstance(operand, ptx.Address))
    space = space_of(op, operand, space)
    if space == "shared":
        return f"shared<{size}>(t, {op.read(operand, 'u32')})"
    base = next(iter(ptx.leaves([operand])), None)
    require(not isinstance(base, ptx.Register) or width(base.type) == 64)
    if space == "param" and isinstance(base, ptx.Symbol):  # the compiler laid these out
        assert isinstance(operand, ptx.Address)
        return f"({op.frame.place(base).address} + {operand.offset})"
    return f"aligned<{size}>({op.read(operand, 'u64')})"


def without_cache_policy(op: Operation, *counts: int) -> tuple[ptx.Operand, ...]:
    op.ignore(CACHE_HINTS)
    if op.flag("L2::cache_hint"):
        return op.operands(*(count + 1 for count in counts))[:-1]
    return op.operands(*counts)


@handles("ld", "st")
def _load_or_store(op: Operation) -> str:
    stores = op.opcode == "st"
    operands = without_cache_policy(op, 2)
    address, data = operands if stores else operands[::-1]
    kind, count = op.choice(*_TYPES), int(op.option("v2", "v4", "v8")[1:] or 1)
    order = op.option("volatile", "relaxed", "acquire", "release", "cv")
    op.ignore(f"weak|mmio|{SCOPES}")
    element = f"{'volatile ' * bool(order)}{c_type(kind)}"
    start = f"({element}*){pointer(op, address, state_space(op), count * width(kind) // 8)}"
    if count == 1 and not order:
        (only,) = items(data, 1)
        return f"*{start} = {op.read(only, kind)};" if stores else op.write(only, kind, f"*{start}")
    moves = "".join(
        f"p[{i}] = {op.read(each, kind)};" if stores else op.write(each, kind, f"p[{i}]")
        for i, each in enumerate(items(data, count))
    )
    if order == "volatile":
        place = op.frame.next_place()
        wait = f"before_volatile_store(t, {place});" if stores else f"before_volatile_load(t, {place}, (void*)p);"
        moves = wait + moves
    elif order:
        moves = _ORDER + moves if stores else f"poll(t, unproductive);{moves}{_ORDER}"
    return f"{{{element}* p = {start};{moves}}}"


def _update_float(name: str, kind: str, ftz: str) -> str:
    """The new bits, from those in `old` and `value`."""
    if kind == "f64":
        return "BITS(u64, BITS(f64, old) + BITS(f64, value))"
    if kind == "f32":
        old, value = "BITS(f32, old)", "BITS(f32, value)"
        return f"BITS(u32, canonical({ftz} ? flush(flush({old}) + flush({value})) : {old} + {value}))"
    single = kind.removesuffix("x2")
    form = "f64({}) + {}" if name == "add" else f"{name}imum({{}}, {{}})"
    pairs = zip(split(kind, "old"), split(kind, "value"), strict=True)
    return join(kind, [narrow(single, form.format(*(decode(single, x, False) for x in pair)), "rn") for pair in pairs])


@handles("atom", "red")
def _atomic(op: Operation) -> str:
    name, kind, count = op.choice(*_UPDATES, "cas"), op.choice(*_TYPES), int(op.option("v2", "v4", "v8")[1:] or 1)
    operands = without_cache_policy(op, 2 + (op.opcode == "atom") + (name == "cas"))
    results = items(operands[0], count) if op.opcode == "atom" else [ptx.Sink()] * count
    address, *values = operands[op.opcode == "atom" :]
    op.ignore(f"relaxed|acquire|release|acq_rel|noftz|{SCOPES}")
    space = space_of(op, address, state_space(op))
    size, word = width(kind) // 8, kind if kind in INTEGERS else f"u{width(kind)}"
    code = f"u8* p = {pointer(op, address, space, count * size)};"
    if name == "cas":
        expected, value = (op.read(each, kind) for each in values)
        return f"{{{code}{op.result(kind, f'compare_and_swap(t, p, {expected}, {value})')}}}"
    next_value = _UPDATES[name]
    if kind in FLOATS:
        require(name == "add" or (name in ("min", "max") and kind not in ("f32", "f64")))
        # The unit that adds floats in global memory flushes subnormal numbers. In shared memory a loop does it.
        code += f"const bool flushes = {'!is_shared(t, u64(p))' if not space else int(space != 'shared')};"
        next_value = _update_float(name, kind, "flushes")
    for i, value in enumerate(reinterpret(op.read(each, kind), c_type(kind), word) for each in items(values[0], count)):
        function = f"[=, value = {value}]({word} old) -> {word} {{ return {next_value}; }}"
        code += f"{word} v{i} = update<{word}>(t, p + {i * size}, {function});"
    code += "".join(op.write(each, kind, reinterpret(f"v{i}", word, c_type(kind))) for i, each in enumerate(results))
    return f"{{{code}}}"


@handles("membar", "fence")
def _fence(op: Operation) -> str:
    """A block's threads share one native thread, so only a wider scope needs the host's fence."""
    op.operands(0)
    within_block = op.flag("cta")
    op.ignore(rf"gl|sc|acq_rel|acquire|release|proxy|alias|async|global|shared::\w+|mbarrier_init|{SCOPES}")
    return "__atomic_signal_fence(__ATOMIC_SEQ_CST);" if within_block else _FENCE


@handles("cvta")
def _convert_address(op: Operation) -> str:
    to_space, space, kind = op.flag("to"), state_space(op), op.choice("u64")
    (address,) = op.sources(kind)
    if space != "shared":
        return op.result(kind, address)
    return op.result(
        kind, f"u32({address} - u64(t.block.shared))" if to_space else f"u64(t.block.shared) + u32({address})"
    )


@handles("isspacep")
def _is_in_space(op: Operation) -> str:
    space, (address,) = state_space(op), op.sources("u64")
    tests = {
        "shared": f"is_shared(t, {address})",
        "local": f"t.block.services->is_local({address})",
        "const": f"is_constant({address})",
    }
    require(space in (*tests, "global"))
    return op.result("pred", tests.get(space) or f"!({tests['shared']} || {tests['local']})")


@handles("alloca")
def _allocate_on_stack(op: Operation) -> str:
    kind = op.choice("u64")
    size, *alignment = (op.read(operand, kind) for operand in op.operands(2, 3)[1:])
    multiple = alignment[0] if alignment else "8"
    return op.result(kind, f"(u64(__builtin_alloca({size} + {multiple})) + {multiple} - 1) / {multiple} * {multiple}")


@handles("prefetch", "prefetchu", "applypriority", "createpolicy")
def _cache_hint(op: Operation) -> str:
    """There is no cache to steer. A policy is only ever passed back as a hint."""
    op.ignore(".*")
    return op.result("b64", "0") if op.opcode == "createpolicy" else ""
