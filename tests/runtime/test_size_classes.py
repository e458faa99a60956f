"""Rounding, reuse, and the bound on the nursery."""

from contextlib import closing

import numpy as np
import pytest
from shared_kernels import CHUNK, chunks, counting, inc

import cudrv
from cudrv._sim import Simulator
from cudrv.state import State

pytestmark = pytest.mark.usefixtures("state")


def test_rounding_wastes_at_most_a_quarter_above_one_chunk():
    for count in (*range(1, 40), 65, 257, 1025):
        d = cudrv.empty(count * CHUNK - 1, np.uint8)
        assert d.nbytes < cudrv.stats().live_bytes <= 1.25 * count * CHUNK


@pytest.mark.gpu  # the simulator would write garbage over gigabytes; the table's own tests cover the classes there
def test_log_uniform_sizes_hit_the_nursery_nine_times_in_ten():
    generator, alive = np.random.default_rng(0), [None] * 32
    sizes = (2 ** generator.uniform(12, 26, 3000)).astype(int)
    with counting() as change:
        for size in sizes:
            alive[generator.integers(32)] = cudrv.empty(size, np.uint8)
    assert change.nursery_hits >= 0.9 * len(sizes)
    assert change.nursery_hits + change.driver_allocs == len(sizes)


def test_a_steady_loop_makes_no_driver_allocation():
    def step():
        a = chunks(3)
        inc(a)
        inc(cudrv.use(a))
        inc(cudrv.zeros(100, np.float32))

    step()
    with counting() as change:
        for _ in range(20):
            step()
    assert change.driver_allocs == 0


@pytest.mark.sim
def test_the_nursery_keeps_a_quarter_of_the_device_at_most_and_reclaim_empties_it():
    library = Simulator(capacity=64 * CHUNK)
    small = State("sim", _library_used=library)
    with small:
        arrays = [cudrv.zeros(2 * CHUNK, np.uint8) for _ in range(20)]
        del arrays[1:]
        assert cudrv.stats().nursery_bytes == 16 * CHUNK
        cudrv.reclaim()
        stats = cudrv.stats()
        assert (stats.nursery_bytes, stats.peak_bytes) == (0, 40 * CHUNK)
        assert sum(library.allocations().values()) == stats.live_bytes == 2 * CHUNK
    small.close()
    assert library.violations == []


def test_old_sizes_do_not_crowd_a_steady_loop_out_of_the_nursery():
    with closing(State("sim", _library_used=Simulator(64 * 4096, 1))) as small, small:
        crumbs = [cudrv.empty(4096, np.uint8) for _ in range(16)]
        del crumbs
        for _ in range(10):
            cudrv.empty(8 * 4096, np.uint8)
            cudrv.stats()
        assert cudrv.stats().driver_allocs == 16 + 1
