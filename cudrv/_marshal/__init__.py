"""From a call's Python arguments to checked values and spans (Accelerate's Marshal).

Nothing here moves data or takes the state's lock, except that the parameter buffer is written under it.
"""

import ctypes
import math
import struct
from typing import Any

import numpy as np

from cudrv import _foreign
from cudrv._compile.model import Parameter
from cudrv._marshal.pointers import PointerSlot, describe, read_only
from cudrv._marshal.promises import Promise
from cudrv._marshal.scalars import ScalarSlot
from cudrv._residency.model import READ, WRITE, Span, host_span
from cudrv._residency.residency import Residency
from cudrv._residency.work import Guests

_OVERLAP_EFFORT = 100_000


class Resident:
    """What marshalling knows of a DeviceArray."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def _argument(self, memory: Residency, access: int, alignment: int, name: object) -> Span:
        raise NotImplementedError


class Arguments:
    """`values` has a gap at each of `positions`, for the pointer of the span at the same index."""

    __slots__ = ("guests", "positions", "spans", "values")

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        self.guests: Guests | None = None


def _same_view(first: Span, second: Span) -> bool:
    a, b = first.array, second.array
    same_layout = a.shape == b.shape and a.strides == b.strides and a.dtype == b.dtype
    return bool(same_layout and not first.dense and not second.dense and first.low == second.low)


def _share_memory(first: Span, second: Span) -> bool:
    try:
        return np.shares_memory(first.array, second.array, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _reconcile(spans: list[Span]) -> None:
    """A packed argument can share device memory only with the very same view."""
    for index, span in enumerate(spans):
        for other in spans[:index]:
            if span.buffer is not None or other.buffer is not None or (span.dense and other.dense):
                continue
            if span.low < other.high and other.low < span.high and _same_view(span, other):
                other.access |= span.access | READ
                other.alignment = max(other.alignment, span.alignment)
                spans[index] = other
                break
    packed = [span for span in spans if not span.dense]
    for span in packed:
        for other in spans:
            close = other is not span and other.buffer is None and span.low < other.high and other.low < span.high
            if close and (span.access | other.access) & WRITE and _share_memory(span, other):
                raise ValueError(
                    f"{span.name} overlaps another argument and one of them is written, but they cannot share "
                    "device memory, since it must be packed. Pass a copy of the one that is read."
                )


class Marshaller:
    def __init__(self, kernel: str, signature: tuple[Parameter, ...], memory: Residency, ordinal: int) -> None:
        self._kernel = kernel
        self._memory = memory
        self.ordinal = ordinal
        self.slots = [PointerSlot(each, kernel) if each.pointer else ScalarSlot(each) for each in signature]
        self.overaligned = {
            slot.position: slot for slot in self.slots if isinstance(slot, PointerSlot) and slot.overaligned
        }
        layout, offsets = "=", []
        for slot in self.slots:
            layout += "x" * (-struct.calcsize(layout) % slot.alignment)
            offsets.append(struct.calcsize(layout))
            layout += slot.code
        if not {"e", "f"}.intersection(layout):  # native packing is quicker, but lets floats overflow silently
            layout = "@" + layout[1:].replace("Q", "L").replace("q", "l")
        self.pack_into = struct.Struct(layout).pack_into
        self.buffer = bytearray(struct.calcsize(layout) + 1)  # quicker to pack into than a ctypes array
        self._fixed = ctypes.c_char.from_buffer(self.buffer)
        start = ctypes.addressof(self._fixed)
        addresses = (ctypes.c_void_p * max(len(offsets), 1))(*(start + offset for offset in offsets))
        self.parameters = ctypes.byref(addresses)

    def check(self, args: tuple[object, ...]) -> Arguments:
        if len(args) != len(self.slots):
            signature = ", ".join(str(slot.parameter) for slot in self.slots)
            raise TypeError(f"{self._kernel}({signature}) takes {len(self.slots)} argument(s), but got {len(args)}.")
        checked = Arguments()
        values = checked.values
        dense = True
        for slot, arg in zip(self.slots, args):  # noqa: B905 (the lengths were just compared)
            try:
                if type(slot) is ScalarSlot:
                    values.append(slot.convert(arg))
                    continue
                found = self._pointer(slot, arg, checked)  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError) as error:
                kind = next(kind for kind in (TypeError, ValueError, OverflowError) if isinstance(error, kind))
                raise kind(f"{describe(slot.parameter, self._kernel)}: {str(error).rstrip('.')}.") from None
            except Exception as error:  # another library's own
                error.add_note(f"{describe(slot.parameter, self._kernel)} could not be read.")
                raise
            if isinstance(found, int):
                values.append(found)
                continue
            if found.nbytes:
                checked.positions.append(len(values))
                checked.spans.append(found)
                dense = dense and found.dense
            values.append(0)
        if not dense:
            _reconcile(checked.spans)
        return checked

    def check_addresses(self, positions: list[int], pointers: list[int]) -> None:
        for position, pointer in zip(positions, pointers):  # noqa: B905 (the rest are those of `uses`)
            if position in self.overaligned:
                self.overaligned[position].check_address(pointer)

    def _pointer(self, slot: PointerSlot, arg: Any, checked: Arguments) -> Span | int:
        access, packed = slot.access, False
        if type(arg) is Promise:
            arg, promised, packed = arg
            if promised == WRITE and access == READ:
                raise TypeError("it is const, so it cannot be writeonly")
            access = promised or access
        if type(arg) is not np.ndarray or arg.dtype not in slot.alignments:
            if isinstance(arg, Resident):
                return arg._argument(self._memory, access, slot.alignment_for(arg.dtype), slot)
            if arg is None:
                return 0
            if not isinstance(arg, np.ndarray):
                foreign = _foreign.device_array(arg, self._memory.streams, self.ordinal)
                if foreign is not None:
                    return self._guest(slot, foreign, access, checked)
            array = _foreign.host_array(arg, shared=access >= WRITE)
            if array is None:
                raise TypeError(f"got {type(arg).__name__}. {_advice(arg, slot)}")
            arg = array
        alignment = slot.alignment_for(arg.dtype)
        slot.check_host(arg, access, packed)
        return host_span(arg, access, alignment, slot)

    @staticmethod
    def _guest(slot: PointerSlot, foreign: _foreign.Foreign, access: int, checked: Arguments) -> int:
        if foreign.ptr % slot.alignment_for(foreign.dtype):
            raise misaligned(slot.alignment_for(foreign.dtype))
        if access & WRITE and not foreign.writeable:
            raise read_only()
        guests = checked.guests = checked.guests or Guests()
        guests.add(foreign.ptr, math.prod(foreign.shape) * foreign.dtype.itemsize, access, foreign.keep)
        guests.streams[foreign.stream] = None
        guests.must_wait |= not foreign.stream_known
        return foreign.ptr


def misaligned(alignment: int) -> ValueError:
    return ValueError(f"it needs an address that is a multiple of {alignment}, and this view's is not. Pass a copy")


def _advice(arg: object, slot: PointerSlot) -> str:
    if isinstance(arg, list | tuple):
        return f"Pass np.array(values, '{slot.parameter.dtype}')"
    if isinstance(arg, int | np.integer):
        return "Pass the array itself rather than its address, or None for a null pointer"
    return "Pass a NumPy array, a DeviceArray, another library's array, or None"
