"""The variable that a checked module gains. The host fills it before each launch, and reads it afterwards."""

from typing import Any

import numpy as np

SYMBOL = "cudrv_checks"
MOST_RANGES = 4096
UNKNOWN = 2**64 - 1  # as the start of an extent: the pointer is an address that the user wrote, and no argument's
NO_HEAP = (2**64 - 1, 0)

_THREAD = [("block", "u4", 3), ("thread", "u4", 3)]

# `race` is the struct `RaceReport` of the simulator's races.h.
HEADER = np.dtype(
    [
        ("faults", "u8"),  # counts the bad accesses; the rest of `fault` is the first one's
        ("fault", [("site", "u8"), ("address", "u8"), ("offset", "i8"), ("extent", "u8"), *_THREAD]),
        ("heap", "u8", 2),  # the lowest and the highest address that `malloc` has given
        ("parameters", "u8"),  # an address among the kernel's parameters, if it has taken one
        ("ranges", "u8"),
        (
            "race",
            [
                ("launch", "u8"),
                ("found", "u4"),
                ("shared", "u4"),
                ("address", "u8"),
                ("sides", [("site", "u4"), *_THREAD], 2),
            ],
        ),
    ]
)
_EXTENTS = -(-HEADER.itemsize // 16) * 16


def field(*names: str) -> str:
    """The PTX for the address of a field of the header."""
    dtype: Any = HEADER
    offset = 0
    for name in names:
        dtype, start = dtype.fields[name]
        offset += start
    return f"{SYMBOL}+{offset}"


def pair_offset(index: int) -> int:
    """Pairs of a start and a size follow the header: an extent for each of `Checks.words`, and then sorted ranges."""
    return _EXTENTS + 16 * index
