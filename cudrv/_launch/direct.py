"""The direct path: resident arrays on our other streams or under a promise, and PyTorch's tensors.

Like `quick`, it takes only calls in which no rule has anything to decide. Each array is of a kind that the parameter
has accepted before, and a resident one is current on the device and not shared.
"""

from ctypes import byref
from typing import Any

from cudrv import _foreign, _trace
from cudrv._array import DeviceArray
from cudrv._driver.abi import LaunchConfig
from cudrv._errors import OutOfMemoryError
from cudrv._kernels import Loaded
from cudrv._launch.standins import Finder
from cudrv._launch.unrolled import REFUSALS
from cudrv._lru import CLOSED
from cudrv._marshal import Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.promises import Promise
from cudrv._marshal.scalars import ScalarSlot
from cudrv._residency.model import CLEAN, DIRTY, READ, WRITE, Buffer
from cudrv._residency.residency import Residency
from cudrv._residency.work import Guests
from cudrv._streams import Timeline


class Direct:
    def __init__(
        self, memory: Residency, name: str, function: object, marshaller: Marshaller, loaded: Loaded, stand_in: Finder
    ) -> None:
        self._extras = loaded.uses()
        self._memory = memory
        self._name = name
        self._function = function
        self._marshaller = marshaller
        self._stand_in = stand_in
        self._pointers = [(i, slot) for i, slot in enumerate(marshaller.slots) if isinstance(slot, PointerSlot)]
        self._scalars = [(i, slot) for i, slot in enumerate(marshaller.slots) if isinstance(slot, ScalarSlot)]

    def attempt(self, args: tuple[Any, ...], config: LaunchConfig, stream: Timeline | None) -> bool:
        """False, with no launch made, if this call is for the general path. The caller holds the lock."""
        memory, marshaller = self._memory, self._marshaller
        if memory.dead or memory.lingering:
            memory.catch_up()
        if not memory.quick or _trace.on:
            return False
        values, guests = [*args], None
        resident: list[tuple[Buffer, bool]] = []
        try:
            for position, slot in self._pointers:
                arg, access = args[position], slot.access
                if type(arg) is Promise:
                    arg, access = arg.array, arg.access or access
                    if access & ~slot.access:
                        return False
                if arg is None:
                    values[position] = 0
                elif type(arg) is not DeviceArray and _foreign.is_stock_tensor(arg):
                    ptr, dtype = _foreign.open_tensor(arg, marshaller.ordinal)
                    if ptr % slot.alignments[dtype]:
                        return False
                    values[position], guests = ptr, guests or Guests()
                    guests.add(ptr, arg.nbytes, access, arg)
                else:
                    view = arg if type(arg) is DeviceArray else self._stand_in(arg)
                    buffer = view._buffer
                    if buffer not in memory.lru.order or view._form not in slot.forms or buffer.shared:
                        return False
                    if not (buffer.current is DIRTY or (access == READ and buffer.current is CLEAN)):
                        return False
                    values[position] = buffer.ptr + view._offset
                    resident.append((buffer, access >= WRITE))
            for position, scalar in self._scalars:
                if type(values[position]) not in scalar.plain:
                    values[position] = scalar.convert(values[position])
            marshaller.pack_into(marshaller.buffer, 0, *values)
        except REFUSALS:
            return False
        if guests is None:
            return self._launch(config, stream or memory.streams.home, resident)
        guests.streams[handle := _foreign.torch_stream(marshaller.ordinal)] = None
        timeline = stream or memory.streams.foreign(handle)
        return memory.with_guests(self._name, timeline, guests, lambda: self._launch(config, timeline, resident))

    def _launch(self, config: LaunchConfig, timeline: Timeline, resident: list[tuple[Buffer, bool]]) -> bool:
        memory = self._memory
        for buffer, _ in resident:
            buffer.gate = CLOSED
            memory.lru.touch(buffer)
        contested = memory.streams.begin_all(timeline, [*self._extras, *resident])
        config.hStream = stream = timeline.handle
        try:
            memory.driver.launch(self._name, byref(config), self._function, self._marshaller.parameters, stream)
        except OutOfMemoryError:
            return False
        memory.launches += 1
        memory.streams.finish(timeline, contested)
        if timeline is memory.streams.home:
            for buffer, _ in resident:
                buffer.open_gate()
        return True
