"""Integer arithmetic, and instructions on bits and predicates."""

import re

from cudrv._compile import ptx
from cudrv._sim.translate.operation import (
    BITS,
    INTEGERS,
    Handlers,
    Operation,
    Unsupported,
    c_type,
    require,
    width,
)

handles = Handlers()

_PACKED = ("u16x2", "s16x2")
_BINARY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "min": "lesser({}, {})",
    "max": "greater({}, {})",
    "div": "divide({}, {})",
    "rem": "modulo({}, {})",
}
# The selectors that the named modes of prmt stand for, by the low two bits of its last operand.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}
_VIDEO = {
    "vadd": "{0} + {1}",
    "vsub": "{0} - {1}",
    "vabsdiff": "greater({0} - {1}, {1} - {0})",
    "vmin": "lesser({0}, {1})",
    "vmax": "greater({0}, {1})",
    "vavrg": "({0} + {1} + ({0} + {1} >= 0)) >> 1",
}
LOGIC = {"and": " & ", "or": " | ", "xor": " ^ "}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _with_carry(op: Operation, kind: str, a: str, b: str, carry_in: bool, subtracts: bool = False) -> str:
    """The hardware subtracts by adding the complement, so its flag is set where there was no borrow."""
    unsigned, flag = f"u{width(kind)}", op.frame.local("carry", "bool")
    given = flag if carry_in else str(subtracts).lower()
    taken = flag if op.flag("cc") else op.frame.local("unused carry", "bool")
    return op.result(kind, f"add_with_carry<{unsigned}>({a}, {'~' * subtracts}{b}, {given}, {taken})")


@handles(*_BINARY, "addc", "subc")
def _binary(op: Operation) -> str:
    kind = op.choice(*INTEGERS, *_PACKED)
    a, b = op.sources(kind, kind)
    if op.opcode in ("addc", "subc") or (op.opcode in ("add", "sub") and "cc" in op.modifiers):
        return _with_carry(op, kind, a, b, op.opcode.endswith("c"), op.opcode.startswith("sub"))
    form = _BINARY[op.opcode]
    if op.flag("relu"):
        form = f"greater<s32>({form}, 0)"
    if kind in _PACKED:
        low, high = (form.format(f"{kind[:3]}({a} >> {shift})", f"{kind[:3]}({b} >> {shift})") for shift in (0, 16))
        return op.result(kind, f"u16({low}) | u32({high}) << 16")
    if kind == "s32" and op.flag("sat"):
        return op.result(kind, f"clamp<s32>({form.format(f's64({a})', f's64({b})')})")
    return op.result(kind, form.format(a, b))


@handles("mul", "mad", "madc", "mul24", "mad24")
def _multiply(op: Operation) -> str:
    kind, part = op.choice(*INTEGERS), op.choice("lo", "hi", "wide")
    result = f"{kind[0]}{2 * width(kind)}" if part == "wide" else kind
    a, b, *addend = op.sources(kind, kind, *[result] * op.opcode.startswith("mad"))
    if op.opcode.endswith("24"):
        product = f"{kind}(s64({a} << 8 >> 8) * ({b} << 8 >> 8) >> {16 * (part == 'hi')})"
    else:
        product = f"multiply_high({a}, {b})" if part == "hi" else f"{result}({a}) * {b}"
    if not addend:
        return op.result(result, product)
    if op.opcode == "madc" or "cc" in op.modifiers:
        return _with_carry(op, result, product, addend[0], op.opcode == "madc")
    if kind == "s32" and part == "hi" and op.flag("sat"):
        return op.result(kind, f"clamp<s32>(s64({product}) + {addend[0]})")
    return op.result(result, f"{product} + {addend[0]}")


@handles("abs", "neg", "not", "cnot", "brev")
def _unary(op: Operation) -> str:
    kind = op.choice(*INTEGERS, *BITS, "pred")
    form = {
        "abs": "{0} < 0 ? -{0} : {0}",
        "neg": "-{0}",
        "not": "!{0}" if kind == "pred" else "~{0}",
        "cnot": "!{0}",
        "brev": "reverse_bits({0})",
    }[op.opcode]
    return op.result(kind, form.format(*op.sources(kind)))


@handles(*LOGIC)
def _logic(op: Operation) -> str:
    kind = op.choice(*BITS, "pred")
    return op.result(kind, LOGIC[op.opcode].join(op.sources(kind, kind)))


@handles("lop3")
def _truth_table(op: Operation) -> str:
    kind = op.choice("b32")
    return op.result(kind, f"truth_table({', '.join(op.sources(*[kind] * 4))})")


@handles("sad")
def _sum_of_absolute_difference(op: Operation) -> str:
    kind = op.choice(*INTEGERS)
    a, b, c = op.sources(kind, kind, kind)
    return op.result(kind, f"{c} + greater({a}, {b}) - lesser({a}, {b})")


@handles("shl", "shr")
def _shift(op: Operation) -> str:
    kind = op.choice(*INTEGERS, *BITS)
    a, count = op.sources(kind, "u32")
    constant = op.operands(3)[2]
    if isinstance(constant, ptx.Integer) and 0 <= constant.value < width(kind):  # the usual case compiles faster so
        return op.result(kind, f"{a} {'<<' if op.opcode == 'shl' else '>>'} {constant.value}")
    return op.result(kind, f"shift_{'left' if op.opcode == 'shl' else 'right'}({a}, {count})")


def _bit_count(op: Operation, count: str) -> str:
    return f"lesser({count}, 32u)" if op.choice("clamp", "wrap") == "clamp" else f"({count} & 31)"


@handles("shf")
def _funnel_shift(op: Operation) -> str:
    kind = op.choice("b32")
    low, high, count = op.sources(kind, kind, "u32")
    shift = "<< {} >> 32" if op.choice("l", "r") == "l" else ">> {}"
    return op.result(kind, f"(u64({high}) << 32 | {low}) {shift.format(_bit_count(op, count))}")


@handles("szext")
def _extend(op: Operation) -> str:
    kind = op.choice("u32", "s32")
    a, count = op.sources(kind, "u32")
    return op.result(kind, f"extract_field({a}, 0, {_bit_count(op, count)})")


@handles("bmsk")
def _bit_mask(op: Operation) -> str:
    kind = op.choice("b32")
    start, length = op.sources("u32", "u32")
    bound = _bit_count(op, "{}")
    return op.result(kind, f"low_mask({bound.format(length)}) << {bound.format(start)}")


@handles("popc", "clz", "bfind")
def _count_bits(op: Operation) -> str:
    (a,) = op.sources(op.choice(*INTEGERS, *BITS))
    if op.opcode == "bfind":
        return op.result("u32", f"find_top_bit({a}, {op.flag('shiftamt'):d})")
    return op.result("u32", f"{'__builtin_popcountll' if op.opcode == 'popc' else 'leading_zeros'}({a})")


@handles("fns")
def _find_nth_bit(op: Operation) -> str:
    kind = op.choice("b32")
    return op.result(kind, f"find_nth_bit({', '.join(op.sources(kind, 'u32', 's32'))})")


@handles("bfe")
def _extract_field(op: Operation) -> str:
    kind = op.choice(*INTEGERS)
    return op.result(kind, f"extract_field({', '.join(op.sources(kind, 'u32', 'u32'))})")


@handles("bfi")
def _insert_field(op: Operation) -> str:
    kind = op.choice(*BITS)
    return op.result(kind, f"insert_field({', '.join(op.sources(kind, kind, 'u32', 'u32'))})")


@handles("prmt")
def _permute(op: Operation) -> str:
    kind = op.choice("b32")
    low, high, selector = op.sources(kind, kind, kind)
    if mode := op.option(*_PERMUTATIONS):
        selector = f"{_PERMUTATIONS[mode]}ull >> {selector} % 4 * 16"
    return op.result(kind, f"permute({low}, {high}, {selector})")


def _field(value: str, kind: str, bits: int, index: int) -> str:
    """One of the numbers that are packed in 32 bits, as a 64-bit one."""
    return f"s64({kind[0]}{bits}({value} >> {bits * index}))"


@handles("dp4a", "dp2a")
def _dot_product(op: Operation) -> str:
    first = 2 * (op.opcode == "dp2a" and op.choice("lo", "hi") == "hi")
    left, right, count = op.choice("u32", "s32"), op.choice("u32", "s32"), int(op.opcode[2])
    a, b, c = op.sources("u32", "u32", "u32")
    terms = [f"{_field(a, left, 32 // count, i)} * {_field(b, right, 8, first + i)}" for i in range(count)]
    return op.result("u32", " + ".join([c, *terms]))


@handles(*(name + lanes for name in (*_VIDEO, "vset") for lanes in ("", "2", "4") if name + lanes != "vavrg"))
def _video(op: Operation) -> str:
    """The forms that take whole registers, with no selectors."""
    name = op.opcode.rstrip("24")
    lanes = int(op.opcode[len(name) :] or 1)
    bits = 32 // lanes
    result = "u32" if name == "vset" else op.choice("u32", "s32")
    left, right = op.choice("u32", "s32"), op.choice("u32", "s32")
    form = f"{{}} {COMPARISONS[op.choice(*COMPARISONS)]} {{}}" if name == "vset" else _VIDEO[name]
    adds = op.flag("add")
    if not adds and op.flag("sat"):
        # A GPU does not saturate an unsigned sum of whole registers as documented, so such forms are left out.
        require(lanes > 1 or (result == left == right and (name, result) != ("vadd", "u32")))
        form = f"clamp<{c_type(f'{result[0]}{bits}')}>({form})"
    operands = op.operands(4 if adds or lanes > 1 else 3)
    if any(isinstance(operand, ptx.Register) and re.search(r"\.[bh]", operand.name) for operand in operands):
        raise Unsupported("a selector of bytes")
    a, b, *c = (op.read(operand, "u32") for operand in operands[1:])
    values = [f"({form.format(_field(a, left, bits, i), _field(b, right, bits, i))})" for i in range(lanes)]
    if adds:
        return op.result(result, " + ".join([*c, *values]))
    return op.result(result, " | ".join(f"u32(u{bits}{value}) << {bits * i}" for i, value in enumerate(values)))
