"""Figures in words, alike in the terminal and on the page."""

from cudrv._config import show_bytes

WHY_NO_TIMES = "an older cudrv recorded it, or the process was killed early"


def show_seconds(seconds: float, digits: int = 3) -> str:
    rounded = float(f"{seconds:.{digits}g}")
    unit, scale = ("s", 1.0) if rounded >= 1 or not rounded else ("ms", 1e3) if rounded >= 1e-3 else ("us", 1e6)
    return f"{rounded * scale:,g} {unit}"


def show_share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def show_counter(name: str, value: int) -> str:
    return show_bytes(value) if "bytes" in name else f"{value:,}"


def show_limit(limit: int | None) -> str:
    return "no limit" if limit is None else f"a limit of {show_bytes(limit)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
