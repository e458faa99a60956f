"""The fields that each kind of event must have. Other fields, and other kinds, are allowed and ignored."""

from collections.abc import Callable
from typing import Any

Event = dict[str, Any]
Check = Callable[[Any], bool]

COUNTERS = (
    "live_bytes", "nursery_bytes", "peak_bytes", "driver_allocs", "nursery_hits", "uploads", "downloads",
    "bytes_uploaded", "bytes_downloaded", "evictions", "launches",
)  # fmt: skip

# These are written some time after the work, perhaps in the middle of another operation, and are no part of it.
DEVICE_EVENTS = ("device/kernel", "device/transfer")

_MOST = 1 << 60
_LONGEST_TIME = 1e10  # seconds


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MOST


def seconds(value: Any) -> bool:
    return type(value) in (float, int) and 0 <= value < _LONGEST_TIME


def _positive(value: Any) -> bool:
    return count(value) and value > 0


def _text(value: Any) -> bool:
    return type(value) is str


def _flag(value: Any) -> bool:
    return type(value) is bool


def _name(value: Any) -> bool:
    """A table that is used alone has text for keys."""
    return type(value) in (int, str)


def _limit(value: Any) -> bool:
    return value is None or count(value)


def _span(value: Any) -> bool:
    try:
        key, low, high, nbytes, dense, access, alignment = value
        # One `|` refuses whatever is not an integer, and is negative or large if any operand is.
        return bool(0 <= key | low | high | nbytes | dense | access | alignment < _MOST and low <= high and alignment)
    except (TypeError, ValueError):
        return False


def _counters(value: Any) -> bool:
    return type(value) is dict and all(count(value.get(name)) for name in COUNTERS)


def _list_of(check: Check) -> Check:
    return lambda value: type(value) is list and all(map(check, value))


def _row(*checks: Check) -> Check:
    return lambda value: (
        type(value) is list
        and len(value) == len(checks)
        and all(check(item) for check, item in zip(checks, value, strict=True))
    )


def _one_of(*words: str) -> Check:
    return words.__contains__


_counts = _list_of(count)
_hold_kind = _one_of("use", "run", "pin")
_pin_kind = _one_of("ptr", "graph", "read-only export", "export")
_ON_DEVICE: dict[str, Check] = {"state": count, "stream": count, "start": seconds, "seconds": seconds}

_FIELDS: dict[str, dict[str, Check]] = {
    "site": {"id": count, "file": _text, "line": count, "source": _text},
    "op/state": {"total": _positive, "chunk": _positive},
    "op/limit": {"limit": _limit},
    "op/allocate": {"key": count, "nbytes": count},
    "op/adopt": {"key": count, "nbytes": count},
    "op/call": {
        "name": _text,
        "spans": _list_of(_span),
        "positions": _list_of(lambda value: type(value) is int),
        "stream": count,
        "launches": count,
    },
    "op/hold": {"key": count, "span": _span, "how": _hold_kind, "owned": _flag, "owner": count},
    "op/pin": {"key": count, "span": _span, "how": _pin_kind},
    "op/release": {"key": count},
    "op/drop": {"key": count, "cyclic": _flag},
    "op/failed": {"error": _text},
    **{f"op/{kind}": {"span": _span} for kind in ("read", "write", "fetch", "peek", "edit", "edited")},
    **{f"op/{kind}": {} for kind in ("reclaim", "close", "exit")},
    "had/buffer": {
        "key": count,
        "nbytes": _positive,
        "size": count,
        "managed": _flag,
        "current": _one_of("host", "both", "device"),
        "evicted": _flag,
        "rent": count,
        "holds": _list_of(_row(count, count, count, count, _flag, _hold_kind)),
        "pins": _list_of(_row(count, _pin_kind)),
    },
    "had/edit": {"span": _span},
    "had/nursery": {"size": _positive},
    "had/counters": {"counters": _counters, "limit": _limit},
    "had/builds": {"compiles": count, "cache_hits": count},
    "lookup": {"found": _counts, "missing": _counts, "plain": _counts},
    **{kind: {"size": count} for kind in ("malloc/new", "malloc/nursery", "nursery/release")},
    **{kind: {"key": _name, "size": count} for kind in ("insert", "free/evict")},
    **{kind: {"freed": count, "stashed": count} for kind in ("clean", "purge")},
    **{kind: {"key": count, "sizes": _counts, "stream": count, "seconds": seconds} for kind in ("upload", "download")},
    "evict": {"key": count, "size": count, "reason": _text},
    "swap": {"key": count, "other": count},
    "range/new": {"key": count, "address": count, "nbytes": count},
    "range/end": {"key": count},
    "device/kernel": {"name": _text, "launches": _positive, **_ON_DEVICE},
    "device/transfer": {"direction": _one_of("upload", "download"), "nbytes": count, **_ON_DEVICE},
    "collect": {"seconds": seconds},
    "build": {"names": _list_of(_text), "cached": _flag, "seconds": seconds},
}

_CHECKS = {
    kind: tuple(
        (fields | {"state": count} if kind.startswith(("op/", "had/")) and kind != "had/builds" else fields).items()
    )
    for kind, fields in _FIELDS.items()
}


def interval_of(event: Event) -> tuple[float, float]:
    """The start and end of an event that has `seconds`. One of the host's is written at its end."""
    if event["event"] in DEVICE_EVENTS:
        return event["start"], event["start"] + event["seconds"]
    return max(event["time"] - event["seconds"], 0), event["time"]


def problem_with(event: Any) -> str | None:
    if type(event) is not dict or type(kind := event.get("event")) is not str:
        return "it is not an event"
    if kind != "site":
        if not seconds(event.get("time")):
            return "its time is missing or wrong"
        if not (type(event.get("thread")) is type(event.get("site", 0)) is type(event.get("state", 0)) is int):
            return "its thread, site or state is missing or wrong"
    for name, check in _CHECKS.get(kind, ()):
        if name not in event or not check(event[name]):
            return f"the field {name} of this {kind} event is missing or wrong"
    return None
