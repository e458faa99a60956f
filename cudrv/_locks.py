"""Taking a lock so that Ctrl-C cannot leave it held.

In Python 3.14, `with lock:` skips the release if a signal arrives just as the lock is taken. The locks that
every call takes are therefore taken here, or in the same way.
"""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def under(lock: Any, action: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """`action(*args)`, holding an RLock."""
    if lock._is_owned():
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
    while lock._is_owned():
        lock.release()
