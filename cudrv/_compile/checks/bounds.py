"""The guard around one instruction, which skips it and reports if an access of its is out of bounds or misaligned.

An address that must come from certain arguments or variables is held to their own extents, so an overrun into a
neighbour is found. Any other address need only lie in memory that the kernel has a right to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cudrv._compile import ptx
from cudrv._compile.checks import runtime
from cudrv._compile.checks.table import SYMBOL, UNKNOWN, pair_offset
from cudrv._compile.dataflow import Access

REGISTERS = (
    ".reg .b64 %cudrv_address, %cudrv_start, %cudrv_extent, %cudrv_offset, %cudrv_wide; "
    ".reg .b32 %cudrv_word, %cudrv_spare; .reg .pred %cudrv_ok, %cudrv_p;"
)


class Guard(NamedTuple):
    """What one access is checked against."""

    site: int
    access: Access
    words: Sequence[int]  # the indexes of extents in the table
    variables: Sequence[ptx.Variable]
    may_straddle: bool  # only its first byte need be in bounds, if its address could come from anywhere


def load_address(access: Access) -> str:
    """Sets %cudrv_address to the address in the access's own space."""
    base, offset = access.address.base, access.address.offset
    name = "0" if base is None else base.name
    narrow = isinstance(base, ptx.Register) and base.type.endswith("32")
    if access.space != "shared" and not narrow:
        return f"mov.u64 %cudrv_address, {name}; add.s64 %cudrv_address, %cudrv_address, {offset};"
    move = "cvt.u32.u64" if isinstance(base, ptx.Register) and not narrow else "mov.u32"
    return (
        f"{move} %cudrv_word, {name}; add.s32 %cudrv_word, %cudrv_word, {offset}; "
        "cvt.u64.u32 %cudrv_address, %cudrv_word;"
    )


def _load_extent(variable: ptx.Variable, space: str) -> str:
    if variable.space == "shared":
        code = f"mov.u32 %cudrv_word, {variable.name}; cvt.u64.u32 %cudrv_start, %cudrv_word;"
    else:
        code = f"mov.u64 %cudrv_start, {variable.name};"
    if not space:
        code += f" cvta.{variable.space}.u64 %cudrv_start, %cudrv_start;"
    if variable.size:
        return f"{code} mov.u64 %cudrv_extent, {variable.size};"
    return f"{code} mov.u32 %cudrv_word, %dynamic_smem_size; cvt.u64.u32 %cudrv_extent, %cudrv_word;"


def _load_word(index: int) -> str:
    return f"ld.global.nc.v2.u64 {{%cudrv_start, %cudrv_extent}}, [{SYMBOL}+{pair_offset(index)}];"


def _check(guard: Guard, skip: str) -> str:
    """Write the PTX that falls through if the access is good, and otherwise reports it and runs `skip`."""
    size, space = max(guard.access.size, 1), guard.access.space
    good, bad = f"cudrv_good{guard.site}", f"cudrv_bad{guard.site}"
    lines = [
        load_address(guard.access),
        f"and.b64 %cudrv_wide, %cudrv_address, {size - 1}; setp.eq.u64 %cudrv_ok, %cudrv_wide, 0;",
    ]
    # A variable comes last, so that a report has the offset in it.
    for extent in [*map(_load_word, guard.words), *(_load_extent(each, space) for each in guard.variables)]:
        lines += [
            extent,
            "sub.s64 %cudrv_offset, %cudrv_address, %cudrv_start;",
            "setp.lt.and.u64 %cudrv_p, %cudrv_offset, %cudrv_extent, %cudrv_ok;",
            f"add.s64 %cudrv_wide, %cudrv_offset, {size};",
            f"setp.le.and.u64 %cudrv_p, %cudrv_wide, %cudrv_extent, %cudrv_p; @%cudrv_p bra {good};",
        ]
    if not guard.variables:
        lines.append("mov.u64 %cudrv_offset, 0; mov.u64 %cudrv_extent, 0;")
    lines.append(f"@!%cudrv_ok bra {bad};")
    if guard.words or guard.variables:
        lines.append("setp.ne.u64 %cudrv_ok, %cudrv_address, %cudrv_address;")
        for index in guard.words:
            lines.append(f"ld.global.nc.u64 %cudrv_wide, [{SYMBOL}+{pair_offset(index)}];")
            lines.append(f"setp.eq.or.u64 %cudrv_ok, %cudrv_wide, {UNKNOWN:#x}, %cudrv_ok;")
        lines.append(f"@!%cudrv_ok bra {bad};")
    if space == "shared" and not guard.variables:
        lines.append(runtime.within_shared("%cudrv_word", "%cudrv_spare", "%cudrv_wide", size, "%cudrv_p"))
        lines.append(f"@%cudrv_p bra {good};")
    elif guard.words or not guard.variables:
        lines.append(f"mov.u64 %cudrv_wide, {1 if guard.may_straddle else size};")
        lines.append(runtime.call("cudrv_allowed", "%cudrv_address", "%cudrv_wide", result="%cudrv_word"))
        lines.append(f"setp.ne.u32 %cudrv_p, %cudrv_word, 0; @%cudrv_p bra {good};")
    report = runtime.call("cudrv_report", "%cudrv_wide", "%cudrv_address", "%cudrv_offset", "%cudrv_extent")
    return "\n".join([*lines, f"{bad}: mov.u64 %cudrv_wide, {guard.site};", report, skip, f"{good}:"])


def guarded(instruction: ptx.Instruction, text: str, guards: Sequence[Guard]) -> str:
    """Wrap `text`, the PTX of `instruction`, so that it runs only if every guard passes. A skipped load gives zero."""
    end = f"cudrv_end{guards[0].site}"
    results = () if isinstance(instruction.operands[0], ptx.Address) else ptx.leaves(instruction.operands[:1])
    zeros = "".join(
        f"mov.b{each.type[-2:]} {each.name}, 0; "
        for each in results
        if isinstance(each, ptx.Register) and each.lanes == 1 and each.type[-2:] in ("16", "32", "64")
    )
    checks = "\n".join(_check(guard, f"{zeros}bra {end};") for guard in guards)
    return when_active(instruction, f"{checks}\n{text}", end)


def when_active(instruction: ptx.Instruction, text: str, end: str) -> str:
    """Wrap `text` so that it runs only where the instruction's own predicate holds. The label `end` follows it."""
    inactive = ""
    if isinstance(predicate := instruction.guard, ptx.Register):
        inactive = f"@!{predicate.name} bra {end};"
    elif predicate is not None:
        inactive = f"@{predicate.register.name} bra {end};"
    return f"{inactive}\n{text}\n{end}:"
