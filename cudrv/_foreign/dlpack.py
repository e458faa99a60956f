"""DLPack's structs, for reading other libraries' capsules and for relabelling NumPy's as our own."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from cudrv._compile.model import bfloat16, float8

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
BFLOAT = 4
_FLOAT8 = {10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}
CODES = {"bfloat16": BFLOAT} | {name: code for code, name in _FLOAT8.items()}  # of the types that NumPy cannot export
VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def dtype(self) -> np.dtype[Any]:
        if self.lanes == 1 and (self.code, self.bits) == (BFLOAT, 16):
            return bfloat16()
        if self.lanes == 1 and self.code in _FLOAT8:
            return float8(_FLOAT8[self.code])
        if self.lanes != 1 or self.code not in _KINDS or self.bits % 8:
            raise TypeError(f"its DLPack type (code {self.code}, {self.bits} bits) has no dtype. View it as integers")
        return np.dtype(f"{_KINDS[self.code]}{self.bits // 8}")


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own: those on ctypes.pythonapi are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """The tensor, valid while the capsule lives, and whether writes through it reach the producer's array.

    The capsule is never marked as used, so its own destructor calls the deleter.
    """
    if _is_named(capsule, b"dltensor"):
        return Tensor.from_address(_pointer(capsule, b"dltensor")), True
    if not _is_named(capsule, b"dltensor_versioned"):
        raise TypeError("its __dlpack__ did not return a fresh DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise TypeError(f"it speaks DLPack {managed.major}, and cudrv speaks DLPack {VERSION[0]}")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)


def mark_copied(capsule: object) -> None:
    """Tell the consumer that it has the memory to itself. A capsule from before DLPack 1.0 has no way to say so."""
    if _is_named(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_pointer(capsule, b"dltensor_versioned")).flags |= _COPIED


def device_type(value: Any) -> int | None:
    return int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack_device__") else None
