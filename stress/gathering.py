"""The runtime gathers launches by the clock. These take the clock out of it, so that programs replay."""

import contextlib
import math
from unittest import mock

from cudrv._launch import round_trips
from cudrv._streams import batches, timeline

NEVER = [(timeline, "_STREAK", math.inf)]
AT_ANY_PACE = [(timeline, "_LONGEST_GAP", math.inf)]
# From the second launch on, in short lists, with few graphs remembered.
AT_ONCE = [*AT_ANY_PACE, (timeline, "_STREAK", 1), (timeline, "LENGTHS", (2, 4)), (batches, "LENGTHS", (2, 4))]
AT_ONCE += [(batches, "_SHORTEST_GRAPH", 2), (batches, "_MOST_GRAPHS", 4), (batches, "_SIGHTINGS", 2)]
AT_ONCE += [(round_trips, "_CALLS_BEFORE_LOADING", 1)]


class ManualAlarm:
    """It stands in for `cudrv._streams.alarm`, and has no thread."""

    def __init__(self):
        self.checks = {}

    def watch(self, check):
        self.checks[check] = None
        return True

    def unwatch(self, check):
        self.checks.pop(check, None)

    def ring(self, times=2):
        """Twice is as long as a list can wait."""
        for _ in range(times):
            for check in list(self.checks):
                check()


@contextlib.contextmanager
def gathering(settings):
    """Gives the alarm."""
    with contextlib.ExitStack() as stack:
        for module, name, value in settings:
            stack.enter_context(mock.patch.object(module, name, value))
        yield stack.enter_context(mock.patch.object(timeline, "alarm", ManualAlarm()))
