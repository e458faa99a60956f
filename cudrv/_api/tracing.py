"""`tracing` and `memory_summary`."""

import contextlib
import linecache
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from cudrv import _trace, state
from cudrv._messages import show_bytes
from cudrv._residency import journal, snapshot
from cudrv._residency.buffer import ON_HOST
from cudrv._residency.residency import Residency, open_states
from cudrv._trace import sinks
from cudrv._trace.tables import html_table, text_table
from cudrv._trace_files import introduce, report_times


@contextlib.contextmanager
def tracing(file: str | os.PathLike[str]) -> Iterator[str]:
    """Record what cudrv does during a `with` block, in all threads, in `file`.

        with cudrv.tracing("job.jsonl") as path:
            job()

    `path` is the name of the file that is written. Read it with `cudrv trace summary job.jsonl`.
    The end of the block waits for the work that was submitted in it, so as to record the device's time.
    """
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"cudrv.tracing takes the name of a file, not {type(file).__name__}.")
    writer = sinks.start(os.path.abspath(os.path.expanduser(file)), introduce)
    patience = math.inf
    try:
        yield writer.path
        for memory in list(open_states):  # so that the arrays which have just died are seen to
            if memory.driver.fault is None:
                memory.refresh()
    except BaseException as error:
        patience = math.inf if isinstance(error, Exception) else 0  # Ctrl-C may be meant to escape a hung kernel
        raise
    finally:
        try:
            report_times(patience)
        finally:
            sinks.stop(writer)
            journal.watch_collector(sinks.recording())


class Line(NamedTuple):
    """The live arrays and textures that one source line made or holds."""

    file: str
    line: int
    source: str
    arrays: int
    device_bytes: int  # their blocks, as rounded
    host_bytes: int  # of those that are spilled, or not yet uploaded
    pinned_bytes: int  # the part of `device_bytes` that cannot be evicted


class MemorySummary:
    """`lines` are largest first. It prints as text, and shows as a table in a notebook."""

    _HEADINGS = ("on device", "on host", "pinned", "arrays", "line", "source")

    def __init__(self, lines: list[Line], nursery_bytes: int, limit: int | None) -> None:
        self.lines = lines
        self.live_bytes = sum(line.device_bytes for line in lines)
        self.nursery_bytes = nursery_bytes
        self.limit = limit

    def _caption(self) -> str:
        limit = "no limit" if self.limit is None else f"limit {show_bytes(self.limit)}"
        return f"{show_bytes(self.live_bytes)} live, {show_bytes(self.nursery_bytes)} in the nursery, {limit}"

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (*map(show_bytes, sizes), str(arrays), f"{file}:{line}", source)
            for file, line, source, arrays, *sizes in self.lines
        ]

    def __repr__(self) -> str:
        return self._caption() + ("\n" + text_table(self._HEADINGS, self._rows(), numeric=4) if self.lines else "")

    def _repr_html_(self) -> str:
        return html_table(self._HEADINGS, self._rows(), numeric=4, caption=self._caption())


def _take_stock(memory: Residency) -> tuple[list[tuple[_trace.Site, int, int, int]], int, int | None]:
    buffers = [
        (buffer.site, buffer.size, buffer.nbytes * (buffer.current is ON_HOST), buffer.size * bool(buffer.pins))
        for buffer in snapshot.buffers_of(memory)
        if buffer.managed
    ]
    buffers += [(texture.site, size, 0, size) for texture, size in memory.table.reserved.items()]
    return buffers, memory.counters()["nursery_bytes"], memory.table.limit if memory.lru.limited else None


def memory_summary() -> MemorySummary:
    """Return what holds device memory now, by the source line that made or holds it. It needs no trace.

    The result prints as a table, largest first. Its `lines` are the rows, and it also has `live_bytes`,
    `nursery_bytes` and `limit`.
    """
    memory = state.get_runtime().memory
    buffers, nursery_bytes, limit = memory.lock.run(_take_stock, memory)
    by_place: dict[tuple[str, int], list[list[int]]] = {}
    for site, *sizes in buffers:
        by_place.setdefault(_trace.locate(site), []).append(sizes)
    lines = [
        Line(*place, linecache.getline(*place).strip(), len(sizes), *map(sum, zip(*sizes, strict=True)))
        for place, sizes in by_place.items()
    ]
    lines.sort(key=lambda line: (-line.device_bytes, -line.host_bytes, line.file, line.line))
    return MemorySummary(lines, nursery_bytes, limit)
