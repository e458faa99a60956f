"""The quick path: a launch on the home stream whose arrays are all resident and ready.

Anything else goes to `small`, then to `direct`, and failing those to the general path.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from cudrv import _trace
from cudrv import state as states
from cudrv._launch.direct import Direct
from cudrv._launch.small import Small
from cudrv._launch.unrolled import Text, inner_code, letter_of
from cudrv._marshal import Marshaller
from cudrv.state import State

Maker = Callable[[object, object], Callable[..., None]]

_TEMPLATE = """
def make(config, general):
    def launch({parameters}):
        if (states._ever_entered and local_state() or states._global) is state and not busy():
            try:
                acquire()
                if {conditions}:
                    try:
                        pack(buffer, 0, {values})
                        {touches}
                    except REFUSALS:
                        pass
                    else:
                        {stamps}home.tick = home.tick + 1
                        if driver.last_kernel is not name:
                            driver.note_kernel(name)
                        status = submit(config, function, pointers, None)
                        if not status:
                            memory.launches += 1
                            if lent or trace.on:
                                general.afterwards(({arguments}), ({places}))
                            return release()
                        driver.check_unbound_launch(status)
                elif small.attempt(config, {arguments}) or direct.attempt(({arguments}), general.config, None):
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
    text = Text(len(pattern), stateful)
    for i, letter in enumerate(pattern):
        text.add(i, letter, f"a{i}")
    places = "".join(f"b{i}.key, v{i}._offset, a{i}.nbytes, " for i, letter in enumerate(pattern) if letter in "rw")
    source = text.fill(_TEMPLATE, parameters=text.arguments and f"{text.arguments}/", places=places)
    return inner_code(compile(source, f"{_trace.PACKAGE}<launch {pattern}>", "exec"))


def maker(
    state: State, marshaller: Marshaller, stateful: bool, names: dict[str, Any], small: Small, direct: Direct
) -> Maker:
    """What makes one kernel's launchers, given a launch configuration and the general path."""
    memory, slots = state._memory, marshaller.slots
    names = names | {
        "acquire": memory.acquire,
        "busy": memory.busy,
        "direct": direct,
        "local_state": states._local.get,
        "release": memory.release_lock,
        "small": small,
        "state": state,
        "states": states,
        "submit": memory.driver.launch_unbound,
    }
    make = _compiled("".join(map(letter_of, slots)), stateful)
    launch = inner_code(make)
    # Each kernel gets its own copy of the code, which Python then specialises for these globals. With these
    # names, Python's own message for a wrong number of arguments speaks of the kernel and its parameters.
    own = launch.replace(
        co_qualname=names["name"],
        co_varnames=(
            *(f"parameter {i} ({slot.parameter})" for i, slot in enumerate(slots)),
            *launch.co_varnames[len(slots) :],
        ),
    )
    return FunctionType(
        make.replace(co_consts=tuple(own if each is launch else each for each in make.co_consts)), names
    )
