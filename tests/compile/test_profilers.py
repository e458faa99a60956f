"""A first build under NVIDIA's tools, which load a library of their own into every child process."""

import os
import shutil
import subprocess
import sys

import pytest

from cudrv._compile import toolkit

# It does what those libraries do: before `main`, it opens files that it expects to keep. This one also prints.
INJECTED = r"""
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
static int ends[2];
static struct stat original;
static void* watch(void*) {
    for (struct stat now;; usleep(1000))
        if (fstat(ends[1], &now) || now.st_ino != original.st_ino) abort();
}
#include <pthread.h>
__attribute__((constructor)) static void attach() {
    pthread_t thread;
    if (pipe(ends) || fstat(ends[1], &original) || write(1, "attached\n", 9) < 0) abort();
    pthread_create(&thread, 0, watch, 0);
}
"""
BUILD = 'print(*from_source("__global__ void k() {}", ["k"]).start(CudaTarget("sm_90")).wait().kernels)'
PROGRAM = """
import sys, numpy, cudrv
x = numpy.ones(32, numpy.float32)
cudrv.kernel("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }", "twice", compiler=sys.argv[1])[1, 32](x)
print("sum", x.sum())
"""


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_nvrtcs_process_leaves_an_injected_library_its_files(python, output, tmp_path, needs_nvrtc):
    library = tmp_path / "injected.so"
    command = ["g++", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", library]
    subprocess.run(command, input=INJECTED, text=True, check=True)
    assert output(python(f"os.environ['LD_PRELOAD'] = {str(library)!r}\n{BUILD}")) == "k"


def test_nvrtcs_process_holds_none_of_our_files(python, output, needs_nvrtc):
    script = f"""
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    os.set_blocking(reading, False)
    os.close(0)  # as a daemon does
    {BUILD}
    os.close(writing)
    print(os.read(reading, 1))
    """
    assert output(python(script)) == "k\nb''"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "options", "report"),
    [
        ("ncu", ["--clock-control", "none", "--section", "LaunchStats"], "Registers Per Thread"),
        ("compute-sanitizer", ["--error-exitcode", "1"], "ERROR SUMMARY: 0 errors"),
    ],
)
def test_a_program_with_an_empty_cache_runs_under(tool, options, report, compiler, tmp_path):
    program = toolkit.on_path(tool)
    if program is None:
        pytest.skip(f"{tool} is not installed")
    environment = os.environ | {"CUDRV_CACHE_DIR": str(tmp_path / "empty")}
    command = [program, "--target-processes", "all", *options, sys.executable, "-X", "faulthandler", "-c", PROGRAM]
    done = subprocess.run([*command, compiler], env=environment, capture_output=True, text=True, timeout=120)
    print(f"{tool} exited with {done.returncode}\n--- stdout\n{done.stdout}\n--- stderr\n{done.stderr}")
    if "ERR_NVGPUCTRPERM" in done.stdout and "sum 64.0" in done.stdout:
        pytest.skip("this user may not read the GPU's counters")
    assert (done.returncode, "sum 64.0" in done.stdout, report in done.stdout) == (0, True, True)
