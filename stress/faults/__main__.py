"""`python -m stress.faults`: every fault at every point of every operation, by every route."""

import argparse
import itertools

import cudrv
from stress.faults.scene import OPERATIONS
from stress.faults.trial import ROUTES, sweep
from stress.faults.tripwire import FAULTS

parser = argparse.ArgumentParser(prog="python -m stress.faults", description=__doc__)
parser.add_argument("--operation", choices=OPERATIONS, action="append")
parser.add_argument("--fault", choices=FAULTS, action="append")
parser.add_argument("--route", choices=ROUTES, action="append")
options = parser.parse_args()
cudrv.configure(device="sim")
total = 0
for fault, route in itertools.product(options.fault or FAULTS, options.route or ROUTES):
    trials = sum(sweep(name, fault, route) for name in options.operation or OPERATIONS)
    print(f"{trials:>7,}  {fault}, {route}", flush=True)
    total += trials
print(f"Passed: {total:,} trials")
