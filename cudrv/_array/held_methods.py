"""The methods and attributes of held arrays. Each does what NumPy's does, on an ordinary alias of the array.

One that reads elements fetches first. One that only describes or views the array does not, and the views that any of
them gives become members of the array's guard. Another thread may end the hold at any point, after which the array is
ordinary itself.
"""

import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cudrv import _trace
from cudrv._array.fetching import fetch, ordinary
from cudrv._errors import Error
from cudrv._held import guards, retyping
from cudrv._held.guards import Member, by_array
from cudrv._held.retyping import Held, Stale, original_of
from cudrv._host import address_of, bounds_of, set_writeable
from cudrv._signals import tolerating

_METADATA_ATTRIBUTES = ("shape", "size", "dtype", "ndim", "nbytes", "itemsize", "strides", "device")
_OWNERSHIP_ATTRIBUTES = ("flags", "base")
_VIEWING_ATTRIBUTES = ("T", "mT", "real", "imag")
_RAW_ATTRIBUTES = ("flat", "data", "ctypes")
_VIEWING_METHODS = ("reshape", "ravel", "view", "transpose", "swapaxes", "squeeze", "getfield", "diagonal", "astype")
_METADATA_METHODS = ("__len__", "__array_namespace__", "__array_wrap__", "__delitem__", "__dlpack_device__")
_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OPERATORS = (
    *(prefix + name for name in _BINARY for prefix in ("", "r", "i")),
    "divmod", "rdivmod", "neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "float",
    "complex", "index", "contains", "setitem", "repr", "str", "format", "copy", "deepcopy",
)  # fmt: skip
# NumPy's functions that read no element of their first argument, and those that may only view it.
_METADATA_FUNCTIONS = {
    "empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size", "result_type", "iscomplexobj",
    "isrealobj", "may_share_memory", "shares_memory",
}  # fmt: skip
_VIEWING_FUNCTIONS = {
    "reshape", "ravel", "transpose", "matrix_transpose", "swapaxes", "moveaxis", "rollaxis", "squeeze", "expand_dims",
    "flip", "fliplr", "flipud", "rot90", "atleast_1d", "atleast_2d", "atleast_3d", "split", "array_split", "hsplit",
    "vsplit", "dsplit", "unstack", "real", "imag", "broadcast_to",
}  # fmt: skip
_READ_ONLY_VIEWS = {"broadcast_to", "diagonal", "diag", "sliding_window_view"}

Operand = tuple[Any, Any, Member]  # a held array, its ordinary form, and its record


def _unwrapped(value: Any, operands: list[Operand]) -> Any:
    """Replace each held array in `value` with its ordinary form, and add it to `operands`.

    A container is copied only if it has a held array in it, since a callback may add to the user's own.
    """
    found = len(operands)
    if type(value) in (tuple, list):
        items = [_unwrapped(item, operands) for item in value]
        return type(value)(items) if len(operands) > found else value
    if type(value) is dict:
        named = {name: _unwrapped(item, operands) for name, item in value.items()}
        return named if len(operands) > found else value
    if type(value) not in original_of or (member := by_array.get(id(value))) is None:
        return value
    operands.append((value, plain := ordinary(value), member))
    return plain


def _is_view(result: Any, plain: Any) -> bool:
    if type(result) in (tuple, list):
        return all(_is_view(item, plain) for item in result)
    if not issubclass(type(result), np.ndarray) or (result.base is None and result is not plain):
        return False
    if result is plain or result.base is plain:
        return True
    if not plain.size:
        return not result.size
    low, high = bounds_of(plain)
    return low <= address_of(result) < high


def _wrapped(result: Any, operands: list[Operand], read_only: bool = False) -> Any:
    """Undo `_unwrapped` on a result: an operand becomes the held array again, and a view of one joins its guard."""
    if type(result) in (tuple, list):
        views = result and issubclass(type(result[0]), np.ndarray)
        return type(result)(_wrapped(item, operands, read_only) for item in result) if views else result
    for array, plain, _ in operands:
        if result is plain:
            return array
    for array, plain, member in operands if issubclass(type(result), np.ndarray) else ():
        if _is_view(result, plain):
            if retyping.types_for(result) is None:  # it will never be able to fetch
                _fetched_ordinary(array)
            guards.join_view_of(result, member, read_only and not result.flags.writeable)
            break
    return result


def _bring_up_to_date(operands: list[Operand]) -> None:
    for array, _, member in operands:
        if not member.current:
            fetch(array)


def _call(function: Callable[..., Any], name: str, viewing: bool, metadata_only: bool, args: Any, kwargs: Any) -> Any:
    """Call one of NumPy's functions on the ordinary forms of its arguments, after fetching those that are stale.

    The first argument is not fetched if the function needs `metadata_only`. If it is `viewing`, it is tried without
    that fetch, and called again after one if its result turns out not to be a view.
    """
    operands: list[Operand] = []
    first = args[0] if args else None
    args, kwargs = _unwrapped(args, operands), kwargs and _unwrapped(kwargs, operands)
    skip_first = bool((viewing or metadata_only) and operands and operands[0][0] is first)
    _bring_up_to_date(operands[skip_first:])
    was_current = not skip_first or operands[0][2].current
    result = function(*args, **kwargs)
    if not (was_current or metadata_only or _is_view(result, operands[0][1])):
        _bring_up_to_date(operands)
        result = function(*args, **kwargs)
    return _wrapped(result, operands, name in _READ_ONLY_VIEWS)


def _method(name: str) -> Callable[..., Any]:
    viewing, metadata_only = name in _VIEWING_METHODS, name in _METADATA_METHODS

    def invoke(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(plain, name)(*args, **kwargs)

    @functools.wraps(getattr(np.ndarray, name), ("__name__", "__doc__"), ())
    def method(*args: Any, **kwargs: Any) -> Any:
        # Converting old values could warn or fail, so `astype` skips the fetch only where it returns the array itself.
        may_view = viewing and (name != "astype" or (kwargs.get("copy") is False and args[1:] == (args[0].dtype,)))
        return _call(invoke, name, may_view, metadata_only, args, kwargs)

    return method


def _alias(array: Any) -> Any:
    member = by_array.get(id(array))
    return array if member is None or (alias := member.alias()) is None else alias


def _attribute(name: str) -> property:
    get = operator.attrgetter(name)
    if name in _OWNERSHIP_ATTRIBUTES:
        return property(lambda array: get(_alias(array)))
    if name in _METADATA_ATTRIBUTES:
        return property(lambda array: get(ordinary(array)))
    return property(lambda array: _call(get, name, name in _VIEWING_ATTRIBUTES, False, (array,), {}))


def _fetched_ordinary(array: Any) -> Any:
    if (member := by_array.get(id(array))) is not None and not member.current:
        fetch(array)
    return ordinary(array)


def _thawed_view(array: Any) -> Any:
    """Return a current, writeable view, for code that would refuse a frozen array or write to a copy of it.

    The checksums find any write that is made through it.
    """
    plain = _fetched_ordinary(array)
    view = plain.view()
    if type(plain) is not np.ndarray:
        view.__dict__ = plain.__dict__
    set_writeable(view, guards.writeable(array))
    return view


class _SpecialCases:
    """The methods that `_method` cannot make. This is only a namespace, which `install` copies to both types."""

    def __getitem__(self: Any, key: Any) -> Any:
        member, plain = by_array.get(id(self)), ordinary(self)
        was_current = member is None or member.current
        result = plain[key]
        if not (was_current or _is_view(result, plain)):
            parts = key if type(key) is tuple else (key,)
            one_element = all(isinstance(part, int | np.integer) and type(part) is not bool for part in parts)
            fetch(self, np.asarray(plain)[(*parts, ...)] if one_element else None)
            result = plain[key]
        return result if member is None else _wrapped(result, [(self, plain, member)])

    def __iter__(self: Any) -> Iterator[Any]:
        iter(ordinary(self))  # a 0-d array refuses
        return map(self.__getitem__, range(len(self)))

    def item(self: Any, *args: Any) -> Any:
        plain = np.asarray(ordinary(self))
        plain.item(*args)  # for its errors
        index = args[0] if args and type(args[0]) is tuple else args or (0,)
        index = index if len(index) == plain.ndim else np.unravel_index(index[0] % plain.size, plain.shape)
        if (member := by_array.get(id(self))) is not None and not member.current:
            fetch(self, plain[(*index, ...)])
        return ordinary(self).item(*args)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        # SciPy's in-place routines name a dtype, and would silently write to a copy of a read-only result.
        subok = issubclass(type(self), Stale)  # NumPy is converting it, and knows whether it wants the subclass
        view = _fetched_ordinary(self) if dtype is None else _thawed_view(self)
        return np.array(np.ndarray.view(view), dtype, copy=copy, subok=subok)

    def __dlpack__(self: Any, /, **options: Any) -> Any:
        """Export the array. A consumer that gives no `max_version` cannot be given a read-only one."""
        return (_fetched_ordinary(self) if options.get("max_version") else _thawed_view(self)).__dlpack__(**options)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _thawed_view(self).__reduce_ex__(protocol)

    def __reduce__(self: Any) -> Any:
        return _thawed_view(self).__reduce__()

    def __array_ufunc__(self: Any, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method == "at" and type(args[0]) in original_of and not args[0].flags.writeable:  # NumPy does not look
            raise ValueError("This array is read-only while it is held. Write inside `with cudrv.modify(a) as view:`.")
        return _call(getattr(ufunc, method), method, False, False, args, kwargs)

    def __array_function__(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        found: list[Operand] = []
        _unwrapped((args, kwargs), found)
        name = function.__name__
        if not any(array is self for array, _, _ in found):  # it is in some other container, so NumPy will convert it
            return getattr(function, "_implementation", function)(*args, **kwargs)
        return _call(function, name, name in _VIEWING_FUNCTIONS, name in _METADATA_FUNCTIONS, args, kwargs)

    def __array_finalize__(self: Any, parent: Any) -> None:
        """Make an array that C code has just derived from a held one ordinary, since it may not be filled in yet."""
        kind = original_of[type(self)]
        if id(self) not in by_array:  # otherwise a subclass's own code has called this, on a finished array
            retyping.detach_attributes(self)
            retyping.retype(self, kind)
            if (member := by_array.get(id(self.base))) is not None and member.types is not None:
                retyping.set_base(self, member.alias())
                guards.expose(member, None)
        if kind is not np.ndarray:
            kind.__array_finalize__(ordinary(self), ordinary(parent))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name not in ("shape", "strides", "dtype"):
            setattr(_fetched_ordinary(self) if hasattr(self.__class__, name) else ordinary(self), name, value)
            return
        fetch(self)
        if (member := by_array.get(id(self))) is None:
            setattr(self, name, value)
            return
        member.signature = 0
        for array in (self, member.alias()):
            getattr(np.ndarray, name).__set__(array, value)

    def resize(self: Any, *_args: Any, **_kwargs: Any) -> None:
        raise ValueError("Cannot resize a held array, or replace its memory. End the hold first.")

    __setstate__ = resize

    @property
    def _baseclass(self: Any) -> type:
        """`numpy.ma` asks for this just before it makes a view that no reference count reveals."""
        _fetched_ordinary(self)
        if (member := by_array.get(id(self))) is not None:
            member.guard.untraceable_views = True
        return ordinary(self).__class__  # type: ignore[no-any-return]


def _class_of(array: Any) -> Any:
    """The `__class__` of a held array, which is its original class.

    `isinstance` asks for this, and its caller may go on to read the array in C, so this fetches. It does not for
    cudrv and the standard library, which never read it so.
    """
    kind, caller = original_of.get(type(array), type(array)), sys._getframe(1)  # noqa: SLF001 (there is no other way)
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    ours = package in sys.stdlib_module_names or caller.f_code.co_filename.startswith(_trace.PACKAGE)
    if issubclass(type(array), Stale) and not ours:
        with tolerating(Error):  # a read will raise it again
            _fetched_ordinary(array)
    return kind


def _stale_attribute(array: Any, name: str) -> Any:
    """The `__getattr__` of a stale array: a subclass's attribute, or one that would show NumPy the old values."""
    if name in ("__array_interface__", "__array_struct__"):
        raise AttributeError(f"An out-of-date array has no {name}. Use cudrv.peek(a) in its place.")
    # Asking whether it has one must not fetch, and a property must not be computed from old values.
    if not hasattr(type(plain := ordinary(array)), name):
        getattr(plain, name)
    plain = _fetched_ordinary(array)
    return getattr(plain if issubclass(type(array), Stale) else array, name)


def install() -> None:
    """Give `Held` and `Stale` their methods and attributes."""
    public = [name for name in dir(np.ndarray) if name[0] != "_" and callable(getattr(np.ndarray, name))]
    special = [f"__{name}__" for name in _OPERATORS]
    contents: dict[str, Any] = {name: _method(name) for name in (*public, *special, *_METADATA_METHODS)}
    contents |= {
        name: _attribute(name)
        for name in (*_METADATA_ATTRIBUTES, *_OWNERSHIP_ATTRIBUTES, *_VIEWING_ATTRIBUTES, *_RAW_ATTRIBUTES)
    }
    own = {name: value for name, value in vars(_SpecialCases).items() if callable(value) or isinstance(value, property)}
    for kind in (Held, Stale):
        # Assigning to a type's `__class__` would change its metaclass, so this goes straight into its dictionary.
        gc.get_referents(vars(kind))[0]["__class__"] = property(_class_of)
        for name, value in (contents | own | {"__hash__": None}).items():
            setattr(kind, name, value)
    Stale.__getattr__ = _stale_attribute
    Stale.__new__ = staticmethod(lambda kind, *args, **kwargs: original_of[kind](*args, **kwargs))  # for type(a)(...)
    if sys.version_info >= (3, 12):
        Held.__buffer__ = lambda array, flags: _fetched_ordinary(array).__buffer__(flags)
