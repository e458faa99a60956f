"""The law's model: each array's true bytes, and the holds on them. It knows nothing of blocks or streams."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CHUNK = 4096


def chunks(nbytes):
    return -(-nbytes // CHUNK) * CHUNK


def size_class(extent):
    """The largest block that may hold it."""
    return chunks(extent.nbytes) * 5 // 4


def window_of(name, nbytes):
    quarter = nbytes // 32 * 8
    return {
        "whole": (0, nbytes),
        "front": (0, 2 * quarter),
        "back": (2 * quarter, nbytes),
        "middle": (quarter, 3 * quarter),
        "tail": (nbytes - 16, nbytes),
        "off by 4": (4, nbytes - 4),
        "off by 1": (1, nbytes - 7),
        "empty": (8, 8),
    }[name]


class View(NamedTuple):
    """How a program names part of the array in one of its slots."""

    slot: int
    window: str = "whole"
    dtype: str = "u4"
    layout: str = "dense"  # only host arrays have others, unless the Part is `strided`


def arrange(array, layout):
    if layout == "strided":
        return array[::2]
    if layout == "reversed":
        return array[::-1]
    if layout == "swapped":
        return array.view(array.dtype.newbyteorder())
    if layout == "transposed":
        return array[: array.size // 2 * 2].reshape(2, array.size // 2).T
    return array


class Extent(NamedTuple):
    low: int
    high: int

    def meets(self, other):
        return max(self.low, other.low) < min(self.high, other.high)

    def covers(self, other):
        return self.low <= other.low and other.high <= self.high

    @property
    def nbytes(self):
        return self.high - self.low


@dataclass(eq=False)
class Pin:
    """An export, a graph or a `ptr`, on one range of an array."""

    array: "Array"
    extent: Extent
    kind: str
    charge: int  # the most device memory that it may take


class Array:
    def __init__(self, kind, data):
        self.kind = kind
        self.on_host = kind not in ("device", "foreign")
        self.writeable = kind != "read-only"
        self.truth = data.copy()
        self.extent = Extent(0, data.nbytes)
        self.stale = np.zeros(data.nbytes, bool)  # bytes of the host array that need not be current
        self.uses = set()
        self.runs = []
        self.pins = []
        self.fading = []  # pins whose holders were dropped, which the runtime may not have noticed yet
        self.stranded = False  # one of those waits for the cycle collector

    def holds(self):
        return [*self.uses, *self.runs, *(pin.extent for pin in self.pins)]

    def ranges(self):
        """What is resident: each connected group of overlapping holds."""
        if not self.on_host:
            return [self.extent]
        merged = []
        for extent in sorted(self.holds()):
            if merged and merged[-1].meets(extent):
                extent = Extent(merged[-1].low, max(merged.pop().high, extent.high))
            merged.append(extent)
        return merged

    def held_mask(self):
        mask = np.zeros_like(self.stale)
        for low, high in [*self.holds(), *(pin.extent for pin in self.fading)]:
            mask[low:high] = True
        return mask

    def freeing_is_refused(self, extent):
        return any(pin.kind != "ptr" and pin.extent.meets(extent) for pin in self.pins)

    def holding_may_be_refused(self, extent):
        return any(pin.extent.meets(extent) and not pin.extent.covers(extent) for pin in self.pins)


class Part:
    """A View of an Array."""

    def __init__(self, array, view, strided=False):
        self.array = array
        self.view = view if array.on_host or strided else view._replace(layout="dense")
        self.window = Extent(*window_of(view.window, array.truth.nbytes))
        self.truth = self.select(array.truth)
        self.nbytes, self.itemsize = self.truth.nbytes, self.truth.itemsize
        self.dense = self.truth.flags.c_contiguous and self.truth.dtype.isnative
        origin = array.truth.ctypes.data
        low, high = np.lib.array_utils.byte_bounds(self.truth) if self.nbytes else (origin, origin)
        self.extent = Extent(low - origin, high - origin)

    def select(self, whole):
        """The same view of any array of these bytes."""
        return arrange(whole.view(np.uint8)[slice(*self.window)].view(self.view.dtype), self.view.layout)

    def range(self):
        """The resident range whose block it can share, if any."""
        for extent in self.array.ranges():
            if self.dense and extent.covers(self.extent) and (self.extent.low - extent.low) % self.itemsize == 0:
                return extent
        return None

    def pinned(self):
        return any(pin.extent.meets(self.extent) for pin in self.array.pins)

    def cannot_travel(self):
        return self.nbytes and (self.pinned() or self.array.stranded or not self.array.on_host)


def call_may_be_refused(x, y):
    """`y` is written."""
    if any(part.cannot_travel() and (part.range() is None or part.array.stranded) for part in (x, y)):
        return True
    if x.array is not y.array or not np.shares_memory(x.truth, y.truth):
        return False
    if x.dense and y.dense:
        return (x.extent.low - y.extent.low) % min(x.itemsize, y.itemsize) != 0
    return x.view != y.view


def own_bytes(*parts):
    """The device memory that a call may need beyond what is pinned."""
    distinct = {(part.array, part.view): part for part in parts if part.array.kind != "foreign" and not part.pinned()}
    return sum(chunks(part.nbytes) for part in distinct.values())
