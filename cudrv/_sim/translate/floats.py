"""Floating-point arithmetic."""

from collections.abc import Callable, Iterable, Sequence

from cudrv._compile import ptx
from cudrv._sim.translate.operation import FLOATS, HALVES, Handlers, Operation, c_type, require, width

handles = Handlers()

ROUNDINGS = ("rn", "rz", "rm", "rp")
# The bits of exponent and of mantissa, as the arguments of `widen` and `narrow`.
FORMATS = {"f32": "8, 23", "tf32": "8, 10", "f16": "5, 10", "bf16": "8, 7", "e4m3": "4, 3", "e5m2": "5, 2"}

_NEAREST = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}"}
_APPROXIMATIONS = {"sin": "sinf", "cos": "cosf", "lg2": "log2f", "ex2": "exp2f", "tanh": "tanhf"}


def registers_that_show_nans(instructions: Iterable[ptx.Instruction]) -> set[ptx.Register]:
    """Find the registers whose bits are read. A NaN that only more arithmetic reads need not have the GPU's bits."""
    found: set[ptx.Register] = set()
    for instruction in instructions:
        opcode = instruction.opcode
        if "f32" not in instruction.modifiers or opcode == "copysign" or (opcode not in handles and opcode != "setp"):
            found.update(leaf for leaf in ptx.leaves(instruction.operands[1:]) if isinstance(leaf, ptx.Register))
    return found


def decode(kind: str, bits: str, ftz: bool) -> str:
    """A C++ float or double with the value of one number of this type."""
    if kind in ("f32", "f64"):
        return f"flush({bits})" if ftz and kind == "f32" else bits
    return f"widen<{FORMATS[kind]}>({f'flush_half({bits})' if ftz and kind == 'f16' else bits})"


def narrow(kind: str, value: str, mode: str) -> str:
    """A double, rounded to a narrower type."""
    return f"{'narrow_to_float' if kind == 'f32' else f'narrow<{FORMATS[kind]}>'}({value}, {mode})"


def split(kind: str, value: str) -> list[str]:
    """The numbers in a register, from the low bits up."""
    bits = width(kind) // 2
    return [f"u{bits}({value})", f"u{bits}({value} >> {bits})"] if kind.endswith("x2") else [value]


def join(kind: str, values: Sequence[str]) -> str:
    return f"({values[0]}) | ({values[1]}) << {width(kind) // 2}" if kind.endswith("x2") else values[0]


def _each_number(op: Operation, kind: str, sources: Sequence[str], compute: Callable[..., str]) -> str:
    """Applies `compute` to each number of the sources, with the modifiers that all arithmetic shares.

    It gets C++ floats or doubles. For f32 and f64 it gives the same, and for halves a double to be rounded.
    """
    single, ftz, clamp = kind.removesuffix("x2"), op.flag("ftz"), op.option("sat", "relu")
    results = []
    for numbers in zip(*(split(kind, source) for source in sources), strict=True):
        value = compute(*(decode(single, number, ftz) for number in numbers))
        if clamp:
            value = f"{'saturate' if clamp == 'sat' else 'relu'}({value})"
        if single in HALVES:
            value = narrow(single, f"flush_result<{FORMATS[single]}>({value}, rn)" if ftz else value, "rn")
        elif ftz and single == "f32":
            value = f"flush({value})"
        results.append(value)
    if kind == "f32" and op.destination in op.frame.shows_nan:
        return op.result(kind, f"canonical({results[0]})")
    return op.result(kind, join(kind, results))


def _exactly(name: str, kind: str, mode: str, values: Sequence[str], ftz: bool = False) -> str:
    """The IEEE operation `name`, in the form that `_each_number` wants."""
    may_underflow = ftz and kind == "f32" and name in ("mul", "fma", "div")
    if may_underflow and (name, mode) == ("fma", "rn"):
        return f"fma_for_flushing({', '.join(values)})"
    if kind in ("f32", "f64") and mode == "rn" and not may_underflow:
        if name in _NEAREST:
            return _NEAREST[name].format(*values)
        return f"__builtin_{name}{'f' * (kind == 'f32')}({', '.join(values)})"
    if kind == "f64":
        return f"directed(op_{name}, {mode}, {', '.join(values)})"
    # A double holds any product of floats, and is never so near a quotient or a root as to round differently.
    form = {
        "add": f"sum_to_odd({{}}, {{}}, {mode})",
        "sub": f"sum_to_odd({{}}, -{{}}, {mode})",
        "fma": f"sum_to_odd(f64({{}}) * {{}}, {{}}, {mode})",
        "mul": "f64({}) * {}",
        "div": "f64({}) / {}",
        "sqrt": "__builtin_sqrt({})",
    }[name]
    value = f"flush_result<8, 23>({form.format(*values)}, {mode})" if may_underflow else form.format(*values)
    return narrow(kind, value, mode) if kind == "f32" else value


@handles("add", "sub", "mul", "fma", "mad")
def _arithmetic(op: Operation) -> str:
    kind, mode, name = op.choice(*FLOATS), op.option(*ROUNDINGS) or "rn", op.opcode.replace("mad", "fma")
    require(mode == "rn" or kind in ("f32", "f64"))
    sources = op.sources(*[kind] * (3 if name == "fma" else 2))
    fusion, before, ftz = op.frame.fused.get(op.position), "", "ftz" in op.modifiers
    if fusion:
        factors = [op.frame.local((fusion.product, index), c_type(kind)) for index in (0, 1)]
        if name == "mul":  # its operands may have changed by the time that they are used
            before = "".join(f"{factor} = {source};" for factor, source in zip(factors, sources, strict=True))
        else:
            side, negated = fusion.side, fusion.negated ^ (name == "sub" and fusion.side == 1)
            signs = ["-" * negated, "", "-" * (name == "sub" and side == 0)]

            def fused(*values: str) -> str:
                signed = [sign + value for sign, value in zip(signs, values, strict=True)]
                return _exactly("fma", kind, mode, signed, ftz)

            return _each_number(op, kind, [*factors, sources[1 - side]], fused)
    return before + _each_number(op, kind, sources, lambda *values: _exactly(name, kind, mode, values, ftz))


@handles("div", "rcp", "sqrt", "rsqrt")
def _quotient_or_root(op: Operation) -> str:
    """The exact result is within the error of any approximate form."""
    kind, mode = op.choice("f32", "f64"), op.choice(*ROUNDINGS, "approx", "full")
    coarse = kind == "f64" and mode == "approx" and "ftz" in op.modifiers
    rounding, ftz = (mode, "ftz" in op.modifiers) if mode in ROUNDINGS else ("rn", False)

    def compute(*values: str) -> str:
        if op.opcode == "div" and mode == "approx":
            return f"divide_approximately({', '.join(values)})"
        if op.opcode in ("div", "sqrt"):
            return _exactly(op.opcode, kind, rounding, values, ftz)
        x = f"upper_half({values[0]})" if coarse else values[0]
        value = (
            f"{kind}(1 / __builtin_sqrt({x}))"
            if op.opcode == "rsqrt"
            else _exactly("div", kind, rounding, ["1", x], ftz)
        )
        return f"upper_half({value})" if coarse else value

    return _each_number(op, kind, op.sources(*[kind] * (2 if op.opcode == "div" else 1)), compute)


@handles(*_APPROXIMATIONS)
def _approximation(op: Operation) -> str:
    op.choice("approx")
    kind = op.choice(*FLOATS)
    require(kind != "f64")
    function = f"__builtin_{_APPROXIMATIONS[op.opcode]}"
    return _each_number(op, kind, op.sources(kind), lambda x: f"{function}({x})")


@handles("abs", "neg")
def _sign(op: Operation) -> str:
    kind = op.choice(*FLOATS)
    form = "-{0}" if op.opcode == "neg" else f"__builtin_fabs{'f' * (kind != 'f64')}({{0}})"
    return _each_number(op, kind, op.sources(kind), (f"unless_nan({{0}}, {form})" if kind == "f64" else form).format)


@handles("min", "max")
def _extreme(op: Operation) -> str:
    kind, keeps_nan, by_magnitude = op.choice(*FLOATS), op.flag("NaN"), op.flag("xorsign") and op.flag("abs")

    def compute(a: str, b: str) -> str:
        value = f"{op.opcode}imum({a}, {b})"
        if by_magnitude:
            value = f"{op.opcode}imum(__builtin_fabsf({a}), __builtin_fabsf({b}))"
            value = f"__builtin_copysignf({value}, BITS(f32, BITS(u32, {a}) ^ BITS(u32, {b})))"
        return f"(__builtin_isunordered({a}, {b}) ? {a} + {b} : {value})" if keeps_nan else value

    return _each_number(op, kind, op.sources(kind, kind), compute)


@handles("copysign")
def _copy_sign(op: Operation) -> str:
    kind = op.choice("f32", "f64")
    sign, size = op.sources(kind, kind)
    return op.result(kind, f"__builtin_copysign{'f' * (kind == 'f32')}({size}, {sign})")


@handles("testp")
def _classify(op: Operation) -> str:
    tests = {
        "finite": "__builtin_isfinite({0})",
        "infinite": "__builtin_isinf({0})",
        "number": "{0} == {0}",
        "notanumber": "{0} != {0}",
        "normal": "__builtin_isnormal({0}) || {0} == 0",
        "subnormal": "__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0",
    }
    return op.result("pred", tests[op.choice(*tests)].format(*op.sources(op.choice("f32", "f64"))))
