"""What the two generated shortcuts share. A loop over the parameters would double their cost.

They decide nothing themselves. A resident array qualifies if the general path has left its gate open, and has
accepted its form for this parameter before; a scalar, if `struct` can check it. The lease is the lock, held from
reading the pointers until they are stamped and submitted. Only numbers that we count go into the text.
"""

import struct
from types import CodeType
from typing import Any

from cudrv import _trace
from cudrv._array import DeviceArray
from cudrv._kernels import Loaded
from cudrv._launch.standins import Finder
from cudrv._lru import WRITEABLE
from cudrv._marshal import Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.scalars import ScalarSlot
from cudrv._residency.model import READ
from cudrv._residency.residency import Residency

REFUSALS = (struct.error, KeyError, OverflowError, TypeError, ValueError)  # the general path explains these


def letter_of(slot: PointerSlot | ScalarSlot) -> str:
    """A resident array that is read, or written; a plain number; or a value to convert."""
    if isinstance(slot, PointerSlot):
        return "r" if slot.access == READ else "w"
    return "n" if slot.plain else "v"


class Text:
    """The parts of one function. Argument `i` is `a{i}`; a resident one has the view `v{i}` of buffer `b{i}`."""

    def __init__(self, count: int, stateful: bool) -> None:
        self.arguments = "".join(f"a{i}, " for i in range(count))
        # The queue may wait, unless a dead graph or export in it could be holding a host array.
        self.conditions = ["memory.quick", "not (dead and pinned and held)", *["variables.away is None"] * stateful]
        self.stamps = ["variables.written_at = "] * stateful
        self.values: list[str] = []
        self.touches: list[str] = []

    def add(self, i: int, letter: str, arg: str) -> None:
        if letter in "rw":
            buffer = f"(b{i} := (v{i} := {arg} if type({arg}) is DeviceArray else stand_in({arg}))._buffer)"
            self.conditions.append(f"{buffer}.gate{f' == {WRITEABLE}' * (letter == 'w')} and v{i}._form in check{i}")
            self.values.append(f"b{i}.ptr + v{i}._offset if v{i}._offset else b{i}.ptr")
            self.touches.append(f"touch(b{i})")  # KeyError if it is another state's
            self.stamps.append(f"b{i}.{'read_at' if letter == 'r' else 'written_at'} = ")
        elif letter == "n":
            self.conditions.append(f"(type({arg}) is usual{i} or type({arg}) in check{i})")
            self.values.append(arg)
        else:
            self.values.append(f"check{i}({arg})")

    def fill(self, template: str, **more: str) -> str:
        return template.format(
            arguments=self.arguments,
            conditions=" and ".join(self.conditions),
            values=", ".join(self.values),
            touches="; ".join(self.touches),
            stamps="".join(self.stamps),
            **more,
        )


def inner_code(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def names_for(
    memory: Residency, name: str, function: object, marshaller: Marshaller, loaded: Loaded, stand_in: Finder
) -> dict[str, Any]:
    """The globals that one kernel's functions have in common."""
    names = {
        "DeviceArray": DeviceArray,
        "REFUSALS": REFUSALS,
        "buffer": marshaller.buffer,
        "dead": memory.dead,
        "driver": memory.driver,
        "function": function,
        "held": memory.holds.ranges.buffers,
        "home": memory.streams.home,
        "lent": memory.streams.lent,
        "memory": memory,
        "name": name,
        "pack": marshaller.pack_into,
        "pinned": memory.lru.pinned,
        "pointers": marshaller.parameters,
        "stand_in": stand_in,
        "touch": memory.lru.order.move_to_end,
        "trace": _trace,
        "variables": loaded,
    }
    for i, slot in enumerate(marshaller.slots):
        if isinstance(slot, PointerSlot):
            names[f"check{i}"] = slot.forms
        else:
            names[f"check{i}"] = slot.plain or slot.convert
            names[f"usual{i}"] = next((kind for kind in (float, int) if kind in slot.plain), None)
    return names
