"""Finding where an argument is resident, for the shortcuts. Callers hold the state's lock."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cudrv._array.held import HeldArray
from cudrv._host import address_of
from cudrv._lru import CLOSED
from cudrv._residency.forms import form_of
from cudrv._residency.freeze import writeable
from cudrv._residency.residency import Residency

Finder = Callable[[Any], Any]


class _Place:
    __slots__ = ("_buffer", "_form", "_offset")

    def __init__(self, buffer: object, offset: int, form: int) -> None:
        self._buffer, self._offset, self._form = buffer, offset, form


class _NoBuffer:
    gate = CLOSED
    ptr = 0


NOWHERE = _Place(_NoBuffer(), 0, 0)


def finder(memory: Residency) -> Finder:
    by_array, ranges, dead = memory.holds.by_array, memory.holds.ranges, memory.dead

    def stand_in(arg: Any) -> Any:
        """Something with the `_buffer`, `_offset` and `_form` of an argument that is not a plain DeviceArray."""
        hold = by_array.get(id(arg))
        if hold is not None and hold.array() is arg and hold.snapshot == hold.header:
            return hold
        if type(arg) is HeldArray:
            return NOWHERE if arg._refreshed() is None else arg
        # Until the dead are buried, a range may stand for an earlier array at this address.
        if ranges.buffers and type(arg) is np.ndarray and not dead and arg.flags.c_contiguous:
            low, nbytes = address_of(arg), arg.nbytes
            for buffer in ranges.overlapping(low, low + nbytes):
                if (offset := buffer.offset_of(low, nbytes, 1)) is not None:
                    return _Place(buffer, offset, form_of(arg.dtype, offset, writeable(arg), np.ndarray))
        return NOWHERE

    return stand_in
