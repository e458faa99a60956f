"""`modify`: writing resident memory from the host."""

import contextlib
import functools
import weakref
from types import TracebackType

import numpy as np

from cudrv._api.holds import end_block, on_host
from cudrv._array.device_array import DeviceArray, view_of
from cudrv._array.fetching import ordinary
from cudrv._array.layout import Layout
from cudrv._array.view import HeldView
from cudrv._call.capture import refuse_if_capturing
from cudrv._held import guards
from cudrv._host import Array
from cudrv._residency.edits import Edit
from cudrv._residency.residency import Residency, holding, open_states
from cudrv._residency.span import host_span


class _Modify:
    """The block that `modify` returns.

    If it is abandoned, or its end is interrupted, its edits end when it dies. The writeable views keep it alive.
    """

    def __init__(self, value: object) -> None:
        self._value = value
        self._edits: list[tuple[Residency, Edit]] = []
        self._view: weakref.ref[Array] | None = None

    def __enter__(self) -> Array:
        value = self._value
        if isinstance(value, DeviceArray):
            view = view_of(value)
            self._span = view.span_to_write()
            holders = memories = [view.runtime.memory]
            array = view.elements() if isinstance(view, HeldView) else None
        else:
            array = on_host(value, "modify")
            if array is None:
                raise TypeError("cudrv.modify cannot take another library's device array. Pass cudrv.asarray(a).")
            if not guards.writeable(array):
                raise ValueError("cudrv.modify cannot take an array that is read-only in itself. Modify a copy.")
            self._span = host_span(array)
            # Plain memory too is edited in every state, since the block may go on to hold it.
            holders = holding(self._span)
            memories = [memory for memory in open_states if memory in holders or memory.driver.fault is None]
        if holders:
            refuse_if_capturing("cudrv.modify")
        try:
            for memory in memories if self._span.nbytes else ():
                self._edits.append((memory, edit := memory.edits.make(self._span, self)))
                memory.lock.run(memory.edits.begin, edit)
            edited = self._view_of_storage() if array is None else ordinary(array).view()
            self._view = weakref.ref(edited)
            guards.open_edit(self, edited, array is None)
        except BaseException as error:
            end_block(self._end, error)
            raise
        return edited

    def _view_of_storage(self) -> Array:
        """Return the view for a DeviceArray that has no host array, which is over the edit's own host memory."""
        layout: Layout = self._span.array.layout
        if not layout.nbytes:
            return np.empty(layout.shape, layout.dtype)[...]  # a view, since its owner is frozen
        return layout.over(self._edits[0][1].storage, self._span.low)

    def _end(self) -> None:
        if self._view is not None and not guards.close_edit(self, self._view(), bool(holding(self._span))):
            return
        for memory, edit in self._edits:
            memory.run_or_postpone(functools.partial(memory.edits.end, edit))
        self._edits.clear()

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        end_block(self._end, failure)


def modify(a: object) -> contextlib.AbstractContextManager[Array]:
    """Write to a held array, or to a DeviceArray, from the host.

        with cudrv.modify(a) as view:
            view[0] = 1

    The view is a writeable NumPy array with the current contents of `a`. Later kernels see its changes, and it is
    frozen when the block ends. For a plain array nothing is copied or frozen.

    Raises:
        ValueError: The array was read-only before it was held.
        TypeError: It is another library's device array. Pass `cudrv.asarray(a)`.
    """
    return _Modify(a)
