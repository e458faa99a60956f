"""Asking for residency: `run`, `use`, `peek`, `modify` and `free`."""

import contextlib
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, overload

import numpy as np

from cudrv import _foreign
from cudrv._array import DeviceArray, current, empty
from cudrv._array.held import HeldArray
from cudrv._host import Array, is_native
from cudrv._lru import Lease
from cudrv._marshal.promises import Promise
from cudrv._residency import everyone, freeze
from cudrv._residency.model import Buffer, Hold, HoldKind, Span, host_span
from cudrv._residency.residency import Residency, holding
from cudrv.state import State, get_state

T = TypeVar("T")


def _host(value: object, call: str) -> Array | None:
    """None for another library's device array, which is always resident and current."""
    if not isinstance(value, np.ndarray) and _foreign.on_device(value):
        return None
    try:
        array = _foreign.host_array(value, shared=call != "peek")
    except (TypeError, ValueError) as error:
        raise type(error)(f"cudrv.{call} cannot take this array: {error}.") from None
    if array is None:
        advice = ""
        if isinstance(value, Promise):
            advice = " readonly, writeonly and packed go around a kernel's arguments."
        elif call == "run" and isinstance(value, list | tuple):
            advice = " For a list of them, write cudrv.run(*arrays)."
        raise TypeError(f"cudrv.{call} takes arrays, not {type(value).__name__}.{advice}")
    return array


def _holdable(array: Array, state: State, call: str) -> Span:
    span = host_span(array, name="This array")
    if not span.dense:
        if not is_native(array.dtype):
            problem, fix = "byte-swapped", "a.astype(a.dtype.newbyteorder('='), order='C')"
        elif array.flags.f_contiguous:
            problem, fix = "in Fortran order", "a.T, or np.ascontiguousarray(a)"
        else:
            problem, fix = "not contiguous", "np.ascontiguousarray(a), or the array that it is a view of"
        raise ValueError(f"cudrv.{call} cannot hold an array that is {problem}. Hold {fix}.")
    state._memory.refuse_if_elsewhere(span)
    return span


def _finish(step: Callable[[], None], failure: BaseException | None) -> None:
    """End a block without hiding its own exception."""
    try:
        step()
    except Exception as error:
        if failure is None:
            raise
        if str(error) != str(failure):
            failure.add_note(f"Ending the cudrv block failed too: {error}")


class _Run:
    def __init__(self, arrays: tuple[object, ...]) -> None:
        self._arrays = arrays
        self._entered: list[tuple[State, list[Hold], set[Lease[Buffer]]]] = []

    def __enter__(self) -> None:
        state, spans = get_state(), []
        for value in self._arrays:
            if isinstance(value, DeviceArray):
                value._span()
                value = value._elements() if isinstance(value, HeldArray) else None
            else:
                value = _host(value, "run")
            if value is not None and value.nbytes:
                spans.append(_holdable(value, state, "run"))
        holds: list[Hold] = []
        try:
            state._memory.hold(spans, self, holds)
            self._entered += [(state, holds, set(state._memory.lru.leases))]
        except BaseException as error:
            _finish(lambda: state._memory.release(holds), error)
            raise

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        state, holds, leases = self._entered[-1]
        del self._entered[-1]
        memory = state._memory
        try:
            unwritten = memory.recordings and failure is None and memory.captured_a_write(holds)
            _finish(lambda: memory.release(holds), failure)
        finally:
            for hold in holds:  # any that could not be ended stay resident, until `free`
                hold.kind = HoldKind.USE
        if memory.lru.leases and not memory.nested():
            _finish(lambda: memory.exclusively(lambda: memory.lru.check_leases(leases)), failure)
        if unwritten:
            message = "This run has ended inside a capture, so its arrays lack the results. Put it around the capture."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def run(*arrays: object) -> contextlib.AbstractContextManager[None]:
    """Keep arrays on the device, and frozen on the host, for a `with` block. Results come back at its end."""
    return _Run(arrays)


def use(a: object) -> DeviceArray:
    """Upload an array and keep it on the device, and frozen on the host, until `free` or until it dies."""
    if isinstance(a, DeviceArray):
        span = a._span()
        if span.nbytes:
            a._state._memory.fetch(span)
        return a
    array = _host(a, "use")
    if array is None:
        raise TypeError("This array is on the device already. Pass it as it is, or share it with cudrv.asarray.")
    if not array.nbytes:
        return empty(array.shape, array.dtype)
    state = get_state()
    span, writeable = _holdable(array, state, "use"), freeze.writeable(array)
    hold = state._memory.use(span)
    if array is not a:  # nothing else keeps our view of another kind of array alive
        hold.strong = array
    return HeldArray.of(state, hold, array, writeable)


@overload
def peek(a: DeviceArray) -> Array: ...
@overload
def peek(a: T) -> T: ...
def peek(a: Any) -> Any:
    """Bring an array up to date, and return it. For a DeviceArray: its host array or, if it has none, a copy."""
    if isinstance(a, HeldArray):
        a._span()
        return current(a._host)
    if isinstance(a, DeviceArray):
        return np.asarray(a)
    if (array := _host(a, "peek")) is not None:
        current(array)
    return a


def free(a: object) -> None:
    """End `use` on all that `a` overlaps: write back, thaw, and free the device memory. Idempotent."""
    if isinstance(a, DeviceArray):
        if (a._hold._buffer if isinstance(a, HeldArray) else a._buffer.current) is None:
            return
        span, memories = a._span(), [a._state._memory]
    elif (array := _host(a, "free")) is not None:
        span = host_span(array)
        memories = holding(span)
    else:
        return
    for memory in memories:
        memory.refuse_if_capturing("cudrv.free")
        memory.free(span)


class _Modify:
    def __init__(self, value: object) -> None:
        self._value = value
        self._edits: list[tuple[Residency, list[tuple[int, int]]]] = []
        self._view: Array | None = None

    def __enter__(self) -> Array:
        value = self._value
        if isinstance(value, DeviceArray):
            self._span = value._target()
            holders = memories = [value._state._memory]
            array = value._elements() if isinstance(value, HeldArray) else None
        else:
            array = _host(value, "modify")
            if array is None:
                raise TypeError("cudrv.modify cannot take another library's device array. Pass cudrv.asarray(a).")
            if not freeze.writeable(array):
                raise ValueError("cudrv.modify cannot take an array that is read-only in itself. Modify a copy.")
            self._span = host_span(array)
            # Plain memory too is edited in every state, since the block may go on to hold it.
            holders = holding(self._span)
            memories = [memory for memory in everyone if memory in holders or memory.driver.fault is None]
        try:
            for memory in holders:
                memory.refuse_if_capturing("cudrv.modify")
            for memory in memories if self._span.nbytes else ():
                self._edits.append((memory, []))
                memory.begin_edit(self._span, self._edits[-1][1])
            self._view = self._storage_view() if array is None else freeze.writeable_view(array)
            freeze.editing[id(self._view)] = self._view
        except BaseException as error:
            _finish(self._end, error)
            raise
        return self._view

    def _storage_view(self) -> Array:
        span, like = self._span, self._span.array
        host = span.buffer.host if span.buffer is not None else None
        if host is None or host.storage is None:
            return np.empty(like.shape, like.dtype)
        return np.ndarray(like.shape, like.dtype, host.storage, span.low)

    def _end(self) -> None:
        if self._view is not None:
            freeze.editing.pop(id(self._view), None)
            if self._span.buffer is not None or holding(self._span):
                self._view.flags.writeable = False  # later writes would not reach the device
        for memory, opened in self._edits:
            memory.end_edit(self._span, opened)
        self._edits.clear()

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        _finish(self._end, failure)


def modify(a: object) -> contextlib.AbstractContextManager[Array]:
    """`with modify(a) as view:` gives a current, writeable view, whose changes reach the device."""
    return _Modify(a)
