"""A summary as text for the terminal. The page shows the same tables and sentences."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from cudrv._messages import show_bytes, show_seconds
from cudrv._report.reader import Place
from cudrv._report.summary import Summary
from cudrv._report.tracker import ALL_COUNTERS
from cudrv._report.wording import WHY_NO_TIMES, counted, show_counter, show_limit, show_share
from cudrv._trace import printable
from cudrv._trace.tables import text_table

SHOWN = 10  # rows of a table, and pieces of advice
NO_ADVICE = "No repeated copies, thrashing or cyclic garbage cost enough time to matter."

_BAR = 30  # columns
_WIDTH = 100


class Table(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: int  # the number of leading columns that align right


def headline(summary: Summary) -> str:
    seconds, limit = show_seconds(summary["seconds"]), show_limit(summary["limit"])
    if summary["traces"] == 1:
        return f"{seconds}, {counted(summary['events'], 'event')}, with {limit}"
    return (
        f"{summary['traces']} traces, which add up to {seconds} and {counted(summary['events'], 'event')}, with {limit}"
    )


def missing_times(summary: Summary) -> str:
    """A sentence about the traces that hold no device times; empty if there are none such."""
    if not (count := summary["traces_without_device_times"]):
        return ""
    which = "This trace holds" if summary["traces"] == 1 else f"{count} of these traces hold{'s' * (count == 1)}"
    return (
        f"{which} no device times: {WHY_NO_TIMES}. The time of its "
        "kernels is unknown, and lies within that of the transfers and the host, which waited for them."
    )


def kernel_table(summary: Summary, show: Callable[[Place], str] = str) -> Table:
    total = sum(row["seconds"] for row in summary["kernels"])
    rows: list[tuple[str, ...]] = [
        (
            show_seconds(row["seconds"]),
            show_share(row["seconds"], total),
            f"{row['launches']:,}",
            show_seconds(row["seconds"] / row["launches"]),
            row["name"],
            show(Place.of(row)),
            row["source"],
        )
        for row in summary["kernel_lines"][:SHOWN]
    ]
    return Table(("time", "share", "launches", "each", "kernel", "line", "source"), rows, numeric=4)


def peak_title(summary: Summary) -> str:
    size, time = show_bytes(summary["peak"]["live_bytes"]), summary["peak"]["time"]
    return (
        f"The traces' peaks add up to {size} live" if time is None else f"At the peak ({time:.3f} s), {size} was live"
    )


def peak_table(summary: Summary, show: Callable[[Place], str] = str) -> Table:
    total = summary["peak"]["live_bytes"]
    rows: list[tuple[str, ...]] = [
        (
            show_bytes(row["bytes"]),
            show_share(row["bytes"], total),
            str(row["blocks"]),
            show(Place.of(row)),
            row["source"],
        )
        for row in summary["peak"]["lines"][:SHOWN]
    ]
    return Table(("size", "share", "blocks", "line", "source"), rows, numeric=3)


def garbage_sentences(summary: Summary, show: Callable[[Place], str] = str) -> list[str]:
    return [
        f"Only Python's cycle collector freed {counted(row['arrays'], 'array')} ({show_bytes(row['bytes'])}) from "
        f"{show(Place.of(row))}."
        for row in summary["cyclic_garbage"][:SHOWN]
    ]


def _rest(items: list[Any]) -> list[str]:
    return [f"  and {len(items) - SHOWN} more, which --json lists"] if len(items) > SHOWN else []


def _time(summary: Summary) -> list[str]:
    total = summary["seconds"]
    rows = [
        ("unknown", "", part, "")
        if seconds is None
        else (show_seconds(seconds), show_share(seconds, total), part, "#" * round(_BAR * seconds / (total or 1)))
        for part, seconds in summary["time"].items()
    ]
    return [
        text_table(("time", "share", "spent on", ""), rows, numeric=2),
        *textwrap.wrap(missing_times(summary), _WIDTH),
    ]


def _kernels(summary: Summary) -> list[str]:
    if not summary["kernels"]:
        return []
    return [
        "Kernels, by the line that launched them:",
        text_table(*kernel_table(summary)),
        *_rest(summary["kernel_lines"]),
    ]


def _advice(summary: Summary) -> list[str]:
    lines = ["Advice:" if summary["advice"] else f"No advice. {NO_ADVICE}"]
    for advice in summary["advice"][:SHOWN]:
        lines.append(f"  {Place.of(advice)}  {printable(advice['source'])}".rstrip())
        lines += textwrap.wrap(printable(advice["text"]), _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return lines + _rest(summary["advice"])


def _peak(summary: Summary) -> list[str]:
    lines = summary["peak"]["lines"]
    table = [f"{peak_title(summary)}:", text_table(*peak_table(summary)), *_rest(lines)] if lines else []
    return table + garbage_sentences(summary)


def _counters(summary: Summary) -> list[str]:
    columns = {"value": summary}
    if any(summary["before_trace"].values()):
        columns["before the trace"] = summary["before_trace"]
    rows = [[*(show_counter(name, each.get(name, 0)) for each in columns.values()), name] for name in ALL_COUNTERS]
    return [text_table([*columns, "counter"], rows, numeric=len(columns))]


def as_text(summary: Summary) -> str:
    sections = [section(summary) for section in (_time, _kernels, _advice, _peak, _counters)]
    return "\n\n".join(
        [f"{summary['program']}: {headline(summary)}", *("\n".join(lines) for lines in sections if lines)]
    )
