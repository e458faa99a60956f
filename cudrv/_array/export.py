"""Lending device memory to other libraries, through DLPack and the CUDA Array Interface.

A ctypes callback is not safe as a deleter. So NumPy makes the capsule, for an array over the device address that
nobody ever reads, and we relabel it. NumPy's deleter then drops the `Loan`, which ends its pin.
"""

from typing import Any

import numpy as np

from cudrv._array.contents import copy_of
from cudrv._array.view import View
from cudrv._driver.abi import CU_STREAM_LEGACY
from cudrv._foreign import dlpack
from cudrv._residency.buffer import PinKind

_NO_SYNCHRONISATION = -1


class Loan:
    """The holder of an export's pin. It lives for as long as the consumer has the memory, and keeps the array alive."""

    __array_interface__: dict[str, Any]

    def __init__(self, lender: object) -> None:
        self._lender = lender


def _lend(view: View, holder: object, stream: int | None) -> int:
    """Pin `view` for as long as `holder` lives, order the consumer's work after ours, and return the address.

    All later work of the context is made to wait for ours. That does not hold up a wait for an empty stream, so the
    consumer's `stream` is made to wait as well.
    """
    memory, span = view.runtime.memory, view.span()
    home = memory.streams.home

    def lend() -> int:
        pin, ptr = memory.pins.pin(span, holder, PinKind.EXPORT if view.layout.writeable else PinKind.READ_EXPORT)
        memory.edits.upload(pin.buffer)
        memory.order.begin(home, [(pin.buffer, True)])
        memory.order.make_context_wait(home)
        if stream is not None and (event := home.event_for(home.tick)) is not None:
            memory.driver.stream_wait(stream, event)
        return ptr + view.layout.first

    return memory.lock.run(lend) if span.nbytes else 0


def interface(view: View) -> dict[str, Any]:
    return {
        "version": 3,
        "shape": view.layout.shape,
        "typestr": view.dtype.str,
        "descr": view.dtype.descr,
        "data": (_lend(view, view, None), not view.layout.writeable),
        "strides": None if view.layout.contiguous else view.layout.strides,
        "stream": view.runtime.memory.streams.home_handle,
    }


def _carrier_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype that NumPy exports in `dtype`'s place. Raises BufferError if DLPack cannot describe it."""
    if dtype.name in dlpack.CODES:
        return np.dtype(f"u{dtype.itemsize}")
    if dtype.kind not in "biufc" or dtype.char in "gG" or dtype.isbuiltin == 2:
        raise BufferError(f"DLPack cannot describe the dtype {dtype}. Export a view of numbers: d.view(...).")
    return dtype


def to_dlpack(
    view: View, stream: object, max_version: tuple[int, int] | None, device: tuple[int, int] | None, copy: bool | None
) -> object:
    ordinal = view.runtime.device.ordinal
    if device is not None and tuple(device) != (dlpack.CUDA, ordinal):
        if device[0] != dlpack.CPU or copy is False:
            raise BufferError(f"This array is on CUDA device {ordinal}, not on {device}.")
        dlpack.mark_copied(on_host := view.read().__dlpack__(max_version=max_version))
        return on_host
    if not (stream is None or (isinstance(stream, int) and stream >= _NO_SYNCHRONISATION)):
        raise TypeError(f"stream must be a CUDA stream's handle as an int, -1 or None, not {stream!r}.")
    _carrier_dtype(view.dtype)  # which may refuse, before anything is pinned
    if not copy and any(stride % view.dtype.itemsize for stride in view.layout.strides):
        raise BufferError("DLPack needs strides that are whole numbers of elements. Export d.copy().")
    loan = Loan(lender := copy_of(view) if copy else view)
    ptr = _lend(lender, loan, None if stream == _NO_SYNCHRONISATION else stream or CU_STREAM_LEGACY)
    layout = lender.layout
    strides = None if layout.contiguous else layout.strides
    result = capsule(loan, ptr, layout.shape, layout.dtype, layout.writeable, ordinal, max_version, strides)
    if copy:
        dlpack.mark_copied(result)
    return result


def capsule(
    loan: Loan,
    ptr: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    writeable: bool,
    ordinal: int,
    max_version: tuple[int, int] | None,
    strides: tuple[int, ...] | None = None,
) -> object:
    """Make a DLPack capsule for device memory, which keeps `loan` alive until the consumer has done with it."""
    carrier = _carrier_dtype(dtype)
    # NumPy wants an address even for no elements.
    loan.__array_interface__ = {"version": 3, "shape": shape, "typestr": carrier.str, "data": (ptr or 1, not writeable)}
    loan.__array_interface__["strides"] = strides
    result = np.asarray(loan).__dlpack__(max_version=max_version)
    tensor, _ = dlpack.open_capsule(result)
    tensor.data, tensor.device_type, tensor.device_id = ptr, dlpack.CUDA, ordinal
    if carrier != dtype:
        tensor.code = dlpack.CODES[dtype.name]
    return result
