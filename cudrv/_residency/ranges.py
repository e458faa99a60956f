"""The resident host ranges, by address. They never overlap.

The starts are kept in short sorted pages, so that the cost of a change does not grow with their number.
`add` and `discard` are idempotent.
"""

from bisect import bisect_left, bisect_right
from operator import itemgetter

from cudrv._residency.model import Buffer

_PAGE = 512
_first = itemgetter(0)


class Ranges:
    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}  # by start
        self._pages: list[list[int]] = []

    def clear(self) -> None:
        self._pages.clear()
        self.buffers.clear()

    def _page_of(self, address: int) -> int:
        return max(bisect_right(self._pages, address, key=_first) - 1, 0)

    def add(self, start: int, buffer: Buffer) -> None:
        self.buffers[start] = buffer
        if not self._pages:
            self._pages.append([start])
        number = self._page_of(start)
        page = self._pages[number]
        index = bisect_left(page, start)
        if page[index : index + 1] != [start]:
            page.insert(index, start)
        if len(page) > 2 * _PAGE:
            self._pages[number : number + 1] = [page[:_PAGE], page[_PAGE:]]

    def discard(self, start: int, buffer: Buffer) -> None:
        if self.buffers.get(start) is buffer:
            number = self._page_of(start)
            page = self._pages[number]
            index = bisect_left(page, start)
            if len(page) == 1:
                del self._pages[number]
            else:
                del page[index]
            del self.buffers[start]

    def overlapping(self, low: int, high: int) -> list[Buffer]:
        buffer = self.buffers.get(low)
        if buffer is not None and high <= low + buffer.nbytes:
            return [buffer] if low < high else []
        found: list[Buffer] = []
        if low < high:
            for number in range(self._page_of(low), len(self._pages)):
                page = self._pages[number]
                for index in range(max(bisect_right(page, low) - 1, 0), len(page)):
                    start = page[index]
                    if start >= high:
                        return found
                    if start + self.buffers[start].nbytes > low:
                        found.append(self.buffers[start])
        return found
