"""`cudrv trace html`: one page, with the plotting library inside it."""

import html
import importlib.util
import re
from collections.abc import Iterable
from importlib import resources
from string import Template
from typing import TextIO

from cudrv._errors import Error
from cudrv._messages import show_seconds
from cudrv._report.reader import Place, Trace
from cudrv._report.summary import Analysis, Summary, summary_of
from cudrv._report.summary_text import (
    NO_ADVICE,
    SHOWN,
    garbage_sentences,
    headline,
    kernel_table,
    missing_times,
    peak_table,
    peak_title,
)
from cudrv._report.timeline import Timeline
from cudrv._report.wording import show_counter, show_share
from cudrv._trace import printable
from cudrv._trace.tables import html_table

_COUNTERS = {
    "peak_bytes": "peak, with the nursery",
    "launches": "launches",
    "bytes_uploaded": "uploaded",
    "bytes_downloaded": "downloaded",
    "evictions": "evictions",
    "driver_allocs": "driver allocations",
    "nursery_hits": "nursery hits",
}


def _text(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _text(text))


def _advice(summary: Summary) -> str:
    items = [
        f"<li><b>{_text(Place.of(each).brief)}</b> <code>{_text(each['source'])}</code><br>{_prose(each['text'])}</li>"
        for each in summary["advice"][:SHOWN]
    ]
    return f"<ul>{''.join(items)}</ul>" if items else f"<p>{NO_ADVICE}</p>"


def _figures(figures: Iterable[tuple[str, str]]) -> str:
    return "".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in figures)


def _time(seconds: float | None, total: float) -> str:
    return "unknown" if seconds is None else f"{show_seconds(seconds)} <small>{show_share(seconds, total)}</small>"


def _kernels(summary: Summary) -> str:
    if not summary["kernels"]:
        return ""
    table = html_table(*kernel_table(summary, lambda place: place.brief))
    return f'<section id="kernels"><h2>Kernels, by the line that launched them</h2>{table}</section>'


def write_page(trace: Trace, out: TextIO) -> list[str]:
    """Returns the notes for the terminal."""
    if importlib.util.find_spec("bokeh") is None:
        raise Error("The page is drawn with Bokeh, which is not installed: pip install 'bokeh>=3.9'")
    from bokeh.embed import components
    from bokeh.resources import Resources

    from cudrv._report.charts import charts_of

    timeline = Timeline()
    summary = summary_of([Analysis(trace, timeline.tracker, timeline.watch)])
    timeline.finish()
    notes = [note for note in (*summary["notes"], missing_times(summary)) if note]
    if timeline.arrays.merged or timeline.activities.merged:
        notes.append("Neighbouring bars are merged to keep this page small. `cudrv trace perfetto` keeps every one.")
    script, charts = components(charts_of(trace, timeline))
    page = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=_text(summary["program"]),
        headline=_text(headline(summary)),
        time=_figures((part, _time(seconds, summary["seconds"])) for part, seconds in summary["time"].items()),
        counters=_figures((label, show_counter(name, summary[name])) for name, label in _COUNTERS.items()),
        kernels=_kernels(summary),
        notes="".join(f'<p class="note">{_prose(note)}</p>' for note in notes),
        peak_title=peak_title(summary),
        peak=html_table(*peak_table(summary, lambda place: place.brief)),
        garbage="".join(f"<p>{_text(text)}</p>" for text in garbage_sentences(summary, lambda place: place.brief)),
        advice=_advice(summary),
        library=Resources("inline", components=["bokeh", "bokeh-widgets"], log_level="warn").render_js(),
        charts=charts,
        script=script,
    )
    out.write(page)
    return notes
