"""The page, in a real Chromium, and the reduction that keeps it small."""

import importlib.util
import shutil
import sys

import pytest

from cudrv._cli import main
from cudrv._report.timeline import Bar, Bars, Sample, Samples

needs_bokeh = pytest.mark.skipif(importlib.util.find_spec("bokeh") is None, reason="Bokeh is not installed")

# Bokeh draws on a canvas, so positions come from its views.
HELPERS = """
window.model = (name) => Bokeh.documents[0].get_model_by_name(name)
window.pixel = (chart, x, y) => {
    const view = Bokeh.index.find_one(model(chart)), box = view.el.getBoundingClientRect()
    return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)]
}
window.middleOfLongest = (chart, name) => {
    const {start, end, middle} = model(name).data_source.data
    const i = [...start.keys()].sort((a, b) => end[b] - start[b] - end[a] + start[a])[0]
    return pixel(chart, (start[i] + end[i]) / 2, middle[i])
}
window.shown = (name) => model(name).view.indices.count
"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Open a trace's page, offline. It must ask for nothing, and raise no error."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1280, "height": 1100}), []

    def open_page(trace):
        assert main(["trace", "html", str(trace), "-o", str(tmp_path / "page.html")]) == 0
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_function("window.Bokeh?.documents[0]?.is_idle")
        page.evaluate(f"() => {{{HELPERS}}}")
        return page

    yield open_page
    context.close()
    assert problems == []


def tooltip_at(page, position, words):
    page.mouse.move(*position, steps=3)
    tooltip = page.locator(".bk-tooltip-content", has_text=words).first
    tooltip.wait_for()
    return tooltip.inner_text()


@needs_bokeh
def test_hover_filter_and_zoom(show, format1):
    page = show(format1)
    assert "holds no device times" in page.inner_text(".note")
    assert "Thrashing" in page.inner_text("#advice")
    assert "pipeline.py:36" in page.inner_text("#peak")

    text = tooltip_at(page, page.evaluate("middleOfLongest('arrays', 'one call')"), "pipeline.py:31")
    assert "blend(weights, image, N)" in text
    x, _ = page.evaluate("middleOfLongest('arrays', 'one call')")
    _, y = page.evaluate("pixel('memory', 0, 80000)")
    assert "32 KiB" in tooltip_at(page, (x, y), "nursery")

    assert page.evaluate("shown('one call')") == 8
    page.get_by_placeholder("Filter").press_sequentially("halos zeros")
    page.wait_for_function("shown('one call') == 0 && shown('on device') == 3")

    span = "model('time').end - model('time').start"
    before = page.evaluate(span)
    page.mouse.move(500, y)
    page.mouse.down()
    page.mouse.move(700, y, steps=4)
    page.mouse.up()
    page.wait_for_function(f"{span} < {before / 3}")


@needs_bokeh
def test_the_devices_work_is_drawn_on_its_stream_when_it_ran(show, handwritten):
    trace = handwritten()
    trace.call(1)
    trace.kernel(5, 3, "late", launches=4, stream=2, site=7)
    trace.transfer(2, 1)
    page = show(trace.end(10))
    bars = "(name) => ['start', 'end', 'middle'].map((column) => model(name).data_source.data[column][0])"
    assert page.evaluate(bars, "device kernels") == [5, 8, pytest.approx(1, abs=0.5)]
    assert page.evaluate(bars, "device uploads") == [2, 3, pytest.approx(0, abs=0.5)]
    text = tooltip_at(page, page.evaluate("middleOfLongest('device', 'device kernels')"), "late")
    assert "job.py:7" in text
    assert "3 s" in text
    assert page.inner_text("#time").split()[:4] == ["kernels", "3", "s", "30%"]
    assert "f7()" in page.inner_text("#kernels")
    assert "no device times" not in page.inner_text("body")


@needs_bokeh
def test_users_text_stays_text(show, hostile):
    page = show(hostile)
    markup = "<img src=x onerror=window.pwned=1>"
    assert markup in tooltip_at(page, page.evaluate("middleOfLongest('arrays', 'one call')"), "pwned")
    assert all(markup in page.inner_text(part) for part in ("h1", "#kernels", "#peak", "#advice"))
    assert (page.locator("img").count(), page.evaluate("window.pwned")) == (0, None)


@needs_bokeh
def test_a_trace_with_no_events_has_a_page(show, format1, tmp_path, caplog):
    (tmp_path / "empty.jsonl").write_text(format1.read_text().partition("\n")[0])
    page = show(tmp_path / "empty.jsonl")
    assert "0 events" in page.inner_text("h1")
    assert page.evaluate("model('memory').above.flatMap((legend) => legend.items).length") == 0
    assert [record.message for record in caplog.records if record.name.startswith("bokeh")] == []


def test_without_bokeh_the_error_names_the_extra(format1, tmp_path, trace_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    status, _, err = trace_command("html", format1, "-o", tmp_path / "page.html")
    assert (status, "pip install 'bokeh" in err) == (1, True)


def test_reduction_keeps_peaks_and_totals():
    samples, bars = Samples(), Bars()
    for step in range(30_000):
        samples.add(Sample(step * 1e-4, 999 if step == 12_345 else step % 7, 0, 0, None))
        bars.add(step % 3, Bar(step * 1e-4, step * 1e-4, 10))
    assert len(samples.all()) <= 12_000
    assert max(sample.live for sample in samples.all()) == 999
    assert len(bars.all()) <= 10_000
    assert sum(bar.nbytes for _, bar in bars.all()) == 10 * sum(bar.count for _, bar in bars.all()) == 300_000
