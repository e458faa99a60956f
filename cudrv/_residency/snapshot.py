"""What exists now: for a trace that begins in mid-program, and for `memory_summary`.

`introduce` alone holds several states' locks at once, taken in the order of `everyone`.
"""

import contextlib
from collections.abc import Iterator

from cudrv import _trace
from cudrv._residency import everyone
from cudrv._residency.holds import holds_of
from cudrv._residency.model import Buffer, Span
from cudrv._residency.residency import Residency


def buffers_of(memory: Residency) -> list[Buffer]:
    """Every buffer with any bytes; those that could be evicted come last, oldest first. Needs the lock."""
    lru = memory.lru
    others = {*memory.storage.with_host, *lru.pinned, *memory.guests}.difference(lru.order)
    buffers = [*sorted(others, key=lambda buffer: buffer.key), *lru.order]
    return [buffer for buffer in buffers if buffer.current is not None and buffer.nbytes]


def _describe(buffer: Buffer) -> _trace.Fields:
    host, holds = buffer.host, holds_of(buffer)
    assert buffer.current is not None
    return {
        "key": buffer.key,
        "nbytes": buffer.nbytes,
        "size": buffer.size,
        "managed": buffer.managed,
        "current": buffer.current.value,
        "evicted": host is not None and host.evicted,
        "rent": 0 if host is None else host.rent,
        "holds": [[hold.key, hold.low, hold.high, hold.owner_id, hold.owned, hold.kind.value] for hold in holds],
        "pins": [[pin.key, pin.kind.value] for pin in buffer.pins],
    }


def _edited_span(buffers: list[Buffer], low: int, high: int) -> Span:
    for buffer in buffers:
        if buffer.host is not None and not buffer.host.holds and 0 <= low - buffer.host.address < buffer.nbytes:
            return Span(buffer, low - buffer.host.address, high - buffer.host.address, high - low, True, None)
    return Span(None, low, high, high - low, True, None)


def _events(memory: Residency) -> Iterator[tuple[str, _trace.Fields, _trace.Site]]:
    table, buffers = memory.lru.table, buffers_of(memory)
    yield "op/state", {"total": table._remote.total_memory(), "chunk": table._chunk}, None
    for buffer in buffers:
        yield "had/buffer", _describe(buffer), buffer.site
    for low, high in memory.storage.edits:
        yield "had/edit", {"span": _edited_span(buffers, low, high).record()}, None
    for size, _ in table._nursery._contents():
        yield "had/nursery", {"size": size}, None
    yield "had/counters", {"counters": memory.counters(), "limit": table._limit if memory.lru.limited else None}, None


def introduce(sink: _trace.Sink) -> None:
    """Describe every state to `sink`, and attach it before any of them can change."""
    memories: list[Residency] = [memory for memory in everyone if memory.driver.fault is None]
    with contextlib.ExitStack() as locks:
        for memory in memories:
            memory.refresh()  # buries the dead, and refuses a call from a finalizer
            locks.enter_context(memory.lock)
        for memory in memories:
            for kind, fields, site in _events(memory):
                sink(kind, {"state": memory.key, **fields}, _trace.now(), site, False)
        _trace.attach(sink)
