"""What a driver function hands back to the dispatcher."""

from collections.abc import Callable
from typing import NamedTuple

from cudrv._sim.work import Operation


class Then(NamedTuple):
    """Block on `operation`, then finish the call under the lock. An interrupted call is never finished."""

    operation: Operation
    finish: Callable[[], None]


Outcome = int | Operation | Then | None
