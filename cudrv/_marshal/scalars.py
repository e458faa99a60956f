"""Python values as the bytes of a C++ type. Errors are phrases, to which the caller adds the name."""

import ctypes
import math
import operator
import struct
from typing import Any

import numpy as np

from cudrv._compile.model import FLOAT8, CType
from cudrv._marshal import records
from cudrv._signals import reraise_if_signalled

STRUCT_CODES = {
    ("bool", 1): "?", ("char", 1): "b", ("float", 2): "e", ("float", 4): "f", ("float", 8): "d",
    ("int", 1): "b", ("int", 2): "h", ("int", 4): "i", ("int", 8): "q",
    ("uint", 1): "B", ("uint", 2): "H", ("uint", 4): "I", ("uint", 8): "Q",
}  # fmt: skip
_BFLOAT_OVERFLOW = float.fromhex("0x1.ffp127")


def _integer(value: Any, element: CType, width: int) -> int:
    if not isinstance(value, int | np.integer | np.bool_):
        # The compiler does not tell a texture's handle from any other integer of its type.
        handle = (element.kind, element.size) == ("uint", 8) and len(getattr(value, "shape", ())) > 0
        texture = ". For a cudaTextureObject_t, pass cudrv.Texture(a)" if handle else ""
        raise TypeError(f"got {_show(value)}. Pass an int{_hint(value, 'int')}{texture}")
    number = bool(value) if isinstance(value, np.bool_) else operator.index(value)
    if element.kind == "bool":
        low, high = 0, 1
    elif element.kind == "uint":
        low, high = 0, 256**width - 1
    else:
        low, high = -(256**width) // 2, 256**width // 2 - 1
    if not low <= number <= high:
        raise OverflowError(f"{number} is outside its range, {low} to {high}. Declare a wider type")
    return number


def _real(value: Any) -> float:
    other_float = isinstance(value, np.generic) and "float" in value.dtype.name  # ml_dtypes
    if not (other_float or isinstance(value, int | float | np.integer | np.bool_)):
        raise TypeError(f"got {_show(value)}. Pass a real number" + _hint(value, "float"))
    number = float(value)
    if math.isinf(number) and np.isfinite(value):
        raise OverflowError(f"{value} is too large for it")
    return number


def _show(value: object) -> str:
    return f"the {type(value).__name__} {value!s}" if np.isscalar(value) else f"a {type(value).__name__}"


def _hint(value: object, conversion: str) -> str:
    if isinstance(value, float | np.floating):
        return f": {conversion}(x)" if value.is_integer() else ", or declare a floating type"
    return " (a.item()), or declare a pointer" if hasattr(value, "shape") and not np.isscalar(value) else ""


def _bfloat_bits(number: float) -> int:
    if math.isfinite(number):
        if abs(number) >= _BFLOAT_OVERFLOW:
            raise OverflowError(f"{number} is too large for it")
        unit = 2.0 ** (max(math.frexp(number)[1], -125) - 8)
        number = math.copysign(round(number / unit) * unit, number)
    return int(struct.unpack("=I", struct.pack("=f", number))[0]) >> 16


def _float8_bits(number: float, dtype: np.dtype[Any]) -> bytes:
    if dtype.names:
        raise TypeError("a number is rounded to 8 bits only with ml_dtypes. Run: pip install ml_dtypes")
    rounded = np.array(number).astype(dtype)
    if not math.isfinite(rounded) and not (math.isnan(number) or float(rounded) == number):
        raise OverflowError(f"{number} is outside its range. Declare a wider type")
    return rounded.tobytes()


def _lane(value: Any, element: CType, width: int) -> bytes:
    if element.kind in ("bool", "char", "int", "uint", "pointer"):
        signed = element.kind in ("char", "int")
        kind = element._replace(kind="uint") if element.kind == "pointer" else element
        return _integer(value, kind, width).to_bytes(width, "little", signed=signed)
    if element.kind == "bfloat":
        return _bfloat_bits(_real(value)).to_bytes(2, "little")
    if element.kind in FLOAT8:
        return _float8_bits(_real(value), element.dtype)
    if element.kind == "complex":
        parts = (value.real, value.imag) if isinstance(value, complex | np.complexfloating) else (value, 0.0)
        return b"".join(_lane(part, element._replace(kind="float"), width // 2) for part in parts)
    try:
        return struct.pack("=" + STRUCT_CODES["float", width], _real(value))
    except (OverflowError, struct.error) as error:
        reraise_if_signalled(error)
        raise OverflowError(f"{value} is too large for it. Declare a wider type") from None


def _record(value: object, element: CType) -> bytes | None:
    """The bytes of a struct, or None if `value` is not one."""
    if isinstance(value, ctypes.BigEndianStructure):  # NumPy knows how to swap its fields
        value = np.frombuffer(bytes(value), np.dtype(type(value)))[0]
    if isinstance(value, ctypes.Structure | ctypes.Union):
        data, dtype = bytes(value), records.dtype_of(type(value))
    elif isinstance(value, np.void) and not value.dtype.hasobject:
        dtype = value.dtype.newbyteorder("=")
        data = np.asarray(value).astype(dtype, copy=False).tobytes()
    elif isinstance(value, np.complexfloating) and element.fields:
        data, dtype = value.tobytes(), value.dtype
    else:
        return None
    if problem := records.difference(element._replace(lanes=1), dtype):
        otherwise = ", or pass a dict of them" * bool(element.fields)
        raise TypeError(f"{problem}. Match the fields and their padding (np.dtype(..., align=True)){otherwise}")
    return data


def to_bytes(value: object, element: CType) -> bytes:
    whole = element.kind == "struct" or element.lanes > 1
    if (whole or element.kind in FLOAT8) and (data := _record(value, element)) is not None:
        return data
    if whole:
        if element.kind == "struct":
            raise TypeError(f"got {_show(value)}. Pass a dict, a dataclass, a NumPy record or a ctypes.Structure")
        if isinstance(value, complex | np.complexfloating) and element.kind == "float":
            value = (value.real, value.imag)
        if not isinstance(value, tuple | list) or len(value) != element.lanes:
            raise TypeError(f"got {_show(value)}. Pass a tuple of {element.lanes} numbers")
        return b"".join(_lane(lane, element, element.size // element.lanes) for lane in value)
    return _lane(value, element, element.size)
