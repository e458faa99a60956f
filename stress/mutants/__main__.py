"""`python -m stress.mutants`: apply each seeded defect to a copy of the package, and see that the suite fails."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cudrv
from stress.mutants.catalogue import MUTANTS

PACKAGE = Path(cudrv.__file__).parent
SUITE = Path(__file__).parent.parent
_SEARCH = ["--seed", "1", "--no-shrink", "--steps"]
JUDGES = {
    "table": ["stress", "table", *_SEARCH, "10000"],
    "law": ["stress", "law", *_SEARCH, "80000"],
    "cache": ["stress", "cache", *_SEARCH, "2000"],
    "faults": ["stress.faults", "--route=locked", "--operation=allocate_after_a_drop", "--operation=plain_call"],
    "edits": ["stress.faults", "--route=small", "--fault=interrupt", "--operation=modify_a_device_array"],
    "signals": ["stress.faults", "--route=small", "--fault=handler's error", "--operation=warm_call"],
    "lists": ["stress.faults", "--route=gathered", "--fault=interrupt", "--operation=call_after_many"],
    "instructions": ["pytest", "--tb=native", "conformance/test_instructions.py", "-k", "bit_operations or fused"],
    "traces": ["pytest", "--tb=native", "trace/test_trace_time.py", "-k", "each_moment or late_event"],
}
# Code that cannot run at all proves nothing about the checks.
_BROKEN = ("SyntaxError", "IndentationError", "NameError", "ImportError", "AttributeError", "UnboundLocalError")


def judge(name, scratch, mutant=None):
    """The result of one part of the suite, on a copy of the package."""
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        for tree in (PACKAGE, SUITE, SUITE.parent / "tests/conformance", SUITE.parent / "tests/trace"):
            shutil.copytree(tree, Path(root, tree.name), ignore=shutil.ignore_patterns("__pycache__"))
        if mutant is not None:
            path = Path(root, PACKAGE.name, mutant.path)
            path.write_text(path.read_text().replace(mutant.old, mutant.new))
        environment = os.environ | {"CUDRV_DEVICE": "sim", "CUDRV_CACHE_DIR": f"{scratch}/cache", "PYTHONPATH": root}
        command = [sys.executable, "-m", *JUDGES[name]]
        return subprocess.run(
            command, cwd=root, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )


def passes_unmutated(name, scratch):
    result = judge(name, scratch)
    print(f"FAILED    unmutated {name}\n{result.stdout}" if result.returncode else f"passed    unmutated {name}")
    return not result.returncode


def is_caught(mutant, scratch):
    start = time.monotonic()
    result = judge(mutant.judge, scratch, mutant)
    errors = re.findall(r"^[ |]*([\w.]+(?:Error|Failure))\b(.*)", result.stdout, re.MULTILINE)
    kind, message = errors[-1] if errors else ("", "")
    verdict = "SURVIVED" if not (result.returncode and errors) else "BROKEN" if kind in _BROKEN else "caught"
    print(f"{verdict:9} {mutant.name} ({mutant.judge}, {time.monotonic() - start:.0f} s)  {kind}{message[:70]}")
    return verdict == "caught"


def main():
    parser = argparse.ArgumentParser(prog="python -m stress.mutants", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the mutants with one of these in their names")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    mutants = [mutant for mutant in MUTANTS if any(word in mutant.name for word in options.words or [""])]
    if not mutants:
        parser.error("no mutant has such a name")
    if stale := [mutant for mutant in mutants if (PACKAGE / mutant.path).read_text().count(mutant.old) != 1]:
        lines = [f"  {mutant.name}: {mutant.old!r} in {mutant.path}" for mutant in stale]
        sys.exit("\n".join(["These patterns do not match exactly once. Update stress/mutants/catalogue.py.", *lines]))
    with tempfile.TemporaryDirectory(prefix="cudrv-mutants-") as scratch, ThreadPoolExecutor(options.jobs) as pool:
        judges = dict.fromkeys(mutant.judge for mutant in mutants)
        if not all(list(pool.map(lambda name: passes_unmutated(name, scratch), judges))):
            sys.exit("The suite fails with no defect applied.")
        caught = sum(pool.map(lambda mutant: is_caught(mutant, scratch), mutants))
    print(f"{caught} of {len(mutants)} mutants caught")
    return caught != len(mutants)


if __name__ == "__main__":
    sys.exit(main())
