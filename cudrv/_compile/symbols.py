"""The C++ names behind mangled symbols. Only a build that misses the cache imports this."""

import ctypes
import functools
import re
from ctypes import c_char_p, c_void_p

# Source code cannot name these scopes, and does not need to.
_UNNAMED_SCOPE = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::")
_QUALIFIED = r"[\w$]+(?:::[\w$]+)*"


@functools.cache
def _runtime() -> ctypes.CDLL:
    """The C++ runtime library, which NumPy needs too."""
    return ctypes.CDLL("libstdc++.so.6")


@functools.lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """Return the C++ for a symbol. One that is not mangled, or that cannot be read, is returned as it is."""
    if not symbol.startswith("_Z"):
        return symbol
    prototype = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_void_p, c_void_p, c_void_p)
    text = prototype(("__cxa_demangle", _runtime()))(symbol.encode(), None, None, None)
    if not text:
        return symbol
    name = ctypes.string_at(text).decode(errors="replace")
    ctypes.CDLL(None).free(c_void_p(text))
    return _UNNAMED_SCOPE.sub("", name)


def scopes(symbol: str) -> list[str]:
    """Split a symbol's name at `::`, so that `void ns::k<int>(int*)` gives `["ns", "k"]`.

    The list is empty for a function's static variable, and for the compiler's own data.
    """
    name, count = demangle(symbol), 1
    if symbol.startswith(("_ZZ", "_ZT", "_ZG")) or name.startswith("_Z"):
        return []
    while count:
        name, count = re.subn(r"<[^<>()]*>|\([^<>()]*\)", "", name)
    return name.split()[-1].split("::")


def variable_name(symbol: str) -> str | None:
    """Return a variable's qualified name, or None for a function's static or a template's instance."""
    name = demangle(symbol)
    return name if re.fullmatch(_QUALIFIED, name) and scopes(symbol) else None


def instance_name(symbol: str) -> str | None:
    """Return the name of a variable template's instance, such as `vt<unsigned int, 4>`, or None for anything else.

    Its numbers have no suffix and no cast, which is how users write them.
    """
    name = demangle(symbol)
    if not (re.fullmatch(rf"{_QUALIFIED}<.*>", name) and scopes(symbol)):
        return None
    return re.sub(r"(?:\((?:(?:un)?signed )?(?:char|short)\))?(-?\b\d+)u?l{0,2}\b", r"\1", name)
