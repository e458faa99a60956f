"""The page's linked Bokeh charts, and the box that filters them.

Bokeh draws labels on a canvas and escapes the values in tooltips. Users' text goes nowhere else.
"""

from collections import Counter
from typing import Any

import numpy as np
from bokeh import models as _models
from bokeh.layouts import column
from bokeh.plotting import figure

from cudrv._host import Array
from cudrv._report.activity import DEVICE_KINDS, HOST_KINDS
from cudrv._report.reader import Place, Trace
from cudrv._report.timeline import OTHER_SITES, OTHER_STREAMS, ActivityGroup, Bar, Timeline
from cudrv._trace import printable

models: Any = _models  # Bokeh's own stubs are incomplete

_LIVE, _NURSERY, _SPILLED, _CALL, _LIMIT = "#2f6fb3", "#b5d2ee", "#e8963a", "#4aa587", "#c0392b"
_PLACE_COLOURS = {"on device": _LIVE, "spilled": _SPILLED, "one call": _CALL}
_KERNEL = "#44546a"
_DEVICE_COLOURS = dict(zip(DEVICE_KINDS, (_KERNEL, _LIVE, _CALL), strict=True))
_HOST_COLOURS = dict(zip(HOST_KINDS, (_KERNEL, _LIVE, _CALL, _SPILLED, "#8e6bb8", _LIMIT, "#8a8f98"), strict=True))
_MOST_BANDS = 20  # source lines with a band of their own
_MOST_STREAMS = 12  # with a lane of their own
_LONGEST_LABEL, _LONGEST_TEXT = 26, 120
_MARGIN = 190  # pixels, for the labels

_FILTER = """
const words = box.value_input.toLowerCase().split(/\\s+/).filter(Boolean)
const {what, line, code} = labels.data
const texts = what.map((_, i) => `${what[i]} ${line[i]} ${code[i]}`.toLowerCase())
const matches = texts.map((text) => words.every((word) => text.includes(word)))
return Array.from(source.data.label, (label) => matches[label])
"""
_BYTES = """
const units = ["B", "KiB", "MiB", "GiB", "TiB"]
const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4)
return `${+(value / 1024 ** power).toFixed(2)} ${units[power]}`
"""
_SECONDS = """
const [scale, unit] = value >= 1 || value == 0 ? [1, "s"] : value >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"]
return `${+(value * scale).toPrecision(3)} ${unit}`
"""


def _cut(text: str, length: int) -> str:
    """Keeping the end, where a path has its file and line."""
    return text if len(text) <= length else "…" + text[1 - length :]


class _Labels:
    """Text that many bars share, so each bar has only a number."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._numbers: dict[tuple[str, int], int] = {}
        self.source = models.ColumnDataSource({"what": [], "line": [], "code": []}, name="labels")

    def place(self, site: int) -> Place:
        return Place("other lines", 0, "") if site == OTHER_SITES else self._trace.place(site)

    def number(self, what: str, site: int) -> int:
        return self._numbers.setdefault((what, site), len(self._numbers))

    def finish(self) -> None:
        whats = [printable(what)[:_LONGEST_TEXT] for what, _ in self._numbers]
        lines = [_cut(str(self.place(site)), _LONGEST_TEXT) for _, site in self._numbers]
        codes = [printable(self.place(site).source)[:_LONGEST_TEXT] for _, site in self._numbers]
        self.source.data = {"what": whats, "line": lines, "code": codes}


class _Charts:
    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._timeline = timeline
        self._labels = _Labels(trace)
        tracker = timeline.tracker
        start = min([tracker.start, *(bar.start for _, bar in timeline.activities.all())])
        pad = max(tracker.end - start, 1e-3) / 100
        # Start-up and compiling often take longer than the work, so the view opens where the device is first used.
        used = [sample.time for sample in timeline.samples.all() if sample.live]
        used += [bar.start for group, bar in timeline.activities.all() if group.stream is not None]
        first = min(used, default=start)
        lead = max(tracker.end - first, 1e-3) / 100
        self._time = models.Range1d(
            first - lead, tracker.end + lead, bounds=(start - pad, tracker.end + pad), name="time"
        )
        self._box = models.TextInput(
            placeholder="Filter arrays and activity by file, line, source text or kernel",
            sizing_mode="stretch_width",
            margin=(4, 30, 4, _MARGIN),
            name="filter",
        )

    def layout(self) -> Any:
        charts = [*self._device(), self._host(), self._memory(), self._arrays()]
        charts[-1].xaxis.axis_label = "seconds since cudrv was imported"
        self._labels.finish()
        return column(self._box, *charts, sizing_mode="stretch_width")

    def _figure(self, name: str, title: str, height: int, y_range: tuple[float, float]) -> Any:
        zoom = models.WheelZoomTool(dimensions="width", maintain_focus=False, modifiers="ctrl")
        select = models.BoxZoomTool(dimensions="width")
        chart: Any = figure(
            name=name,
            title=title,
            frame_height=height,
            sizing_mode="stretch_width",
            min_border_left=_MARGIN,
            x_range=self._time,
            y_range=models.Range1d(*y_range),
            tools=[select, models.PanTool(dimensions="width"), zoom, models.ResetTool()],
            active_drag=select,
            active_scroll=zoom,
        )
        chart.toolbar.logo = None
        chart.yaxis.minor_tick_line_color = chart.axis.axis_line_color = None
        chart.axis.axis_label_text_font_style = "normal"
        chart.grid.grid_line_color = "#eceef1"
        return chart

    @staticmethod
    def _legend(chart: Any, items: list[tuple[str, Any]]) -> None:
        if not items:
            return
        legend = models.Legend(items=[(label, [glyph]) for label, glyph in items], orientation="horizontal")
        legend.update(location="top_right", border_line_color=None, padding=0, margin=2, spacing=14)
        chart.add_layout(legend, "above")

    def _memory(self) -> Any:
        samples = self._timeline.samples.all()
        table = np.array([[np.nan if value is None else value for value in sample] for sample in samples], float)
        # Each sample holds until the next: its time comes twice, with the old values and then the new.
        time = np.repeat(table[:, 0], 2)[1:]
        live, nursery, spilled, limit = np.repeat(table[:, 1:], 2, axis=0)[:-1].T
        used = max((live + nursery + spilled).max(), 1)
        in_view = [value for value in np.unique(limit) if value <= 4 * used]  # a far limit would flatten the rest
        top = max([used, *in_view]) * 1.06
        columns = {"time": time, "live": live, "nursery": nursery, "spilled": spilled}
        source = models.ColumnDataSource({name: values.copy() for name, values in columns.items()}, name="samples")
        chart = self._figure("memory", "Memory", 220, (0, top))
        names = ["live", "nursery", "spilled"]
        floors = np.cumsum([np.zeros(len(table)), *table[:, 1:4].T], axis=0)
        layers = [("spilled to the host", _SPILLED, 2), ("nursery", _NURSERY, 1), ("live", _LIVE, 0)]
        items = [(name, self._layer(chart, colour, table[:, 0], *floors[i : i + 2])) for name, colour, i in layers]
        # They are drawn from the top down, and listed from the bottom up. An empty one would have no swatch.
        items = [(name, glyph) for name, glyph in reversed(items) if len(glyph.data_source.data["left"])]
        if in_view:
            items.append(("limit", self._limit_line(chart, table[:, 0], table[:, 4])))
        self._legend(chart, items)
        step = 1 << int(top / 6).bit_length()
        ticks = range(0, int(top) + 1, step)
        chart.yaxis.ticker = [float(tick) for tick in ticks]
        chart.yaxis.formatter = models.CustomJSTickFormatter(code=_BYTES.replace("value", "tick"))
        probe = chart.line("time", "live", source=source, alpha=0)
        hover = models.HoverTool(renderers=[probe], mode="vline", line_policy="prev", visible=False, limit=1)
        hover.tooltips = [("time", "@time{0.000000} s"), *((name, f"@{name}{{custom}}") for name in names)]
        hover.formatters = {f"@{name}": models.CustomJSHover(code=_BYTES) for name in names}
        chart.add_tools(hover)
        return chart

    @staticmethod
    def _limit_line(chart: Any, time: Array, limit: Array) -> Any:
        changes = np.flatnonzero(np.diff(np.nan_to_num(limit), prepend=-1))
        ends, levels = np.append(time[changes[1:]], time[-1]), limit[changes]
        return chart.segment(time[changes], levels, ends, levels, color=_LIMIT, line_width=2, line_dash="dashed")

    @staticmethod
    def _layer(chart: Any, colour: str, time: Array, bottom: Array, top: Array) -> Any:
        """Rectangles, whose outlines keep brief peaks in sight. A browser fills one jagged area far more slowly."""
        changes = np.flatnonzero((np.diff(bottom, prepend=-1) != 0) | (np.diff(top, prepend=-1) != 0))
        left, right = time[changes], np.append(time[changes[1:]], time[-1])
        bottom, top = bottom[changes], top[changes]
        filled = top > bottom
        return chart.quad(left[filled], right[filled], top[filled], bottom[filled], color=colour)

    def _draw(self, chart: Any, name: str, colour: str, rows: list[tuple[Bar, int, float, float]]) -> Any:
        """Each row is a bar, its label's number, and its top and bottom."""
        fields = [(bar.start, bar.end, bar.nbytes, bar.count, bar.seconds, top, bottom) for bar, _, top, bottom in rows]
        names = ("start", "end", "bytes", "count", "seconds", "top", "bottom")
        columns = zip(names, np.array(fields, float).T, strict=True)
        data = {key: values.copy() for key, values in columns}
        source = models.ColumnDataSource(data | {"label": np.array([row[1] for row in rows], np.int32)})
        keep = models.CustomJSFilter(args={"box": self._box, "labels": self._labels.source}, code=_FILTER)
        self._box.js_on_change("value_input", models.CustomJS(args={"source": source}, code="source.change.emit()"))
        view = models.CDSView(filter=keep)
        # The outline keeps a bar visible however short it is, and the unseen marker gives the pointer a target.
        bars = chart.quad("start", "end", "top", "bottom", source=source, view=view, color=colour, name=name)
        source.data["middle"] = (data["top"] + data["bottom"]) / 2
        targets = chart.scatter("start", "middle", source=source, view=view, marker="square", size=9, alpha=0)
        chart.select_one(models.HoverTool).renderers += [bars, targets]
        return bars

    def _lanes(self, name: str, title: str, labels: list[str], height: int) -> Any:
        count = max(len(labels), 1)
        chart = self._figure(name, title, count * height, (count - 0.5, -0.5))
        chart.yaxis.ticker = list(range(len(labels)))
        chart.yaxis.formatter = models.CustomJSTickFormatter(args={"labels": labels}, code="return labels[tick]")
        chart.yaxis.major_tick_line_color = None
        chart.scatter([], [])  # Bokeh warns of a chart with nothing to draw
        chart.ygrid.ticker = [lane + 0.5 for lane in range(count)]
        hover = models.HoverTool(renderers=[], visible=False, limit=1, point_policy="follow_mouse")
        hover.tooltips = [
            ("what", "@label{what}"),
            ("count", "@count{0,0}"),
            ("bytes", "@bytes{custom}"),
            ("time", "@start{0.000000} to @end{0.000000} s"),
            ("took", "@seconds{custom}"),
            ("line", "@label{line}"),
            ("source", "@label{code}"),
        ]
        text = models.CustomJSHover(args={"labels": self._labels.source}, code="return labels.data[format][value]")
        sizes, durations = models.CustomJSHover(code=_BYTES), models.CustomJSHover(code=_SECONDS)
        hover.formatters = {"@label": text, "@bytes": sizes, "@seconds": durations}
        chart.add_tools(hover)
        return chart

    def _arrays(self) -> Any:
        arrays = self._timeline.arrays.all()
        weights: Counter[int] = Counter()
        depths: Counter[int] = Counter()
        for group, bar in arrays:
            weights[group.site] += int(bar.nbytes / bar.count * (bar.end - bar.start) * 1e6)
        sites = [site for site, _ in weights.most_common(_MOST_BANDS) if site != OTHER_SITES]
        sites = sorted(sites, key=self._labels.place) + [OTHER_SITES] * (len(sites) < len(weights))
        bands = {site: band for band, site in enumerate(sites)}
        for group, _ in arrays:
            band = bands.get(group.site, len(sites) - 1)
            depths[band] = max(depths[band], group.row + 1)
        names = [_cut(self._labels.place(site).brief, _LONGEST_LABEL) for site in sites]
        chart = self._lanes("arrays", "Arrays, by the line that made them", names, 44 if len(sites) < 8 else 26)
        items = []
        for place, colour in _PLACE_COLOURS.items():
            rows = []
            for group, bar in arrays:
                if group.place == place:
                    band = bands.get(group.site, len(sites) - 1)
                    height = 0.84 / max(depths[band], 2)
                    middle = band + (group.row - (depths[band] - 1) / 2) * height
                    label = self._labels.number(place, group.site)
                    rows.append((bar, label, middle - 0.3 * height, middle + 0.3 * height))
            if rows:
                legend = "plain arrays, for one call" if place == "one call" else place
                items.append((legend, self._draw(chart, place, colour, rows)))
        self._legend(chart, items)
        return chart

    def _row(self, group: ActivityGroup, bar: Bar, middle: float, height: float) -> tuple[Bar, int, float, float]:
        return bar, self._labels.number(group.name, group.site), middle - height / 2, middle + height / 2

    def _device(self) -> list[Any]:
        """A chart with a lane for each stream, or none if the trace holds no device times."""
        work = [
            (group.stream, group, bar) for group, bar in self._timeline.activities.all() if group.stream is not None
        ]
        if not work:
            return []
        streams = {stream for stream, _, _ in work}
        shown = sorted(streams - {OTHER_STREAMS})[:_MOST_STREAMS]
        lanes = {stream: lane for lane, stream in enumerate(shown)}
        several_states = len({stream.state for stream in shown}) > 1
        labels = [stream.label(several_states) for stream in shown] + ["other streams"] * (len(shown) < len(streams))
        chart = self._lanes("device", "The device, when it ran the work", labels, 54 if len(labels) < 4 else 36)
        items = []
        # Each kind has a third of the lane, or the outlines of one would hide the short bars of another.
        for offset, (kind, colour) in zip((-0.28, 0, 0.28), _DEVICE_COLOURS.items(), strict=True):
            rows = [
                self._row(group, bar, lanes.get(at, len(shown)) + offset, 0.22)
                for at, group, bar in work
                if group.kind == kind
            ]
            if rows:
                items.append((kind, self._draw(chart, f"device {kind}", colour, rows)))
        self._legend(chart, items)
        return [chart]

    def _host(self) -> Any:
        chart = self._lanes("host", "The host", list(HOST_KINDS), 22)
        work = [(group, bar) for group, bar in self._timeline.activities.all() if group.stream is None]
        for lane, (kind, colour) in enumerate(_HOST_COLOURS.items()):
            if rows := [self._row(group, bar, lane, 0.6) for group, bar in work if group.kind == kind]:
                self._draw(chart, kind, colour, rows)
        return chart


def charts_of(trace: Trace, timeline: Timeline) -> Any:
    return _Charts(trace, timeline).layout()
