"""How one process's time divides among kernels, transfers, builds and the host.

These overlap, so each moment goes to the first of them that was going on: a copy that runs beside a kernel costs the
job nothing, and a download that waits for a kernel is the kernel's time. The shares therefore add up to the whole.

The device's intervals come late and out of order, so the latest ones are kept, and the older half is added up whenever
there are too many. Memory is thus bounded. An interval that reaches back into what has been added up is assumed to have
found the host as free as it was on average until then.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from cudrv._host import Array

PARTS = ("kernels", "transfers", "builds")  # in order of precedence; the rest is the host's

_MOST_KEPT = 1 << 14  # intervals


def _without_overlap(starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The order that sorts the intervals; and, in that order, the part of each that no earlier one covers."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return order, starts, ends


def _covered_until(times: Array, starts: Array, ends: Array) -> Array:
    """How many seconds the intervals cover before each of `times`."""
    if not len(starts):
        return np.zeros(len(times))
    _, starts, ends = _without_overlap(starts, ends)
    after = np.cumsum(ends - starts)
    before = after - (ends - starts)
    return np.asarray(np.interp(times, np.column_stack([starts, ends]).flat, np.column_stack([before, after]).flat))


class TimeShares:
    """Each interval names an account, so that a part's time can also be told by source line."""

    def __init__(self, start: float) -> None:
        self._start = self._added_until = start
        self._accounts: dict[tuple[str, Hashable], int] = {}  # the number of each
        self._ranks: list[int] = []  # by account number, the index of its part in PARTS
        self._seconds: defaultdict[int, float] = defaultdict(float)  # by account number
        self._busy = 0.0  # the sum of those
        self._kept = array("d")  # the start, end and account number of each interval

    def add(self, part: str, start: float, end: float, account: Hashable = None) -> None:
        number = self._accounts.setdefault((part, account), len(self._ranks))
        if number == len(self._ranks):
            self._ranks.append(PARTS.index(part))
        start = max(start, self._start)
        if (late := min(end, self._added_until) - start) > 0:
            self._charge(number, late * max(1 - self._busy / (self._added_until - self._start), 0))
        if end > (start := max(start, self._added_until)):
            self._kept.extend((start, end, number))
            if len(self._kept) >= 3 * _MOST_KEPT:
                self._add_up(float(np.median(self._kept[1::3])))

    def finish(self) -> None:
        self._add_up(max(self._kept[1::3], default=self._added_until))

    def of_part(self, part: str) -> float:
        return sum(self._seconds[number] for (name, _), number in self._accounts.items() if name == part)

    def of_account(self, part: str, account: Hashable) -> float:
        return self._seconds.get(self._accounts.get((part, account), -1), 0.0)

    def _charge(self, number: int, seconds: float) -> None:
        self._seconds[number] += seconds
        self._busy += seconds

    def _add_up(self, until: float) -> None:
        """Charge each moment before `until` to an account, and keep only what comes after."""
        kept = np.array(self._kept).reshape(-1, 3)
        starts, ends = np.minimum(kept[:, :2], until).T
        numbers = kept[:, 2].astype(int)
        ranks = np.array(self._ranks, int)[numbers]
        for rank in range(len(PARTS)):
            ours, ahead = ranks == rank, ranks < rank
            order, low, high = _without_overlap(starts[ours], ends[ours])
            hidden = _covered_until(high, starts[ahead], ends[ahead]) - _covered_until(low, starts[ahead], ends[ahead])
            totals = np.bincount(numbers[ours][order], np.maximum(high - low - hidden, 0))
            for number in np.flatnonzero(totals):
                self._charge(int(number), float(totals[number]))
        kept = kept[kept[:, 1] > until]
        kept[:, 0] = np.maximum(kept[:, 0], until)
        self._kept, self._added_until = array("d", kept.tobytes()), until
