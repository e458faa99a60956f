"""What kind of process this is. `multiprocessing` is never imported for this."""

import sys
from collections.abc import Callable


def in_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def at_forked_exit(hook: Callable[[], None]) -> None:
    """Call `hook` when this process ends, if it is a forked worker: those leave by `os._exit`, past `atexit`."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return

    def register(hook: Callable[[], None]) -> None:
        if sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":
            util.Finalize(None, hook, exitpriority=0)

    if in_worker():
        register(hook)
    else:  # it may yet turn out to be one, which is still importing its main module
        util.register_after_fork(hook, register)
