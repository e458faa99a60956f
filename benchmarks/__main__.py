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
from benchmarks import harness, peers, report, steadiness
from benchmarks.checkout import Checkout
from benchmarks.rows import ROWS
from cudrv._compile.arch import show_driver

PACKAGES = ("numpy", "cupy", "torch", "numba-cuda", "cuda-core", "pycuda", "rmm")


def machine() -> dict[str, object]:
    installed = {(each.name or "").lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "device": cudrv.device().name,
        "driver": show_driver(peers.driver().api.version),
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
    parser.add_argument("--against", type=Path, help="another checkout of cudrv, to take turns with this one")
    args = parser.parse_args()
    if args.against and not (args.against / "cudrv" / "__init__.py").exists():
        parser.error(f"{args.against} is not a checkout of cudrv")
    if unknown := set(args.rows).difference(keys):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    try:
        results = {"machine": machine(), "rows": {}, "facts": {}}
    except cudrv.NoDeviceError as error:
        sys.exit(f"The benchmarks need a GPU. {str(error).partition('. ')[0]}.")
    print(results["machine"])
    args.output.mkdir(parents=True, exist_ok=True)
    checkout = args.against and Checkout(args.against)
    for key in args.rows or keys:
        began = time.perf_counter()
        if key in ROWS:
            if args.peer:
                ROWS[key].contenders[:] = [
                    each
                    for each in ROWS[key].contenders
                    if each.role != "peer" or each.name.startswith(tuple(args.peer))
                ]
            if checkout:
                checkout.join(ROWS[key])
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
