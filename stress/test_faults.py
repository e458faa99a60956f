"""The quick profile samples the points. `python -m stress.faults` tries them all."""

from unittest import mock

import pytest

from cudrv._launch.plan import Target
from stress.faults.scene import OPERATIONS, Scene
from stress.faults.trial import sweep
from stress.faults.tripwire import Tripwire

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    ("fault", "route", "stride"),
    [
        ("error", "small", 1),
        ("error", "ring and locked", 5),
        ("no memory", "locked", 1),
        ("sticky error", "locked", 3),
        ("interrupt", "locked", 23),
        ("interrupt", "ring", 71),
        ("handler's error", "small", 43),
    ],
)
def test_a_fault_loses_nothing(name, fault, route, stride):
    if "tiles" in name:  # a loop has the points of many operations
        stride *= 7
    assert sweep(name, fault, route, stride=stride) > 0


@pytest.mark.parametrize("name", ["call_after_many", "plain_call_in_a_loop", "allocate_by_spilling", "read_and_free"])
@pytest.mark.parametrize(("fault", "stride"), [("error", 1), ("no memory", 2), ("sticky error", 3), ("interrupt", 13)])
def test_a_fault_loses_no_gathered_launch(name, fault, stride):
    assert sweep(name, fault, "gathered", stride=stride) > 0


@pytest.mark.parametrize("name", ["call_after_many", "warm_plain_call", "call_on_spilled_arrays", "capture_and_replay"])
@pytest.mark.parametrize(("fault", "stride"), [("error", 3), ("no memory", 2), ("sticky error", 5), ("interrupt", 29)])
def test_a_fault_in_a_traced_operation_loses_nothing(name, fault, stride):
    assert sweep(name, fault, "traced", stride=stride) > 0


@pytest.mark.parametrize("name", ["warm_call", "warm_plain_call"])
def test_the_trials_take_the_generated_launcher(name):
    scene = Scene(Tripwire())
    with scene.state:
        scene.fill()
        OPERATIONS[name].prepare(scene)
        with mock.patch.object(Target, "call") as general_path:
            OPERATIONS[name](scene)
    scene.state.close()
    assert not general_path.called
