"""The thread that sends gathered launches once the program has gone quiet.

One serves the whole process, and it sleeps while no timeline is gathering. It needs the GIL, so Python code that never
releases that can delay it by the interpreter's switch interval. It never waits for a state's lock.
"""

import _thread
import os
import queue
import time
from collections.abc import Callable

from cudrv._signals import reraise_if_signalled

INTERVAL = 0.0004  # seconds; a list is sent once it has waited for between one and two of these

_checks: dict[Callable[[], object], None] = {}
_wake: "queue.SimpleQueue[None]" = queue.SimpleQueue()
_started = False


def watch(check: Callable[[], object]) -> bool:
    """Call `check` at every interval, until `unwatch`. False if there can be no thread, as in an exit hook."""
    global _started
    if not _started:
        try:
            _thread.start_new_thread(_serve, ())
        except RuntimeError as error:
            reraise_if_signalled(error)
            return False
        _started = True
    _checks[check] = None
    if _wake.empty():
        _wake.put(None)
    return True


def unwatch(check: Callable[[], object]) -> None:
    _checks.pop(check, None)


def _serve() -> None:
    while True:
        _wake.get()
        while _checks:
            time.sleep(INTERVAL)
            _check_all()


def _check_all() -> None:
    for check in list(_checks):
        check()


def _after_fork() -> None:
    global _started, _wake
    _started, _wake = False, queue.SimpleQueue()
    _checks.clear()


os.register_at_fork(after_in_child=_after_fork)
