"""The runtime's thresholds, lowered so that small arrays take the routes of large ones."""

import contextlib
import gc
import itertools
from unittest import mock

from cudrv._marshal import arguments
from cudrv._residency import copies, lru
from cudrv._transfer import background, ring, routes

_RING = [(routes, "SMALL_BYTES", 2048), (ring, "_LEAST_CHUNK", 1024), (ring, "SLOT_BYTES", 4096)]
_RING += [(ring, "_MAX_LANES", 3), (background, "_MAX_LANES", 3), (background, "CHUNK_BYTES", 1024)]
_LOCKED = [(copies, "_LEAST_LOCKED", 1), (copies, "_MOVES_BEFORE_LOCKING", 0)]
ROUTES = {"small": [], "locked": _LOCKED, "ring": _RING, "ring and locked": _RING + _LOCKED}

_examples = itertools.count(1)


@contextlib.contextmanager
def tuned(route, eager_collector=False):
    """The runtime collects garbage by the clock. So that programs replay, it does so always, or only when it must."""
    share = (lru, "_COLLECTION_SHARE", 1e12 if eager_collector else 1e-12)
    with contextlib.ExitStack() as stack:
        for module, name, value in [*ROUTES[route], share, (arguments, "_MOST_BYTES_KEPT", 32)]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


@contextlib.contextmanager
def quiet_collector():
    """Collections happen only on request, and are quick because they pass over all that existed before."""
    if next(_examples) % 200 == 0:
        gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        gc.enable()


def strand(*objects):
    """Leave objects to the cycle collector."""
    cycle = [objects]
    cycle.append(cycle)
