"""`cudrv trace summary`: the counters, the lines that hold most at the peak, and advice."""

import textwrap
from collections.abc import Callable
from typing import Any

from cudrv._config import show_bytes
from cudrv._report.advice import Adviser
from cudrv._report.reader import Place, Trace
from cudrv._report.schema import Event
from cudrv._report.tracker import MemoryTracker
from cudrv._trace import printable
from cudrv._trace.tables import text_table

Summary = dict[str, Any]  # what --json prints

PEAK_HEADINGS = ("size", "share", "blocks", "line", "source")
SHOWN = 10  # lines, and pieces of advice, in text


def summarise(
    trace: Trace, tracker: MemoryTracker | None = None, watch: Callable[[Event], None] | None = None
) -> Summary:
    """`watch` sees each event after `tracker` has."""
    tracker = tracker or MemoryTracker()
    adviser = Adviser(tracker)
    for event in trace:
        adviser.feed(event)
        tracker.feed(event)
        if watch is not None:
            watch(event)
    if tracker.failures:
        trace.notes.append(f"{tracker.failures} call(s) raised an error.")
    return {
        **tracker.totals(),
        "before_trace": tracker.before,
        "program": trace.title,
        "events": tracker.events,
        "seconds": round(tracker.end - tracker.start, 6),
        "limit": tracker.limit,
        "peak": {
            "live_bytes": tracker.peak_live,
            "time": tracker.peak_time,
            "lines": [
                {**trace.place(site)._asdict(), "bytes": nbytes, "blocks": blocks}
                for site, nbytes, blocks in tracker.sites_at_peak()
            ],
        },
        "advice": [
            {"kind": kind, **trace.place(site)._asdict(), "count": times, "bytes": nbytes, "text": text}
            for kind, site, times, nbytes, text in adviser.advice()
        ],
        "notes": trace.notes,
    }


def place_of(record: dict[str, Any]) -> Place:
    return Place(record["file"], record["line"], record["source"])


def show_counter(name: str, value: int) -> str:
    return show_bytes(value) if "bytes" in name else f"{value:,}"


def show_limit(limit: int | None) -> str:
    return "no limit" if limit is None else f"a limit of {show_bytes(limit)}"


def headline(summary: Summary) -> str:
    return f"{summary['events']:,} events in {summary['seconds']:.3f} s, with {show_limit(summary['limit'])}"


def peak_rows(summary: Summary, show: Callable[[Place], str] = str) -> list[tuple[str, ...]]:
    total = max(summary["peak"]["live_bytes"], 1)
    return [
        (
            show_bytes(row["bytes"]),
            f"{row['bytes'] / total:.0%}",
            str(row["blocks"]),
            show(place_of(row)),
            row["source"],
        )
        for row in summary["peak"]["lines"][:SHOWN]
    ]


def _rest(items: list[Any]) -> list[str]:
    return [f"  and {len(items) - SHOWN} more, which --json lists"] if len(items) > SHOWN else []


def as_text(summary: Summary) -> str:
    peak, before = summary["peak"], summary["before_trace"]
    names = MemoryTracker().counters
    headings = ["value", *["before the trace"] * bool(before), "counter"]
    rows = [
        [show_counter(name, summary[name]), *[show_counter(name, before.get(name, 0))] * bool(before), name]
        for name in names
    ]
    lines = [f"{summary['program']}: {headline(summary)}", "", text_table(headings, rows, len(headings) - 1), ""]
    if peak["lines"]:
        lines.append(f"At the peak, {show_bytes(peak['live_bytes'])} was live ({peak['time']:.3f} s):")
        lines += [text_table(PEAK_HEADINGS, peak_rows(summary), numeric=3), *_rest(peak["lines"]), ""]
    lines.append("Advice:" if summary["advice"] else "No advice: no repeated copies, thrashing or cyclic garbage.")
    for advice in summary["advice"][:SHOWN]:
        lines.append(f"  {place_of(advice)}  {printable(advice['source'])}".rstrip())
        lines += textwrap.wrap(printable(advice["text"]), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines + _rest(summary["advice"]))
