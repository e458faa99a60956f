"""Structured events, and the sinks that receive them.

Callers write `if _trace.on: _trace.emit(...)`, so that an event costs one test while nobody listens.
"""

from typing import Any

on = False


def emit(kind: str, **fields: Any) -> None:
    """Hand one event to every sink. Fields are JSON values."""
