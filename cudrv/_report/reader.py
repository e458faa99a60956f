"""The one place that reads a trace file. It streams, and keeps only the table of source lines."""

import contextlib
import functools
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudrv._errors import Error
from cudrv._messages import show_bytes
from cudrv._report import schema
from cudrv._report.schema import Event
from cudrv._trace import printable
from cudrv._trace.writer import FORMAT, VERSION

LONGEST_LINE = 4 << 20  # characters
LARGEST = 64 << 30  # bytes
LARGEST_GZIPPED = 1 << 30  # bytes once decompressed; this is lower, since only decompressing it can tell
MOST_SOURCE_TEXT = 64 << 20  # characters in the table of source lines, which stays in memory

_OTHER_FILES = {
    "PK\x03\x04": "a zip archive",
    "\udc89PNG": "a PNG image",
    "%PDF": "a PDF document",
    "\x7fELF": "a program",
    "\udc93NUMPY": "a NumPy array",
    "\udc80": "a Python pickle",
    "SQLite": "an SQLite database",
    "BZh": "compressed with bzip2 (only gzip is read)",
    "\udcfd7zXZ": "compressed with xz (only gzip is read)",
    "(\udcb5/\udcfd": "compressed with zstd (only gzip is read)",
    "<": "an HTML or XML page",
    '{"traceEvents"': "a Perfetto trace",
    "{": "JSON of another kind",
    "[ ": "a text dump, or JSON of another kind",
    "[": "JSON of another kind",
}


class TraceError(Error):
    """A file cannot be read as a trace."""


class Place(NamedTuple):
    file: str
    line: int
    source: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Place":
        """From a row of a result, which holds its fields among others."""
        return cls(row["file"], row["line"], row["source"])

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}" if self.line else self.file)

    @property
    def brief(self) -> str:
        return str(self._replace(file=os.path.basename(self.file)))


_NOWHERE = Place("<no source line>", 0, "")


class Trace:
    """Iterate once for the events: all, or those of one `state`. `header` and `notes` fill meanwhile."""

    def __init__(self, path: str | os.PathLike[str], state: int | None = None) -> None:
        self.path = os.fspath(path)
        self.header: dict[str, Any] = {}
        self.notes: list[str] = []
        self.states: list[int] = []
        self.line = 0  # the number of the last one read
        self._state = state
        self._places: dict[int, Place] = {}
        self._gzipped = False

    @property
    def title(self) -> str:
        program = self.header.get("program")
        return printable(program if isinstance(program, str) and program else os.path.basename(self.path))

    def start(self, first_event: float) -> float:
        """When the trace began. The header of an older one does not say."""
        start = self.header.get("start", first_event)
        return min(start, first_event) if schema.seconds(start) else first_event

    def place(self, site: int) -> Place:
        return self._places.get(site, _NOWHERE)

    def error(self, problem: str) -> TraceError:
        return TraceError(printable(f"{self.path} {problem}"))

    def damage(self, problem: str, line: int | None = None) -> TraceError:
        number = line or self.line
        remedy = f"{self._head(number - 1)} keeps what is before it." if self.header else "Record it again."
        return self.error(f"is damaged at line {number}: {problem}. {remedy}")

    def _head(self, lines: int) -> str:
        return f"`zcat FILE | head -n {lines} > NEW`" if self._gzipped else f"`head -n {lines} FILE > NEW`"

    def __iter__(self) -> Iterator[Event]:
        state_of_thread: dict[int, int] = {}
        source_text = 0
        for event in self._values():
            if problem := schema.problem_with(event):
                raise self.damage(problem)
            kind = event["event"]
            if kind == "site":
                source_text += len(event["file"]) + len(event["source"])
                if source_text > MOST_SOURCE_TEXT:
                    raise self.damage(f"its source lines pass the limit of {show_bytes(MOST_SOURCE_TEXT)}")
                self._places[event["id"]] = Place(event["file"], event["line"], event["source"])
                continue
            if kind == "op/state" and event["state"] not in self.states:
                self.states.append(event["state"])
            if self._state is not None and kind not in ("build", "had/builds"):
                if "state" in event and kind not in schema.DEVICE_EVENTS:
                    state_of_thread[event["thread"]] = event["state"]
                if event.get("state", state_of_thread.get(event["thread"])) != self._state:
                    continue
            yield event
        keys = ", ".join(map(str, self.states)) or "none"
        if self._state is None and len(self.states) > 1:
            self.notes.append(f"The figures add up {len(self.states)} states ({keys}). Choose one with --state.")
        elif self._state is not None and self._state not in self.states:
            raise self.error(f"has no state {self._state}. Its states are: {keys}.")

    def _values(self) -> Iterator[Any]:
        lines = self._lines()
        self._read_header(next(lines, None))
        for text in lines:
            try:
                value = json.loads(text)
                if not text.isascii():
                    text.encode()  # refuses the bytes that were not UTF-8
            except (ValueError, RecursionError):
                number = self.line
                if next(lines, None) is not None:
                    raise self.damage("it is not JSON", number) from None
                self.notes.append(f"The last line ({number}) is cut off, and was skipped.")
                return
            yield value

    def _read_header(self, text: str | None) -> None:
        advice = "Record one with CUDRV_TRACE=FILE."
        if text is None:
            raise self.error(f"is empty, so it is not a cudrv trace. {advice}")
        try:
            header = json.loads(text)
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            if text.startswith(('{"event"', '{"format":"cudrv')):
                raise self._damaged_header()
            raise self.error(f"is not a cudrv trace: it seems to be {_guess(text)}. {advice}")
        version = header.get("version")
        if not schema.count(version) or version == 0:
            raise self._damaged_header()
        if version != VERSION:
            raise self.error(f"is in trace format {version}, and this cudrv reads format {VERSION}. Upgrade cudrv.")
        self.header = header

    def _damaged_header(self) -> TraceError:
        return self.error(
            f"is damaged at line {self.line}: a trace begins with its format and version. Record it again."
        )

    def _lines(self) -> Iterator[str]:
        with self._open() as file:
            try:
                for self.line, text in enumerate(iter(functools.partial(file.readline, LONGEST_LINE + 1), ""), 1):
                    if len(text) > LONGEST_LINE and not text.endswith("\n"):
                        too_long = f"it is longer than {LONGEST_LINE >> 20} MiB"
                        if self.header:
                            raise self.damage(too_long)
                        raise self.error(
                            f"is not a cudrv trace: it seems to be {_guess(text)}, and at line {self.line} {too_long}."
                        )
                    if not text.isspace():
                        yield text
            except EOFError:
                self.notes.append(f"The gzip data is cut off after line {self.line}.")
            except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
                raise self.damage(f"it cannot be decoded ({error})", self.line + 1) from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with contextlib.ExitStack() as stack:
            try:
                raw: Any = stack.enter_context(open(self.path, "rb"))
                self._gzipped = raw.peek(2).startswith(b"\x1f\x8b")
                if raw.seekable():  # a pipe can be read only once, so it has no size to check
                    self._check_size(raw)
                if self._gzipped:
                    raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
                encoding = json.detect_encoding(raw.peek(4))
            except (OSError, EOFError, zlib.error) as error:
                raise self.error(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None
            yield stack.enter_context(io.TextIOWrapper(raw, encoding, "surrogateescape"))

    def _check_size(self, file: io.BufferedReader) -> None:
        """Refuses a trace that is too large before any of it is parsed, which is far slower."""
        if os.fstat(file.fileno()).st_size > LARGEST:
            raise self.error(
                f"is larger than {show_bytes(LARGEST)}, the limit for a trace. "
                "Record a part of the program, inside `with cudrv.tracing(FILE)`."
            )
        if self._gzipped:
            size = 0
            # Damage is left for the reading itself to find, which knows the line.
            with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.GzipFile(fileobj=file) as data:
                while size <= LARGEST_GZIPPED and (block := data.read(1 << 20)):
                    size += len(block)
            file.seek(0)
            if size > LARGEST_GZIPPED:
                raise self.error(
                    f"holds more than {show_bytes(LARGEST_GZIPPED)}, the limit for a gzipped trace. "
                    "Decompress it with gunzip first."
                )


def _guess(text: str) -> str:
    otherwise = "text of another kind" if text[:200].replace("\t", "").strip().isprintable() else "binary data"
    return next((kind for start, kind in _OTHER_FILES.items() if text.startswith(start)), otherwise)
