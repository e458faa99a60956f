"""Finds the multiplications that NVIDIA's assembler would fuse into additions.

PTX allows it to fuse a `mul` with an `add` or a `sub` where neither names a rounding mode, and the compiler
leaves it many, such as `a * b - c`. It was seen to follow these rules for compute capability 9.0:

- The product and all its uses are in one basic block. `mov` may pass it on, and so may `neg` except on bfloat16.
- Every use is such an addition, of the same type and with the same `.ftz`, and has it on one side only.
- Of two products in one addition, the one with fewer uses is fused, or else the left one. A product that is
  not fused into one of its uses is fused into none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudrv._compile import ptx

_TYPES = {"f32", "f64", "f16", "f16x2", "bf16", "bf16x2"}


class Fusion(NamedTuple):
    product: int  # the position of the `mul`
    side: int = 0  # which source of the addition it is
    negated: bool = False


@dataclass(eq=False)
class _Product:
    position: int
    form: frozenset[str]
    uses: dict[int, Fusion] = field(default_factory=dict)
    fusable: bool = True


def _blocks(statements: Sequence[ptx.Statement]) -> Iterator[list[tuple[int, ptx.Instruction]]]:
    instructions = [statement for statement in statements if isinstance(statement, ptx.Instruction)]
    targets = {each.operands[0] for each in instructions if each.opcode == "bra" and each.operands}
    targets.update(target for each in statements if isinstance(each, ptx.TargetList) for target in each.targets)
    block: list[tuple[int, ptx.Instruction]] = []
    for position, statement in enumerate(statements):
        if isinstance(statement, ptx.Instruction):
            block.append((position, statement))
            ends = statement.opcode in ("bra", "brx", "call")
        else:
            ends = statement.symbol in targets  # debugging information has labels too
        if ends:
            yield block
            block = []
    yield block


def find(statements: Sequence[ptx.Statement]) -> dict[int, Fusion]:
    """What to do at each fused `mul`, `add` and `sub`, by position."""
    blocks = list(_blocks(statements))
    if not any(each.opcode == "mul" and _form(each) for block in blocks for _, each in block):
        return {}
    crossing = _read_across_blocks(blocks)
    found: dict[int, Fusion] = {}
    for block in blocks:
        for product in _fused_products(block, crossing):
            found |= {product.position: Fusion(product.position), **product.uses}
    return found


def _form(instruction: ptx.Instruction) -> frozenset[str] | None:
    """The type and `.ftz` of floating-point arithmetic that has no other modifier but an addition's `.sat`."""
    modifiers = frozenset(instruction.modifiers) - ({"sat"} if instruction.opcode != "mul" else set())
    plain = len(instruction.operands) == 3 and modifiers - {"ftz"} <= _TYPES
    return modifiers if plain else None


def _read_across_blocks(blocks: Sequence[Sequence[tuple[int, ptx.Instruction]]]) -> set[ptx.Operand]:
    found: set[ptx.Operand] = set()
    for block in blocks:
        written: set[ptx.Operand] = set()
        for _, instruction in block:
            found.update(leaf for leaf in ptx.leaves(instruction.operands[1:]) if leaf not in written)
            if instruction.guard is None:
                written.update(ptx.leaves(instruction.operands[:1]))
    return found


def _fused_products(block: Sequence[tuple[int, ptx.Instruction]], crossing: set[ptx.Operand]) -> list[_Product]:
    held: dict[ptx.Operand, tuple[_Product, bool]] = {}  # the registers that hold a product, or its negation
    products: list[_Product] = []
    rivals: list[tuple[_Product, _Product]] = []
    for position, instruction in block:
        opcode, sources, form = instruction.opcode, instruction.operands[1:], _form(instruction)
        whole = instruction.guard is None and instruction.operands and isinstance(instruction.operands[0], ptx.Register)
        passed = held.get(sources[0]) if whole and opcode in ("mov", "neg") and len(sources) == 1 else None
        if passed and opcode == "neg":
            same = passed[0].form >= set(instruction.modifiers) and not passed[0].form & {"bf16", "bf16x2"}
            passed = (passed[0], not passed[1]) if same else None
        if not passed:
            used = [(side, *held[leaf]) for side, leaf in enumerate(ptx.leaves(sources)) if leaf in held]
            for side, product, negated in used:
                product.fusable &= opcode in ("add", "sub") and form == product.form and position not in product.uses
                product.uses[position] = Fusion(product.position, side, negated)
            if len(used) == 2:
                rivals.append((used[0][1], used[1][1]))
        for register in ptx.leaves(instruction.operands[:1]):
            if (overwritten := held.pop(register, None)) and instruction.guard:
                overwritten[0].fusable = False
        if whole and opcode == "mul" and form:
            products.append(_Product(position, form))
            passed = products[-1], False
        if passed:
            held[instruction.operands[0]] = passed
    for register, (product, _) in held.items():
        product.fusable &= register not in crossing
    for left, right in rivals:
        if left.fusable and right.fusable:
            (left if len(left.uses) > len(right.uses) else right).fusable = False
    return [product for product in products if product.fusable and product.uses]
