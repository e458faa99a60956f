"""How a kernel reaches the runtime, which is imported only when one needs it, while the driver starts."""

import atexit
import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from cudrv import _config
from cudrv._compile.program import Program, waiting

if TYPE_CHECKING:
    from cudrv.state import State

_get_state: "Callable[[], State] | None" = None
import_the_rest: Callable[[], None] = lambda: None  # noqa: E731 (the package replaces it, to bind its late names)


def _imported() -> bool:
    return "cudrv.state" in sys.modules


def define(holder: object, program: Program) -> None:
    """Build `program` as soon as a device is known."""
    settings = _config.settings()
    waiting[holder] = program
    if _imported() or settings.flags or settings.trace:
        from cudrv.state import _notice_definitions

        _notice_definitions()


def get_state() -> "State":
    return (_get_state or _start)()


def _start() -> "State":
    global _get_state
    from cudrv._driver.early import head_start

    choice = _config.settings().device
    with contextlib.nullcontext() if _imported() or choice.simulated else head_start(choice.ordinal):
        from cudrv._launch import bound  # noqa: F401 (the first launch needs it)
        from cudrv.state import get_state

        _get_state = get_state
        return get_state()


@atexit.register  # from here, so that it follows every hook that was registered after `import cudrv`
def _at_exit() -> None:
    from cudrv import _process

    _process.hook_has_run = True
    try:
        if _imported():
            sys.modules["cudrv.state"]._at_exit()
            import_the_rest()  # for finalizers, which run once nothing can be imported
    finally:
        if "cudrv._compile.process" in sys.modules:
            sys.modules["cudrv._compile.process"]._at_exit()
