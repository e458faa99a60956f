"""The table's index: which entries cover a range of host addresses.

Entries that do not overlap lie in one layer, where they are found by bisection. Resident ranges never overlap, so
there is a second layer only if someone calls the public `malloc` on overlapping views.

`add` and `discard` are idempotent, so an interrupted one can be made again. The table's lock guards the index.
"""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Generic, Protocol, TypeVar

_PAGE = 512
_first = itemgetter(0)


class Extent(Protocol):
    address: int
    end: int


E = TypeVar("E", bound=Extent)


class _Layer(Generic[E]):
    """Entries that do not overlap. Their starts are in short sorted pages, so a change costs the same at any size."""

    def __init__(self) -> None:
        self._by_start: dict[int, E] = {}
        self._pages: list[list[int]] = []

    def _page_of(self, address: int) -> int:
        return max(bisect_right(self._pages, address, key=_first) - 1, 0)

    def add(self, entry: E) -> None:
        start = entry.address
        self._by_start[start] = entry
        if not self._pages:
            self._pages.append([start])
        number = self._page_of(start)
        page = self._pages[number]
        index = bisect_left(page, start)
        if page[index : index + 1] != [start]:
            page.insert(index, start)
        if len(page) > 2 * _PAGE:
            self._pages[number : number + 1] = [page[:_PAGE], page[_PAGE:]]

    def discard(self, entry: E) -> None:
        start = entry.address
        if self._by_start.get(start) is entry:
            number = self._page_of(start)
            page = self._pages[number]
            index = bisect_left(page, start)
            if len(page) == 1:
                del self._pages[number]
            else:
                del page[index]
            del self._by_start[start]

    def overlapping(self, low: int, high: int) -> list[E]:
        entry = self._by_start.get(low)
        if entry is not None and high <= entry.end:
            return [entry]
        found: list[E] = []
        for number in range(self._page_of(low), len(self._pages)):
            page = self._pages[number]
            for index in range(max(bisect_right(page, low) - 1, 0), len(page)):
                if page[index] >= high:
                    return found
                if (entry := self._by_start[page[index]]).end > low:
                    found.append(entry)
        return found


class Index(Generic[E]):
    def __init__(self) -> None:
        self.entries: dict[E, _Layer[E]] = {}
        self._layers: list[_Layer[E]] = []

    def add(self, entry: E) -> None:
        if entry not in self.entries:
            roomy = [layer for layer in self._layers if not layer.overlapping(entry.address, entry.end)]
            if not roomy:
                self._layers += (roomy := [_Layer()])
            self.entries[entry] = roomy[0]
        self.entries[entry].add(entry)

    def discard(self, entry: E) -> None:
        if entry in self.entries:
            self.entries[entry].discard(entry)
            del self.entries[entry]

    def overlapping(self, low: int, high: int) -> list[E]:
        found: list[E] = []
        if self.entries and low < high:
            for layer in self._layers:
                found += layer.overlapping(low, high)
        return found
