"""The direct path: small plain arrays (one packed copy each way), views of resident arrays, and other streams.

Like `quick`, it takes only calls in which no rule has anything to decide. Each array is contiguous, and of a dtype
that the parameter has accepted before. It is current on the device and not shared; or else, on the home stream,
it lies apart from the others and from all resident memory, and the scratch block is waiting in the nursery.
The counters move as they would on the general path.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from cudrv import _trace, _transfer
from cudrv._array import DeviceArray, HeldArray
from cudrv._errors import OutOfMemoryError
from cudrv._host import address_of, copy_bytes
from cudrv._kernels import Loaded
from cudrv._lru import CLOSED
from cudrv._marshal import Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.promises import Promise
from cudrv._marshal.scalars import ScalarSlot
from cudrv._residency import everyone
from cudrv._residency.freeze import writeable
from cudrv._residency.model import BLOCK_ALIGNMENT, CLEAN, DIRTY, READ, WRITE, Buffer, Hold
from cudrv._residency.residency import Residency
from cudrv._streams import Timeline

_Leg = tuple[int, int, int]  # an offset in the scratch block, a host address, and a number of bytes


class _Nowhere:
    """Stands in for an argument that is not resident."""

    gate = CLOSED
    ptr = 0


_NOWHERE = _Nowhere()
_NOWHERE._buffer = _NOWHERE  # type: ignore[attr-defined]


def _stand_in_for(by_array: dict[int, Hold]) -> Callable[[Any], Any]:
    def stand_in(arg: Any) -> Any:
        """Something with the `_buffer`, `_offset` and `_form` of an argument that is not a plain DeviceArray."""
        hold = by_array.get(id(arg))
        if hold is not None and hold.array() is arg and hold.snapshot == hold.header:
            return hold
        return _NOWHERE if type(arg) is not HeldArray or arg._refreshed() is None else arg

    return stand_in


class Direct:
    def __init__(
        self,
        memory: Residency,
        name: str,
        function: object,
        marshaller: Marshaller,
        loaded: Loaded,
    ) -> None:
        self._extras = loaded.uses()
        self._memory = memory
        self._name = name
        self._function = function
        self._marshaller = marshaller
        self.stand_in = _stand_in_for(memory.holds.by_array)
        self._pointers = [(i, slot) for i, slot in enumerate(marshaller.slots) if isinstance(slot, PointerSlot)]
        self._scalars = [(i, slot) for i, slot in enumerate(marshaller.slots) if isinstance(slot, ScalarSlot)]

    def attempt(self, args: tuple[Any, ...], config: object, timeline: Timeline) -> bool:
        """False, with no launch made, if this call is for the general path. The caller holds the lock."""
        memory = self._memory
        if not memory.quick or _trace.on or memory.dead:
            return False
        if len(everyone) > 1 and any(other is not memory and other.holds.ranges.buffers for other in everyone):
            return False
        ranges, values, size = memory.holds.ranges, list(args), 0
        plain: list[tuple[int, int, int, int]] = []
        resident: list[tuple[Buffer, bool]] = []
        uploads: list[_Leg] = []
        downloads: list[_Leg] = []
        for position, slot in self._pointers:
            arg, access = args[position], slot.access
            if type(arg) is Promise:
                arg, promised, _ = arg
                access = promised or access
            if access & ~slot.access:
                return False
            if type(arg) is np.ndarray and arg.dtype in slot.native:
                flags, low, nbytes = arg.flags, address_of(arg), arg.nbytes
                if not (flags.c_contiguous and nbytes and (access == READ or flags.writeable or writeable(arg))):
                    return False
                high = low + nbytes
                touched = ranges.overlapping(low, high) if ranges.buffers else None
                if not touched:
                    for _, _, start, end in plain:
                        if start < high and low < end:
                            return False
                    plain.append((position, size, low, high))
                    if access & READ:
                        uploads.append((size, low, nbytes))
                    if access & WRITE:
                        downloads.append((size, low, nbytes))
                    size += nbytes + -nbytes % BLOCK_ALIGNMENT
                    continue
                buffer = touched[0]
                offset = buffer.offset_of(low, nbytes, slot.alignments[arg.dtype])
            else:
                view = arg if type(arg) is DeviceArray else self.stand_in(arg)
                buffer = view._buffer
                offset = view._offset if buffer in memory.lru.order and view._form in slot.forms else None
            if offset is None or not (buffer.current is DIRTY or (access == READ and buffer.current is CLEAN)):
                return False
            if buffer.shared:
                return False
            values[position] = buffer.ptr + offset
            resident.append((buffer, access >= WRITE))
        scratch = memory.lru.spare_block(size) if size else 0
        if scratch is None or size > (_transfer.SMALL_BYTES if timeline is memory.streams.home else 0):
            return False
        for position, offset, _, _ in plain:
            values[position] = scratch + offset
        try:
            for position, scalar in self._scalars:
                if type(values[position]) not in scalar.plain:
                    values[position] = scalar.convert(values[position])
            self._marshaller.pack_into(self._marshaller.buffer, 0, *values)
        except (struct.error, OverflowError, TypeError, ValueError):
            return False
        return self._submit(config, timeline, scratch, uploads, downloads, resident)

    def _submit(
        self,
        config: object,
        timeline: Timeline,
        scratch: int,
        uploads: list[_Leg],
        downloads: list[_Leg],
        resident: list[tuple[Buffer, bool]],
    ) -> bool:
        """The block is laid out in the slot as it is on the device."""
        memory = self._memory
        driver, storage, stream = memory.driver, memory.storage, timeline.handle
        slot = storage.transfer.small_slot() if scratch else None
        for buffer, _ in resident:
            buffer.gate = CLOSED
            memory.lru.touch(buffer)
        contested = memory.streams.begin_all(timeline, [*self._extras, *resident])
        staged = 0
        if slot is not None:
            slot.task, staged = (timeline, timeline.tick), slot.address
            memory.lru.used_spare_block(timeline.tick)
        if uploads:
            for offset, address, nbytes in uploads:
                copy_bytes(staged + offset, address, nbytes)
                storage.bytes_uploaded += nbytes
            first = uploads[0][0]
            driver.upload(scratch + first, staged + first, offset + nbytes - first, stream)
            storage.uploads += len(uploads)
        driver.note_kernel(self._name)
        try:
            driver.launch(config, self._function, self._marshaller.parameters, stream)
        except OutOfMemoryError:
            return False
        memory.launches += 1
        if downloads:
            first, (offset, _, nbytes) = downloads[0][0], downloads[-1]
            driver.download(staged + first, scratch + first, offset + nbytes - first, stream)
        memory.streams.finish(timeline, contested)
        if timeline is memory.streams.home:
            for buffer, _ in resident:
                buffer.open_gate()
        if downloads:
            timeline.wait(timeline.tick)
            for offset, address, nbytes in downloads:
                copy_bytes(address, staged + offset, nbytes)
                storage.bytes_downloaded += nbytes
            storage.downloads += len(downloads)
        return True
