"""The fragments of Python with which a launcher repeats one way of calling a kernel.

A guard is never a rule. It asks only whether an argument is like one that `bind` has accepted, and if it is not, the
call takes the general path. Only names that are made here, and numbers, may go into the text.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Resident(NamedTuple):
    """The names of the locals that hold a buffer and the argument's place in it."""

    buffer: str
    place: str
    nbytes: str  # an expression
    writes: bool


class Plain(NamedTuple):
    """The names of the locals that hold a host array's address, its size, and its offset in the scratch block."""

    address: str
    nbytes: str
    offset: str
    access: int
    name: str  # of the constant that names it in a message


class Case:
    """One branch of a launcher, as the kinds of its arguments put it together.

    `constants` become the launcher's globals, and `names` has their names by id. A kernel's cases share both.
    """

    def __init__(self, constants: dict[str, object], names: dict[int, str]) -> None:
        self._constants, self._names = constants, names
        self._locals = 0
        self.type_tests: list[str] = []  # they come first, so that another case's call passes over this one quickly
        self.guards: list[str] = []
        self.values: list[str] = []  # one for each value of the binding
        self.resident: list[Resident] = []
        self.plain: list[Plain] = []
        self.streams: dict[str, None] = {}  # of the libraries whose arrays are borrowed
        self.statements: list[str] = []  # they run just before the launch

    def constant(self, value: object) -> str:
        """Return the launcher's name for `value`. It is kept for good, so it must be one of few, such as a type."""
        if id(value) not in self._names:
            self._constants[name := f"c{len(self._names)}"] = value
            self._names[id(value)] = name
        return self._names[id(value)]

    def local(self) -> str:
        self._locals += 1
        return f"v{self._locals}"

    def has_type(self, arg: str, kind: type) -> None:
        self.type_tests.append(f"type({arg}) is {self.constant(kind)}")

    def items(self, arg: str, value: Sequence[object]) -> list[str]:
        """Locals for the items of a list or tuple that is as long as `value`."""
        self.has_type(arg, type(value))
        self.type_tests.append(f"len({arg}) == {len(value)}")
        names = [self.local() for _ in value]
        self.type_tests += [f"({name} := {arg}[{index}]) is not {arg}" for index, name in enumerate(names)]
        return names

    def resident_pointer(self, place: str, nbytes: str, writes: bool) -> str:
        """Add a resident argument, and return an expression for its device address.

        `place` is a local with a `buffer` and an `offset`.
        """
        self.resident.append(Resident(buffer := self.local(), place, nbytes, writes))
        ready = f"({buffer} := {place}.buffer).{'writable_on' if writes else 'readable_on'} is timeline"
        self.guards.append(f"({ready} or make_ready({buffer}, timeline, {writes}))")
        return f"({buffer}.ptr + {place}.offset if {place}.offset else {buffer}.ptr)"

    def plain_pointer(self, address: str, nbytes: str, access: int, name: object) -> str:
        """Add contiguous host bytes that travel with the call, and return an expression for their device address."""
        self.plain.append(plain := Plain(self.local(), self.local(), self.local(), access, self.constant(name)))
        self.guards.append(f"({plain.nbytes} := {nbytes}) and ({plain.address} := {address})")
        return f"scratch + {plain.offset}"
