"""The timers that are running in this thread or task, so that a build or a module load can leave itself out of them."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

Pause = Callable[[], AbstractContextManager[None]]

_pauses: ContextVar[tuple[Pause, ...]] = ContextVar("cudrv_timers", default=())


@contextlib.contextmanager
def running(pause: Pause) -> Iterator[None]:
    """Within this block, `paused` enters `pause()`."""
    token = _pauses.set((*_pauses.get(), pause))
    try:
        yield
    finally:
        _pauses.reset(token)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """No timer counts the time in this block, unless the device is still busy with earlier work."""
    with contextlib.ExitStack() as stack:
        for pause in _pauses.get():
            stack.enter_context(pause())
        yield
