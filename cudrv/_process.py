"""What kind of process this is. `multiprocessing` is never imported for this."""

import os
import sys
from collections.abc import Callable

# NVIDIA's profilers and sanitizer set variables that begin like these in the programs that they start.
_TOOLS = ("CUDA_INJECTION", "NV_COMPUTE_PROFILER", "NV_NSIGHT", "NV_SANITIZER", "NSYS_PROFILING", "CUDBG_")


def is_watched() -> bool:
    """Is somebody looking at each launch, who would be misled by a graph of them?"""
    blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0").strip() not in ("", "0")
    return blocking or any(name.startswith(_TOOLS) for name in os.environ)


def in_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def becoming_worker() -> bool:
    """Is this a spawned worker that is still importing the main module, where programs define their kernels?"""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and getattr(multiprocessing.current_process(), "_inheriting", False)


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
