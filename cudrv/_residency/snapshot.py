"""What exists now: for a trace that begins in mid-program, and for `memory_summary`.

Only `introduce` holds several states' locks at once, which it takes in the order of `open_states`.
"""

import contextlib
from collections.abc import Iterator

from cudrv import _trace
from cudrv._residency import describe
from cudrv._residency.buffer import Buffer
from cudrv._residency.residency import Residency, open_states


def buffers_of(memory: Residency) -> list[Buffer]:
    """Return every buffer with any bytes, the evictable ones last and oldest first. The caller holds the lock."""
    others = {*memory.copies.with_host, *memory.lru.pinned, *memory.arrays.adopted}.difference(memory.lru.order)
    buffers = [*sorted(others, key=lambda buffer: buffer.key), *memory.lru.order]
    return [buffer for buffer in buffers if buffer.current is not None and buffer.nbytes]


def _events(memory: Residency) -> Iterator[tuple[str, _trace.Fields, _trace.Site]]:
    table = memory.table
    yield "op/state", {"total": memory.lru.total, "chunk": table.chunk}, None
    for buffer in buffers_of(memory):
        yield "had/buffer", describe.fields(buffer), buffer.site
    for edit in memory.edits.open:
        if edit.span.buffer is None or edit.span.buffer.current is not None:
            yield "had/edit", {"span": edit.span.record()}, None
    for size, _ in table.nursery.contents():
        yield "had/nursery", {"size": size}, None
    yield "had/counters", {"counters": memory.counters(), "limit": table.limit if memory.lru.limited else None}, None


def introduce(sink: _trace.Sink) -> None:
    """Describe every state to `sink`, and attach it before any of them can change."""
    memories = [memory for memory in open_states if memory.driver.fault is None]
    for memory in memories:
        memory.refresh()  # finalises the dead, and refuses a call from a finalizer
    with contextlib.ExitStack() as locks:
        for memory in memories:
            locks.enter_context(memory.lock.raw)
        for memory in memories:
            for kind, fields, site in _events(memory):
                sink(kind, {"state": memory.journal.key, **fields}, _trace.now(), site)
        _trace.attach(sink)
