"""The step that times a program's calls, which must leave their results as they were."""

from unittest import mock

from hypothesis import strategies as st

import cudrv
from cudrv._api import timing
from stress.machine import reached, step

_BRIEFLY = {"_WARM_UP_CALLS": 1, "_MOST_CALLS": 1, "_FEWEST_ROUNDS": 2, "_MOST_ROUNDS": 2, "_LONGEST_DELAY": 0.002}


class Timing:
    """For `LawMachine`."""

    @step(x=st.integers(0, 7), y=st.integers(0, 7), stream=st.sampled_from(["first", "home"]), bench=st.booleans())
    def time_a_call(self, x, y, stream, bench):
        """A timer covers all the work in its block, and so all the rounds of a `bench` inside it."""
        x, y, least = self.part(self.resident(x)), self.part(self.resident(y)), 0.0
        world = self.world
        world.neighbour.synchronize()  # a timer knows nothing of another library's own work
        with cudrv.timer() as timer:
            if bench:
                with mock.patch.multiple(timing, **_BRIEFLY):
                    least = cudrv.bench(lambda: self._call("update", x, y, stream)).seconds
            self._call("update", x, y, stream)
        if simulator := world.meter.simulator:  # asking its streams would make it do their work
            # A stream may still hold a wait that was made for a call which then failed.
            assert not simulator.pending(events=False), "a timer ended before its work"
        assert 0 <= least <= timer.seconds, "a timer missed some of its block"
        reached["timed call"] += 1
