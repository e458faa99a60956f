"""Which sinks listen: those that the settings ask for, and the files of `tracing` blocks.

`_changing` is taken before any state's lock. The sinks' own modules are imported only when they are wanted.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cudrv import _config, _trace

if TYPE_CHECKING:
    from cudrv._trace.dump import Totals
    from cudrv._trace.writer import Writer

Introduce = Callable[[_trace.Sink], None]  # attaches a new file's sink, after telling it what exists

_SINK_FLAGS = ("dump-", "log", "nvtx")

_changing = threading.RLock()
_flags: frozenset[str] = frozenset()
_path: str | None = None
_by_flag: dict[str, _trace.Sink] = {}
_totals: "Totals | None" = None
_configured: "Writer | None" = None
_writers: "list[Writer]" = []
_suspended = 0
_process_start = 0.0  # on the trace's clock, which a forked child inherits


def _sink_for(flag: str) -> _trace.Sink:
    global _totals
    from cudrv._trace import bridges, dump

    if flag == "dump-gc-stats":
        _totals = _totals or dump.Totals()
        return _totals
    if flag.startswith("dump-"):
        return dump.Dump(flag.removeprefix("dump-"))
    return bridges.Log() if flag == "log" else bridges.Nvtx()


def apply(settings: _config.Settings, introduce: Introduce = _trace.attach) -> None:
    """Attach and detach sinks as the settings say. It is idempotent, and if it raises nothing has changed."""
    global _flags, _path, _by_flag, _configured
    if _suspended or (settings.flags == _flags and settings.trace == _path):
        return
    with _changing:
        by_flag = {
            flag: _by_flag.get(flag) or _sink_for(flag)
            for flag in sorted(settings.flags)
            if flag.startswith(_SINK_FLAGS)
        }
        if settings.trace != _path:
            # A setting that is in force already came from the environment or a parent, and is for the whole process.
            since = _process_start if settings.trace == _config.settings().trace else None
            old, _configured = _configured, None if settings.trace is None else start(settings.trace, introduce, since)
            _path = settings.trace
            if old is not None:
                stop(old)
        for sink in _by_flag.values():
            if sink not in by_flag.values():
                _trace.detach(sink)
        for sink in by_flag.values():
            if sink not in _by_flag.values():
                _trace.attach(sink)
        _flags, _by_flag = settings.flags, by_flag


def would_end_a_file(settings: _config.Settings) -> bool:
    return _configured is not None and not _suspended and settings.trace != _path


def start(path: str, introduce: Introduce, since: float | None = None) -> "Writer":
    """Begin a trace file, which covers the time from `since`, or else from now."""
    from cudrv._trace.writer import Writer

    with _changing:
        writer = Writer(path, _trace.now() if since is None else since)
        try:
            _writers.append(writer)
            introduce(writer)
        except BaseException:
            stop(writer)
            raise
        return writer


def stop(writer: "Writer") -> None:
    """End a trace file. It is idempotent."""
    with _changing:
        _trace.detach(writer)
        writer("trace/end", {}, _trace.now(), None)
        writer.close()
        if writer in _writers:
            _writers.remove(writer)


def recording() -> bool:
    """Is any file being written?"""
    return bool(_writers)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Silence every sink, and start no trace, during a replay. Its tables would start one over the file being read."""
    global _suspended
    with _changing:
        before = _trace.silence()
        _suspended += 1
        try:
            yield
        finally:
            _suspended -= 1
            for sink in before:
                _trace.attach(sink)


def finish(counters: list[dict[str, int]]) -> None:
    """Flush the files and print dump-gc-stats, at exit. The files stay open, for the exit hooks that follow."""
    for writer in list(_writers):
        writer.stop_buffering()
    if "dump-gc-stats" in _flags and _totals is not None:
        _totals.dump(counters, _trace.now())


def _leave_to_parent() -> None:
    """Drop the parent's files in a forked child, which claims its own if it goes on to use cudrv."""
    global _changing, _path, _configured, _process_start
    _changing, _process_start = threading.RLock(), _trace.now()
    while _writers:
        _trace.detach(_writers[-1])
        _writers.pop().abandon()
    _path = _configured = None


os.register_at_fork(after_in_child=_leave_to_parent)
