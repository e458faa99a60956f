"""`state.memory_table`: the public face of the table that the state's calls go through."""

from collections.abc import Callable
from typing import TypeVar

from cudrv._errors import OutOfMemoryError
from cudrv._held import guards
from cudrv._host import Array
from cudrv._residency.buffer import PinKind
from cudrv._residency.residency import Residency
from cudrv._residency.span import READ, WRITE, Span
from cudrv._signals import reraise_if_signalled
from cudrv.table import MemoryTable, StableArray, make_stable_array

T = TypeVar("T")


class StateTable(MemoryTable):
    """A state's `MemoryTable`. Asking for a resident array's pointer pins the array, so that it cannot go stale."""

    def __init__(self, memory: Residency) -> None:
        self._memory, self._table = memory, memory.table

    def _operation(self, action: Callable[[], T]) -> T:
        return self._memory.lock.run(action)

    def _resident(self, array: Array) -> Span | None:
        _, address, nbytes = make_stable_array(array)
        access = READ | WRITE if guards.writeable(array) else READ
        span = Span(None, address, address + nbytes, nbytes, True, array, access)
        return span if self._memory.buffers.find(span) else None

    def _lookup(self, array: Array) -> int | None:
        if self._entry(make_stable_array(array)) is not None or (span := self._resident(array)) is None:
            return super()._lookup(array)
        buffer, _ = self._memory.buffers.locate(span)
        return self._memory.pins.pin(span, buffer.host, PinKind.POINTER, outlasts_holds=False)[1]

    def _malloc(self, array: Array, n: int | None) -> int | None:
        if self._entry(make_stable_array(array)) is not None or self._resident(array) is None:
            return super()._malloc(array, n)
        if n is not None and not 0 <= n <= array.size:
            raise ValueError(f"malloc: this array is resident, in a block for {array.size} elements. Free it first.")
        try:
            return self._lookup(array)
        except OutOfMemoryError as error:
            reraise_if_signalled(error)
            return None

    def _insert_unmanaged(self, array: Array, ptr: int) -> None:
        if self._resident(array) is not None:
            raise ValueError("insert_unmanaged: this array is resident. Free it first.")
        super()._insert_unmanaged(array, ptr)

    def free_stable(self, key: StableArray) -> None:
        """For a resident array that has no entry of the user's own, this is `cudrv.free`."""
        span = Span(None, key.address, key.address + key.nbytes, key.nbytes, True, None)

        def is_resident() -> bool:
            arrays = [hold.memory() for buffer in self._memory.buffers.touched(span) for hold in buffer.holds]
            serials = {make_stable_array(array).serial for array in arrays if array is not None and array.flags.forc}
            return self._entry(key) is None and key.serial in serials

        if self._operation(is_resident):
            self._memory.free(span)
        else:
            super().free_stable(key)

    def reclaim(self) -> None:
        self._operation(self._memory.reclaim)
