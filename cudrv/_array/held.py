"""The DeviceArray that `use` returns: a view of a hold, since the buffer behind a hold can change."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cudrv._array import DeviceArray
from cudrv._array.layout import layout_of
from cudrv._host import Array, address_of, chain_of
from cudrv._residency.model import READ, Hold, Span, host_span
from cudrv._residency.plan import freed_error
from cudrv.state import State


class HeldArray(DeviceArray):
    __slots__ = ("_hold", "_host")

    _hold: Hold
    _host: Array

    @classmethod
    def of(cls, state: State, hold: Hold, host: Array, writeable: bool) -> Self:
        array = object.__new__(cls)
        array._layout = layout_of(host.shape, host.dtype, writeable)
        array._state, array._root, array._hold, array._host = state, None, hold, host
        array._buffer = None  # type: ignore[assignment]
        return array

    def _place(self, parent: Self, offset: int, view_of: Callable[[Array], Array]) -> None:
        self._hold, self._host = parent._hold, view_of(parent._elements())
        self._buffer = None  # type: ignore[assignment]

    def _elements(self) -> Array:
        """The host array as it was when held, should its shape or dtype have been assigned since."""
        host = np.asarray(self._host)
        if (host.shape, host.dtype) != (self.shape, self.dtype):
            host = host.reshape(-1).view(self.dtype).reshape(self.shape)
        return host

    def _underlying_dtype(self) -> np.dtype[Any]:
        return chain_of(self._host)[-1].dtype

    def _span(self, access: int = READ, alignment: int = 1, name: object = "This array") -> Span:
        if self._hold._buffer is None:
            self._state._memory.refresh()  # a sticky error is the better explanation
            raise freed_error(name)
        return host_span(self._elements(), access, alignment, name)

    def _read(self) -> Array:
        span = self._span()
        self._state._memory.peek(span)
        return np.array(span.array)

    def _refreshed(self) -> Self | None:
        """For the quick path, under the lock: this array with its present place in a buffer."""
        hold = self._hold
        if hold._buffer is not self._buffer:
            if hold._buffer is None:
                return None
            self._offset = hold._offset + address_of(self._host) - hold.low
            self._form = self._own_form()
            self._buffer = hold._buffer
        return self if self._buffer is not None else None
