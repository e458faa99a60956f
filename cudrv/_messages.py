"""Wording that many messages share."""

from collections.abc import Iterable


def show_bytes(nbytes: int) -> str:
    """Write a size in binary units, such as "1.5 GiB"."""
    size = float(nbytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.2f}".rstrip("0").rstrip(".") + f" {unit}"


def show_seconds(seconds: float, digits: int = 3) -> str:
    rounded = float(f"{seconds:.{digits}g}")
    unit, scale = ("s", 1.0) if rounded >= 1 or not rounded else ("ms", 1e3) if rounded >= 1e-3 else ("µs", 1e6)
    return f"{rounded * scale:,g} {unit}"


def suggest(word: str, known: Iterable[str]) -> str:
    """Write the end of a message about a misspelt `word`: the nearest known word, and all of them."""
    import difflib

    choices = sorted(known)
    near = difflib.get_close_matches(word, choices, 1)
    return (f"Did you mean {near[0]}? " if near else "") + f"The choices are: {', '.join(choices)}."
