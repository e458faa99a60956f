"""`cudrv trace html`: one page, with the plotting library inside it."""

import html
import importlib.util
import re
from importlib import resources
from string import Template
from typing import TextIO

from cudrv._config import show_bytes
from cudrv._errors import Error
from cudrv._report.reader import Trace
from cudrv._report.summary import PEAK_HEADINGS, SHOWN, Summary, headline, peak_rows, place_of, show_counter, summarise
from cudrv._report.timeline import Timeline
from cudrv._trace import printable
from cudrv._trace.tables import html_table

_FIGURES = {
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
    items = []
    for advice in summary["advice"][:SHOWN]:
        text = _prose(advice["text"])
        items.append(
            f"<li><b>{_text(place_of(advice).brief)}</b> <code>{_text(advice['source'])}</code><br>{text}</li>"
        )
    return f"<ul>{''.join(items)}</ul>" if items else "<p>None: no repeated copies, thrashing or cyclic garbage.</p>"


def write_page(trace: Trace, out: TextIO) -> None:
    if importlib.util.find_spec("bokeh") is None:
        raise Error("The page is drawn with Bokeh, which is not installed: pip install 'bokeh>=3.9'")
    from bokeh.embed import components
    from bokeh.resources import Resources

    from cudrv._report.charts import charts_of

    timeline = Timeline()
    summary = summarise(trace, timeline.tracker, timeline.watch)
    timeline.finish()
    notes = list(summary["notes"])
    if timeline.arrays.merged or timeline.activities.merged:
        notes.append("Neighbouring bars are merged to keep this page small. `cudrv trace perfetto` keeps every one.")
    script, charts = components(charts_of(trace, timeline))
    peak = summary["peak"]
    page = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=_text(summary["program"]),
        headline=_text(headline(summary)),
        figures="".join(
            f"<div><dt>{label}</dt><dd>{show_counter(name, summary[name])}</dd></div>"
            for name, label in _FIGURES.items()
        ),
        notes="".join(f'<p class="note">{_prose(note)}</p>' for note in notes),
        peak_title=f"At the peak: {show_bytes(peak['live_bytes'])} live, at {peak['time']:.3f} s",
        peak=html_table(PEAK_HEADINGS, peak_rows(summary, lambda place: place.brief), numeric=3),
        advice=_advice(summary),
        library=Resources("inline", components=["bokeh", "bokeh-widgets"], log_level="warn").render_js(),
        charts=charts,
        script=script,
    )
    out.write(page)
