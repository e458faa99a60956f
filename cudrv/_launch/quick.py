"""The quick path: a launch on the home stream whose arrays are all resident and ready.

It decides nothing itself. An array qualifies if the general path has left its gate open, and has accepted its
form for this parameter before; a scalar, if `struct` can check it. Anything else goes to `direct`, and failing
that to the general path. The lease is the lock, held from reading the pointers until they are stamped and submitted.

A loop over the parameters would double the cost, so the function is written out for each pattern of them.
Only numbers that we count go into its text.
"""

import functools
import struct
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from cudrv import _trace
from cudrv import state as states
from cudrv._array import DeviceArray
from cudrv._kernels import Function, Loaded
from cudrv._launch.direct import Direct
from cudrv._lru import WRITEABLE
from cudrv._marshal import Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._residency.model import READ
from cudrv.state import State

Maker = Callable[[object, object], Callable[..., None]]

_TEMPLATE = """
def make(config, general):
    def launch({parameters}):
        if (local_state() or states._global) is state and not busy():
            try:
                acquire()
                {lookups}
                if memory.quick and {conditions}:
                    try:
                        pack(buffer, 0, {values})
                        {touches}
                    except REFUSALS:
                        pass
                    else:
                        {stamps}home.tick = home.tick + 1
                        if recent[-1] is not name:
                            recent.append(name)
                        status = submit(config, function, pointers, None)
                        if not status:
                            memory.launches += 1
                            if lent or trace.on:
                                general.afterwards(({arguments}), ({places}))
                            return release()
                        memory.driver.check_unbound_launch(status)
                elif direct(({arguments}), config, home):
                    return release()
                release()
            except BaseException as error:
                memory.abort(error)
                raise
        general(({arguments}))

    return launch
"""


@functools.lru_cache(256)
def _compiled(pattern: str, stateful: bool) -> CodeType:
    """`pattern` has a letter a parameter: read, written, a plain number, or a value to convert."""
    lookups, conditions, values, touches, stamps, places = [], [], [], [], [], []
    for i, letter in enumerate(pattern):
        if letter in "rw":
            lookups.append(f"v{i} = a{i} if type(a{i}) is DeviceArray else stand_in(a{i}); b{i} = v{i}._buffer")
            conditions.append(f"b{i}.gate{f' == {WRITEABLE}' * (letter == 'w')} and v{i}._form in check{i}")
            values.append(f"b{i}.ptr + v{i}._offset if v{i}._offset else b{i}.ptr")
            touches.append(f"touch(b{i})")  # KeyError if it is another state's
            stamps.append(f"b{i}.{'read_at' if letter == 'r' else 'written_at'} = ")
            places.append(f"b{i}.key, v{i}._offset, a{i}.nbytes, ")
        elif letter == "n":
            conditions.append(f"type(a{i}) in check{i}")
            values.append(f"a{i}")
        else:
            values.append(f"check{i}(a{i})")
    if stateful:
        conditions.append("variables.away is None")
        stamps.append("variables.written_at = ")
    arguments = "".join(f"a{i}, " for i in range(len(pattern)))
    source = _TEMPLATE.format(
        parameters=arguments and f"{arguments}/",
        arguments=arguments,
        lookups="; ".join(lookups),
        conditions=" and ".join(conditions) or "True",
        values=", ".join(values),
        touches="; ".join(touches),
        stamps="".join(stamps),
        places="".join(places),
    )
    return compile(source, f"{_trace.PACKAGE}<launch {pattern}>", "exec")


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def maker(state: State, name: str, loaded: Loaded, function: Function, marshaller: Marshaller, direct: Direct) -> Maker:
    """What makes one kernel's launchers, given a launch configuration and the general path."""
    memory, slots = state._memory, marshaller.slots
    names: dict[str, Any] = {
        "DeviceArray": DeviceArray,
        "REFUSALS": (struct.error, KeyError, OverflowError, TypeError, ValueError),
        "acquire": memory.acquire,
        "buffer": marshaller.buffer,
        "busy": memory.busy,
        "direct": direct.attempt,
        "function": function.reference,
        "home": memory.streams.home,
        "lent": memory.streams.lent,
        "local_state": states._local.get,
        "memory": memory,
        "name": name,
        "pack": marshaller.pack_into,
        "pointers": marshaller.parameters,
        "recent": memory.driver.recent_kernels,
        "release": memory.release_lock,
        "stand_in": direct.stand_in,
        "state": state,
        "states": states,
        "submit": memory.driver.launch_unbound,
        "touch": memory.lru.order.move_to_end,
        "trace": _trace,
        "variables": loaded,
    }
    pattern = ""
    for i, slot in enumerate(slots):
        if isinstance(slot, PointerSlot):
            pattern += "r" if slot.access == READ else "w"
            names[f"check{i}"] = slot.forms
        else:
            pattern += "n" if slot.plain else "v"
            names[f"check{i}"] = slot.plain or slot.convert
    make = _inner(_compiled(pattern, loaded.binary.stateful))
    launch = _inner(make)
    # Each kernel gets its own copy of the code, which Python then specialises for these globals. With these
    # names, Python's own message for a wrong number of arguments speaks of the kernel and its parameters.
    own = launch.replace(
        co_qualname=name,
        co_varnames=(
            *(f"parameter {i} ({slot.parameter})" for i, slot in enumerate(slots)),
            *launch.co_varnames[len(slots) :],
        ),
    )
    return FunctionType(
        make.replace(co_consts=tuple(own if each is launch else each for each in make.co_consts)), names
    )
