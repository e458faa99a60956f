"""The quick profile samples the points. `python -m stress.faults` tries them all."""

import pytest

from stress.faults.scene import OPERATIONS
from stress.faults.trial import sweep

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    ("fault", "route", "stride"),
    [
        ("error", "small", 1),
        ("error", "ring and locked", 5),
        ("no memory", "locked", 1),
        ("sticky error", "locked", 3),
        ("interrupt", "locked", 11),
        ("interrupt", "ring", 47),
    ],
)
def test_a_fault_loses_nothing(name, fault, route, stride):
    assert sweep(name, fault, route, stride=stride) > 0
