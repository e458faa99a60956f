"""The trace file's writer. docs/tracing.md describes the format.

An event is written at once, unless the last write was under a millisecond ago: a system call for each launch
would cost more than the launch. A thread writes what a burst leaves behind. Lines wait in a deque, and an event
never waits long for `_writing`, so it is safe under any lock and in any finalizer. A line that defines a site is
queued before any that names it.
"""

import itertools
import json
import linecache
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

from cudrv import _trace
from cudrv._errors import Error
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._trace import Events, Fields, Label, Site
from cudrv._trace.claim import claim, is_worker
from cudrv._trace.dump import say
from cudrv._version import __version__

FORMAT, VERSION = "cudrv-trace", 1

_BURST = 0.001  # seconds after a write in which further lines wait
_FLUSH_INTERVAL = 0.05  # seconds
_PATIENCE = 2.0  # seconds to wait for another thread's write
_MOST_WAITING = 100_000  # lines; beyond it, threads wait for a slow disk
_REMEMBERED = 4096
_LONGEST_SOURCE = 200

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=str).encode


def _ending(fields: Fields) -> str:
    """Return the last part of an event's line."""
    return f",{_encode(fields)[1:]}\n" if fields else "}\n"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.text = f',"thread":{threading.get_native_id()}'  # a system call, so it is made once


class Writer:
    """The sink that writes one trace file. `start` is the time at which the trace is taken to begin."""

    def __init__(self, path: str, start: float) -> None:
        try:
            descriptor, self.path = claim(path)
        except OSError as error:
            reraise_if_signalled(error)
            raise Error(
                f"The trace cannot be written to {path}: {error.strerror}. Name a file in a folder that exists and "
                "can be written."
            ) from None
        if self.path != path:
            say(_trace.printable(f"cudrv: {path} is for another process or trace; writing {self.path}") + "\n")
        self._descriptor: int | None = descriptor
        self._lines: deque[str] = deque()
        self._writing = threading.RLock()
        self._inside = False  # the thread that has `_writing` is in the middle of a write
        self._burst, self._due = _BURST, 0.0
        self._thread = _Thread()
        self._numbers = itertools.count(1)
        # By id, since code objects hash slowly and compare equal across files. Each value keeps its id in use.
        self._sites: dict[tuple[int, int], tuple[str, Site]] = {}
        self._latest_site: tuple[Site, str] = None, ""
        self._places: dict[tuple[str, int, str], str] = {}
        self._texts: dict[int, tuple[Any, object]] = {}
        header = {"format": FORMAT, "version": VERSION, "cudrv": __version__, "pid": os.getpid()}
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        times = {"epoch": time.time() - _trace.now(), "start": round(start, 6)}
        self._lines.append(_encode(header | {"program": program} | times) + "\n")
        self.flush()
        if is_worker():  # pools end theirs with a signal, or with os._exit
            self.stop_buffering()
            return
        try:
            threading.Thread(target=self._flush_periodically, name="cudrv trace", daemon=True).start()
        except RuntimeError as error:  # as in an exit hook
            reraise_if_signalled(error)
            self.stop_buffering()

    def __call__(self, kind: str, fields: Fields, time: float, site: Site) -> None:
        if self._descriptor is not None:
            where = self._where(site)
            self._add(f'{{"event":"{kind}","time":{time:.6f}{self._thread.text}{where}{_ending(fields)}', time)

    def note_all(self, events: Events, time: float, site: Site) -> None:
        """Write events that will come again. It makes few calls, since each would show in a traced launch's cost."""
        if self._descriptor is not None:
            parts = (self._texts.get(id(events)) or self._remember_events(events))[0]
            latest, where = self._latest_site
            if site is not latest:
                self._latest_site = site, (where := self._where(site))
            self._lines.append(f"{time:.6f}{self._thread.text}{where}".join(parts))
            if time >= self._due:
                self._end_burst(time)

    def note_times(self, labels: Sequence[Label], start: float, seconds: Sequence[float]) -> None:
        if self._descriptor is not None:
            time, lines = _trace.now(), ""
            stamp = f'"time":{time:.6f}{self._thread.text}'
            for label, duration in zip(labels, seconds, strict=True):
                ending = (self._texts.get(id(label)) or self._remember_label(label))[0]
                lines += f'{{"event":"{label.kind}",{stamp},"start":{start:.7f},"seconds":{duration:.9f}{ending}'
                start += duration
            self._add(lines, time)

    def _add(self, lines: str, time: float) -> None:
        self._lines.append(lines)
        if time >= self._due:
            self._end_burst(time)

    def _end_burst(self, time: float) -> None:
        self._due = time + self._burst
        self.flush(_PATIENCE if len(self._lines) > _MOST_WAITING else 0)

    def _where(self, site: Site) -> str:
        return "" if site is None else (self._sites.get((id(site[0]), site[1])) or self._define(site))[0]

    def _remember(self, subject: object, text: Any) -> tuple[Any, object]:
        if len(self._texts) >= _REMEMBERED:
            self._texts.clear()
        entry = self._texts[id(subject)] = (text, subject)
        return entry

    def _remember_events(self, events: Events) -> tuple[Any, object]:
        """Remember the events' lines, cut wherever the time, the thread and the site belong."""
        parts = [""]
        for kind, fields in events:
            parts[-1] += f'{{"event":"{kind}","time":'
            parts.append((self._texts.get(id(fields)) or self._remember(fields, _ending(fields)))[0])
        return self._remember(events, parts)

    def _remember_label(self, label: Label) -> tuple[Any, object]:
        return self._remember(label, self._where(label.site) + _ending(label.fields))

    def _define(self, site: Site) -> tuple[str, Site]:
        """Number a site, and queue the line that defines it unless an earlier one has."""
        assert site is not None
        if len(self._sites) >= _REMEMBERED:
            self._sites.clear()
            self._places.clear()
        file, line = _trace.locate(site)
        place = (file, line, linecache.getline(file, line).strip()[:_LONGEST_SOURCE])
        if (text := self._places.get(place)) is None:
            number = next(self._numbers)
            definition = {"event": "site", "id": number, "file": file, "line": line, "source": place[2]}
            self._lines.append(_encode(definition) + "\n")
            text = self._places[place] = f',"site":{number}'
        entry = self._sites[id(site[0]), site[1]] = (text, site)
        return entry

    def _flush_periodically(self) -> None:
        while self._descriptor is not None:
            time.sleep(_FLUSH_INTERVAL)
            self.flush()

    def flush(self, patience: float = _PATIENCE) -> None:
        """Write what is waiting, unless another thread is still doing that after `patience` seconds."""
        if not self._lines or not self._writing.acquire(timeout=patience):
            return
        try:
            if not self._inside:
                self._write()
        except OSError as error:
            reraise_if_signalled(error)
            self.abandon()
            self._warn(error.strerror)
        finally:
            self._writing.release()

    def _write(self) -> None:
        try:
            self._inside = True
            lines = self._lines
            data = memoryview("".join([lines.popleft() for _ in range(len(lines))]).encode())
            while data and self._descriptor is not None:
                data = data[os.write(self._descriptor, data) :]
        finally:
            self._inside = False

    def _warn(self, problem: str | None) -> None:
        message = f"The trace {self.path} stops here: {problem}. The program goes on; make room to trace all of it."
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning as error:  # warnings are errors, and this one must not cost the job
            reraise_if_signalled(error)
            say(f"cudrv: {_trace.printable(message)}\n")

    def stop_buffering(self) -> None:
        """Write each later event at once, as must be done when the process may end before the flushing thread runs."""
        self._burst = self._due = _trace.reading_interval = 0.0
        self.flush()

    def abandon(self) -> None:
        """Close without writing or locking, as a forked child must."""
        descriptor, self._descriptor = self._descriptor, None
        self._lines.clear()
        if descriptor is not None:
            with tolerating(OSError):
                os.close(descriptor)

    def close(self) -> None:
        """Write what is waiting, and close the file. It is idempotent."""
        if self._descriptor is not None:
            self.flush()
            with self._writing:
                self.abandon()
