"""The tensor cores' instructions."""

import re
from typing import NamedTuple

from cudrv._compile import ptx
from cudrv._sim.translate.floats import ROUNDINGS
from cudrv._sim.translate.memory import pointer, space_of, state_space
from cudrv._sim.translate.operation import Handlers, Operation, Unsupported, items, require

handles = Handlers()

_ELEMENTS = ("b1", "u4", "s4", "u8", "s8", "s32", "f16", "bf16", "tf32", "f32", "f64")


class _Fragment(NamedTuple):
    role: str
    element: str
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"'{self.role}', as_{self.element}, {self.rows}, {self.columns}"

    @property
    def word(self) -> str:
        return "u64" if self.element == "f64" else "u32"

    def registers(self, operand: ptx.Operand) -> list[ptx.Operand]:
        found = list(items(operand))
        bits = int(self.element.lstrip("bfstu"))
        require(self.rows * self.columns * bits // 32 <= len(found) * int(self.word[1:]) <= 512)
        return found

    def gather(self, op: Operation, name: str, operand: ptx.Operand) -> str:
        array, kind = f"{_operands(op)}.{name}.as_{self.word}", self.word.replace("u", "b")
        return "".join(f"{array}[{i}] = {op.read(each, kind)};" for i, each in enumerate(self.registers(operand)))

    def scatter(self, op: Operation) -> str:
        array = f"{_operands(op)}.d.as_{self.word}"
        return "".join(
            op.write(each, self.word, f"{array}[{i}]") for i, each in enumerate(self.registers(op.destination))
        )


def _operands(op: Operation) -> str:
    return op.frame.local("matrices", "Operands")


def _begin(op: Operation) -> None:
    op.choice("sync")
    op.choice("aligned")
    op.frame.headers.add("matrices.h")


def _shape(op: Operation) -> dict[str, tuple[int, int]]:
    """The rows and columns of each matrix."""
    for modifier in op.modifiers:
        if match := re.fullmatch(r"m(8|16|32)n(8|16|32)k(4|8|16|32|64|128|256)", modifier):
            op.choice(modifier)
            m, n, k = map(int, match.groups())
            require(m * k <= 16 * 256 and n * k <= 8 * 256)
            return {"a": (m, k), "b": (k, n), "c": (m, n)}
    raise Unsupported


@handles("wmma")
def _warp_matrix(op: Operation) -> str:
    action = op.choice("load", "store", "mma")
    if action == "mma":
        return _multiply(op)
    _begin(op)
    role = op.choice("a", "b", "c", "d").replace("d", "c")
    fragment = _Fragment(role, op.choice(*_ELEMENTS), *_shape(op)[role])
    by_rows, stores = op.choice("row", "col") == "row", action == "store"
    first, second, *given = op.operands(2, 3)
    address = first if stores else second
    stride = op.read(given[0], "u32") if given else fragment.columns if by_rows else fragment.rows
    in_shared = space_of(op, address, state_space(op)) == "shared"
    size = len(fragment.registers(second if stores else first)) * int(fragment.word[1:]) // 8
    move = f"move_fragment<{fragment}, {size}, {in_shared:d}, {by_rows:d}, {stores:d}>"
    move += f"(t, &{_operands(op)}.d, {op.read(address, 'u32' if in_shared else 'u64')}, {stride});"
    return fragment.gather(op, "d", second) + move if stores else move + fragment.scatter(op)


@handles("mma")
def _multiply(op: Operation) -> str:
    _begin(op)
    shape, layouts = _shape(op), (op.choice("row", "col"), op.choice("row", "col"))
    elements = []
    while element := op.option(*_ELEMENTS):
        elements.append(element)
    if len(elements) == 2:  # wmma leaves out the types of A and B where they are halves
        elements[1:1] = "f16", "f16"
    require(len(elements) == 4)
    # The oldest shape, m8n8k4 on halves, is four separate products.
    require(op.opcode == "wmma" or (layouts == ("row", "col") and (elements[1], shape["a"]) != ("f16", (8, 4))))
    d, a, b, c = (_Fragment(role, element, *shape[role]) for role, element in zip("cabc", elements, strict=True))
    exclusive = a.element == "b1" and op.choice("popc") and op.choice("and", "xor") == "xor"
    saturates = d.element == "s32" and op.flag("satfinite")
    step = 4 if (op.opcode, a.element) == ("wmma", "tf32") else a.columns
    product = (
        f"{{{a}}}, {{{b}}}, {{{c}}}, {{{d}}}, {step}, {op.option(*ROUNDINGS) or 'rn'}, {saturates:d}, {exclusive:d}"
    )
    inputs = "".join(
        each.gather(op, each.role, operand) for each, operand in zip((a, b, c), op.operands(4)[1:], strict=True)
    )
    call = (
        f"static constexpr Product product = {{{product}}}; {_operands(op)}.product = &product;"
        f"with_whole_warp<combine_product>(t, &{_operands(op)});"
    )
    return f"{{{inputs}{call}{d.scatter(op)}}}"


@handles("ldmatrix", "stmatrix")
def _move_tiles(op: Operation) -> str:
    _begin(op)
    op.choice("m8n8")
    op.choice("b16")
    count, stores = int(op.choice("x1", "x2", "x4")[1]), op.opcode == "stmatrix"
    address, data = op.operands(2) if stores else op.operands(2)[::-1]
    tiles = _Fragment("a", "f16", 8 * count, 8)
    row = f"t.rank % 32 < {8 * count} ? (u16*){pointer(op, address, state_space(op), 16)} : nullptr"
    combine = f"combine_tiles<{count}, {op.flag('trans'):d}, {stores:d}>"
    call = f"TileLane lane = {{{row}, (u16*)&{_operands(op)}.d}}; with_whole_warp<{combine}>(t, &lane);"
    return f"{{{tiles.gather(op, 'd', data) + call if stores else call + tiles.scatter(op)}}}"


@handles("movmatrix")
def _transpose(op: Operation) -> str:
    _begin(op)
    for modifier in ("m8n8", "trans", "b16"):
        op.choice(modifier)
    call = f"Lane lane = {{{op.sources('b32')[0]}}}; with_whole_warp<combine_transposition>(t, &lane);"
    return f"{{{call}{op.result('b32', 'lane.result')}}}"
