"""What a handler works with: one instruction, in the frame of its function."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudrv._compile import ptx
from cudrv._sim.translate.fusion import Fusion

SIGNED = ("s8", "s16", "s32", "s64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
BITS = ("b8", "b16", "b32", "b64")
HALVES = ("f16", "bf16")
PACKED_HALVES = ("f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES, *PACKED_HALVES)

_WIDTHS = {
    **{kind: int(kind[1:]) for kind in (*INTEGERS, *BITS, "b128", "f32", "f64")},
    **dict.fromkeys((*HALVES, "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys((*PACKED_HALVES, "tf32", "u16x2", "s16x2"), 32),
}
_SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"t.{member}.{axis}"
        for name, member in (
            ("tid", "index"),
            ("ntid", "block.size"),
            ("ctaid", "block.index"),
            ("nctaid", "block.grid_size"),
        )
        for axis in "xyz"
    },
    "%laneid": "t.rank % 32",
    "%warpid": "t.rank / 32",
    "%nwarpid": "64",
    "%smid": "t.block.multiprocessor",
    "%nsmid": "t.block.multiprocessors",
    "%lanemask_eq": "1u << t.rank % 32",
    "%lanemask_lt": "~(~0u << t.rank % 32)",
    "%lanemask_le": "~(~1u << t.rank % 32)",
    "%lanemask_ge": "~0u << t.rank % 32",
    "%lanemask_gt": "~1u << t.rank % 32",
    "%clock": "u32(t.block.services->cycles())",
    "%clock_hi": "t.block.services->cycles() >> 32",
    "%clock64": "t.block.services->cycles()",
    "%globaltimer": "t.block.services->nanoseconds()",
    "%globaltimer_lo": "u32(t.block.services->nanoseconds())",
    "%globaltimer_hi": "t.block.services->nanoseconds() >> 32",
    "%dynamic_smem_size": "t.block.dynamic_bytes",
    # Cooperative groups find the grid's barrier in these two, and scratch space for large tiles in the third.
    "%envreg1": "t.block.services->grid_barrier() >> 32",
    "%envreg2": "u32(t.block.services->grid_barrier())",
    "%reserved_smem_offset_1": "256",
}


class Unsupported(Exception):
    """The simulator cannot run something. An argument, if there is one, says what within the instruction."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def width(kind: str) -> int:
    """The bits in a value of a PTX type."""
    require(kind in _WIDTHS)
    return _WIDTHS[kind]


def c_type(kind: str) -> str:
    """The C++ type for a PTX type. Floats that the host lacks are their bits."""
    if kind == "pred":
        return "bool"
    return kind if kind in (*SIGNED, "f32", "f64") else f"u{width(kind)}"


def reinterpret(value: str, source: str, target: str) -> str:
    """A value's bits as another C++ type, cut short or extended as `source` is signed or not."""
    if source == target:
        return value
    if source[0] == "f":
        return reinterpret(f"BITS(u{source[1:]}, {value})", f"u{source[1:]}", target)
    if target[0] == "f":
        return f"BITS({target}, {reinterpret(value, source, f'u{target[1:]}')})"
    return f"{target}({value})"


class Place(NamedTuple):
    """Where a variable or a function is."""

    space: str
    address: str  # a C++ expression, for an address in that space


@dataclass
class Frame:
    """What the instructions of one function share."""

    locate: Callable[[str], Place]  # for a name of the module's
    callee: Callable[[str], str]  # the C++ for calling a function of the module's
    places: Mapping[ptx.Symbol, Place]  # of the function's own variables
    labels: Mapping[ptx.Symbol, str]
    target_lists: Mapping[ptx.Symbol, Sequence[ptx.Symbol]]
    shows_nan: Collection[ptx.Register]  # see `floats.registers_that_show_nans`
    fused: Mapping[int, Fusion]  # by position
    next_place: Callable[[], int]  # numbers the points at which lanes converge
    headers: set[str]
    locals: dict[object, tuple[str, str]] = field(default_factory=dict)  # the C++ type and name of each

    def local(self, key: object, kind: str) -> str:
        if key not in self.locals:
            self.locals[key] = kind, f"r{len(self.locals)}"
        return self.locals[key][1]

    def place(self, symbol: ptx.Symbol) -> Place:
        return self.places.get(symbol) or self.locate(symbol.name)


class Operation:
    """An instruction that is being translated. Asking about a modifier uses it up."""

    def __init__(self, instruction: ptx.Instruction, position: int, frame: Frame) -> None:
        self.opcode = instruction.opcode
        self.position = position  # among the function's statements
        self.frame = frame
        self.modifiers = list(instruction.modifiers)
        self._operands = instruction.operands

    @property
    def destination(self) -> ptx.Operand:
        require(self._operands)
        return self._operands[0]

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def option(self, *names: str) -> str:
        """The first modifier that is one of these, or ""."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def choice(self, *names: str) -> str:
        """Take the first modifier that is one of `names`. The instruction is unsupported if it has none."""
        chosen = self.option(*names)
        require(chosen)
        return chosen

    def ignore(self, pattern: str) -> None:
        """Drop the modifiers that match `pattern`. It is for hints, which change no result."""
        self.modifiers = [modifier for modifier in self.modifiers if not re.fullmatch(pattern, modifier)]

    def operands(self, *counts: int) -> tuple[ptx.Operand, ...]:
        require(len(self._operands) in counts)
        return self._operands

    def sources(self, *kinds: str) -> list[str]:
        """The values of the operands after the destination, which must be just so many."""
        return list(map(self.read, self.operands(len(kinds) + 1)[1:], kinds))

    def result(self, kind: str, value: str) -> str:
        """The statement that sets the destination."""
        return self.write(self.destination, kind, value)

    def read(self, operand: ptx.Operand, kind: str) -> str:
        """A C++ expression of the type `c_type(kind)`, which needs no parentheses around it."""
        target = c_type(kind)
        match operand:
            case ptx.Register(lanes=1):
                source = c_type(operand.type)
                return reinterpret(self.frame.local(operand, source), source, target)
            case ptx.Integer(value) if kind not in FLOATS:
                return f"{target}({value % 2**64}ull)"
            case ptx.Float() if kind in ("f32", "f64", "b32", "b64"):
                bits = operand.bits_as(width(kind))
                return reinterpret(f"{bits}u{'ll' * (width(kind) == 64)}", f"u{width(kind)}", target)
            case ptx.Negated(register) if kind == "pred":
                return f"(!{self.read(register, kind)})"
            case ptx.Special(name):
                if name not in _SPECIAL_REGISTERS:
                    raise Unsupported(f"the register {name}")
                return reinterpret(f"u64({_SPECIAL_REGISTERS[name]})", "u64", target)
            case ptx.Symbol():
                return reinterpret(f"u64({self.frame.place(operand).address})", "u64", target)
            case ptx.Address(base, offset, ()):
                start = self.read(base or ptx.Integer(0), kind)
                return f"{target}({start} + {offset % 2**64}ull)" if offset else start
        raise Unsupported

    def write(self, operand: ptx.Operand, kind: str, value: str) -> str:
        """`value` is converted to `c_type(kind)`. A wider register takes it extended by its sign."""
        if isinstance(operand, ptx.Sink):
            return f"(void)({value});"
        if not isinstance(operand, ptx.Register) or operand.lanes > 1:
            raise Unsupported
        source, target = c_type(kind), c_type(operand.type)
        converted = value if source == target else reinterpret(f"{source}({value})", source, target)
        return f"{self.frame.local(operand, target)} = {converted};"

    def write_pair(self, first: tuple[str, str], second: str) -> str:
        """Sets a destination `d` or `d|p`, from a type with a value, and a predicate."""
        destination = self.destination
        if not isinstance(destination, ptx.Pair):
            return self.write(destination, *first)
        return self.write(destination.items[0], *first) + self.write(destination.items[1], "pred", second)


def items(operand: ptx.Operand, count: int | None = None) -> Sequence[ptx.Operand]:
    """The elements of a vector, or a scalar by itself."""
    if isinstance(operand, ptx.Register) and operand.lanes in (2, 4):
        axes = "xyzw"[: operand.lanes]
        operand = ptx.Vector(tuple(ptx.Register(f"{operand.name}.{x}", operand.scope, operand.type) for x in axes))
    found = operand.items if isinstance(operand, ptx.Vector) else (operand,)
    require(count in (None, len(found)))
    return found


Handler = Callable[[Operation], str]  # gives C++ statements


class Handlers(dict[str, Handler]):
    """A family's handlers by opcode, and the decorator that adds one."""

    def __call__(self, *opcodes: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.update(dict.fromkeys(opcodes, handler))
            return handler

        return add
