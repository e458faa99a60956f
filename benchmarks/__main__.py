"""Runs the rows, prints them, and writes results.json and chart.png."""

import argparse
import json
import os
import platform
import re
import sys
import time
from importlib import metadata, util
from pathlib import Path

import cudrv
from benchmarks import (
    allocation,
    arguments,
    harness,
    jobs,
    launches,
    plain_calls,
    report,
    startup,
    steadiness,
    tiles,
    transfers,
)
from cudrv._compile.arch import show_driver

GROUPS = (launches, arguments, allocation, plain_calls, transfers, tiles, jobs, startup)
ROWS = {row.key: row for group in GROUPS for row in group.ROWS}
PACKAGES = ("numpy", "cupy", "torch", "numba-cuda", "cuda-core", "pycuda", "rmm")


def machine() -> dict[str, object]:
    installed = {(each.name or "").lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "device": cudrv.device().name,
        "driver": show_driver(cudrv.state.get_state()._runtime.memory.driver.api.version),
        "processor": next(
            iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), platform.machine()
        ),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "packages": {
            name: version for name, version in installed.items() if name.split("-cu1")[0].split("-cuda1")[0] in PACKAGES
        },
    }


def main() -> None:
    keys = [*ROWS, *steadiness.FACTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of: {', '.join(keys)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="default: %(default)s")
    parser.add_argument("--peer", action="append", help="run this peer, such as CuPy (default: all that are installed)")
    args = parser.parse_args()
    if unknown := set(args.rows).difference(keys):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    try:
        results = {"machine": machine(), "rows": {}, "facts": {}}
    except cudrv.NoDeviceError as error:
        sys.exit(f"The benchmarks need a GPU. {str(error).partition('. ')[0]}.")
    print(results["machine"])
    args.output.mkdir(parents=True, exist_ok=True)
    for key in args.rows or keys:
        began = time.perf_counter()
        if key in ROWS:
            if args.peer:
                ROWS[key].contenders[:] = [
                    each
                    for each in ROWS[key].contenders
                    if each.role != "peer" or each.name.startswith(tuple(args.peer))
                ]
            results["rows"][key] = harness.measure(ROWS[key])
            print(report.text(results["rows"][key]))
        else:
            title, find = steadiness.FACTS[key]
            results["facts"][key] = {"title": title, "found": find()}
            print(title, *(f"  {name}: {value}" for name, value in results["facts"][key]["found"].items()), sep="\n")
        print(f"  [{key}: {time.perf_counter() - began:.0f} s]", flush=True)
        cudrv.reclaim()
        (args.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if util.find_spec("matplotlib"):
        report.chart(results, args.output / "chart.png")
    else:
        print("Install matplotlib to draw the chart.")


main()
