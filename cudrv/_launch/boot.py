"""How a kernel reaches the runtime, which is imported only when one needs it, while the driver starts."""

import atexit
import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from cudrv import _config, _dynamo
from cudrv._compile.program import Program, waiting

if TYPE_CHECKING:
    from cudrv._runtime import Runtime
    from cudrv.state import State

_get_state: "Callable[[], State] | None" = None


def _imported() -> bool:
    return "cudrv.state" in sys.modules


def define(holder: object, program: Program) -> None:
    """Have `program` built for `holder` as soon as a device is known."""
    settings = _config.settings()
    waiting[holder] = program
    if _imported() or settings.flags or settings.trace:
        from cudrv._lifecycle import notice_definitions

        notice_definitions()


def get_state() -> "State":
    _dynamo.keep_out()
    return (_get_state or _start)()


def get_runtime() -> "Runtime":
    get_state()
    runtime: Runtime = sys.modules["cudrv.state"].get_runtime()
    return runtime


def _start() -> "State":
    """Import the runtime while the driver starts, and return the current state."""
    global _get_state
    from cudrv._driver.early import head_start

    choice = _config.settings().device
    with contextlib.nullcontext() if _imported() or choice.simulated else head_start(choice.ordinal):
        from cudrv._launch import plan  # noqa: F401 (the first launch needs it)
        from cudrv._marshal import kinds
        from cudrv.state import get_state

        kinds.load()
        _get_state = get_state
        return get_state()


@atexit.register  # from here, so that it follows every hook that was registered after `import cudrv`
def _at_exit() -> None:
    try:
        if _imported():
            from cudrv._lifecycle import at_exit

            at_exit()
            sys.modules["cudrv"].stats  # noqa: B018 (it imports the rest, for finalizers that run once nothing can be)
    finally:
        if "cudrv._compile.process" in sys.modules:
            sys.modules["cudrv._compile.process"].at_exit()
