"""Events as lines of text, for the dump flags and for `logging`. The `gc:` words are Accelerate's."""

import sys
from collections.abc import Callable, Iterator

from cudrv._messages import show_bytes
from cudrv._signals import tolerating
from cudrv._trace import Fields, Site, printable, show_site

_TOPICS = {"build": "cc", "cache": "cc", "module": "cc", "stream": "sched"}  # by a kind's first word; else gc
_SHOWN_OPERATIONS = {"op/call": "exec", "op/limit": "gc"}  # the others only announce decisions that follow


def topic_of(kind: str) -> str | None:
    """Return the TOPIC whose flag `dump-TOPIC` shows this kind of event, or None if none does."""
    family = kind.partition("/")[0]
    return _SHOWN_OPERATIONS.get(kind) if family == "op" else _TOPICS.get(family, "gc")


def _name(key: int | str) -> str:
    return f"#{key}" if isinstance(key, int) else key


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _plainly(kind: str, fields: Fields) -> Iterator[str]:
    subject = [_name(fields["key"])] if "key" in fields else []
    subject += [show_bytes(fields[name]) for name in ("size", "nbytes") if name in fields]
    details = [
        str(value) if name == "name" else f"{name} {value}"
        for name, value in fields.items()
        if name not in ("key", "size", "nbytes", "state", "address")
    ]
    text = ", ".join([" of ".join(subject), *details] if subject else details)
    yield f"{kind}: {text}" if text else kind


def _lookup(_kind: str, fields: Fields) -> Iterator[str]:
    yield from (f"lookup/found: #{key}" for key in fields["found"])
    yield from (f"lookup/not found: #{key}" for key in fields["missing"])
    yield from (f"lookup/not found: host array at {address:#x}" for address in fields["plain"])


def _management(kind: str, fields: Fields) -> Iterator[str]:
    freed, stashed, remaining, total = (show_bytes(fields[name]) for name in ("freed", "stashed", "remaining", "total"))
    yield f"{kind} (freed: {freed}, stashed: {stashed}, remaining: {remaining} of {total})"


def _transfer(kind: str, fields: Fields) -> Iterator[str]:
    size, took = show_bytes(sum(fields["sizes"])), "queued in" if fields["direct"] else "in"
    yield f"{kind}: #{fields['key']}, {size} {took} {_duration(fields['seconds'])}, stream {fields['stream']}"


def _limit(_kind: str, fields: Fields) -> Iterator[str]:
    yield f"limit: {'none' if fields['limit'] is None else show_bytes(fields['limit'])}"


def _collect(kind: str, fields: Fields) -> Iterator[str]:
    yield f"{kind}: Python's cycle collector took {_duration(fields['seconds'])}"


def _build(_kind: str, fields: Fields) -> Iterator[str]:
    outcome = "failed" if fields.get("failed") else "found in the cache" if fields["cached"] else "compiled"
    names = ", ".join(fields["names"])
    yield f"{outcome}: {names} for {fields['arch']} ({fields['compiler']}) in {_duration(fields['seconds'])}"


def _call(_kind: str, fields: Fields) -> Iterator[str]:
    size = show_bytes(sum(span[3] for span in fields["spans"]))
    yield f"{fields['name']}: {len(fields['spans'])} array(s) of {size} in all, stream {fields['stream']}"


_WORDINGS: dict[str, Callable[[str, Fields], Iterator[str]]] = {
    "lookup": _lookup,
    "clean": _management,
    "purge": _management,
    "upload": _transfer,
    "download": _transfer,
    "collect": _collect,
    "build": _build,
    "op/call": _call,
    "op/limit": _limit,
}


def lines_of(kind: str, fields: Fields) -> list[str]:
    return [printable(line) for line in _WORDINGS.get(kind, _plainly)(kind, fields)]


def say(text: str) -> None:
    """Write to stderr, which may be closed, missing, or in the middle of the write that a finalizer interrupted."""
    with tolerating(OSError, ValueError, RuntimeError, AttributeError):
        sys.stderr.write(text)


class Dump:
    """The sink of a `dump-TOPIC` flag, which prints that topic's events."""

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def __call__(self, kind: str, fields: Fields, time: float, site: Site) -> None:
        if (topic := topic_of(kind)) == self._topic:
            where = "" if site is None else f"  [{printable(show_site(site))}]"
            say("".join(f"[{time:8.3f}] {topic}: {line}{where}\n" for line in lines_of(kind, fields)))


class Totals:
    """For dump-gc-stats: the totals of Accelerate's that `stats()` does not keep."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(("bytes_allocated", "bytes_evicted", "cleans", "purges"), 0)

    def __call__(self, kind: str, fields: Fields, _time: float, _site: Site) -> None:
        if kind == "malloc/new":
            self._totals["bytes_allocated"] += fields["size"]
        elif kind == "evict":
            self._totals["bytes_evicted"] += fields["size"]
        elif kind in ("clean", "purge"):
            self._totals[kind + "s"] += 1

    def dump(self, states: list[dict[str, int]], time: float) -> None:
        totals = {name: sum(counters[name] for counters in states) for name in (states[0] if states else ())}
        for name, value in (totals | self._totals).items():
            say(f"[{time:8.3f}] gc: stats: {name}: {show_bytes(value) if 'bytes' in name else value}\n")
