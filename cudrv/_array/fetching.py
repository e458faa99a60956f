"""Bringing a held NumPy array up to date. Callers hold no lock."""

import os
from typing import Any

import numpy as np

from cudrv._call.capture import refuse_if_capturing
from cudrv._errors import Error
from cudrv._held import guards
from cudrv._held.guards import by_array
from cudrv._held.retyping import Stale
from cudrv._host import Array
from cudrv._locks import may_wait
from cudrv._residency.residency import holding, open_states
from cudrv._residency.span import host_span
from cudrv._signals import tolerating


def ordinary(array: Any) -> Any:
    """An array of `array`'s own class over the same elements, which fetches nothing."""
    member = by_array.get(id(array))
    if member is None or member.types is None or (alias := member.alias()) is None:
        return array
    if member.kind is np.ndarray:
        return alias
    view: Any = np.ndarray.view(alias, member.kind)
    object.__setattr__(view, "__dict__", object.__getattribute__(array, "__dict__"))
    return view


def fetch(array: Array, part: Array | None = None, exactly: bool = False) -> None:
    """For a host read of an array, or of one `part` of it. Unless `exactly`, more may come down if that is cheaper."""
    span, member = host_span(array), by_array.get(id(array))
    writes, current = None if member is None else member.guard.writes, True
    for memory in holding(span):
        refuse_if_capturing("Reading a resident array")
        current &= memory.peek(span) if exactly else memory.read(span if part is None else host_span(part), span)
    if member is not None:
        guards.expose(member, writes if current else None)


def join_if_resident(array: Array) -> None:
    """A view that has been passed to cudrv is guarded from then on."""
    # A traced launcher binds its plain arrays under the lock, where `holding` must assume that any array is resident.
    if id(array) not in by_array and guards.guard_of(array) is not None and may_wait() and holding(host_span(array)):
        guards.join(array)


def fetched(array: Array) -> Array:
    """`array`, with any results that are due to it written back.

    While another library can write its device memory it never stays current, and the result is an ordinary view.
    """
    join_if_resident(array)
    fetch(array, exactly=True)
    return ordinary(array).view() if issubclass(type(array), Stale) else array


def _before_fork() -> None:
    """The child has no device to fetch from."""
    for member in list(by_array.values()) if open_states else ():
        if not member.current and (array := member.array()) is not None:
            with tolerating(Error):
                fetch(array)


os.register_at_fork(before=_before_fork)
