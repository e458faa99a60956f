"""`readonly`, `writeonly` and `packed`: wrappers with which a caller says how the kernel uses an array."""

from typing import Any

from cudrv._residency.span import READ, WRITE


class Promise:
    """An array, with what its caller says of it. There is no `__init__`, which would double the cost of making one."""

    __slots__ = ("access", "array", "packed")

    array: Any
    access: int | None
    packed: bool


def _promised(array: object, access: int | None, packed: bool) -> Promise:
    promise = Promise()
    if type(array) is Promise:
        if access and array.access not in (None, access):
            raise ValueError("An argument cannot be both readonly and writeonly. Pass it as it is.")
        array, access, packed = array.array, access or array.access, packed or array.packed
    promise.array, promise.access, promise.packed = array, access, packed
    return promise


def readonly(array: object) -> Promise:
    """Promise that a kernel writes no element of `array`, which may then be read-only: `k[g, b](readonly(a), out)`.

    The result is only for passing to a kernel or to `tiles`. If the kernel does write the array, the write comes back
    or the call raises.
    """
    if type(array) is Promise:
        return _promised(array, READ, False)
    promise = Promise()  # written out, since a call would show in the cost of a launch
    promise.array, promise.access, promise.packed = array, READ, False
    return promise


def writeonly(array: object) -> Promise:
    """Promise that a kernel writes every element of `array` and reads none: `k[g, b](a, writeonly(out))`.

    An array of over 1 MiB is then not uploaded, and any element that the kernel skips comes back with all bits set. The
    result is only for passing to a kernel or to `tiles`.
    """
    if type(array) is Promise:
        return _promised(array, WRITE, False)
    promise = Promise()
    promise.array, promise.access, promise.packed = array, WRITE, False
    return promise


def packed(array: object) -> Promise:
    """Pass a host `array` of any layout for a `T*`, as a copy of its elements in C order: `k[g, b](packed(a.T))`.

    What the kernel writes is copied back to the right places. Without this, an array of two or more dimensions that is
    not C-contiguous is refused. It can be combined with `readonly` or `writeonly`.
    """
    return _promised(array, None, True)
