"""The records that residency works on."""

import weakref
from enum import Enum
from typing import Any

from cudrv import _trace
from cudrv._host import Array, address_of, bounds_of, is_native
from cudrv._lru import READABLE, WRITEABLE, Entry

READ, WRITE = 1, 2
BLOCK_ALIGNMENT = 256


class Current(Enum):
    """Which copy is up to date. With HOST, any block that the buffer has holds nothing yet."""

    HOST = "host"
    BOTH = "both"
    DEVICE = "device"


ON_HOST, CLEAN, DIRTY = Current.HOST, Current.BOTH, Current.DEVICE


class HostCopy:
    """A buffer's host side: a range of the user's memory that holds cover, or storage of our own."""

    __slots__ = ("address", "checksums", "evicted", "holds", "in_flight", "keep", "moves", "rent", "storage")

    def __init__(self, address: int, storage: Array | None = None) -> None:
        self.address = address
        self.storage = storage
        self.holds: dict[Hold, None] = {}
        self.keep: list[Array | None] = []  # owners of memory that is not NumPy's, while results are due there
        self.evicted = False  # views then travel alone
        self.rent = 0  # bytes that they have moved since
        self.moves = 0
        self.in_flight = False  # a direct copy may still be using it
        self.checksums: dict[tuple[int, int], int] = {}  # for check-host


class Buffer(Entry):
    """Contiguous bytes that are on the device, on the host, or both.

    It refers weakly to the DeviceArray that it serves, if there is one; other buffers are freed by hand.
    """

    __slots__ = ("current", "host", "pins")

    current: Current | None  # None once it is freed
    host: HostCopy | None
    pins: tuple["Pin", ...]

    def open_gate(self) -> None:
        """Just after work on the home stream, if it is not shared."""
        self.gate = WRITEABLE if self.current is DIRTY and not self.away else READABLE

    def offset_of(self, address: int, nbytes: int, alignment: int) -> int | None:
        """Where contiguous host bytes lie in the block; None if they cannot share it."""
        offset = -1 if self.host is None else address - self.host.address
        return offset if 0 <= offset <= self.nbytes - nbytes and offset % alignment == 0 else None

    def reach(self, offset: int, nbytes: int) -> "Reach":
        return self, self.ptr + offset, self.ptr + offset + nbytes

    @property
    def exported(self) -> bool:
        """Is it our own memory, lent to another library?"""
        return self.managed and self.shared

    @property
    def shared(self) -> bool:
        """Can another library reach it?"""
        return not self.managed or (bool(self.pins) and any(pin.kind.exported for pin in self.pins))


Reach = tuple[Buffer | None, int, int]  # device addresses that work touches, in a buffer or in a guest


class HoldKind(Enum):
    USE = "use"
    RUN = "run"
    PIN = "pin"


class Hold(weakref.ref[Array]):
    """A reason for a host range to be resident. It refers weakly to the memory's owner."""

    __slots__ = (
        "__weakref__", "_buffer", "_form", "_offset", "array", "array_id", "block", "entire", "export", "header",
        "high", "key", "kind", "low", "owned", "owner_id", "site", "snapshot", "strong", "thread",
    )  # fmt: skip
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: int
    kind: HoldKind
    low: int
    high: int
    owner_id: int
    owned: bool  # by NumPy
    entire: bool  # it covers all of its owner
    strong: Array | None
    export: object  # stops a buffer under the owner, such as an mmap, from being closed
    block: "weakref.ref[Any] | None"  # the `run` that it belongs to
    thread: int
    site: _trace.Site
    # With these three a hold stands in for its array on the quick path, as a DeviceArray does for itself.
    _buffer: Buffer | None  # None until acquired, and once released
    _offset: int
    _form: int
    # The array object that was named, and its C struct as it was then.
    array: "weakref.ref[Array]"
    array_id: int
    header: Any
    snapshot: bytearray  # which, unlike bytes, compares with any buffer

    def allows_locking(self, buffer: Buffer) -> bool:
        """Only under a `run` that keeps the whole range alive, and never part of an array.

        The driver refuses anybody's copy that lies partly in locked memory.
        """
        return self.kind is HoldKind.RUN and self.owned and self.entire and self.high - self.low == buffer.nbytes


class PinKind(Enum):
    POINTER = "ptr"
    GRAPH = "graph"
    READ_EXPORT = "read-only export"
    EXPORT = "export"

    @property
    def exported(self) -> bool:
        return self is PinKind.EXPORT or self is PinKind.READ_EXPORT


class Pin(weakref.ref[Any]):
    """Keeps a buffer at its address for as long as some object lives."""

    __slots__ = ("buffer", "holds", "key", "kind")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: int
    kind: PinKind
    buffer: Buffer
    holds: list[Hold]  # copies of the range's holds, so that it keeps its shape when they end


class Span:
    """The bytes that one argument covers: offsets in `buffer` or, with no buffer, host addresses."""

    __slots__ = ("access", "alignment", "array", "buffer", "dense", "high", "low", "name", "nbytes")

    def __init__(
        self,
        buffer: Buffer | None,
        low: int,
        high: int,
        nbytes: int,
        dense: bool,
        array: Any,
        access: int = READ,
        alignment: int = 1,
        name: object = "the array",
    ) -> None:
        self.buffer = buffer
        self.low = low
        self.high = high
        self.nbytes = nbytes
        self.dense = dense  # in memory exactly as a kernel wants it
        self.array = array  # keeps the memory alive
        self.access = access
        self.alignment = alignment
        self.name = name  # for messages

    def record(self) -> list[int]:
        """For a trace."""
        key = 0 if self.buffer is None else self.buffer.key
        return [key, self.low, self.high, self.nbytes, self.dense, self.access, self.alignment]


def host_span(array: Array, access: int = READ, alignment: int = 1, name: object = "the array") -> Span:
    nbytes = array.nbytes
    if not nbytes or (array.flags.c_contiguous and is_native(array.dtype)):
        low = address_of(array)
        return Span(None, low, low + nbytes, nbytes, True, array, access, alignment, name)
    return Span(None, *bounds_of(array), nbytes, False, array, access, alignment, name)


def union(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge those that overlap. Neighbours that only touch stay apart."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(intervals):
        if merged and low < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def clip(intervals: list[tuple[int, int]], low: int, high: int) -> list[tuple[int, int]]:
    return [(max(start, low), min(end, high)) for start, end in intervals if start < high and low < end]


def without(intervals: list[tuple[int, int]], holes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    for low, high in holes:
        intervals = clip(intervals, 0, low) + clip(intervals, high, 1 << 64)
    return intervals
