"""Settings, from the CUDRV_* variables and `configure`.

The environment is read on first need, not at import, so that a bad value cannot break `import cudrv`.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cudrv._messages import show_bytes, suggest
from cudrv._signals import reraise_if_signalled

KERNEL_CHECKS = frozenset({"check", "check-bounds", "check-races"})
FLAGS = (
    *sorted(KERNEL_CHECKS),
    "check-host",
    "dump-cc",
    "dump-exec",
    "dump-gc",
    "dump-gc-stats",
    "dump-sched",
    "eager",
    "log",
    "nvtx",
)

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class DeviceChoice(NamedTuple):
    simulated: bool = False
    ordinal: int | None = None  # None picks the best

    def __str__(self) -> str:
        if self.simulated:
            return "sim" if self.ordinal is None else f"sim:{self.ordinal}"
        return "best" if self.ordinal is None else str(self.ordinal)


class Limit(NamedTuple):
    """A number of bytes, or a percentage of the device's memory."""

    amount: float
    percent: bool = False

    def bytes_of(self, total: int) -> int:
        return int(total * self.amount / 100 if self.percent else self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.percent else show_bytes(int(self.amount))


class Settings(NamedTuple):
    device: DeviceChoice = DeviceChoice()
    memory_limit: Limit | None = None
    cache_dir: str | None = None  # None is the user's cache directory
    flags: frozenset[str] = frozenset()
    trace: str | None = None
    heap_size: Limit | None = None  # None leaves the context's as it is


def parse_device(value: object) -> DeviceChoice:
    if value is None:
        return DeviceChoice()
    match = re.fullmatch(r"(sim)(?::([0-9]+))?|([0-9]+)", str(value).strip().lower())
    if match is None:
        raise ValueError(f"{value!r} is not a device. Give a GPU's ordinal (0, 1, ...) or 'sim'.")
    ordinal = match[2] or match[3]
    return DeviceChoice(bool(match[1]), None if ordinal is None else int(ordinal))


def parse_limit(value: object, what: str = "a memory limit") -> Limit | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*|%)", text)
    if match and match[2] == "%" and 0 < float(match[1]) <= 100:
        return Limit(float(match[1]), percent=True)
    if match and match[2] in _UNITS and (nbytes := int(float(match[1]) * _UNITS[match[2]])) > 0:
        return Limit(nbytes)
    raise ValueError(
        f"{value!r} is not {what}. Give a positive number of bytes, a size such as '8GiB' "
        "or '8 gb', or a share of the device such as '50%'."
    )


def _parse_flags(value: str | Iterable[str] | None) -> frozenset[str]:
    words = value.replace(",", " ").split() if isinstance(value, str) else list(value or ())
    for word in words:
        if word not in FLAGS:
            raise ValueError(f"{word!r} is not a flag. {suggest(str(word), FLAGS)}")
    return frozenset(words)


def _parse_path(value: str | os.PathLike[str] | None) -> str | None:
    return None if value is None else os.path.abspath(os.path.expanduser(value))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "device": parse_device,
    "memory_limit": parse_limit,
    "cache_dir": _parse_path,
    "flags": _parse_flags,
    "trace": _parse_path,
    "heap_size": lambda value: parse_limit(value, "a size"),
}
VARIABLES = {f"CUDRV_{name.upper()}": name for name in _PARSERS}

_current: Settings | None = None


def _parse(name: str, value: object, given_as: str) -> Any:
    try:
        return _PARSERS[name](value)
    except (TypeError, ValueError) as error:
        reraise_if_signalled(error)
        raise type(error)(f"{given_as}: {error}") from None


def _from_environment() -> Settings:
    values = {}
    for variable, text in os.environ.items():
        if variable in VARIABLES:
            values[VARIABLES[variable]] = _parse(VARIABLES[variable], text.strip() or None, variable)
        elif variable.startswith("CUDRV_"):
            _refuse_misspelling(variable)
    return Settings(**values)


def _refuse_misspelling(variable: str) -> None:
    """Other CUDRV_ names may be the user's own, so only a near miss is an error."""
    import difflib

    name = variable.removeprefix("CUDRV_").lower()
    if difflib.get_close_matches(name, _PARSERS, 1, cutoff=0.7):
        raise ValueError(f"{variable} is not a setting. {suggest(variable, VARIABLES)}")


def settings() -> Settings:
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


def changed(changes: dict[str, object]) -> Settings:
    """The current settings with `changes` checked and applied. Nothing is in force until `install`."""
    for name in changes:
        if name not in _PARSERS:
            raise TypeError(f"{name} is not a setting. {suggest(name, _PARSERS)}")
    return settings()._replace(**{name: _parse(name, value, name) for name, value in changes.items()})


def install(new: Settings) -> None:
    global _current
    _current = new


def cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.cache")
    return settings().cache_dir or os.path.join(home, "cudrv")
