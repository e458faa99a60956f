"""What a DeviceArray is inside: a view of a buffer, or of held host memory.

A view keeps its root alive, and the buffer is finalised when the root dies.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cudrv import _trace
from cudrv._array import strided
from cudrv._array.layout import Layout
from cudrv._call.capture import refuse_if_capturing
from cudrv._errors import OutOfMemoryError
from cudrv._held.guards import owner_of
from cudrv._host import Array, address_of, alias_of, is_native
from cudrv._residency.buffer import DIRTY, Buffer, Hold, PinKind
from cudrv._residency.span import READ, WRITE, Span, freed_error
from cudrv._runtime import Runtime
from cudrv._signals import tolerating

_CHEAP_TO_READ = 64 << 10  # bytes


class View:
    """Some elements of a buffer. `root` is the view that owns the buffer, or None if this one does."""

    __slots__ = ("__weakref__", "buffer", "layout", "offset", "root", "runtime", "signature")

    layout: Layout
    runtime: Runtime
    root: "View | None"
    buffer: Buffer
    offset: int  # of the element whose indexes are all zero
    signature: int  # 0 for an empty view, which passes as a null pointer

    @classmethod
    def without_buffer(cls, runtime: Runtime, layout: Layout) -> Self:
        view = cls()
        view.runtime, view.layout, view.root, view.offset = runtime, layout, None, 0
        view.signature = layout.signature(0)
        return view

    @classmethod
    def allocate(cls, runtime: Runtime, layout: Layout) -> Self:
        view = cls.without_buffer(runtime, layout)
        view.buffer = runtime.memory.arrays.allocate(view, layout.nbytes, _trace.user_site())
        return view

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def freed(self) -> bool:
        return self.buffer.current is None

    def check_not_freed(self, name: object = "This array") -> None:
        if self.freed:
            self.runtime.memory.refresh()  # a closed state or a sticky error is the better explanation
            raise freed_error(name)

    def span(self, access: int = READ, alignment: int = 1, name: object = "This array") -> Span:
        """Return the bytes that it covers. A strided view's include the gaps, whose contents must survive a write."""
        self.check_not_freed()
        (buffer, start), layout = self.start(), self.layout
        low, extent = start - layout.first, layout.extent
        access |= READ * (extent > layout.nbytes)
        return Span(buffer, low, low + extent, extent, True, self, access, alignment, name)

    def start(self) -> tuple[Buffer | None, int]:
        """Return the buffer and the offset of element zero. For held memory they are None and its host address."""
        return self.buffer, self.offset

    def operand(self, span: Span) -> strided.Operand:
        return strided.Operand(span, self.layout.first, self.layout.strides)

    def span_to_write(self) -> Span:
        if not self.layout.writeable:
            raise ValueError("This DeviceArray is read-only, like the array that it came from. Write to d.copy().")
        return self.span(WRITE)

    def derive(self, view_of: Callable[[Array], Array]) -> Self:
        """Make a view of this one, as `view_of` would make a view of a NumPy array."""
        self.check_not_freed()
        layout, offset = self.layout.derive(view_of)
        if layout.dtype.hasobject or not is_native(layout.dtype):
            raise TypeError(f"A DeviceArray cannot be viewed as {layout.dtype}.")
        view = type(self)()
        view.runtime, view.layout, view.root = self.runtime, layout, self.root or self
        view.place(self, offset, view_of)
        return view

    def place(self, parent: Self, offset: int, view_of: Callable[[Array], Array]) -> None:
        """Point a new view at its elements, which begin `offset` bytes from those of `parent`."""
        self.buffer, self.offset = parent.buffer, parent.offset + offset
        self.signature = self.layout.nbytes and self.layout.signature(self.offset)

    def underlying_dtype(self) -> np.dtype[Any]:
        return (self.root or self).dtype

    def read(self) -> Array:
        """Return a NumPy copy of its present contents."""
        refuse_if_capturing("Reading a DeviceArray")
        span, layout, memory = self.span(), self.layout, self.runtime.memory
        if layout.extent > max(2 * layout.nbytes, _CHEAP_TO_READ) and self.buffer.current is DIRTY:
            with tolerating(OutOfMemoryError):  # gather it on the device, so that the gaps do not come down
                packed = View.allocate(self.runtime, Layout(layout.shape, self.dtype))
                target = packed.operand(packed.span(WRITE))
                strided.copy(self.runtime, layout.shape, self.dtype.itemsize, target, self.operand(span))
                return packed.read()
        result = np.empty(layout.shape, self.dtype) if layout.contiguous else np.empty(layout.extent, np.uint8)
        if span.nbytes:
            memory.lock.run(memory.arrays.read, span, result)
        return result if layout.contiguous else layout.over(result).copy()

    def pin(self, holder: object, kind: PinKind) -> int:
        """Return its device address, which then stays fixed for as long as `holder` lives."""
        span, memory = self.span(READ | WRITE * self.layout.writeable), self.runtime.memory
        return memory.lock.run(memory.pins.pin, span, holder, kind)[1] + self.layout.first if span.nbytes else 0


class HeldView(View):
    """What `use` returns. It is a view of a hold, because the buffer behind a hold can change."""

    __slots__ = ("hold", "host", "source")

    hold: Hold
    host: Array
    source: object  # what the user gave to `use`, which this keeps alive

    @property
    def freed(self) -> bool:
        return self.hold.buffer is None

    def place(self, parent: Self, offset: int, view_of: Callable[[Array], Array]) -> None:
        self.attach(parent.hold, view_of(parent.elements()), parent.source)

    def attach(self, hold: Hold, host: Array, source: object) -> None:
        self.hold, self.host, self.source, self.signature = hold, host, source, 0
        self.buffer = None  # type: ignore[assignment]

    def find_buffer(self) -> bool:
        """Bring `buffer`, `offset` and `signature` up to date, for a launcher. The caller holds the lock."""
        if (buffer := self.hold.buffer) is None or not self.layout.nbytes:
            return False
        self.offset = address_of(self.host) - buffer.address
        self.signature = self.layout.signature(self.offset, HeldView)
        self.buffer = buffer
        return True

    def elements(self) -> Array:
        """Return the host array with the shape and dtype that it had when it was held, since users can assign those."""
        host = self.host if self.host.__class__ is np.ndarray else self.host.view(np.ndarray)
        if (host.shape, host.dtype) != (self.layout.shape, self.dtype):
            host = host.reshape(-1).view(self.dtype).reshape(self.layout.shape)
        return host

    def underlying_dtype(self) -> np.dtype[Any]:
        return owner_of(self.host).dtype

    def start(self) -> tuple[Buffer | None, int]:
        return None, address_of(self.host)

    def read(self) -> Array:
        refuse_if_capturing("Reading a DeviceArray")
        self.runtime.memory.peek(self.span())
        return alias_of(self.elements()).copy()
