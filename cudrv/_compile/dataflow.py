"""Follows addresses through one function's registers, from where they come in to the loads and stores that use them.

The order of the instructions is ignored: a register may hold whatever any instruction gives it. Only moving, selecting
and adding an offset are understood. An address that meets any other instruction has escaped, and nothing is claimed
about what happens through it from there on. So an instruction that is newer than this file loses no write.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from cudrv._compile import ptx

_TYPE = re.compile(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?")
_SPACES = ("global", "shared", "local", "const", "param")
_ADDRESS_TYPES = {"b32", "u32", "s32", "b64", "u64", "s64"}
_LOADS_AND_STORES = ("ld", "ldu", "st", "atom", "red")
_ACCESSING = (*_LOADS_AND_STORES, "cp", "wmma")
_CARRYING = ("cvta", "mov", "selp", "cvt", "add", "sub", "mad")  # those that may pass an address on
_HARMLESS = ("setp", "isspacep", "prefetch", "prefetchu")  # they take an address, but neither keep it nor follow it


class Word(NamedTuple):
    """Eight bytes of a kernel's parameter: a pointer, or what may be one in a struct."""

    position: int
    offset: int


Origin = Word | ptx.Symbol  # a symbol is a variable


class Access(NamedTuple):
    address: ptx.Address
    space: str  # "" for a generic address, and "cluster" for any block's shared memory
    size: int  # 0 where the instruction's name does not give it
    reads: bool
    writes: bool


def _spaces(instruction: ptx.Instruction) -> list[str]:
    names = ("cluster" if each == "shared::cluster" else each.partition("::")[0] for each in instruction.modifiers)
    # Alone, `cluster` is the scope of an atomic.
    pairs = zip(names, instruction.modifiers, strict=True)
    return [name for name, modifier in pairs if name in _SPACES or modifier == "shared::cluster"]


def _size(instruction: ptx.Instruction) -> int:
    lanes = next((int(each[1:]) for each in instruction.modifiers if each in ("v2", "v4", "v8")), 1)
    found = next(filter(None, map(_TYPE.fullmatch, instruction.modifiers)), None)
    return lanes * int(found[1]) // 8 * (2 if found[2] else 1) if found else 0


def accesses(instruction: ptx.Instruction) -> list[Access]:
    """List the memory that an instruction reads and writes. The list is empty if it is not understood."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode not in _ACCESSING:
        return []
    addresses = [each for each in instruction.operands if isinstance(each, ptx.Address)]
    if not addresses or "bulk" in modifiers:
        return []
    space = next(iter(_spaces(instruction)), "")
    if opcode in _LOADS_AND_STORES and len(addresses) == 1:
        return [Access(addresses[0], space, _size(instruction), opcode != "st", opcode not in ("ld", "ldu"))]
    if opcode == "cp" and len(addresses) == 2 and isinstance(size := instruction.operands[2], ptx.Integer):
        return [
            Access(addresses[0], "shared", size.value, False, True),
            Access(addresses[1], "global", size.value, True, False),
        ]
    if opcode == "wmma" and len(addresses) == 1:
        return [Access(addresses[0], space, 0, "load" in modifiers, "store" in modifiers)]
    return []


def instructions_of(function: ptx.Function) -> list[ptx.Instruction]:
    return [each for each in function.body.statements if isinstance(each, ptx.Instruction)]


def _is_scalar(operand: ptx.Operand) -> bool:
    """Is it a plain register? A lane of a vector register is not, since it can also be reached by the vector's name."""
    return isinstance(operand, ptx.Register) and operand.lanes == 1 and "." not in operand.name


class _Step(NamedTuple):
    """An instruction whose result is an address if a source is."""

    result: ptx.Operand
    sources: tuple[ptx.Operand, ...]
    sums: bool  # its sources are added, where otherwise one of them is chosen
    consumed: tuple[ptx.Operand, ...] = ()  # its other operands
    resizes: bool = False  # between 32 and 64 bits, which only an address in shared memory survives


def _step(instruction: ptx.Instruction) -> _Step | None:
    if (opcode := instruction.opcode) not in _CARRYING:
        return None
    operands, modifiers = instruction.operands, set(instruction.modifiers)
    if len(operands) < 2 or not _is_scalar(operands[0]) or not modifiers & _ADDRESS_TYPES:
        return None
    if any(isinstance(each, ptx.Vector) for each in operands):
        return None
    result, *rest = (each.base or each if isinstance(each, ptx.Address) else each for each in operands)
    plain = modifiers <= _ADDRESS_TYPES
    if opcode == "cvta" or (opcode in ("mov", "selp") and plain):
        return _Step(result, tuple(rest[:2]), False)
    if opcode == "cvt" and modifiers == {"u32", "u64"}:
        return _Step(result, (rest[0],), False, resizes=True)
    if opcode == "add" and plain:
        return _Step(result, tuple(rest), True)
    if opcode == "sub" and plain:
        return _Step(result, (rest[0],), False, (rest[1],))
    if opcode == "mad" and modifiers - _ADDRESS_TYPES in ({"lo"}, {"wide"}):
        return _Step(result, (rest[2],), False, tuple(rest[:2]))
    return None


class Flow:
    """Where each address in one function may come from, and which addresses escape.

    If `function` is a kernel, `pointers` and `structs` are the positions of its parameters of those kinds.
    """

    def __init__(
        self, module: ptx.Module, function: ptx.Function, pointers: Collection[int] = (), structs: Collection[int] = ()
    ) -> None:
        self._module, self._function = module, function
        self._positions = {ptx.Symbol(function.parameters[each].name, 1): each for each in (*pointers, *structs)}
        self.accesses: list[tuple[ptx.Instruction, Access]] = []
        self.escaped: set[Origin] = set()
        self.computed_with: set[Origin] = set()  # those that escaped into arithmetic, which may cancel or test them
        self.opaque: set[int] = set()  # the parameters that are read in some way that is not followed
        self._loaded: list[tuple[ptx.Operand, Word]] = []
        self._steps: list[_Step] = []
        self._stored: list[ptx.Operand] = []
        self._consumed: list[ptx.Operand] = []
        self._unfollowed: set[ptx.Operand] = set()  # the results of all other instructions
        for instruction in instructions_of(function):
            self._read(instruction)
        self._spread()
        # The distance between two pointers leads to neither, though a compiler may add it to one to reach the other.
        distances = {
            step
            for step in self._steps
            for operand in step.consumed
            if any(isinstance(each, ptx.Symbol) or each.position in pointers for each in self.origins(operand))
        }
        self._consume(operand for step in self._steps for operand in step.consumed)
        self._consume([*self._consumed, *(operand for step in distances for operand in step.sources)])
        self.escaped.update(*map(self.origins, self._stored))
        if distances:
            self._steps = [step for step in self._steps if step not in distances]
            self._unfollowed.update(step.result for step in distances)
            self._spread()
        self._mixed: set[ptx.Operand] | None = None

    def variable(self, symbol: ptx.Operand | None) -> ptx.Variable | None:
        """The memory that a symbol names, unless that is a parameter."""
        if not isinstance(symbol, ptx.Symbol):
            return None
        found = self._function.body.variables.get(symbol) if symbol.scope else self._module.variables.get(symbol.name)
        return found if found and found.space != "param" else None

    def origins(self, operand: ptx.Operand | None) -> Collection[Origin]:
        """The addresses that an operand may be an offset from."""
        if isinstance(operand, ptx.Symbol):
            return (operand,) if self.variable(operand) else ()
        return self._origins.get(operand, ()) if operand else ()

    def only_origins(self, operand: ptx.Operand | None) -> Collection[Origin]:
        """Return an operand's origins if it must be an offset from one of them, and otherwise nothing."""
        if self._mixed is None:
            self._mixed = self._find_mixed()
        found = self.origins(operand)
        return () if operand in self._mixed or not self.computed_with.isdisjoint(found) else found

    def _read(self, instruction: ptx.Instruction) -> None:
        """Sort one instruction into a load of a parameter, an access, a step, or one that is not understood."""
        found, operands = accesses(instruction), instruction.operands
        if found and found[0].reads and not found[0].writes and found[0].address.base in self._positions:
            self._load_parameter(operands[0], found[0])
            return
        leaves = ptx.leaves(operands)
        for leaf in leaves:
            if isinstance(leaf, ptx.Symbol) and leaf in self._positions:
                self.opaque.add(self._positions[leaf])
        if found:
            self.accesses += [(instruction, access) for access in found]
            has_result = not isinstance(operands[0], ptx.Address)
            self._unfollowed.update(ptx.leaves(operands[:has_result]))
            self._stored += ptx.leaves(each for each in operands[has_result:] if not isinstance(each, ptx.Address))
        elif step := _step(instruction):
            self._steps.append(step)
        elif instruction.opcode not in _HARMLESS:  # not even which operands are its results is known
            self._unfollowed.update(ptx.leaves(operands[:1]))
            self._consumed += leaves

    def _load_parameter(self, destination: ptx.Operand, access: Access) -> None:
        assert isinstance(access.address.base, ptx.Symbol)
        position, start = self._positions[access.address.base], access.address.offset
        results = destination.items if isinstance(destination, ptx.Vector) else (destination,)
        if access.size == 8 * len(results) and not start % 8 and all(map(_is_scalar, results)):
            self._loaded += [(result, Word(position, start + 8 * index)) for index, result in enumerate(results)]
        else:
            self._unfollowed.update(results)
            self.escaped.update(Word(position, at) for at in range(start - start % 8, start + (access.size or 64), 8))

    def _users(self) -> dict[ptx.Operand, list[_Step]]:
        users = defaultdict(list)
        for step in self._steps:
            for source in step.sources:
                users[source].append(step)
        return users

    def _spread(self) -> None:
        """Carry each origin along the steps to every register that may hold it."""
        self._origins: dict[ptx.Operand, set[Origin]] = {}
        users = self._users()
        pending: list[tuple[ptx.Operand, Origin]] = [*self._loaded]
        pending += [(each, each) for each in users if isinstance(each, ptx.Symbol) and self.variable(each)]
        while pending:
            operand, origin = pending.pop()
            if origin not in (known := self._origins.setdefault(operand, set())):
                known.add(origin)
                steps = users.get(operand, ())
                if any(step.resizes for step in steps) and not self._is_shared(origin):
                    self.computed_with.add(origin)
                    steps = [step for step in steps if not step.resizes]
                pending += [(step.result, origin) for step in steps]

    def _is_shared(self, origin: Origin) -> bool:
        variable = self.variable(origin) if isinstance(origin, ptx.Symbol) else None
        return variable is not None and variable.space == "shared"

    def _consume(self, operands: Iterable[ptx.Operand]) -> None:
        """Record that these operands go into arithmetic that is not followed, so their origins escape."""
        self.computed_with.update(*map(self.origins, operands))
        self.escaped |= self.computed_with

    def _find_mixed(self) -> set[ptx.Operand]:
        """The operands that may hold something other than an offset from their origins."""
        users = self._users()
        mixed = {each for each in users if not self.origins(each)}
        mixed.update(each for each in self._unfollowed if isinstance(each, ptx.Register))
        pending = list(mixed)
        while pending:
            for step in users.get(pending.pop(), ()):
                if step.result not in mixed and (not step.sums or mixed.issuperset(step.sources)):
                    mixed.add(step.result)
                    pending.append(step.result)
        return mixed


def reachable(module: ptx.Module, kernel: ptx.Function) -> Iterator[ptx.Function]:
    """Give the kernel and every function that it names, however deeply. A table of pointers is not followed."""
    found = {kernel.name}
    pending = [kernel]
    while pending:
        yield (function := pending.pop())
        for leaf in ptx.leaves(operand for each in instructions_of(function) for operand in each.operands):
            if isinstance(leaf, ptx.Symbol) and leaf.name not in found and (callee := module.functions.get(leaf.name)):
                found.add(leaf.name)
                if callee.body_span and not callee.is_kernel:
                    pending.append(callee)
