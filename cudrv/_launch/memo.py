"""Caches of launchers and shapes. A full one is emptied, since a program may use a new shape in every call."""

from collections.abc import Callable, Hashable
from typing import Any

Launcher = Callable[..., None]

_REMEMBERED = 512


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
    cache[key] = value
