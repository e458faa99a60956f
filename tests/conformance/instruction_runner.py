"""Runs pieces of inline PTX on edge values and random ones, through the public API.

In a case, `<f32>` is the next input and `<=f32>` the next output. `<global>`, `<shared>` and `<local>` are 32 bytes
of the thread's own, as addresses in those spaces. `<generic>` is the shared one as a generic address, and `<warp>`
is that of the warp's first lane. A warp has three more such kibibytes after it. The inputs come from a hash, so
they are the same with every NumPy.
"""

import functools
import hashlib
import re

import ml_dtypes
import numpy as np

import cudrv

COUNT = 4096
BLOCK = 128
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}

_CASES_IN_A_KERNEL = 40
_PLACEHOLDER = re.compile(r"<(=?)([a-z]\w+)>")
_SCRATCH = {
    "global": '"l"(__cvta_generic_to_global(scratch + 4 * i))',
    "shared": '"r"(unsigned(__cvta_generic_to_shared(own)))',
    "local": '"l"(__cvta_generic_to_local(stack))',
    "generic": '"l"(own)',
    "warp": '"l"(own - threadIdx.x % 32 * 4)',
}
_KERNEL = """
extern "C" __global__ void NAME(const Word* in, Word* out, Word* scratch) {
    __shared__ __align__(128) Word tiles[4][512];
    __align__(16) Word stack[4];
    Word* own = tiles[threadIdx.x / 32] + threadIdx.x % 32 * 4;
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    in += i, out += i;
    BODY
}
"""


def bits_of(kind):
    if kind in ("pred", "count"):
        return 32
    return int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def hashes(*key):
    data = hashlib.shake_128(repr(key).encode()).digest(8 * COUNT)
    return np.frombuffer(data, "<u8").copy()


def _integer_edges(bits):
    top = 1 << bits - 1
    values = [0, 1, 2, 3, 7, 31, 32, 33, 127, 128, 255, 256, 32767, 32768, 65520, 65535, 2**23, 2**24 - 1, 2**24 + 1]
    values += [2**31 - 1, 2**31, 2**32 - 1, 2**53 + 1, top - 1, top, top + 1, top + (top >> 24) + 1]
    values += [-1, -2, -3, -127, -128, -129, -32768, -32769, -(2**24) - 1, 0x5555555555555555]
    return np.array(list(dict.fromkeys(value % 2**bits for value in values)), np.uint64)


def _float_edges(kind):
    info, bits = ml_dtypes.finfo(FLOATS[kind]), bits_of(kind)
    eps, tiny, least = float(info.eps), float(info.tiny), float(info.smallest_subnormal)
    both = [0, 1, 0.5, 2.5, least, tiny - least, tiny, float(info.max), np.inf, 2.0**31]
    values = [*both, *(-value for value in both), -0.0, 1.5, 3, 1 + eps, 1 - eps / 2, eps / 2, 255.5, -128.5, 464]
    values += [65520, 2.0**-25, 2.0**-126 * (1 - 2.0**-30), 2.0**32, 2.0**63, -(2.0**63), 2.0**64, 2.0**127, 61440]
    with np.errstate(over="ignore"):
        edges = np.array(values, np.float64).astype(FLOATS[kind]).view(f"u{bits // 8}").tolist()
    infinity, quiet = (1 << bits - 1) - (1 << info.nmant), 1 << info.nmant - 1
    nans = [infinity | quiet, 1 << bits - 1 | infinity | quiet | quiet >> 3 | 5, infinity | quiet >> 2 | 1]
    return np.array(list(dict.fromkeys(edges + nans)), np.uint64)


def _random_floats(kind, mixed):
    """An eighth each of random bits, tiny numbers, and numbers near 1 with long mantissas and with short ones."""
    mantissa, bits = ml_dtypes.finfo(FLOATS[kind]).nmant, bits_of(kind)
    bias, part = (1 << bits - mantissa - 2) - 1, np.arange(COUNT) * 8 // COUNT
    exponent = (mixed >> 54) % 16
    exponent = np.where(part == 5, exponent // 4, exponent + (bias - 8))
    dropped = np.where(part == 7, (mixed >> 58) % mantissa, 0)
    fraction = mixed % 2**mantissa >> dropped << dropped
    return np.where(part == 4, mixed >> 64 - bits, (mixed >> 53) % 2 << bits - 1 | exponent << mantissa | fraction)


@functools.cache
def inputs(kind, position):
    """The first half is edge values, with every pair of them in the first two inputs of a case."""
    mixed, index = hashes(kind, position), np.arange(COUNT)
    if kind.endswith("x2"):
        return inputs(kind[:-2], position) | inputs(kind[:-2], position + 100) << 16
    if kind == "tf32":  # in a register of untyped bits
        return inputs("f32", position)
    if kind == "pred":
        return mixed % 2
    if kind == "count":
        edges, random = np.array([0, 1, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 2**32 - 1], "u8"), mixed % 70
    elif kind in FLOATS:
        edges, random = _float_edges(kind), _random_floats(kind, mixed)
    else:
        bits = max(bits_of(kind), 16)
        edges = _integer_edges(bits)
        random = mixed >> 64 - bits >> np.where(index % 2, 0, mixed % bits)
    chosen = (index % 45, index // 45)[position] if position < 2 else mixed >> 32
    return np.where(index < COUNT // 2, edges[chosen % len(edges)], random)


def kinds(case, outputs):
    return [kind for sign, kind in _PLACEHOLDER.findall(case) if bool(sign) == outputs and kind not in _SCRATCH]


def _register(kind):
    """Its C++ type, and its constraint in inline PTX."""
    if kind in ("f32", "f64"):
        return ("float", "f") if kind == "f32" else ("double", "d")
    return {8: ("unsigned short", "h"), 16: ("unsigned short", "h"), 32: ("unsigned", "r"), 64: ("Word", "l")}[
        bits_of(kind)
    ]


def _statement(case, columns, first_row):
    results, sources, before, after = [], [], "", ""
    outputs, position = len(kinds(case, True)), 0

    def operand(match):
        nonlocal before, after, position
        is_output, kind = match.groups()
        number = len(results) if is_output else outputs + len(sources)
        if kind in _SCRATCH:
            sources.append(_SCRATCH[kind])
        elif is_output:
            results.append(_register(kind))
        else:
            ctype, constraint = _register(kind)
            column = columns.setdefault((kind, position), len(columns))
            sources.append(f'"{constraint}"(*(const {ctype}*)(in + {column * COUNT}))')
            position += 1
        if kind != "pred":
            return f"%{number}"
        before += f".reg .pred p{number}; " + ("" if is_output else f"setp.ne.u32 p{number}, %{number}, 0; ")
        after += f" selp.u32 %{number}, 1, 0, p{number};" if is_output else ""
        return f"p{number}"

    text = _PLACEHOLDER.sub(operand, case.replace("%", "%%"))
    declared = "".join(f"{ctype} o{n}; " for n, (ctype, _) in enumerate(results))
    bound = ", ".join(f'"={constraint}"(o{n})' for n, (_, constraint) in enumerate(results))
    stores = "".join(f"*({ctype}*)(out + {(first_row + n) * COUNT}) = o{n}; " for n, (ctype, _) in enumerate(results))
    code = f'asm volatile("{{ {before}{text}{after} }}" : {bound} : {", ".join(sources)} : "memory");'
    return f"{{ {declared}{code} {stores}}}"


def run(cases):
    """The bits of each case's outputs, as rows."""
    columns, rows, statements, total = {}, [], [], 0
    for case in cases:
        statements.append(_statement(case, columns, total))
        rows.append(slice(total, total := total + len(kinds(case, True))))
    starts = range(0, len(cases), _CASES_IN_A_KERNEL)
    source = "typedef unsigned long long Word;" + "".join(
        _KERNEL.replace("NAME", f"k{start}").replace("BODY", "\n".join(statements[start : start + _CASES_IN_A_KERNEL]))
        for start in starts
    )
    module = cudrv.module(source, [f"k{start}" for start in starts])
    table = np.array([inputs(*column) for column in columns] or [[0]], np.uint64)
    out, scratch = np.zeros((total, COUNT), np.uint64), np.zeros((COUNT, 4), np.uint64)
    for start in starts:
        module[f"k{start}"][COUNT // BLOCK, BLOCK](table, out, scratch)
    return [with_one_nan(case, out[own]) for case, own in zip(cases, rows, strict=True)]


def with_one_nan(case, outputs):
    """Where several doubles are NaNs, the assembler's order of operands decides whose payload a result has."""
    if kinds(case, False).count("f64") > 1 and re.search(r"\b(add|sub|mul|fma|mad|min|max|mma)\b", case):
        for kind, row in zip(kinds(case, True), outputs, strict=True):
            row[(kind == "f64") & np.isnan(row.view(np.float64))] = 2**63 - 1
    return outputs
