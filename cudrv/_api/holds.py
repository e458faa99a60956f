"""Asking for residency: `run`, `use`, `peek` and `free`."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, overload

import numpy as np

from cudrv._array import held_methods
from cudrv._array.device_array import DeviceArray, empty, view_of, wrap
from cudrv._array.fetching import fetched
from cudrv._array.layout import Layout
from cudrv._array.view import HeldView
from cudrv._call import capture
from cudrv._foreign import torch
from cudrv._foreign.device import on_device
from cudrv._foreign.host import host_array
from cudrv._held import guards
from cudrv._host import Array, is_native
from cudrv._locks import may_wait
from cudrv._marshal.promises import Promise
from cudrv._residency.buffer import Hold, HoldKind
from cudrv._residency.lru import Lease
from cudrv._residency.residency import Residency, holding, refuse_if_elsewhere
from cudrv._residency.span import host_span
from cudrv._signals import reraise_if_signalled
from cudrv.state import get_runtime

T = TypeVar("T")

held_methods.install()


def on_host(value: object, call: str) -> Array | None:
    """Return the argument of `cudrv.<call>` as a NumPy array, or None if it is another library's device array."""
    if not isinstance(value, np.ndarray) and on_device(value):
        return None
    try:
        array = host_array(value, written=call != "peek")
    except (TypeError, ValueError) as error:
        reraise_if_signalled(error)
        raise type(error)(f"cudrv.{call} cannot take this array: {error}.") from None
    if array is None:
        advice = ""
        if isinstance(value, Promise):
            advice = " readonly, writeonly and packed go around a kernel's arguments."
        elif call == "run" and isinstance(value, list | tuple):
            advice = " For a list of them, write cudrv.run(*arrays)."
        raise TypeError(f"cudrv.{call} takes arrays, not {type(value).__name__}.{advice}")
    return array


def _make_hold(memory: Residency, value: object, array: Array, kind: HoldKind) -> Hold:
    """Check that `array`, our view of the user's `value`, can be held, and make its hold, which is not yet acquired."""
    span = host_span(array, name="This array")
    if not span.dense:
        if not is_native(array.dtype):
            problem, fix = "byte-swapped", "b = a.astype(a.dtype.newbyteorder('='), order='C')"
        elif array.flags.f_contiguous:
            problem, fix = "in Fortran order", "a.T, or b = np.ascontiguousarray(a)"
        else:
            problem, fix = "not contiguous", "the array that it is a view of, or b = np.ascontiguousarray(a)"
        raise ValueError(
            f"cudrv.{kind.value} cannot hold an array that is {problem}. Hold {fix}, and use b from then on."
        )
    refuse_if_elsewhere(span, memory)
    hold = memory.holds.make(span, kind, None if value is array else value)
    hold.write_through |= torch.is_tensor(guards.owner_of(array).base)
    hold.on_write = torch.write_listener(value)
    return hold


def end_block(step: Callable[[], None], failure: BaseException | None) -> None:
    """End a `with` block without hiding its own exception."""
    try:
        step()
    except Exception as error:
        reraise_if_signalled(error)
        if failure is None:
            raise
        if str(error) != str(failure):
            failure.add_note(f"Ending the cudrv block failed too: {error}")


class _Run:
    """The block that `run` returns. It may be entered more than once, so it keeps a stack of its entries."""

    def __init__(self, arrays: tuple[object, ...]) -> None:
        self._arrays = arrays
        self._entered: list[tuple[Residency, list[Hold], set[Lease]]] = []

    def __enter__(self) -> None:
        memory, holds = get_runtime().memory, dict[Hold, Array]()
        for value in self._arrays:
            if isinstance(value, DeviceArray):
                (view := view_of(value)).check_not_freed()
                source, array = (view.source, view.elements()) if isinstance(view, HeldView) else (None, None)
                source = array if isinstance(source, np.ndarray) else source
            else:
                source, array = value, on_host(value, "run")
            if array is not None and array.nbytes:
                holds[hold := _make_hold(memory, source, array, HoldKind.RUN)] = array
                hold.block = weakref.ref(self)
        try:
            # Read-only views go first: after their owner they would look as if the freeze had made them so.
            memory.lock.run(memory.holds.acquire, dict(sorted(holds.items(), key=lambda item: item[1].flags.writeable)))
            self._entered += [(memory, list(holds), memory.lru.leases.copy())]
        except BaseException as error:
            end_block(lambda: memory.end_run(list(holds)), error)
            raise

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        memory, holds, leases = self._entered[-1]
        del self._entered[-1]
        try:
            recording = capture.current() if capture.recordings and failure is None else None
            unwritten = recording is not None and recording.writes_only_holders(holds)
            end_block(lambda: memory.end_run(holds), failure)
        finally:
            for hold in holds:  # any that could not be ended stay resident, until `free`
                hold.kind = HoldKind.USE
        if memory.lru.leases and may_wait():
            end_block(lambda: memory.lock.run(memory.lru.check_leases, leases), failure)
        if unwritten:
            message = "This run has ended inside a capture, so its arrays lack the results. Put it around the capture."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def run(*arrays: object) -> contextlib.AbstractContextManager[None]:
    """Keep NumPy arrays on the device for a `with` block, so that the calls in it do not copy them.

        with cudrv.run(a, b):
            for _ in range(1000):
                step[grid, block](a, b)

    Each of `arrays` is uploaded when a kernel first needs it. Its results come back when it is read, and when the block
    ends. Meanwhile it is frozen on the host: write to it inside `modify`. Blocks may nest.

    Raises:
        ValueError: An array is not C-contiguous, or is byte-swapped.
        Error: At the end, if something wrote an array on the host in spite of the freeze.
    """
    return _Run(arrays)


def use(a: object) -> DeviceArray:
    """Upload the NumPy array `a` now, and keep it on the device until `free(a)` or until it dies.

    Calls then take `a` and its views without copying, and reading it fetches their results. Meanwhile it is frozen on
    the host: write to it inside `modify`. For a DeviceArray that was spilled, this brings it back to the device.

    Returns:
        A DeviceArray of the same data, for other libraries. It keeps `a` alive, and dropping it ends nothing.

    Raises:
        ValueError: The array is not C-contiguous, or is byte-swapped.
        OutOfMemoryError: It does not fit on the device.
    """
    if isinstance(a, DeviceArray):
        span, memory = view_of(a).span(), view_of(a).runtime.memory
        if span.nbytes:
            memory.lock.run(memory.buffers.fetch, span)
        return a
    array = on_host(a, "use")
    if array is None:
        raise TypeError("This array is on the device already. Pass it as it is, or share it with cudrv.asarray.")
    if not array.nbytes:
        return empty(array.shape, array.dtype)
    runtime = get_runtime()
    memory = runtime.memory
    view = HeldView.without_buffer(runtime, Layout(array.shape, array.dtype, guards.writeable(array)))
    view.attach(memory.lock.run(memory.use, host_span(array), _make_hold(memory, a, array, HoldKind.USE)), array, a)
    return wrap(view)


@overload
def peek(a: DeviceArray) -> Array: ...
@overload
def peek(a: T) -> T: ...
def peek(a: Any) -> Any:
    """Wait for the kernels that write the array `a`, and download their results. It stays on the device.

    Reading a held array does this by itself. `peek` is for C code that insists on an ndarray: `f.write(cudrv.peek(a))`.

    Returns:
        `a` itself or, while it is exported to another library, an ordinary view of it. For a DeviceArray, the host
        array that was given to `use` or, if there is none, a read-only copy.
    """
    if not isinstance(a, DeviceArray):
        array = on_host(a, "peek")
        current = None if array is None else fetched(array)
        return current if array is a else a
    (view := view_of(a)).check_not_freed()
    if isinstance(view, HeldView):
        return fetched(view.host)
    copy = view.read()
    copy.flags.writeable = False  # a write to it would be lost
    return copy


def free(a: object) -> None:
    """End `use` for all the memory that the array `a` overlaps: write its results back, thaw it, and free its block.

    A DeviceArray and all its views raise from then on. Freeing a plain array, or freeing twice, does nothing. Memory
    that a `run` also holds stays on the device until that block ends.

    Raises:
        Error: A graph or another library still has the memory.
    """
    if isinstance(a, DeviceArray):
        if (view := view_of(a)).freed:
            return
        span, memories = view.span(), [view.runtime.memory]
    elif (array := on_host(a, "free")) is not None:
        span = host_span(array)
        memories = holding(span)
    else:
        return
    for memory in memories:
        capture.refuse_if_capturing("cudrv.free")
        memory.free(span)
