"""Programs that once broke the law, and that the quick profile is too short to find by chance."""

import contextlib

import numpy as np
import pytest

from stress.law.machine import SLOTS, LawMachine
from stress.law.model import CHUNK, View


@contextlib.contextmanager
def program(*arrays, limit=None, route="small"):
    """Every step is checked against the model, and so is the end."""
    machine = LawMachine()
    try:
        arrays = [*arrays, *[("plain", 64)] * (SLOTS - len(arrays))]
        machine.start(arrays=arrays, held=[None] * SLOTS, limit=limit, route=route, mode="silent", quirks=set())
        yield machine
    finally:
        machine.teardown()


def test_part_of_a_range_can_be_used_on_a_device_too_full_for_all_of_it():
    with program(("plain", 9 * CHUNK)) as machine:
        machine.use(view=View(0), keep_handle=False)
        machine.set_limit(limit=4)
        machine.set_limit(limit=None)
        machine.crowd(room=6)
        machine.use(view=View(0, "back"), keep_handle=False)
        assert len(machine.slots[0].uses) == 2


def test_a_pinned_range_that_eviction_has_passed_over_takes_the_quick_path():
    with program(("plain", CHUNK), ("device", 2 * CHUNK)) as machine:
        for _ in range(2):
            machine.call(effect="update", x=View(0), y=View(0), stream="first", indirect=False)
        machine.lend(view=View(0), how="ptr", turns=["we write"])
        machine.call(effect="update", x=View(1), y=View(1), stream="home", indirect=False)
        machine.set_limit(limit=2)
        machine.call(effect="update", x=View(0), y=View(0), stream="first", indirect=False)
        assert machine.world.meter.held() == CHUNK


@pytest.mark.sim
def test_burying_a_freed_array_leaves_new_storage_at_its_address_locked():
    with program(("device", CHUNK), ("device", CHUNK), route="locked") as machine:
        storage, world = np.empty(CHUNK, np.uint8), machine.world
        world.state._runtime.memory.copies.transfer.host_storage = lambda nbytes: storage  # as malloc might
        machine.set_limit(limit=1)
        freed = world.reals[machine.slots[0]].whole
        machine.free(view=View(0))  # its replacement spills the other array
        del freed
        machine.tidy(how="stats")
        machine.read(view=View(1), indirect=False)
        assert not world.meter.misuse()


def test_a_view_that_was_born_under_a_run_is_not_written_after_a_finalizer_ends_it():
    with program() as machine:
        machine.enter_run(first=View(0, "front"), others=[])
        machine.replace(in_cycle=False, kind="plain", nbytes=64, slot=0)
        machine.run_that_a_finalizer_ends(effect="both", slot=0, x=0)
        assert not machine.slots[0].holds()
