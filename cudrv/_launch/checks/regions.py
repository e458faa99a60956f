"""The device memory that one launch may reach. The caller holds the state's lock."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cudrv._compile.checks.table import MOST_RANGES
from cudrv._host import Array
from cudrv._marshal.arguments import Arguments
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency.residency import Residency
from cudrv._residency.span import union

_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 32, 1 << 57
_MOST_BYTES_SEARCHED = 16 << 20  # of one array
_MOST_MISSES = 256  # after so many numbers that only look like addresses, an array is taken to hold none


class Region(NamedTuple):
    """An array that the call was given. One from `uses` has no parameter."""

    start: int
    nbytes: int
    parameter: KernelParameter | None
    shape: tuple[int, ...] = ()
    itemsize: int = 1


def of_call(arguments: Arguments, pointers: list[int]) -> list[Region]:
    found = []
    for span, pointer in zip(arguments.spans, pointers, strict=False):
        array = getattr(span.array, "layout", span.array)
        shape, itemsize = ((), 1) if array is None else (array.shape, array.dtype.itemsize)
        parameter = span.name if isinstance(span.name, KernelParameter) else None
        found.append(Region(pointer, span.nbytes, parameter, shape, itemsize))
    for (array, _), parameter in zip(arguments.borrowed, arguments.borrowers, strict=True):
        itemsize = parameter.element.size if parameter.indexing else array.dtype.itemsize  # a view may borrow bytes
        found.append(Region(array.ptr, array.nbytes, parameter, array.shape, itemsize))
    return found


def behind(word: tuple[int, int], given: Sequence[Region], packed: bytes, offsets: Sequence[int]) -> Region | None:
    """The array that a pointer among the parameters leads to, or None if the caller wrote an address there."""
    position, offset = word
    if position >= len(offsets):  # the word is another kernel's
        return None
    address = int.from_bytes(packed[offsets[position] + offset :][:8], "little")
    candidates = [each for each in given if each.start <= address < each.start + each.nbytes]
    own = [each for each in candidates if each.parameter and each.parameter.position == position]
    return max(own or candidates, key=lambda each: (each.start + each.nbytes, -each.start), default=None)


class Reach:
    """The arguments, the arrays whose address has been taken, and other libraries' memory that addresses lead to."""

    def __init__(self, memory: Residency, given: Sequence[Region], read: Callable[[int, int], Array]) -> None:
        self._memory, self._given, self._read = memory, given, read
        self._intervals = [(each.start, each.start + each.nbytes) for each in given]
        known = (each for each in memory.lru.pinned if each.exported or each in memory.order.addressable)
        self._intervals += [(each.ptr, each.ptr + each.nbytes) for each in known]

    def words_of(self, start: int, nbytes: int) -> Array:
        nbytes = min(nbytes - nbytes % 8, _MOST_BYTES_SEARCHED)
        return self._read(start, nbytes).view(np.uint64) if nbytes else np.empty(0, np.uint64)

    def outside(self, addresses: Array) -> Array:
        """Those that are neither in reach nor just past the end of what is."""
        bounds = np.array([(0, 0), *union(self._intervals)], np.uint64)
        ends = bounds[np.searchsorted(bounds[:, 0], addresses, "right") - 1, 1]
        return np.extract(addresses > ends, addresses)

    def admit_addresses_in(self, data: Array) -> None:
        """Only the driver knows where another library's memory is, so it is asked about whatever may be an address."""
        words = data.view(np.uint8)[: data.nbytes - data.nbytes % 8].view(np.uint64)
        words = self.outside(np.unique(words[(words >= _LOWEST_ADDRESS) & (words < _HIGHEST_ADDRESS)]))
        misses = 0
        while len(words) and misses < _MOST_MISSES:
            if (allocation := self._memory.driver.allocation_at(int(words[0]))) is None:
                words, misses = words[1:], misses + 1
                continue
            start, nbytes = allocation
            if start not in self._memory.table.blocks:  # what may be reached of our own memory is known exactly
                self._intervals.append((start, start + nbytes))
            words = words[1:][words[1:] >= start + nbytes]

    def admit_addresses_in_memory(self, variables: Sequence[tuple[int, int]]) -> None:
        arrays = [(each.start, each.nbytes) for each in self._given if _may_hold_addresses(each)]
        for start, nbytes in (*arrays, *variables):
            self.admit_addresses_in(self.words_of(start, nbytes))

    def ranges(self) -> list[tuple[int, int]]:
        """Sorted starts and sizes. Where there are too many for the table, the nearest neighbours are joined."""
        merged = union(self._intervals)
        if len(merged) > MOST_RANGES:
            spaces = sorted(range(1, len(merged)), key=lambda index: merged[index - 1][1] - merged[index][0])
            firsts = sorted([0, *spaces[: MOST_RANGES - 1]])
            merged = [(merged[a][0], merged[b - 1][1]) for a, b in zip(firsts, [*firsts[1:], len(merged)], strict=True)]
        return [(low, high - low) for low, high in merged]


def _may_hold_addresses(region: Region) -> bool:
    if region.parameter is None:
        return True
    element = region.parameter.element
    return element.kind in ("pointer", "struct", "void") or (element.kind in ("int", "uint") and element.size >= 8)
