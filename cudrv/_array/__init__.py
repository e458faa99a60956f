"""DeviceArray: a contiguous view of a buffer.

A view keeps its root alive, and the buffer is buried when the root dies.
"""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from cudrv import _foreign, _trace
from cudrv._array import export
from cudrv._array.layout import Layout, check_index, layout_of, parse, parsed
from cudrv._foreign import dlpack
from cudrv._host import Array, geometry, has_gaps, is_native
from cudrv._marshal import Resident, misaligned
from cudrv._marshal.pointers import read_only
from cudrv._residency.forms import form_of
from cudrv._residency.model import READ, WRITE, Buffer, PinKind, Span, host_span
from cudrv._residency.plan import freed_error
from cudrv._residency.residency import Residency, holding
from cudrv._residency.work import Work
from cudrv.state import State, get_state

_new = object.__new__
_frame = sys._getframe


class DeviceArray(Resident):
    """An array on the device, made by `empty`, `zeros`, `asarray` or `use`. It has no arithmetic."""

    __module__ = "cudrv"
    __slots__ = ("__weakref__", "_buffer", "_form", "_layout", "_offset", "_root", "_state")

    _layout: Layout
    _state: State
    _root: "DeviceArray | None"
    _buffer: Buffer
    _offset: int
    _form: int

    def __init__(self) -> None:
        raise TypeError("Make a DeviceArray with cudrv.empty, cudrv.zeros, cudrv.asarray or cudrv.use.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A DeviceArray of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    # Spans

    def _span(self, access: int = READ, alignment: int = 1, name: object = "This array") -> Span:
        if self._buffer.current is None:
            self._state._memory.refresh()  # a closed state is the better explanation
            raise freed_error(name)
        nbytes = self._layout.nbytes
        return Span(self._buffer, self._offset, self._offset + nbytes, nbytes, True, self, access, alignment, name)

    def _argument(self, memory: Residency, access: int, alignment: int, name: object) -> Span:
        if memory is not self._state._memory:
            raise ValueError(f"the array belongs to {self._state!r}. Copy it here with cudrv.asarray(np.asarray(d))")
        if access & WRITE and not self._layout.writeable:
            raise read_only()
        span = self._span(access, alignment, "the array")
        span.name = name
        buffer = span.buffer
        if buffer is not None and span.nbytes and (span.low + (0 if buffer.managed else buffer.ptr)) % alignment:
            raise misaligned(alignment)
        return span

    def _target(self) -> Span:
        if not self._layout.writeable:
            raise ValueError("This DeviceArray is read-only, like the array that it came from. Write to d.copy().")
        return self._span(WRITE)

    # Views

    def _derive(self, view_of: Callable[[Array], Array]) -> Self:
        self._span()
        offset, shape, dtype, contiguous = geometry(self.shape, self.dtype, view_of)
        if not contiguous:
            raise ValueError("A view of a DeviceArray must be contiguous. Index np.asarray(d), or use a kernel.")
        if dtype.hasobject or not is_native(dtype):
            raise TypeError(f"A DeviceArray cannot be viewed as {dtype}.")
        view = _new(type(self))
        view._layout = layout_of(shape, dtype, self._layout.writeable)
        view._state, view._root = self._state, self if self._root is None else self._root
        view._place(self, offset, view_of)
        return view

    def _place(self, parent: Self, offset: int, view_of: Callable[[Array], Array]) -> None:
        self._buffer, self._offset = parent._buffer, parent._offset + offset
        self._form = self._own_form()

    def _own_form(self) -> int:
        """An empty view has none, since it passes as a null pointer."""
        return form_of(self.dtype, self._offset, self._layout.writeable) if self.nbytes else 0

    def __getitem__(self, key: object) -> Self:
        index = check_index(key)
        return self._derive(lambda array: array[index])

    def reshape(self, *shape: Any) -> Self:
        """The same memory in another shape."""
        return self._derive(lambda array: array.reshape(*shape))

    def view(self, dtype: "np.typing.DTypeLike | None" = None) -> Self:
        """The same memory as another dtype."""
        element = self.dtype if dtype is None else np.dtype(dtype)
        return self._derive(lambda array: array.view(element))

    # Contents

    def __array__(self, dtype: "np.typing.DTypeLike | None" = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A DeviceArray reaches NumPy only as a copy.")
        self._state._memory.refuse_if_capturing("Reading a DeviceArray")
        return self._read().astype(self.dtype if dtype is None else dtype, copy=False)

    def _read(self) -> Array:
        span, result = self._span(), np.empty(self.shape, self.dtype)
        if span.nbytes:
            self._state._memory.read(span, result)
        return result

    def item(self) -> Any:
        """The one element, as a Python value."""
        if self.size != 1:
            raise ValueError(f"item needs one element, but this array has {self.size}. Index it first.")
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __eq__(self, other: object) -> bool:
        elements = isinstance(other, DeviceArray) and not (self.shape or other.shape) and self._root is not None
        if elements or isinstance(other, int | float | complex):  # False would be a wrong answer
            raise TypeError("A DeviceArray has no arithmetic. Compare d.item() or np.asarray(d).")
        return NotImplemented

    __hash__ = object.__hash__

    def fill(self, value: object) -> None:
        """Set every element."""
        element = np.zeros((), self.dtype)
        if not np.isscalar(value):
            with contextlib.suppress(TypeError):  # NumPy takes more than can be held, such as a masked array
                _up_to_date(value)
        element[()] = value
        if self._has_others_fields():
            self._assign_fields(element)
        else:
            self._fill(element.tobytes())

    def _underlying_dtype(self) -> np.dtype[Any]:
        return (self if self._root is None else self._root).dtype

    def _has_others_fields(self) -> bool:
        """Might the gaps in its elements hold data, as in `a[["x", "z"]]`?"""
        if self.dtype.names is None or not has_gaps(self.dtype):
            return False
        return (underlying := self._underlying_dtype()).names is not None and underlying != self.dtype

    def _assign_fields(self, value: object) -> None:
        """By way of the host, since the device's copies and fills take whole elements."""
        raw = self.reshape(-1).view(np.uint8)
        data = np.asarray(raw)
        data.view(self.dtype).reshape(self.shape)[...] = value
        raw._write(data)

    def _fill(self, pattern: bytes) -> None:
        span, driver = self._target(), self._state._memory.driver
        if span.nbytes:
            work = Work("fill", [span], lambda at, stream: driver.fill(at[0], pattern, span.nbytes, stream))
            self._state._memory.call(work)

    def copy(self) -> "DeviceArray":
        """A new array on the same device, with the same contents."""
        self._span()
        result = _allocate(self._state, layout_of(self.shape, self.dtype))
        result._copy_from(self)
        return result

    def _copy_from(self, source: "DeviceArray") -> None:
        to, start, driver = self._target(), source._span(), self._state._memory.driver
        if _overlap(to, start):
            start = source.copy()._span()
        if to.nbytes:
            work = Work("copy", [to, start], lambda at, stream: driver.copy(at[0], at[1], to.nbytes, stream))
            self._state._memory.call(work)

    def __setitem__(self, key: object, value: object) -> None:
        target = self[key]
        if isinstance(value, np.generic):  # a conversion to an array would wrap where NumPy's assignment raises
            target.fill(value)
            return
        if self.dtype != np.uint16 and _foreign.loses_bfloat16(value):
            raise TypeError(f"bfloat16 converts to {self.dtype} only with ml_dtypes. Run: pip install ml_dtypes")
        if not isinstance(value, DeviceArray) and _foreign.on_device(value):
            with self._state:
                value = asarray(value)
        if target._has_others_fields():
            target._assign_fields(np.asarray(_up_to_date(value), self.dtype))
            return
        if isinstance(value, DeviceArray):
            if value._state is self._state and (value.shape, value.dtype) == (target.shape, target.dtype):
                target._copy_from(value)
                return
            value = np.asarray(value)
        source = np.asarray(_up_to_date(value), self.dtype)
        while source.ndim > target.ndim and len(source) == 1:
            source = source[0, ...]
        if not source.ndim:
            target._fill(source.tobytes())
            return
        try:
            source = np.broadcast_to(source, target.shape)
        except ValueError:
            raise ValueError(f"An array of shape {source.shape} cannot be broadcast to {target.shape}.") from None
        target._write(source)

    def _write(self, source: Array) -> None:
        span, memory = self._target(), self._state._memory
        memory.refuse_if_capturing("Copying a host array to the device")
        if span.nbytes:
            origin = host_span(source)
            if origin.low < span.high and span.low < origin.high:
                origin = host_span(source.copy())
            memory.write(span, origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (np.asarray(self),)

    # Sharing

    def _pin(self, holder: object, kind: PinKind) -> int:
        span = self._span()
        return self._state._memory.pin(span, holder, kind) if span.nbytes else 0

    @property
    def ptr(self) -> int:
        """The device address, which from now on stays fixed. Name the array in the `uses=` of each launch."""
        return self._pin(self if self._root is None else self._root, PinKind.POINTER)

    def _export(self, holder: object) -> int:
        return self._pin(holder, PinKind.EXPORT if self._layout.writeable else PinKind.READ_EXPORT)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self._export(self), not self._layout.writeable),
            "strides": None,
            "stream": None,  # every stream of the context has been made to wait already
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._state.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Whichever `stream` is named, it waits for our work, as do all the others of the context."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"This array is on CUDA device {self._state.device.ordinal}, not on {dl_device}.")
            return np.asarray(self).__dlpack__(max_version=max_version)
        export.carrier_dtype(self.dtype)
        lender = self.copy() if copy else self
        loan = export.Loan(lender)
        ptr, ordinal = lender._export(loan), self._state.device.ordinal
        return export.capsule(loan, ptr, self.shape, self.dtype, lender._layout.writeable, ordinal, max_version)


def _overlap(first: Span, second: Span) -> bool:
    """Might they? Another library's array can be an alias of any memory that is shared."""
    if first.buffer is second.buffer:
        return first.low < second.high and second.low < first.high
    buffers = [span.buffer for span in (first, second) if span.buffer is not None]
    return all(buffer.shared for buffer in buffers) and not all(buffer.managed for buffer in buffers)


def current(array: Array) -> Array:
    """`array`, with any results that are due to it written back."""
    span = host_span(array)
    for memory in holding(span):
        memory.refuse_if_capturing("Reading a resident array")
        memory.peek(span)
    return array


def _up_to_date(value: object) -> object:
    """Ready for NumPy to read: an array, or nested lists that may hold some."""
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                _up_to_date(item)
        return value
    array = None if isinstance(value, DeviceArray | bytes) else _foreign.host_array(value, shared=False)
    return value if array is None else current(array)


def _blank(state: State, layout: Layout) -> DeviceArray:
    array = _new(DeviceArray)
    array._layout, array._state, array._root, array._offset = layout, state, None, 0
    array._form = form_of(layout.dtype, 0, layout.writeable)
    return array


def _allocate(state: State, layout: Layout) -> DeviceArray:
    array = _blank(state, layout)
    array._buffer = state._memory.allocate(array, layout.nbytes, _trace.user_site())
    return array


def empty(shape: int | tuple[int, ...], dtype: "np.typing.DTypeLike" = np.float64) -> DeviceArray:
    """A DeviceArray whose elements are not set."""
    # `_allocate`, with all that can be remembered looked up instead.
    array = _new(DeviceArray)
    try:
        array._layout, nbytes, array._form = parsed[shape, dtype]
    except (KeyError, TypeError):
        array._layout, nbytes, array._form = parse(shape, dtype)
    array._state = state = get_state()
    array._root = None
    array._offset = 0
    try:
        caller = _frame(1)
        site: _trace.Site = (caller.f_code, caller.f_lasti)
    except ValueError:  # it is a thread's own function
        site = None
    array._buffer = state._memory.allocate(array, nbytes, site)
    return array


def zeros(shape: int | tuple[int, ...], dtype: "np.typing.DTypeLike" = np.float64) -> DeviceArray:
    """A DeviceArray of zero bytes."""
    array = _allocate(get_state(), parse(shape, dtype)[0])
    array._fill(b"\0")
    return array


def asarray(a: object) -> DeviceArray:
    """Copy a host array to the device, or share another library's device array."""
    if isinstance(a, DeviceArray):
        return a
    state = get_state()
    try:
        foreign = _foreign.device_array(a, state._memory.streams, state.device.ordinal)
        host = None if foreign else _foreign.host_array(a, shared=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"asarray cannot take this array: {error}.") from None
    if _foreign.loses_bfloat16(a):
        message = "Without ml_dtypes, this bfloat16 array is uint16 to all but kernels. Run: pip install ml_dtypes"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if foreign is not None:
        array = _blank(state, layout_of(tuple(foreign.shape), foreign.dtype, foreign.writeable))
        array._buffer = state._memory.adopt(array, foreign.ptr, array.nbytes, foreign.keep)
        return array
    host = np.asarray(_up_to_date(a if host is None else host))
    state._memory.refuse_if_capturing("cudrv.asarray of a host array")
    array = _allocate(state, parse(host.shape, host.dtype.newbyteorder("="))[0])
    array._write(host)
    return array
