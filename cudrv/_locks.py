"""Locks that neither Ctrl-C nor a finalizer can leave held for good.

In Python 3.14, `with lock:` skips the release if a signal arrives just as the lock is taken, so the locks that
every call takes are taken by hand. A finalizer can run in any thread, under any lock, so it must find out whether
waiting is safe before it waits.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The threads that do part of another thread's work, such as a copy or a build, while that one waits for them.
helpers: set[int] = set()
_locks: "set[weakref.ref[Any]]" = set()


def new_lock() -> Any:
    """An RLock that `may_wait` knows of, and that is free in a forked child."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _living_locks() -> list[Any]:
    return [lock for reference in list(_locks) if (lock := reference()) is not None]


def ownership_test(lock: Any) -> Callable[[], bool]:
    """A function that says whether the calling thread holds an RLock."""
    return lock._is_owned  # type: ignore[no-any-return]  # noqa: SLF001 (RLock has no public way to ask)


def may_wait() -> bool:
    """Is it safe for this thread to wait? It is not if it holds one of our locks, or is helping a thread that does."""
    return threading.get_ident() not in helpers and not any(ownership_test(lock)() for lock in _living_locks())


def under(lock: Any, action: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Return `action(*args)`, called with an RLock held. An interrupt cannot leave the lock held."""
    if ownership_test(lock)():
        return action(*args)
    try:
        lock.acquire()
        result = action(*args)
        lock.release()
    except BaseException:
        let_go(lock)
        raise
    return result


def let_go(lock: Any) -> None:
    """Release an RLock however many times this thread holds it, which after an interrupt is not known."""
    while ownership_test(lock)():
        lock.release()


def _after_fork() -> None:
    helpers.clear()
    for lock in _living_locks():
        lock._at_fork_reinit()  # noqa: SLF001 (as `threading` does, so that bound methods stay good)


os.register_at_fork(after_in_child=_after_fork)
