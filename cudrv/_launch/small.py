"""The small path: a launch on the home stream with small plain arrays, which travel in one copy each way.

Each plain array is contiguous, has a dtype that the parameter has accepted before, and lies apart from the others
and from all resident memory. They lie in a pinned slot as they do in a block that is waiting in the nursery.
The counters move as they would on the general path.

A function is written for each way in which a kernel is called, once the general path has taken that way twice.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from cudrv import _trace, _transfer
from cudrv._errors import OutOfMemoryError
from cudrv._host import address_of, copy_bytes
from cudrv._launch.unrolled import Text, inner_code, letter_of
from cudrv._marshal import Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.promises import Promise
from cudrv._residency import everyone
from cudrv._residency.freeze import writeable
from cudrv._residency.model import BLOCK_ALIGNMENT, READ, WRITE
from cudrv._residency.residency import Residency

_MOST_WAYS = 8

# Plain array `i` has `n{i}` bytes, at address `h{i}` on the host and at offset `o{i}` in the slot and the block.
_TEMPLATE = """
def attempt(config, {arguments}):
    if memory.dead or memory.lingering:
        memory.catch_up()
    if trace.on or not ({conditions}):
        return earlier(config, {arguments})
    {layout}
    if size > transfer.SMALL_BYTES or (scratch := lru.spare_block(size)) is None:
        return False
    if len(everyone) > 1 and memory.others_hold_ranges():
        return False
    try:
        pack(buffer, 0, {values})
        {touches}
    except REFUSALS:
        return False
    slot = storage.transfer.small_slot()
    staged = slot.address
    {stamps}home.tick = tick = home.tick + 1
    slot.task = home, tick
    lru.used_spare_block(tick)
    {upload}
    try:
        driver.launch(name, config, function, pointers, home.handle)
    except OutOfMemoryError:
        return False
    {download}
    memory.launches += 1
    {counts}
    if lent:
        memory.streams.finish(home)
    {results}
    return True
"""


class _Way(NamedTuple):
    """How one argument is passed."""

    letter: str  # as for `Text`; or "p" for a plain array, or "0" for None
    access: int = 0
    wrapped: bool = False  # in a Promise
    promised: int | None = None


def _copy(direction: str, moved: list[int]) -> str:
    if not moved:
        return ""
    first, last = moved[0], moved[-1]
    to, source = ("scratch", "staged") if direction == "upload" else ("staged", "scratch")
    return f"driver.{direction}({to} + o{first}, {source} + o{first}, o{last} + n{last} - o{first}, home.handle)"


def _count(direction: str, moved: list[int]) -> list[str]:
    total = " + ".join(f"n{i}" for i in moved)
    return [f"storage.{direction}s += {len(moved)}", f"storage.bytes_{direction}ed += {total}"] if moved else []


@functools.lru_cache(256)
def _compiled(ways: tuple[_Way, ...], stateful: bool) -> CodeType:
    text, layout, end = Text(len(ways), stateful), [], "0"
    plain: list[int] = []
    for i, (letter, access, wrapped, promised) in enumerate(ways):
        arg = f"x{i}" if wrapped else f"a{i}"
        if wrapped:
            text.conditions.append(
                f"type(a{i}) is Promise and a{i}[1] == {promised} and ({arg} := a{i}[0]) is not None"
            )
        if letter == "0":
            text.conditions.append(f"{arg} is None")
            text.values.append("0")
        elif letter == "p":
            text.conditions += [
                f"type({arg}) is ndarray and {arg}.dtype in native{i} and {arg}.flags.c_contiguous",
                *[f"({arg}.flags.writeable or writeable({arg}))"] * (access >= WRITE),
                f"(n{i} := {arg}.nbytes) and (h{i} := address_of({arg}))",
                f"not (ranges.buffers and ranges.overlapping(h{i}, h{i} + n{i}))",
                *(f"not -n{i} < h{i} - h{other} < n{other}" for other in plain),
            ]
            layout.append(f"o{i} = {end}")
            end = f"o{i} + n{i} + -n{i} % {BLOCK_ALIGNMENT}"
            text.values.append(f"scratch + o{i}")
            plain.append(i)
        else:
            text.add(i, letter, arg)
    up, down = ([i for i in plain if ways[i].access & access] for access in (READ, WRITE))
    results = ["home.wait(tick)", *(f"copy_bytes(h{i}, staged + o{i}, n{i})" for i in down)]
    source = text.fill(
        _TEMPLATE,
        layout="; ".join([*layout, f"size = {end}"]),
        upload="; ".join([*(f"copy_bytes(staged + o{i}, h{i}, n{i})" for i in up), _copy("upload", up)]),
        download=_copy("download", down),
        counts="; ".join(_count("upload", up) + _count("download", down)),
        results="; ".join(results) if down else "",
    )
    return inner_code(compile(source, f"{_trace.PACKAGE}<small {''.join(way.letter for way in ways)}>", "exec"))


def _decline(*_arguments: object) -> bool:
    return False


class Small:
    """`attempt(config, *args)` returns False, with no launch made, for any other call. Callers hold the lock."""

    def __init__(self, memory: Residency, marshaller: Marshaller, stateful: bool, names: dict[str, Any]) -> None:
        self.attempt: Callable[..., bool] = _decline
        self._slots = marshaller.slots
        self._stateful = stateful
        self._seen: dict[tuple[_Way, ...], int] = {}
        self._names = names | {
            "OutOfMemoryError": OutOfMemoryError,
            "Promise": Promise,
            "address_of": address_of,
            "copy_bytes": copy_bytes,
            "everyone": everyone,
            "lru": memory.lru,
            "ndarray": np.ndarray,
            "ranges": memory.holds.ranges,
            "storage": memory.storage,
            "transfer": _transfer,
            "writeable": writeable,
            **{f"native{i}": slot.native for i, slot in enumerate(self._slots) if isinstance(slot, PointerSlot)},
        }

    def learn(self, args: tuple[Any, ...], plain: set[int]) -> None:
        """From a call that has passed, with plain arrays at these positions."""
        ways = []
        for i, (slot, arg) in enumerate(zip(self._slots, args, strict=True)):
            if isinstance(slot, PointerSlot):
                promised = arg.access if type(arg) is Promise else None
                access = promised or slot.access
                letter = "p" if i in plain else "0" if arg is None else "r" if access == READ else "w"
                ways.append(_Way(letter, access, type(arg) is Promise, promised))
            else:
                ways.append(_Way(letter_of(slot)))
        if (key := tuple(ways)) not in self._seen and len(self._seen) == _MOST_WAYS:
            self._seen.clear()
            self.attempt = _decline
        self._seen[key] = times = self._seen.get(key, 0) + 1
        if times == 2:  # a copy of the code, which Python then specialises for these globals
            code = _compiled(key, self._stateful).replace()
            self.attempt = FunctionType(code, self._names | {"earlier": self.attempt})
