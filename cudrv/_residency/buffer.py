"""The records that residency works on: buffers, their host sides, holds and pins.

A buffer's `current` is CLEAN or DIRTY only while it has a block. It changes only through the methods here, and only
after the copy that justifies the change, so an interrupted copy is simply made again. The state's lock guards it all.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import Any

from cudrv import _trace
from cudrv._held.guards import Guard
from cudrv._host import Array
from cudrv._streams.order import History
from cudrv._streams.timeline import Timeline
from cudrv._table import Entry
from cudrv._transfer.checksums import Checksums

BLOCK_ALIGNMENT = 256


class Current(Enum):
    """Which copy is up to date. With HOST, any block that the buffer has holds nothing yet."""

    HOST = "host"
    BOTH = "both"
    DEVICE = "device"


ON_HOST, CLEAN, DIRTY = Current.HOST, Current.BOTH, Current.DEVICE


class HostSide:
    """A range of the user's memory that holds cover or, for a DeviceArray that has spilled, storage of our own."""

    def __init__(self, storage: Array | None = None) -> None:
        self.storage = storage
        self.holds: dict[Hold, None] = {}
        self.whole_holds: dict[Hold, None] = {}  # those of them that cover all of the range
        self.weak_holds = 0  # how many of them do not keep their memory alive
        self.write_through: dict[Hold, None] = {}  # those whose readers cannot be made to fetch
        self.evicted = False  # a slice is then copied by itself, and the rest stays on the host
        self.bytes_moved_since_eviction = 0
        self.whole_moves = 0
        self.in_flight = False  # a page-locked copy may still be using it
        self.guards: dict[Guard, None] = {}  # of the arrays over it; some may have ended
        self.checksums: Checksums | None = None  # while it is the user's, and the device has a copy
        self.read_in_parts = 0  # what host reads have cost since the device last wrote it, in bytes


class Buffer(Entry):
    """The table's entry for contiguous bytes that are on the device, on the host, or both.

    It refers weakly to the DeviceArray that it serves, if there is one. Other buffers are discarded by hand.
    """

    __slots__ = (
        "current", "host", "others", "pins", "read_at", "readable_on", "site", "timeline", "writable_on", "written_at",
    )  # fmt: skip

    current: Current | None  # None once it is discarded
    host: HostSide | None
    pins: "PinSet | None"
    site: _trace.Site
    # Its history, which `order` keeps.
    timeline: Timeline
    written_at: int
    read_at: int
    others: History | None
    readable_on: Timeline | None
    writable_on: Timeline | None

    def mark_clean(self) -> None:
        """Say that both sides agree. `writable_on` is clear already, since eviction and write-back both clear it."""
        self.current = CLEAN

    def mark_dirty(self) -> None:
        self.current = DIRTY

    def mark_on_host(self) -> None:
        self.readable_on, self.writable_on, self.current = None, None, ON_HOST

    def mark_discarded(self) -> None:
        self.readable_on = self.writable_on = self.current = None

    def mark_unready(self) -> None:
        """Make its next use take the general path."""
        self.readable_on = self.writable_on = None

    def offset_of(self, address: int, nbytes: int, alignment: int) -> int | None:
        """Where contiguous host bytes lie in the block, or None if they cannot share it."""
        offset = -1 if self.host is None else address - self.address
        return offset if 0 <= offset <= self.nbytes - nbytes and offset % alignment == 0 else None

    @property
    def holds(self) -> "dict[Hold, None]":
        return {} if self.host is None else self.host.holds

    def pinned_by(self, *kinds: "PinKind") -> bool:
        return self.pins is not None and any(self.pins.counts[kind] for kind in kinds)

    @property
    def exported(self) -> bool:
        """Is it our own memory, lent to another library?"""
        return self.managed and self.pinned_by(PinKind.EXPORT, PinKind.READ_EXPORT)

    @property
    def external(self) -> bool:
        """Can another library reach it?"""
        return not self.managed or (self.pins is not None and self.exported)


class HoldKind(Enum):
    USE = "use"
    RUN = "run"
    PIN = "pin"


class Hold(weakref.ref[Any]):
    """A reason for a range of host memory to be resident. It refers weakly to the memory's owner."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: int
    kind: HoldKind
    low: int
    high: int
    owner_id: int
    array: "weakref.ref[Array]"  # the one that was named
    site: _trace.Site
    thread: int
    buffer: Buffer | None = None  # until it is acquired, and once it is released
    owned = True  # NumPy allocated the memory, so it is no file
    entire = False  # it covers all of its owner
    weak = False  # it ends when the owner dies
    write_through = False
    stray_write = False  # its memory was written on the host, and nobody has been told yet
    keep: object = None  # what it keeps alive
    export: object = None  # stops a buffer under the owner, such as an mmap, from being closed
    block: "weakref.ref[Any] | None" = None  # the `run` that it belongs to
    on_write: Callable[[], None] | None = None  # tells the library whose memory it is

    def memory(self) -> Array | None:
        """Return an array that keeps the held memory alive, or None if that has died."""
        return self.array() if not self.weak else self()


class PinKind(Enum):
    POINTER = "ptr"
    GRAPH = "graph"
    READ_EXPORT = "read-only export"
    EXPORT = "export"


class Pin(weakref.ref[Any]):
    """Keeps a buffer at its address for as long as some object lives."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    key: int
    kind: PinKind
    buffer: Buffer
    holder_id: int


class PinSet:
    """All the pins on one buffer."""

    def __init__(self) -> None:
        self.by_holder: dict[tuple[int, PinKind], Pin] = {}
        self.counts: Counter[PinKind] = Counter()
        self.hold: Hold | None = None  # keeps a range in its shape when its other holds end
        self.written_by_address = False  # its `ptr` was taken, and it is not read-only
