"""What a trace costs to write and to read. No GPU is needed: CUDRV_DEVICE=sim will do.

A short job that spills is recorded, and its events are repeated with new times and keys up to the number asked
for. Times are process CPU time. The page is opened too, if Playwright and Chromium are installed.
"""

import argparse
import importlib.util
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cudrv
from cudrv import _trace
from cudrv._config import Limit
from cudrv._messages import show_bytes
from cudrv._report.page import write_page
from cudrv._report.reader import Trace
from cudrv._report.replay import predict
from cudrv._report.summary import summarise

N = 4096
LIMIT = 6 * 4 * N

# The child's own high-water mark: getrusage would start from this process's.
SUMMARY_MEMORY = """
import sys
from cudrv._report.reader import Trace
from cudrv._report.summary import summarise
summarise(Trace(sys.argv[1]))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def job(add: Callable[..., None]) -> None:
    x, y = np.ones(N, np.float32), np.zeros(N, np.float32)
    for _ in range(4):
        add(x, y, N)
    with cudrv.run(x, y):
        tiles = [cudrv.zeros(N, np.float32) for _ in range(6)]
        for tile in tiles * 2:
            for _ in range(10):
                add(x, tile, N)
            add(tile, y, N)
    del tiles, tile
    cudrv.reclaim()


def record(path: Path) -> None:
    source = "__global__ void add(const float* x, float* y, int n) { if (threadIdx.x < n) y[0] += x[0]; }"
    cudrv.configure(memory_limit=LIMIT)
    add = cudrv.kernel(source, "add")[1, 1]
    with cudrv.tracing(path):
        job(add)


def stretch(short: Path, long: Path, count: int) -> None:
    header, *records = map(json.loads, short.read_text().splitlines())
    once = [each for each in records if each["event"].startswith(("site", "had/", "op/state"))]
    body = [each for each in records if each not in once]
    period = body[-1]["time"] - body[0]["time"]

    def again(event: dict[str, Any], turn: int) -> dict[str, Any]:
        shift = 1000 * turn
        event = event | {"time": round(event["time"] + period * turn, 6)}
        event |= {name: [key + shift for key in event[name]] for name in event.keys() & {"found", "missing"}}
        if "start" in event:
            event["start"] = round(event["start"] + period * turn, 7)
        if "key" in event:
            event["key"] += shift
        if "spans" in event:
            event["spans"] = [[key and key + shift, *rest] for key, *rest in event["spans"]]
        return event

    repeated = (again(event, turn) for turn in itertools.count() for event in body)
    with long.open("w") as out:
        for each in itertools.chain([header], once, itertools.islice(repeated, count)):
            out.write(json.dumps(each, separators=(",", ":")) + "\n")


def cpu_seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def launch_event_cost(short: Path, scratch: Path) -> float:
    """Seconds to emit and write the event of one quick launch."""
    call = next(event for event in Trace(short) if event["event"] == "op/call")
    fields = {name: value for name, value in call.items() if name not in ("event", "time", "thread", "site")}
    events = [("op/call", fields)]

    def burst() -> None:
        for _ in range(20_000):
            _trace.repeat(events, _trace.user_site())

    with cudrv.tracing(scratch):
        return statistics.median(cpu_seconds(burst) for _ in range(7)) / 20_000


def parse_only(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def summary_memory(path: Path) -> str:
    done = subprocess.run([sys.executable, "-c", SUMMARY_MEMORY, path], capture_output=True, check=True)
    return show_bytes(int(done.stdout) * 1024)


def try_page(page: Path) -> None:
    chromium = shutil.which("chromium")
    if chromium is None or importlib.util.find_spec("playwright") is None:
        print("page in a browser: skipped, for want of Playwright or Chromium")
        return
    from playwright.sync_api import sync_playwright

    zoom = """async () => {
        const time = Bokeh.documents[0].get_model_by_name("time"), start = performance.now()
        time.end = time.start + (time.end - time.start) * 0.8
        for (const _ of [1, 2]) await new Promise(requestAnimationFrame)
        return performance.now() - start
    }"""
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_function("window.Bokeh?.documents[0]?.is_idle")
        opening = time.perf_counter() - start
        redraw = statistics.median(tab.evaluate(zoom) for _ in range(9))
    print(f"page in Chromium (wall time): opens in {opening:.1f} s, redraws after a zoom in {redraw:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    count = parser.parse_args().events
    with tempfile.TemporaryDirectory() as folder:
        short, long, page = (Path(folder, name) for name in ("short.jsonl", "long.jsonl", "page.html"))
        record(short)
        print(f"emitting and writing a launch: {launch_event_cost(short, Path(folder, 'scratch')) * 1e6:.2f} us")
        stretch(short, long, count)
        print(f"trace: {count:,} events, {long.stat().st_size / 1e6:.0f} MB")
        parsing, summary = cpu_seconds(lambda: parse_only(long)), cpu_seconds(lambda: summarise(Trace(long)))
        print(f"json.loads: {parsing:.2f} s; summary: {summary:.2f} s, {summary / parsing:.1f} x (target: under 10 x)")
        print(f"summary's peak memory: {summary_memory(long)}; for the short job alone, {summary_memory(short)}")
        with page.open("w", encoding="utf-8") as out:
            drawing = cpu_seconds(lambda: write_page(Trace(long), out))
        print(f"page: {page.stat().st_size / 1e6:.1f} MB (target: under 10 MB), made in {drawing:.1f} s")
        try_page(page)
        print(f"replay under one limit: {cpu_seconds(lambda: predict(Trace(long), Limit(LIMIT))):.1f} s")


if __name__ == "__main__":
    main()
