"""Writing a DeviceArray: filling it, copying another into it, and assigning host values to it."""

import numpy as np

from cudrv._array import strided
from cudrv._array.fetching import fetched
from cudrv._array.layout import Layout
from cudrv._array.view import View
from cudrv._call.capture import refuse_if_capturing
from cudrv._call.execute import execute
from cudrv._call.work import Queue, Work
from cudrv._foreign.device import on_device
from cudrv._foreign.host import host_array
from cudrv._host import Array, has_gaps
from cudrv._residency.span import Span, host_span
from cudrv._signals import tolerating


def up_to_date(value: object) -> object:
    """Fetch the results that are due to an array, or to the arrays in nested lists, so that NumPy can read `value`."""
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                up_to_date(item)
        return value
    array = None if isinstance(value, bytes) or on_device(value) else host_array(value, written=False)
    return value if array is None else fetched(array)


def _fill_range(queue: Queue, ptr: int, pattern: bytes, nbytes: int) -> None:
    """Queue the memsets and copies that fill `nbytes` at `ptr` with repeats of `pattern`."""
    for width in (1, 2, 4):
        if ptr % width == 0 and pattern == pattern[:width] * (len(pattern) // width):
            queue.memset(ptr, int.from_bytes(pattern[:width], "little"), width, nbytes // width)
            return
    # No memset is wide enough, so write one element in pieces, and then keep doubling it.
    width = 4 if ptr % 4 == len(pattern) % 4 == 0 else 1
    for offset in range(0, len(pattern), width):
        _fill_range(queue, ptr + offset, pattern[offset : offset + width], width)
    filled = len(pattern)
    while filled < nbytes:
        queue.copy(ptr + filled, ptr, min(filled, nbytes - filled))
        filled *= 2


def fill_bytes(view: View, pattern: bytes) -> None:
    """Set every element of `view` to the bytes of `pattern`, which are repeated if the element is longer."""
    span, layout = view.span_to_write(), view.layout
    if layout.extent > layout.nbytes:
        fill_bytes(element := View.allocate(view.runtime, Layout((), view.dtype)), pattern)
        source = strided.Operand(element.span(), 0, [0] * len(layout.shape))
        strided.copy(view.runtime, layout.shape, view.dtype.itemsize, view.operand(span), source)
    elif span.nbytes:
        execute(
            view.runtime.memory, Work("fill", [span], lambda at, queue: _fill_range(queue, at[0], pattern, span.nbytes))
        )


def fill(view: View, value: object) -> None:
    element = np.zeros((), view.dtype)
    if not np.isscalar(value):
        with tolerating(TypeError):  # NumPy takes more than can be held, such as a masked array
            up_to_date(value)
    element[()] = value
    assign(view, element)


def _gaps_may_hold_data(view: View) -> bool:
    """Might the gaps in its elements hold data, as in `a[["x", "z"]]`?"""
    if view.dtype.names is None or not has_gaps(view.dtype):
        return False
    return (underlying := view.underlying_dtype()).names is not None and underlying != view.dtype


def _overlap(first: Span, second: Span) -> bool:
    """Might two spans share bytes? Another library's array can be an alias of any memory that it can reach."""
    if first.buffer is second.buffer:
        return first.low < second.high and second.low < first.high
    buffers = [span.buffer for span in (first, second) if span.buffer is not None]
    return all(buffer.external for buffer in buffers) and not all(buffer.managed for buffer in buffers)


def copy_of(view: View) -> View:
    view.check_not_freed()
    result = View.allocate(view.runtime, Layout(view.layout.shape, view.dtype))
    _copy(result, view)
    return result


def _copy(target: View, source: View) -> None:
    to, start = target.span_to_write(), source.span()
    if _overlap(to, start):
        start = (source := copy_of(source)).span()
    if not (target.layout.contiguous and source.layout.contiguous):
        shape, itemsize = target.layout.shape, target.dtype.itemsize
        strided.copy(target.runtime, shape, itemsize, target.operand(to), source.operand(start))
    elif to.nbytes:
        execute(target.runtime.memory, Work("copy", [to, start], lambda at, queue: queue.copy(at[0], at[1], to.nbytes)))


def assign(target: View, value: object) -> None:
    """Do `target[...] = value`, where `value` is a View or anything that NumPy can read."""
    if isinstance(value, View):
        alike = (value.runtime, value.layout.shape, value.dtype) == (target.runtime, target.layout.shape, target.dtype)
        if alike and not _gaps_may_hold_data(target):
            _copy(target, value)
            return
        value = value.read()
    source = np.asarray(up_to_date(value), target.dtype)
    shape = target.layout.shape
    if _gaps_may_hold_data(target):  # by way of the host, since the device's copies and fills take whole elements
        raw = target.derive(lambda array: array[..., None].view(np.uint8))
        data = raw.read()
        data.view(target.dtype).reshape(shape)[...] = source
        upload(raw, data)
        return
    while source.ndim > len(shape) and len(source) == 1:
        source = source[0, ...]
    if not source.ndim:
        fill_bytes(target, source.tobytes())
    elif source.ndim > len(shape) or any(a not in (1, b) for a, b in zip(source.shape[::-1], shape[::-1])):  # noqa: B905
        raise ValueError(f"An array of shape {source.shape} cannot be broadcast to {shape}.")
    else:
        upload(target, np.broadcast_to(source, shape))


def upload(view: View, source: Array) -> None:
    """Copy a host array of the same shape and dtype into `view`."""
    span, memory = view.span_to_write(), view.runtime.memory
    refuse_if_capturing("Copying a host array to the device")
    if not view.layout.contiguous:
        upload(packed := View.allocate(view.runtime, Layout(view.layout.shape, view.dtype)), source)
        _copy(view, packed)
    elif span.nbytes:
        origin = host_span(source)
        if origin.low < span.high and span.low < origin.high:
            origin = host_span(source.copy())
        memory.lock.run(memory.arrays.write, span, origin)
