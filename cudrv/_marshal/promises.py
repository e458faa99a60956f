"""What a caller can say about an argument."""

from typing import Any, NamedTuple

from cudrv._residency.model import READ, WRITE

_new = tuple.__new__  # a third of the cost of calling the class


class Promise(NamedTuple):
    array: Any
    access: int | None = None
    packed: bool = False


def _promised(array: object, access: int) -> Promise:
    if not isinstance(array, Promise):
        return _new(Promise, (array, access, False))
    if array.access not in (None, access):
        raise ValueError("An argument cannot be both readonly and writeonly. Pass it as it is.")
    return array._replace(access=access)


def readonly(array: object) -> Promise:
    """Promise that the kernel writes no element of `array`, which then is not downloaded."""
    return _promised(array, READ)


def writeonly(array: object) -> Promise:
    """Promise that the kernel writes every element of `array` before reading it, which then is not uploaded."""
    return _promised(array, WRITE)


def packed(array: object) -> Promise:
    """Say that the kernel expects `array`'s elements in C order, whatever its layout: no LayoutWarning."""
    return array._replace(packed=True) if isinstance(array, Promise) else Promise(array, None, True)
