"""Freed blocks by exact size."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cudrv.nursery import Nursery


@pytest.fixture
def released():
    return []


@pytest.fixture
def nursery(released):
    filled = Nursery(released.append)
    for nbytes, ptr in [(100, 1), (200, 2), (100, 3)]:
        filled.insert(nbytes, ptr)
    return filled


def test_lookup_takes_the_oldest_block_of_exactly_that_size(nursery):
    assert [nursery.lookup(nbytes) for nbytes in (99, 150, 100, 100, 100)] == [None, None, 1, 3, None]
    assert nursery.size() == 200


def test_cleanup_releases_each_block_once(nursery, released):
    nursery.cleanup()
    nursery.cleanup()
    assert (sorted(released), nursery.size(), nursery.lookup(100)) == ([1, 2, 3], 0, None)


def test_cleanup_down_to_a_bound_releases_the_largest_first(nursery, released):
    nursery.cleanup(keep=250)
    assert (released, nursery.size()) == ([2], 200)


def test_no_two_threads_take_the_same_block():
    nursery = Nursery(print)
    for ptr in range(1, 1001):
        nursery.insert(8, ptr)
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(nursery.lookup, [8] * 1100))
    assert sorted(filter(None, taken)) == list(range(1, 1001))


def test_a_collected_nursery_releases_its_blocks():
    released = []
    nursery = Nursery(released.append)
    nursery.insert(4096, 1)
    nursery.insert(8192, 2)
    del nursery
    assert sorted(released) == [1, 2]
