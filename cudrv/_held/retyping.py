"""Changing the type of a live NumPy array, by writing to its C struct.

While a held array is current its type is `Held`, a subtype of ndarray. While it is out of date its type is `Stale`,
which has the same layout but is no ndarray, so that even C code must ask it for its data. `_array.held_methods` gives
both their methods. A subclass of ndarray gets a pair of types of its own.

Each such array has an alias: an ordinary ndarray over the same elements, which its methods work on. The alias takes
over the array's base, or its ownership of the memory, and becomes its base. NumPy then makes the alias the base of any
ordinary view, such as `np.asarray` gives. We cannot reach those views, but the alias's reference count reveals them.

The stores of a change are on one line with no call in it, so that no signal, other thread or debugger can split them.
References are moved and never copied, which keeps the counts right; a cell object brings one in and takes one out.
"""

import ctypes
import functools
from types import CellType
from typing import Any

import numpy as np

from cudrv._host import LAYOUT_KNOWN, WORDS, Array, word_of

# Indexes of words in PyArrayObject, and in a cell.
_TYPE, _BASE, _FLAGS, _ALLOCATOR, _CONTENTS = 1, 6, 8, 11, 2
_OWNDATA = 0x4
_TP_DEALLOC, _TP_MEMBERS, _T_PYSSIZET, _READONLY, _BASETYPE = 52, 72, 19, 1, 1 << 10
# What moves an instance's fields: a managed dict or weak reference list, inline values, and a header for the collector.
_LAYOUT_FLAGS = 1 << 4 | 1 << 3 | 1 << 2 | 1 << 14
# A subclass may not replace the first two, and NumPy defers to the rest only if their owner is an ndarray.
_OBSTACLES = {
    "__del__", "__init_subclass__", "__radd__", "__rsub__", "__rmul__", "__rmatmul__", "__rtruediv__", "__rfloordiv__",
    "__rmod__", "__rdivmod__", "__rpow__", "__rlshift__", "__rrshift__", "__rand__", "__ror__", "__rxor__", "__eq__",
    "__ne__", "__lt__", "__le__", "__gt__", "__ge__",
}  # fmt: skip
# C code that insists on an ndarray prints this.
_STALE_NAME = b"cudrv.out-of-date array: use peek(a) in its place"


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Slot = _struct(slot=ctypes.c_int, pfunc=ctypes.c_void_p)
_MemberDef = _struct(
    name=ctypes.c_char_p, type=ctypes.c_int, offset=ctypes.c_ssize_t, flags=ctypes.c_int, doc=ctypes.c_char_p
)
_Spec = _struct(
    name=ctypes.c_char_p, basicsize=ctypes.c_int, itemsize=ctypes.c_int, flags=ctypes.c_uint, slots=ctypes.c_void_p
)
_WEAK_LIST = (_MemberDef * 2)((b"__weaklistoffset__", _T_PYSSIZET, np.ndarray.__weakrefoffset__, _READONLY))


def _new_type(name: bytes, base: type, *slots: tuple[int, int]) -> Any:
    """Make a type with ndarray's layout. A class statement would add a header for the collector, which it lacks."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    from_spec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)
    table = (_Slot * (len(slots) + 2))((_TP_DEALLOC, get_slot(np.ndarray, _TP_DEALLOC)), *slots)
    spec = _Spec(name, np.ndarray.__basicsize__, 0, _BASETYPE, ctypes.addressof(table))
    made = from_spec(("PyType_FromSpecWithBases", ctypes.pythonapi))(ctypes.addressof(spec), (base,))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))  # for good: its instances, like ndarray's, do not own it
    return made


Held = _new_type(b"cudrv.held", np.ndarray)
Stale = _new_type(_STALE_NAME, object, (_TP_MEMBERS, ctypes.addressof(_WEAK_LIST)))
original_of: dict[type, Any] = {Held: np.ndarray, Stale: np.ndarray}


def _layout_of(kind: type) -> tuple[int, ...]:
    return kind.__basicsize__, kind.__dictoffset__, kind.__weakrefoffset__, kind.__flags__ & _LAYOUT_FLAGS


def _can_retype() -> bool:
    """Check, by reading alone, that arrays and cells are laid out as this module expects."""
    if not LAYOUT_KNOWN or np.ndarray.__basicsize__ != 8 * (_ALLOCATOR + 1):
        return False
    owner = np.zeros(4)
    view, cell = owner[1:], CellType(owner)
    found = [
        (WORDS[at + _TYPE], WORDS[at + _BASE], WORDS[at + _FLAGS] & _OWNDATA, bool(WORDS[at + _ALLOCATOR]))
        for at in map(word_of, (owner, view))
    ]
    return (
        found == [(id(np.ndarray), 0, _OWNDATA, True), (id(np.ndarray), id(owner), 0, False)]
        and WORDS[word_of(cell) + _CONTENTS] == id(owner)
        and view[1:].base is owner
        and _layout_of(Held) == _layout_of(Stale) == _layout_of(np.ndarray)
    )


POSSIBLE = _can_retype()


@functools.cache
def _types_for_subclass(kind: type) -> tuple[type, type] | None:
    added = [base for base in kind.__mro__ if base not in np.ndarray.__mro__]
    if type(kind) is not type or any(_OBSTACLES & {*vars(base)} for base in added):
        return None
    stale = type(Stale.__name__, (Stale,), {})
    if _layout_of(stale) != _layout_of(kind):
        return None
    held = type(kind.__name__, (Held, kind), {})
    original_of[held] = original_of[stale] = kind
    return held, stale


def types_for(array: Array) -> tuple[type, type] | None:
    """Its types while it is current and while it is out of date, or None if it cannot be given any."""
    if not POSSIBLE or array.flags.writebackifcopy:
        return None
    kind: type = type(array)
    return (Held, Stale) if kind is np.ndarray else _types_for_subclass(kind)


def _carrier(kind: type) -> CellType | None:
    """Return a cell that brings in a reference to `kind`, if one is needed: only a subclass's instance owns one."""
    return None if original_of.get(kind, kind) is np.ndarray else CellType(kind)


def detach_attributes(array: object) -> None:
    """Move a subclass's attributes out of the instance, before its first change of type.

    Python 3.14 keeps them inside, in an order that the class decides. Replacing the dictionary moves them for good.
    """
    if original_of.get(type(array), type(array)) is not np.ndarray:
        attributes = object.__getattribute__(array, "__dict__")
        object.__setattr__(array, "__dict__", attributes.copy())
        object.__setattr__(array, "__dict__", attributes)


def retype(array: object, kind: type) -> None:
    at, cell = word_of(array) + _TYPE, _carrier(kind)
    carried, new = at if cell is None else word_of(cell) + _CONTENTS, id(kind)
    WORDS[carried], WORDS[at] = WORDS[at], new


def set_base(view: Array, base: object) -> None:
    at, carried = word_of(view) + _BASE, word_of(_cell := CellType(base)) + _CONTENTS
    WORDS[at], WORDS[carried] = WORDS[carried], WORDS[at]


def hand_over(giver: Array, taker: Array, array: Array, kind: type) -> None:
    """Move `giver`'s base or its memory to `taker`, which becomes its base. In the same step, retype `array`."""
    type_at, type_cell = word_of(array) + _TYPE, _carrier(kind)
    type_carried, type_word = type_at if type_cell is None else word_of(type_cell) + _CONTENTS, id(kind)
    old, new, carried, w = word_of(giver), word_of(taker), word_of(_cell := CellType(taker)) + _CONTENTS, WORDS
    # The three base words (a, b, c) rotate, the allocators (d, e) swap, and OWNDATA moves between the flags (f, g).
    a, b, c = old + _BASE, new + _BASE, carried
    d, e, f, g = old + _ALLOCATOR, new + _ALLOCATOR, old + _FLAGS, new + _FLAGS
    w[a], w[b], w[c], w[d], w[e], w[f], w[g], w[type_carried], w[type_at] = (
        w[c], w[a], w[b], w[e], w[d], w[f] & ~_OWNDATA, w[g] | w[f] & _OWNDATA, w[type_at], type_word,
    )  # fmt: skip
