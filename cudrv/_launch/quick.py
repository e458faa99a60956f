"""The quick path: a launch on the home stream whose arrays are all resident and ready.

It decides nothing itself. An array qualifies if the general path has left its gate open, and has accepted its
form for this parameter before; a scalar, if `struct` can check it. Anything else goes to the general path.
The lease is the lock, held from reading the pointers until they are stamped and submitted.

A loop over the parameters would double the cost, so the function is written out for each pattern of them.
Only numbers that we count go into its text.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

from cudrv import _trace
from cudrv._array import DeviceArray, HeldArray
from cudrv._lru import CLOSED, READABLE, WRITEABLE
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.scalars import ScalarSlot
from cudrv._residency.model import READ, Hold
from cudrv.state import get_state

_TEMPLATE = """
def specialise(state, memory, lock, busy, home, lent, touch, stand_in, name, note, variables,
               pack, buffer, submit, function, parameters, checks):
    [{checks}] = checks

    def make(config, general):
        def launch(*args):
            if get_state() is state and len(args) == {count} and not busy():
                with lock:
                    [{arguments}] = args
                    {lookups}
                    if memory.quick and {conditions}:
                        try:
                            pack(buffer, 0, {values})
                            {touches}
                        except REFUSALS:
                            pass
                        else:
                            {stamps}home.tick = home.tick + 1
                            note(name)
                            status = submit(config, function, parameters, None)
                            if not status:
                                memory.launches += 1
                                if lent or trace.on:
                                    general.afterwards(args, ({places}))
                                return
                            general.refused(status)
            general(args)

        return launch

    return make
"""


class _Nowhere:
    """Stands in for an argument that is not resident."""

    gate = CLOSED


_NOWHERE = _Nowhere()
_NOWHERE._buffer = _NOWHERE  # type: ignore[attr-defined]


def stand_in_for(by_array: dict[int, Hold]) -> Callable[[Any], Any]:
    def stand_in(arg: Any) -> Any:
        """Something with the `_buffer`, `_offset` and `_form` of an argument that is not a plain DeviceArray."""
        hold = by_array.get(id(arg))
        if hold is not None and hold.array() is arg and hold.header.raw == hold.snapshot:
            return hold
        return _NOWHERE if type(arg) is not HeldArray or arg._refreshed() is None else arg

    return stand_in


def pattern_of(slots: list[PointerSlot | ScalarSlot]) -> str:
    """A letter a parameter: read, written, a plain number, or a value to convert."""
    return "".join(
        ("r" if slot.access == READ else "w") if isinstance(slot, PointerSlot) else "n" if slot.plain else "v"
        for slot in slots
    )


def checks_of(slots: list[PointerSlot | ScalarSlot]) -> list[object]:
    return [slot.forms if isinstance(slot, PointerSlot) else slot.plain or slot.convert for slot in slots]


@functools.cache
def specialiser(pattern: str, stateful: bool) -> Callable[..., Callable[..., Callable[..., None]]]:
    lookups, conditions, values, touches, stamps, places = [], [], [], [], [], []
    for i, letter in enumerate(pattern):
        if letter in "rw":
            lookups.append(f"a{i} = a{i} if type(a{i}) is DeviceArray else stand_in(a{i}); b{i} = a{i}._buffer")
            conditions.append(f"b{i}.gate >= {READABLE if letter == 'r' else WRITEABLE} and a{i}._form in check{i}")
            values.append(f"b{i}.ptr + a{i}._offset")
            places.append(f"b{i}.key, a{i}._offset, args[{i}].nbytes,")
            touches.append(f"touch(b{i})")  # KeyError if it is another state's
            stamps.append(f"b{i}.{'read_at' if letter == 'r' else 'written_at'} =")
        elif letter == "n":
            conditions.append(f"type(a{i}) in check{i}")
            values.append(f"a{i}")
        else:
            values.append(f"check{i}(a{i})")
    if stateful:
        conditions.append("variables.away is None")
        stamps.append("variables.written_at =")
    source = _TEMPLATE.format(
        count=len(pattern),
        checks=", ".join(f"check{i}" for i in range(len(pattern))),
        arguments=", ".join(f"a{i}" for i in range(len(pattern))),
        lookups="; ".join(lookups),
        conditions=" and ".join(conditions) or "True",
        values=", ".join(values),
        places=" ".join(places),
        touches="; ".join(touches),
        stamps="".join(f"{stamp} " for stamp in stamps),
    )
    names: dict[str, Any] = {
        "DeviceArray": DeviceArray,
        "REFUSALS": (struct.error, KeyError, OverflowError, TypeError, ValueError),
        "get_state": get_state,
        "trace": _trace,
    }
    exec(compile(source, f"{_trace.PACKAGE}<launch {pattern}>", "exec"), names)
    specialise: Callable[..., Callable[..., Callable[..., None]]] = names["specialise"]
    return specialise
