"""What NumPy does not say directly about an array: its address, and a way past `writeable`.

The quick routes read the array object's C struct. They are used only if `LAYOUT_KNOWN`, which is tested at
import; each has a slower route through NumPy's public interface.
"""

import ctypes
import operator
from typing import Any

import numpy as np

from cudrv._signals import reraise_if_signalled

Array = np.ndarray[Any, np.dtype[Any]]

_DATA, _FLAGS = 16, 64  # offsets in PyArrayObject
_WRITEABLE = 0x400
_WORTH_THE_GIL = 64 << 10
_ORIGIN = 4096  # NumPy refuses a buffer at address 0
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_ORIGIN)).cast("B")
WORDS = _MEMORY.cast("Q")


def word_of(value: object) -> int:
    """The index in WORDS at which an object's C struct begins."""
    return (id(value) - _ORIGIN) >> 3


def _address_by_struct(array: Array) -> int:
    return WORDS[(id(array) + _DATA - _ORIGIN) >> 3]


def _address_by_interface(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _flags_of(array: Array) -> ctypes.c_int:
    return ctypes.c_int.from_address(id(array) + _FLAGS)


def _layout_known() -> bool:
    if ctypes.sizeof(ctypes.c_void_p) != 8 or np.ndarray.__basicsize__ < _FLAGS + 4:
        return False
    array = np.zeros(4)[1:]
    before = _flags_of(array).value
    array.flags.writeable = False
    flag_found = before ^ _flags_of(array).value == _WRITEABLE
    return flag_found and _address_by_struct(array) == _address_by_interface(array)


LAYOUT_KNOWN = _layout_known()
address_of = _address_by_struct if LAYOUT_KNOWN else _address_by_interface


def is_native(dtype: np.dtype[Any]) -> bool:
    """Is all of a dtype in native byte order? `dtype.isnative` does not look inside subarrays."""
    return dtype.isnative and (dtype.kind != "V" or dtype == dtype.newbyteorder("="))


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Does some byte of a structured dtype belong to no field?"""
    fields = [dtype.base[name] for name in dtype.base.names or ()]
    return bool(fields) and (
        sum(field.itemsize for field in fields) < dtype.base.itemsize or any(map(has_gaps, fields))
    )


def whole_number(value: Any) -> int:
    """Convert a length to an int. 4.0 passes, since it would anyway wherever a cache has 4 for a key."""
    return int(value) if isinstance(value, float | np.floating) and value.is_integer() else operator.index(value)


def bounds_of(array: Array) -> tuple[int, int]:
    """The addresses of a non-empty array's lowest byte, and of the one past its highest."""
    low = high = address_of(array)
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high + array.itemsize


def bytes_at(address: int, nbytes: int) -> Array:
    """Writeable bytes at an address. The caller keeps that memory alive."""
    return np.frombuffer(_MEMORY, np.uint8, nbytes, address - _ORIGIN)


def copy_bytes(destination: int, source: int, nbytes: int) -> None:
    """Copy between two addresses, whose memory the caller keeps alive. A small copy is quicker with the GIL kept."""
    if nbytes > _WORTH_THE_GIL:
        ctypes.memmove(destination, source, nbytes)
    else:
        destination -= _ORIGIN
        source -= _ORIGIN
        _MEMORY[destination : destination + nbytes] = _MEMORY[source : source + nbytes]


def alias_of(array: Array) -> Array:
    """A writeable array over the same elements, whatever `array`'s flags. It keeps nothing alive."""
    return np.ndarray(array.shape, array.dtype, _MEMORY, address_of(array) - _ORIGIN, array.strides)


def can_thaw(writeable_array: Array) -> bool:
    """Could it be made writeable again after a freeze? NumPy applies its test even when the flag is already set."""
    if not LAYOUT_KNOWN:
        try:
            writeable_array.flags.writeable = True
        except ValueError as error:
            reraise_if_signalled(error)
            return False
    return True


def set_writeable(array: Array, writeable: bool) -> None:
    """Set an array's flag, even where NumPy refuses to, and whatever the array's type is just now."""
    if not LAYOUT_KNOWN:
        array.flags.writeable = writeable
    else:
        at = word_of(array) + _FLAGS // 8
        WORDS[at] = WORDS[at] & ~_WRITEABLE | _WRITEABLE * writeable
