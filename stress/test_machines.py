"""The quick profile: each machine from a fixed seed. `python -m stress` is the long one."""

import pytest

from stress.cache_machine import CacheMachine
from stress.law.machine import LawMachine
from stress.machine import reached, search
from stress.table_machine import TableMachine


@pytest.mark.parametrize(("machine", "programs"), [(TableMachine, 60), (LawMachine, 150), (CacheMachine, 15)])
def test_random_programs(machine, programs):
    reached.clear()
    search(machine, seed=1, programs=programs)
    assert [key for key in machine.must_reach if not reached[key]] == []
