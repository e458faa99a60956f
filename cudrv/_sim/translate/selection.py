"""Moves, comparisons and selections, which work on every type."""

from cudrv._compile import ptx
from cudrv._sim.translate.floats import decode, join, split
from cudrv._sim.translate.integers import COMPARISONS, LOGIC
from cudrv._sim.translate.operation import BITS, FLOATS, INTEGERS, Handlers, Operation, items, require, width

handles = Handlers()

_TYPES = (*INTEGERS, *BITS, *FLOATS)
_UNSIGNED_NAMES = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_TESTS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in COMPARISONS.items()},
    **{name: f"{{0}} {COMPARISONS[same]} {{1}}" for name, same in _UNSIGNED_NAMES.items()},
}
# Those that end in u are true if either side is a NaN, and the others false.
_FLOAT_TESTS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in COMPARISONS.items()},
    **{f"{name}u": f"!({{0}} {COMPARISONS[opposite]} {{1}})" for name, opposite in _OPPOSITES.items()},
    "ne": "__builtin_islessgreater({0}, {1})",
    "neu": "{0} != {1}",
    "equ": "!__builtin_islessgreater({0}, {1})",
    "nan": "__builtin_isunordered({0}, {1})",
    "num": "!__builtin_isunordered({0}, {1})",
}
_ONE = {"f32": "1", "f16": "0x3c00", "bf16": "0x3f80"}


@handles("mov")
def _move(op: Operation) -> str:
    """A vector on one side only is packed or unpacked."""
    count = int(op.option("v2", "v4")[1:] or 0)
    kind = op.choice(*_TYPES, "b128", "pred")
    destinations, sources = (items(operand, count or None) for operand in op.operands(2))
    if len(destinations) == len(sources) == 1:
        return op.write(destinations[0], kind, op.read(sources[0], kind))
    if count:
        values = "".join(f"auto v{i} = {op.read(source, kind)};" for i, source in enumerate(sources))
        return f"{{{values}{''.join(op.write(each, kind, f'v{i}') for i, each in enumerate(destinations))}}}"
    require(min(len(destinations), len(sources)) == 1 and kind[0] == "b")
    bits = width(kind) // max(len(destinations), len(sources))
    if len(sources) > 1:
        parts = (f"u{width(kind)}({op.read(each, f'b{bits}')}) << {bits * i}" for i, each in enumerate(sources))
        return op.write(destinations[0], kind, " | ".join(parts))
    whole = op.read(sources[0], kind)
    return "".join(op.write(each, f"b{bits}", f"{whole} >> {bits * i}") for i, each in enumerate(destinations))


def _compare(op: Operation, kind: str) -> tuple[list[str], str]:
    """The test of each number, and a format that combines one with the last operand."""
    combination = op.option(*LOGIC)
    a, b, *other = op.sources(kind, kind, *["pred"] * bool(combination))
    form = f"({{}}) {LOGIC[combination]} {other[0]}" if other else "{}"
    if kind not in FLOATS:
        return [_TESTS[op.choice(*_TESTS)].format(a, b)], form
    test, ftz = _FLOAT_TESTS[op.choice(*_FLOAT_TESTS)], op.flag("ftz")
    pairs = zip(split(kind, a), split(kind, b), strict=True)
    return [test.format(*(decode(kind.removesuffix("x2"), x, ftz) for x in pair)) for pair in pairs], form


@handles("setp")
def _set_predicate(op: Operation) -> str:
    tests, form = _compare(op, op.choice(*_TYPES))
    if len(tests) == 1 and isinstance(op.destination, ptx.Pair):
        tests.append(f"!({tests[0]})")
    if len(tests) == 1:
        return op.result("pred", form.format(tests[0]))
    first, second = map(form.format, tests)
    return f"{{bool p = {first}, q = {second}; {op.write_pair(('pred', 'p'), 'q')}}}"


@handles("set")
def _set(op: Operation) -> str:
    target, source = op.choice(*_TYPES), op.choice(*_TYPES)
    tests, form = _compare(op, source)
    true = _ONE.get(target.removesuffix("x2"), "0xffff" if len(tests) == 2 else "~0u")
    values = [f"({form.format(test)}) ? {true} : 0" for test in tests]
    return op.result(target, join("f16x2", values) if len(tests) == 2 else values[0])


@handles("selp")
def _select(op: Operation) -> str:
    kind = op.choice(*_TYPES)
    a, b, condition = op.sources(kind, kind, "pred")
    return op.result(kind, f"{condition} ? {a} : {b}")


@handles("slct")
def _select_by_sign(op: Operation) -> str:
    kind, test = op.choice(*_TYPES), op.choice("s32", "f32")
    a, b, c = op.sources(kind, kind, test)
    return op.result(kind, f"{decode(test, c, op.flag('ftz')) if test == 'f32' else c} >= 0 ? {a} : {b}")
