"""How a build's time grows with a module's kernels and constants: `python benchmarks/build_growth.py`.

It needs no GPU. The compiler runs in another process, so this one's CPU time is cudrv's own part.
"""

import os
import tempfile
import time

import cudrv


def kernels(count):
    source = "".join(f"__global__ void k{i}(float* x) {{ x[0] = {i}; }}\n" for i in range(count))
    return source, [f"k{i}" for i in range(count)]


def constants(count):
    return "".join(f"const int c{i} = {i};\n" for i in range(count)) + "__global__ void k0() {}", ["k0"]


def variables(count):
    return "".join(f"__constant__ int v{i} = {i};\n" for i in range(count)) + "__global__ void k0() {}", ["k0"]


def seconds(source, names):
    """Our own CPU time, and the time of the whole build."""
    own, whole = time.process_time(), time.perf_counter()
    cudrv.module(f"// {os.urandom(8).hex()}\n{source}", names)["k0"].compile("sm_90")
    return time.process_time() - own, time.perf_counter() - whole


def main():
    seconds(*kernels(1))
    print(f"{'':16}{'cudrv':>9}{'whole':>9}")
    for job, usual in ((kernels, 100), (constants, 400), (variables, 100)):
        for count in (usual, 10 * usual):
            own, whole = min(seconds(*job(count)) for _ in range(3))
            print(f"{count:5} {job.__name__:10}{own:7.3f} s{whole:7.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        cudrv.configure(cache_dir=directory)
        main()
