"""The quick profile: each machine from a fixed seed. `python -m stress` is the long one."""

import gc
import itertools
import weakref

import pytest
from hypothesis.errors import Flaky

from stress.cache_machine import CacheMachine
from stress.law.machine import LawMachine
from stress.machine import reached, search
from stress.table_machine import TableMachine


@pytest.mark.parametrize(("machine", "steps"), [(TableMachine, 3000), (LawMachine, 14_000), (CacheMachine, 600)])
def test_random_programs(machine, steps):
    """A seed's programs change with the sources, so it goes on for longer if it has yet to reach something."""

    def missed():
        return [key for key in machine.must_reach if not reached[key]]

    reached.clear()
    search(machine, seed=1, programs=600, enough=lambda: reached["steps"] >= steps and not missed())
    assert missed() == []


def test_a_search_leaves_no_machine_alive():
    """Each would keep Hypothesis's records of its search, which come to gigabytes in a long run."""
    made = []

    class Watched(TableMachine):
        def __init__(self):
            super().__init__()
            made.append(weakref.ref(self))

    search(Watched, seed=1, programs=3)
    gc.collect()
    assert made and not any(each() for each in made)


class Addresses:
    """A RemoteMemory as a user might write one. With a short `stride` its blocks overlap."""

    chunk_size = 1024

    def __init__(self, stride, leaky):
        self._addresses = itertools.count(stride, stride)
        self._leaky = leaky
        self._sizes = {}

    def malloc(self, nbytes):
        self._sizes[ptr := next(self._addresses)] = nbytes
        return ptr

    def free(self, ptr):
        if not self._leaky:
            del self._sizes[ptr]

    def total_memory(self):
        return 1 << 30

    def available_memory(self):
        return self.total_memory() - sum(self._sizes.values())


def machine_over(stride, leaky=False):
    class OwnMachine(TableMachine):
        frees_show = True

        def make_remote(self):
            return Addresses(stride, leaky)

    return OwnMachine


def test_a_sound_remote_memory_passes():
    reached.clear()
    search(machine_over(stride=1 << 20), seed=1, programs=20)
    assert reached["malloc/new"]


def test_a_remote_memory_that_leaks_fails():
    with pytest.raises(AssertionError, match="although every block was freed"):
        search(machine_over(stride=1 << 20, leaky=True), seed=1, programs=20, shrink=False)


def test_a_failure_that_does_not_recur_is_still_reported():
    checks = itertools.count()

    class Racy(TableMachine):
        def check(self):
            assert next(checks) != 40, "once only"

    with pytest.raises(Flaky) as failure:
        search(Racy, seed=1, programs=20, shrink=False)
    assert "AssertionError: once only" in "\n".join(failure.value.__notes__)


def test_a_failure_gives_its_shrunk_program_seed_and_trace():
    with pytest.raises(AssertionError, match="null or in use") as failure:
        search(machine_over(stride=1024), seed=5, programs=50)
    notes = "\n".join(failure.value.__notes__)
    assert 2 <= notes.count("state.") - 2 <= 4  # besides start and teardown
    assert "Seed: 5" in notes and "malloc/new size=" in notes
