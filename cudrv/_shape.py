"""Launch shapes, from what the user wrote."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cudrv._host import whole_number
from cudrv._signals import reraise_if_signalled

Dims = tuple[int, int, int]
Extent = int | tuple[int, ...]
SharedBytes = int | Callable[[int], int]


class Shape(NamedTuple):
    grid: Dims
    block: Dims
    shared: int = 0
    cooperative: bool = False
    cluster: Dims | None = None
    covers: tuple[int, ...] = ()  # the tuple that `over` was given, if it was


def dims(value: Any, what: str) -> Dims:
    try:
        lengths = tuple(map(whole_number, value if isinstance(value, tuple | list) else (value,)))
    except TypeError as error:
        reraise_if_signalled(error)
        advice = (
            "Round up, as in (n + block - 1) // block, or let k.over(n) choose" if what == "grid" else "Round it up"
        )
        raise TypeError(f"{what} must be an int or a tuple of ints, not {value!r}. {advice}.") from None
    if not 1 <= len(lengths) <= 3 or min(lengths) < 0:
        raise ValueError(f"{what} must be one to three numbers, none negative; got {value!r}.")
    x, y, z = (*lengths, 1, 1)[:3]
    return x, y, z


def byte_count(shared: Any) -> int:
    try:
        nbytes = whole_number(shared)
    except TypeError as error:
        reraise_if_signalled(error)
        raise TypeError(f"shared must be a whole number of bytes, not {shared!r}.") from None
    if nbytes < 0:
        raise ValueError(f"shared must not be negative; got {nbytes}.")
    return nbytes


def cannot_change(value: object) -> bool:
    """May it be a key under which a shape is remembered? A tensor hashes by its identity, and so may not."""
    if isinstance(value, tuple):
        return all(map(cannot_change, value))
    return value is None or type(value) in (int, bool, float, str) or isinstance(value, np.number | np.bool_)
