"""Which sinks listen, according to the settings."""

import sys

from cudrv import _config, _trace


def _dump(event: _trace.Event) -> None:
    fields = " ".join(f"{key}={value}" for key, value in event.items() if key not in ("event", "time", "thread"))
    sys.stderr.write(f"[{event['time']:8.3f}] gc: {event['event']}: {fields}\n")


def apply(settings: _config.Settings) -> None:
    """Idempotent."""
    _trace.detach(_dump)
    if "dump-gc" in settings.flags:
        _trace.attach(_dump)


def finish(counters: list[dict[str, int]]) -> None:
    """At exit, with each state's counters."""
