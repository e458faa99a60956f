"""Freezing held arrays, counted per owner and across all states.

`freeze` and `thaw` are idempotent, so an interrupted one can be run again. The lock is a leaf.
"""

import weakref
from collections.abc import Callable

from cudrv import _host
from cudrv._host import Array, bounds_of, chain_of
from cudrv._locks import Arguments, T, new_lock, under


class _Frozen:
    """One owner."""

    def __init__(self, owner: Array) -> None:
        self.owner = weakref.ref(owner)
        self.claims: set[object] = set()
        self.saved: dict[int, tuple[weakref.ref[Array], bool]] = {}  # by id, each after what it is a view of
        self.read_only: list[tuple[int, int]] = []  # named views that were read-only before

    def flag_of(self, array: Array) -> bool | None:
        reference, flag = self.saved.get(id(array), (None, None))
        return flag if reference is not None and reference() is array else None


_lock = new_lock()
_by_owner: dict[int, _Frozen] = {}
_by_claim: dict[object, dict[_Frozen, int]] = {}
editing: "weakref.WeakValueDictionary[int, Array]" = (
    weakref.WeakValueDictionary()
)  # by id: the views that `modify` has open, which no hold freezes


def _locked(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    return lambda *args: under(_lock, function, *args)


def _record_of(owner: Array) -> _Frozen | None:
    frozen = _by_owner.get(id(owner))
    return frozen if frozen is not None and frozen.owner() is owner else None


def check_freezable(array: Array) -> None:
    if not all(_host.can_thaw(link) for link in chain_of(array) if link.flags.writeable):
        raise ValueError(
            "This array cannot be held: NumPy would refuse to make it writeable again. Hold array.copy() instead."
        )


@_locked
def freeze(claim: object, array: Array) -> None:
    chain = chain_of(array)
    frozen = _record_of(chain[-1])
    if frozen is None:
        frozen = _by_owner[id(chain[-1])] = _Frozen(chain[-1])
        owner_was_thawed = True
    else:
        owner_was_thawed = not frozen.saved
    _by_claim.setdefault(claim, {})[frozen] = id(chain[-1])
    frozen.claims.add(claim)
    for link in reversed(chain):
        if id(link) in editing:
            continue
        # A view that was born read-only under the freeze has no earlier flag, and stays as it is.
        if frozen.flag_of(link) is None and (owner_was_thawed or link.flags.writeable):
            if not link.flags.writeable and link is not chain[-1] and link.size:
                frozen.read_only.append(bounds_of(link))
            frozen.saved[id(link)] = (weakref.ref(link), link.flags.writeable)
        link.flags.writeable = False


@_locked
def thaw(claim: object) -> None:
    for frozen, owner_id in _by_claim.get(claim, {}).items():
        frozen.claims.discard(claim)
        if not frozen.claims:
            for reference, was_writeable in frozen.saved.values():
                if was_writeable and (array := reference()) is not None:
                    _host.thaw(array)
            if _by_owner.get(owner_id) is frozen:
                del _by_owner[owner_id]
    _by_claim.pop(claim, None)


def writeable(array: Array) -> bool:
    """Would `array` be writeable if nothing were frozen?"""
    return array.flags.writeable or _was_writeable(array)


@_locked
def _was_writeable(array: Array) -> bool:
    owner = chain_of(array)[-1]
    frozen = _record_of(owner)
    if frozen is None:  # or thawed just now by another thread
        return array.flags.writeable
    if (flag := frozen.flag_of(array)) is not None:
        return flag
    if array.size:
        low, high = bounds_of(array)
        if any(start <= low and high <= end for start, end in frozen.read_only):
            return False
    return bool(frozen.flag_of(owner))


@_locked
def writeable_view(array: Array) -> Array:
    """A view that can be written in spite of the freeze."""
    view = array.view()
    frozen = [link for link in reversed(chain_of(view)) if not link.flags.writeable]
    try:
        for link in frozen:
            _host.thaw(link)
    finally:
        for link in frozen:
            if link is not view:
                link.flags.writeable = False
    return view
