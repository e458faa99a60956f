"""`python -m stress`: run the machines for a time or a number of steps, and say what they reached."""

import argparse
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from stress.cache_machine import CacheMachine
from stress.device import device_name
from stress.law.machine import LawMachine
from stress.machine import reached, search
from stress.table_machine import TableMachine

# Each with its share of the time or the steps.
MACHINES = {"table": (TableMachine, 2), "law": (LawMachine, 17), "cache": (CacheMachine, 1)}
_PROGRAMS_PER_SEED = 300


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    parser.add_argument("machines", nargs="*", metavar="MACHINE", help=f"of {', '.join(MACHINES)}; by default all")
    parser.add_argument("--seconds", type=float, help="stop after this long (default 60, unless --steps is given)")
    parser.add_argument("--steps", type=int, help="stop after this many steps, over all jobs and machines")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="by default a random one")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--no-shrink", action="store_true", help="report a failing program as it was found")
    options = parser.parse_args()
    if unknown := set(options.machines) - set(MACHINES):
        parser.error(f"there is no machine named {unknown.pop()}; choose from {', '.join(MACHINES)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.machines = list(dict.fromkeys(options.machines or MACHINES))
    options.seconds = options.seconds or (float("inf") if options.steps else 60)
    options.steps = options.steps or float("inf")
    return options


def run_machine(name, job, options):
    """What it reached, and the report of a failure, if there was one."""
    machine, weight = MACHINES[name]
    share = weight / sum(MACHINES[other][1] for other in options.machines)
    deadline, steps = time.monotonic() + options.seconds * share, options.steps * share / options.jobs
    reached.clear()

    def enough():
        return time.monotonic() >= deadline or reached["steps"] >= steps

    seed = options.seed + job
    try:
        while not enough():
            search(machine, seed, _PROGRAMS_PER_SEED, enough, shrink=not options.no_shrink)
            seed += options.jobs
    except Exception:
        return reached.copy(), f"{traceback.format_exc()}\nTo repeat it: python -m stress {name} --seed {seed}"
    return reached.copy(), None


def run_job(job, options):
    results = {}
    for name in options.machines:
        results[name] = _, failure = run_machine(name, job, options)
        if failure:
            print(failure, flush=True)
            break
    return results


def report(name, results):
    """True if all is well."""
    counts = sum((counts for counts, _ in results), Counter())
    failures = sum(failure is not None for _, failure in results)
    missed = [key for key in MACHINES[name][0].must_reach if not counts[key]]
    print(f"\n{name}: {counts['steps']:,} steps, {failures} failure(s)")
    for key in MACHINES[name][0].must_reach:
        print(f"  {counts[key]:>11,}  {key}{'  NEVER REACHED' * (key in missed)}")
    return not failures and not missed


def main():
    options, start = parse_arguments(), time.monotonic()
    print(f"Stress on {device_name()}, seed {options.seed}, {options.jobs} job(s)", flush=True)
    if options.jobs == 1:
        jobs = [run_job(0, options)]
    else:
        from stress.__main__ import run_job as importable_job  # spawn does not import a package's __main__

        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            jobs = list(pool.map(importable_job, range(options.jobs), [options] * options.jobs))
    passed = [report(name, [job[name] for job in jobs if name in job]) for name in options.machines]
    steps = sum(counts["steps"] for job in jobs for counts, _ in job.values())
    print(f"\n{'Passed' if all(passed) else 'FAILED'}: {steps:,} steps in {time.monotonic() - start:.0f} s")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
