"""Guards: for each owner of held memory, the arrays over it that we know of, which are its members.

A guard lasts while any hold, in any state, claims it. Its members are frozen and retyped. Invariants:

- A member is current only if the host has the latest values of all its elements.
- Results must be written through while the memory has an unguarded view: an ordinary view of a member's alias, or a
  member that could not be retyped.
- Nothing here keeps an array alive, except that a view's alias keeps its owner alive, as the view did.

The lock is a leaf. `freeze` and `thaw` are idempotent, so an interrupted one can be run again. Records are removed by
weak references whose callbacks are C functions, which no interrupt can cut short.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from cudrv._held import retyping
from cudrv._host import LAYOUT_KNOWN, Array, bounds_of, can_thaw, set_writeable
from cudrv._locks import Arguments, T, new_lock, under

_COMPARED_ONE_BY_ONE = 16  # if more members are current than this, a write puts them all out of date


class Member:
    """The record of one array over held memory. It lasts as long as the array's alias does.

    If the array could not be retyped, `types` is None, and it is its own alias.
    """

    __slots__ = (
        "alias", "array", "buffer", "current", "edit", "guard", "is_owner", "keeps", "kind", "offset", "signature",
        "types", "writeable",
    )  # fmt: skip

    array: "weakref.ref[Array]"
    alias: "weakref.ref[Array]"
    guard: "Guard"
    is_owner: bool
    kind: type
    types: tuple[type, type] | None
    current: bool
    writeable: bool  # apart from the freeze
    edit: object  # the `modify` block that it can be written in
    keeps: object  # such a block that has ended, but whose edit lasts while this has unguarded views
    # Where a launcher last found it on the device.
    buffer: Any
    offset: int
    signature: int

    def has_unguarded_views(self) -> bool:
        if self.types is None:
            return self.array() is not None
        # The array has one reference to its alias, and the call has another.
        return self.alias() is not None and sys.getrefcount(self.alias()) > 1 + (self.array() is not None)


class Guard:
    """The members over one owner's memory. `claims` are the holds and edits that keep them frozen."""

    def __init__(self, owner: Array) -> None:
        self.owner = weakref.ref(owner)
        self.claims: set[object] = set()
        self.members: set[int] = set()  # the ids of their aliases, some of which have died
        self.exposed: set[int] = set()  # those of them that are current, or have unguarded views
        self.writes = 0  # so that a reader can tell that another thread has overtaken its fetch
        self.untraceable_views = False  # it has been viewed in a way that no reference count reveals

    def living(self, keys: set[int]) -> list[Member]:
        """Return the members, among those with these ids of aliases, that are alive and still belong to this guard."""
        return [member for key in list(keys) if (member := _by_alias.get(key)) is not None and member.guard is self]


by_array: dict[int, Member] = {}
_by_alias: dict[int, Member] = {}
_by_claim: dict[object, dict[Guard, None]] = {}
# By id: the views that `modify` has open on memory that had no guard. No hold freezes them.
_plain_edits: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_lock = new_lock()


def _locked(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    return lambda *args: under(_lock, function, *args)


# Bases


def _links(array: Array) -> list[Any]:
    """List `array` and every array among its bases, aliases included."""
    links: list[Any] = []
    link: object = array
    while link is not None:
        if issubclass(type(link), np.ndarray | retyping.Stale):
            links.append(link)
        # Stride tricks put a wrapper with a `base` between a view and its parent.
        link = link.obj if type(link) is memoryview else getattr(link, "base", None)
    return links


def chain_of(array: Array) -> list[Array]:
    """`array` and the arrays that it is a view of. The last is its owner, as far as Python can tell."""
    chain: list[Array] = []
    for link in _links(array):
        if (member := _by_alias.get(id(link))) is not None:
            known = member.array()
            link = link if known is None and member.is_owner else known
        if link is not None and not (chain and link is chain[-1]):
            chain.append(link)
    return chain


def owner_of(array: Array) -> Array:
    return chain_of(array)[-1]


def guard_of(array: Array) -> Guard | None:
    member = (by_array.get(id(array)) or by_array.get(id(owner_of(array)))) if by_array else None
    return None if member is None else member.guard


# Joining and leaving


def _add(array: Array, guard: Guard, was_writeable: bool, current: bool, edit: object = None) -> Member:
    """Make `array` a member of `guard`: give it an alias, and the type that says whether it is `current`."""
    member = Member()
    member.guard, member.kind, member.types = guard, type(array), retyping.types_for(array)
    member.is_owner, member.writeable, member.edit, member.signature = array is guard.owner(), was_writeable, edit, 0
    member.current = current = current or member.types is None
    alias = array if member.types is None else np.ndarray.view(array, np.ndarray)
    member.array = weakref.ref(array, functools.partial(by_array.pop, id(array)))
    member.alias = weakref.ref(alias, functools.partial(_by_alias.pop, id(alias)))
    guard.members.add(id(alias))
    if current:
        guard.exposed.add(id(alias))
    if member.types is not None and not member.is_owner and type(array.base) is np.ndarray:
        retyping.set_base(array, guard.owner())  # or NumPy would pass over the alias, to that base
    try:
        _by_alias[id(alias)] = by_array[id(array)] = member
        if member.types is not None:
            retyping.detach_attributes(array)
            retyping.hand_over(array, alias, array, member.types[not current])
    finally:
        if member.types is not None and type(array) is member.kind:
            by_array.pop(id(array), None)
    return member


def _set_flags(member: Member, writeable: bool) -> None:
    for array in (member.alias(), member.array()):
        if array is not None:
            set_writeable(array, writeable)


def _join(chain: list[Array], guard: Guard) -> None:
    """Add and freeze each array of a chain, from its owner down. A view is as current as what it is a view of."""
    parent = None
    for link, flag in reversed([(link, writeable(link)) for link in chain]):
        if id(link) not in _plain_edits:
            parent = by_array.get(id(link)) or _add(link, guard, flag, parent is None or parent.current)
            _set_flags(parent, parent.edit is not None)


@_locked
def join(array: Array) -> None:
    """Make a view a member, if its owner has a guard."""
    if (guard := guard_of(array)) is not None and guard.claims:
        _join(chain_of(array), guard)


@_locked
def join_view_of(view: Array, parent: Member, read_only: bool) -> None:
    """Make a view of `parent`'s alias a member, unless another thread has ended the guard since it was made."""
    guard, flag = parent.guard, parent.writeable and not read_only
    if id(view) in by_array:
        return
    if not guard.claims or guard.owner() is None:
        set_writeable(view, flag)
        return
    if retyping.types_for(view) is not None:
        retyping.set_base(view, guard.owner())
    edit = None if read_only else parent.edit
    _set_flags(_add(view, guard, flag, parent.current, edit), edit is not None)


def _remove(member: Member) -> None:
    """Give a member its own type, base and flags back."""
    array, alias = member.array(), member.alias()
    if array is not None and by_array.get(id(array)) is not member:  # it has left, and may have another guard by now
        return
    _set_flags(member, member.writeable)
    if array is not None and alias is not None:
        if type(array) is not member.kind:
            retyping.hand_over(alias, array, array, member.kind)
        del by_array[id(array)]
        if member.types is None:
            _by_alias.pop(id(array), None)
    member.signature, member.buffer = 0, None


def check_freezable(array: Array) -> None:
    if not all(can_thaw(link) for link in chain_of(array) if link.flags.writeable):
        raise ValueError(
            "This array cannot be held: NumPy would refuse to make it writeable again. Hold array.copy() instead."
        )


@_locked
def freeze(claim: object, array: Array) -> Guard:
    """Freeze `array` and all that it is a view of, until `thaw(claim)`. Return their guard."""
    chain = chain_of(array)
    guard = guard_of(chain[-1]) or Guard(chain[-1])
    _by_claim.setdefault(claim, {})[guard] = None
    guard.claims.add(claim)
    _join(chain, guard)
    return guard


@_locked
def thaw(claim: object) -> None:
    """End a claim. The members of a guard that has no other become ordinary arrays again."""
    for guard in _by_claim.get(claim, ()):
        guard.claims.discard(claim)
        if not guard.claims:
            for member in guard.living(guard.members):
                _remove(member)
    _by_claim.pop(claim, None)


def claimed_by(claim: object) -> dict[Guard, None]:
    return _by_claim.get(claim, {})


def writeable(array: Array) -> bool:
    """Would `array` be writeable if nothing were frozen?"""
    if (member := by_array.get(id(array))) is not None:
        return member.writeable or member.edit is not None
    if array.flags.writeable:
        return True
    for link in _links(array):  # one that was made from a frozen alias was born read-only
        if (member := _by_alias.get(id(link))) is not None:
            return member.writeable
    return array.flags.writeable  # another thread may have thawed it just now


# Being current


@_locked
def invalidate(guard: Guard, low: int, high: int) -> bool:
    """Mark the members over the addresses `low` to `high` out of date, since the device is about to write those.

    Return whether an unguarded view covers any of them, in which case the results must be written through.
    """
    guard.writes += 1
    members, unguarded = guard.living(guard.exposed), guard.untraceable_views
    kept = set()
    for member in members:
        if (alias := member.alias()) is None:
            continue
        key, (start, end) = id(alias), bounds_of(alias) if alias.size else (0, 0)
        del alias
        overlaps = start < high and low < end
        if (overlaps or len(members) > _COMPARED_ONE_BY_ONE) and member.edit is None:
            _retype(member, current=False)
        has_views = member.edit is None and member.has_unguarded_views()
        unguarded |= overlaps and has_views
        if has_views or member.current:
            kept.add(key)
    guard.exposed = kept
    return unguarded


def _retype(member: Member, current: bool) -> None:
    array = member.array()
    if array is None:
        member.current = False
    elif member.types is not None and by_array.get(id(array)) is member:
        member.current = False  # an interrupt must not leave it seeming current
        if type(array) is not member.types[not current]:
            retyping.retype(array, member.types[not current])
        member.current = current


@_locked
def expose(member: Member, current_since: int | None) -> None:
    """Record that a member has been read, and so may have been viewed.

    `current_since` is `guard.writes` from before its fetch. If nothing has been written since, it becomes current.
    """
    member.guard.exposed.add(id(member.alias()))
    if current_since == member.guard.writes:
        _retype(member, current=True)


# Edits


@_locked
def open_edit(edit: object, view: Array, private: bool) -> None:
    """Let a new, current view be written. A `private` one is of our own storage, and is read-only afterwards."""
    claim = weakref.ref(edit, _by_claim.pop)  # a block that is never left must be able to die
    guard = freeze(claim, owner_of(view)) if private else guard_of(view)
    if guard is None:
        _plain_edits[id(view)] = view
    else:
        _by_claim.setdefault(claim, {})[guard] = None
        _add(view, guard, not private, True, edit)
    for link in [] if LAYOUT_KNOWN else chain_of(view)[:0:-1]:  # NumPy's own way needs writeable bases
        set_writeable(link, True)
    set_writeable(view, True)
    if guard is not None:
        _set_flags(by_array[id(view)], True)
        _join(chain_of(view), guard)


@_locked
def close_edit(edit: object, view: Array | None, held: bool) -> bool:
    """Freeze the views of a `modify` block again.

    Return False if some are unguarded, and so stay writeable. The edit must then last as long as they do.
    """
    if view is not None and _plain_edits.pop(id(view), None) is not None and held:
        set_writeable(view, False)
    claim = weakref.ref(edit)
    members = [each for guard in claimed_by(claim) for each in guard.living(guard.members) if each.edit is edit]
    reachable = True
    for member in members:
        _set_flags(member, member.writeable and not member.guard.claims)
        if member.types is not None and member.has_unguarded_views():
            member.keeps, reachable = edit, False
        member.edit = None
    thaw(claim)
    return reachable
