"""Figures in words, alike in the terminal and on the page."""

from cudrv._messages import show_bytes

WHY_NO_TIMES = "an older cudrv recorded it, or the process was killed early"


def show_share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def show_counter(name: str, value: int) -> str:
    return show_bytes(value) if "bytes" in name else f"{value:,}"


def show_limit(limit: int | None) -> str:
    return "no limit" if limit is None else f"a limit of {show_bytes(limit)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
