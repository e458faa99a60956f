"""What check-bounds costs a streaming kernel, beside compute-sanitizer: `python -m benchmarks.checking`.

Each figure is the median time of one launch and the wait for it, in a process of its own. The target is three times
the unchecked time.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time

import numpy as np

import cudrv

SOURCE = """__global__ void axpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""
N, LAUNCHES, TARGET = 1 << 26, 15, 3


def measure():
    x, y = cudrv.asarray(np.ones(N, np.float32)), cudrv.zeros(N, np.float32)
    launch, times = cudrv.kernel(SOURCE, "axpy").over(N, block=256), []
    for _ in range(LAUNCHES):
        start = time.perf_counter()
        launch(2, x, y, N)
        cudrv.synchronize()
        times.append(time.perf_counter() - start)
    assert y[N - 1].item() == 2 * LAUNCHES
    return statistics.median(times)


def in_a_process(*tool, flags=""):
    command = [*tool, sys.executable, "-m", "benchmarks.checking", "--measure"]
    output = subprocess.run(
        command, env=os.environ | {"CUDRV_FLAGS": flags}, capture_output=True, text=True, check=True
    )
    return next(float(line.split()[1]) for line in output.stdout.splitlines() if line.startswith("seconds "))


def main():
    plain = in_a_process()
    rows = {"unchecked": plain, "check-bounds": in_a_process(flags="check-bounds")}
    if sanitizer := shutil.which("compute-sanitizer"):
        rows["compute-sanitizer"] = in_a_process(sanitizer, "--tool", "memcheck", "--report-api-errors", "no")
    print(f"axpy on 2 x {4 * N >> 20} MiB, {cudrv.device().name}")
    for name, seconds in rows.items():
        print(f"{name:20}{1e3 * seconds:9.3f} ms {seconds / plain:7.1f} x")
    return rows["check-bounds"] > TARGET * plain


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        print("seconds", measure())
    else:
        sys.exit(main())
