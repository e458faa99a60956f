"""Instructions on texture and surface objects."""

from collections.abc import Sequence

from cudrv._compile import ptx
from cudrv._sim.translate.operation import BITS, Handlers, Operation, Unsupported, c_type, items, require, width

handles = Handlers()

_AXES = {"1d": 1, "2d": 2, "3d": 3, "a1d": 1, "a2d": 2, "cube": 3, "acube": 3}


def _locate(op: Operation, operand: ptx.Operand, geometry: str) -> tuple[str, str, Sequence[ptx.Operand]]:
    """The object, the layer and the coordinates."""
    if not isinstance(operand, ptx.Address) or not isinstance(operand.base, ptx.Register):
        raise Unsupported
    require(len(operand.coordinates) == 1)
    op.frame.headers.add("textures.h")
    given, layered = items(operand.coordinates[0]), geometry.startswith("a")
    require(len(given) >= layered + _AXES[geometry])
    layer = op.read(given[0], "u32") if layered else "0"
    return f"find_texture(t, {op.read(operand.base, 'u64')})", layer, given[layered : layered + _AXES[geometry]]


@handles("tex")
def _sample(op: Operation) -> str:
    """With one level of detail, the operands that choose a level make no difference."""
    extra = {"level": 1, "grad": 2}.get(op.option("base", "level", "grad"), 0)
    geometry = op.choice(*_AXES)
    op.choice("v4")
    op.choice("u32", "s32", "f32")  # the texture's format alone decides the bits
    texture, layer, coordinates = _locate(op, op.operands(2 + extra)[1], geometry)
    if op.choice("s32", "f32") == "s32":
        require(geometry == "1d")
        call = f"fetch({texture}, {op.read(coordinates[0], 's32')}, v);"
    else:
        # A GPU samples one dimension as two with y = 0, which shows when it filters with a border.
        position = ", ".join([*(op.read(each, "f32") for each in coordinates), "0"])
        axes = max(_AXES[geometry], 2)
        function = f"sample_cube({texture}" if geometry.endswith("cube") else f"sample({texture}, {axes}"
        call = f"f32 p[] = {{{position}}}; {function}, {layer}, p, v);"
    writes = "".join(op.write(each, "b32", f"v[{i}]") for i, each in enumerate(items(op.destination, 4)))
    return f"{{u32 v[4]; {call}{writes}}}"


@handles("suld", "sust")
def _surface(op: Operation) -> str:
    op.choice("b")
    op.ignore("ca|cg|cs|cv|wb|wt")
    stores, kind, count = op.opcode == "sust", op.choice(*BITS), int(op.option("v2", "v4")[1:] or 1)
    address, data = op.operands(2) if stores else op.operands(2)[::-1]
    surface, layer, coordinates = _locate(op, address, op.choice("1d", "2d", "3d", "a1d", "a2d"))
    place = [op.read(each, "s32") for each in coordinates]
    place += ["0", layer][len(place) - 1 :]
    boundary, size = op.choice("trap", "clamp", "zero"), count * width(kind) // 8
    moves = "".join(
        f"if (p) p[{i}] = {op.read(each, kind)};" if stores else op.write(each, kind, f"p ? p[{i}] : 0")
        for i, each in enumerate(items(data, count))
    )
    pointer = f"on_surface(t, {surface}, boundary_{boundary}, {size}, {', '.join(place)})"
    return f"{{auto p = ({c_type(kind)}*){pointer}; {moves}}}"
