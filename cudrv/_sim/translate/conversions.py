"""`cvt`, between any two of the integer and floating-point types."""

from cudrv._sim.translate.floats import FORMATS, ROUNDINGS, decode, join, narrow, split
from cudrv._sim.translate.operation import FLOATS, INTEGERS, Handlers, Operation, require, width

handles = Handlers()

_TYPES = (*INTEGERS, *FLOATS, "tf32", "e4m3x2", "e5m2x2")
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@handles("cvt")
def _convert(op: Operation) -> str:
    if op.flag("pack"):
        return _pack(op)
    target, source = op.choice(*_TYPES), op.choice(*_TYPES)
    if source in INTEGERS and target in INTEGERS:
        (value,) = op.sources(source)
        return op.result(target, f"clamp<{target}>({value})" if op.flag("sat") else value)
    if source in INTEGERS:
        return _from_integer(op, target, source)
    ftz = op.flag("ftz")
    if target.endswith("x2") and source == "f32":
        numbers = op.sources(source, source)[::-1]
    else:
        numbers = split(source, op.sources(source)[0])
    require(len(numbers) == 1 + target.endswith("x2"))
    source = source.removesuffix("x2")
    values = [decode(source, number, ftz and source == "f32" and target != "f16") for number in numbers]
    if whole := op.option(*_TO_WHOLE):
        values = [f"__builtin_{_TO_WHOLE[whole]}{'f' * (source != 'f64')}({value})" for value in values]
    if target not in INTEGERS:
        return _between_floats(op, target, source, values, ftz)
    require(whole)
    op.flag("sat")  # it saturates anyway
    nan = 1 << width(target) - 1 if source == "f64" or width(target) == 64 else 0
    return op.result(target, f"to_integer({values[0]}, {target}({nan}ull))")


def _from_integer(op: Operation, target: str, source: str) -> str:
    require(target in ("f16", "bf16", "f32", "f64"))
    mode, (value,) = op.choice(*ROUNDINGS), op.sources(source)
    op.flag("ftz")  # no integer is subnormal
    halves = f"f64({value} >> 32) * 0x1p32, f64(u32({value}))"
    if (mode == "rn" and target in ("f32", "f64")) or (target == "f64" and width(source) < 64):
        value = f"{target}({value})"
    elif target == "f64":
        value = f"directed(op_add, {mode}, {halves})"
    else:
        value = f"sum_to_odd({halves}, rn)" if width(source) == 64 else f"f64({value})"
        return op.result(target, narrow(target, f"saturate({value})" if op.flag("sat") else value, mode))
    return op.result(target, f"saturate({value})" if op.flag("sat") else value)


def _between_floats(op: Operation, target: str, source: str, values: list[str], ftz: bool) -> str:
    single, mode = target.removesuffix("x2"), op.option(*ROUNDINGS, "rna") or "rn"
    if clamp := op.option("sat", "relu"):
        values = [f"{'saturate' if clamp == 'sat' else 'relu'}({value})" for value in values]
    if single == "f64":
        return op.result(target, f"canonical({values[0]})" if ftz else values[0])
    if single == "f32":
        value = narrow(single, values[0], mode) if source == "f64" else values[0]
        value = f"flush({value})" if ftz else value
        return op.result(
            target, f"canonical({value})" if source in ("f32", "f16") or (ftz and source == "bf16") else value
        )
    if source == "f64":
        return op.result(target, f"narrow_double<{FORMATS[single]}>({values[0]}, {mode})")
    finite = op.flag("satfinite")
    if mode == "rna":
        return op.result(target, f"round_tf32_away({values[0]}, {finite:d})")
    require(finite or single not in ("e4m3", "e5m2"))
    bits = [f"narrow<{FORMATS[single]}>({value}, {mode}, {finite:d})" for value in values]
    return op.result(target, f"{bits[0]} << 13" if single == "tf32" else join(target, bits))


def _pack(op: Operation) -> str:
    op.choice("sat")
    kind = op.choice("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    op.choice("s32")
    bits = int(kind[1:])
    low = -(1 << bits - 1) if kind[0] == "s" else 0
    a, b, *rest = op.sources("s32", "s32", *[op.choice("b32")] if bits < 16 else [])
    a, b = (f"(lesser(greater({x}, {low}), {low + (1 << bits) - 1}) & {(1 << bits) - 1}u)" for x in (a, b))
    return op.result("u32", " | ".join([b, f"{a} << {bits}", *(f"{c} << {2 * bits}" for c in rest)]))
