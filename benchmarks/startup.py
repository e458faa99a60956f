"""From process start to the first result, and many builds at once."""

import compileall
import functools
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

import cudrv
from benchmarks.harness import Row, Target, timed
from cudrv import embed

SOURCE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
FLOOR = "import NumPy, make a context"
WITH_NUMBA = """
import warnings, numpy
numpy.row_stack = numpy.vstack
from numba import cuda
warnings.simplefilter("ignore")

@cuda.jit(cache=True)
def twice(x):
    x[cuda.threadIdx.x] *= 2
"""
SCRIPTS = {
    ("cudrv", "ours", None): 'import cudrv; cudrv.kernel(SOURCE, "twice")[1, 32](x)',
    ("cudrv, embedded", "ours", None): "import embedded; embedded.twice[1, 32](x)",
    ("CuPy", "peer", "cupy"): (
        'import cupy; d = cupy.asarray(x); cupy.RawKernel(SOURCE, "twice")((1,), (32,), (d,)); x = d.get()'
    ),
    ("PyTorch", "peer", "torch"): "import torch; x = (torch.from_numpy(x).cuda() * 2).cpu()",
    ("PyCUDA", "peer", "pycuda"): (
        "import pycuda.autoinit, pycuda.driver; from pycuda.compiler import SourceModule; "
        'SourceModule(SOURCE, no_extern_c=True).get_function("twice")(pycuda.driver.InOut(x), block=(32, 1, 1))'
    ),
    ("cuda.core", "peer", "cuda.core"): (
        "from cuda.core import Buffer, Device, LaunchConfig, Program, ProgramOptions, launch; "
        "from cuda.core.utils import FileStreamProgramCache; "
        "device = Device(); device.set_current(); stream = device.create_stream(); "
        'program = Program(SOURCE, code_type="c++", options=ProgramOptions(arch=f"sm_{device.arch}")); '
        'twice = program.compile("cubin", cache=FileStreamProgramCache("core")).get_kernel("twice"); '
        "host, d = Buffer.from_handle(x.ctypes.data, x.nbytes), device.allocate(x.nbytes, stream=stream); "
        "d.copy_from(host, stream=stream); launch(stream, LaunchConfig(grid=1, block=32), twice, d); "
        "d.copy_to(host, stream=stream); stream.sync()"
    ),
    ("Numba", "peer", "numba"): "import with_numba; with_numba.twice[1, 32](x)",
    (FLOOR, "limit", None): (
        'import ctypes; cuda = ctypes.CDLL("libcuda.so.1"); context = ctypes.c_void_p(); '
        "x *= 2 + cuda.cuInit(0) + cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)"
    ),
}
start = Row(
    "start",
    "Process start to first result, warm cache",
    rounds=100,  # starts vary by a sixth, and the target's margin is a tenth
    patience=1,
    targets=[Target("cudrv", (FLOOR,), 1.1), Target("cudrv, embedded", (FLOOR,), 1.1)],
)


def _starting(script):
    package = Path(cudrv.__file__).parent
    compileall.compile_dir(package, quiet=1)  # as pip does on installing
    lines = ["import numpy, time", f"SOURCE = {SOURCE!r}", "x = numpy.ones(32, numpy.float32)", script]
    command = [sys.executable, "-c", "\n".join([*lines, "print(time.monotonic(), float(x.sum()))"])]
    path = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "twice.cu").write_text(SOURCE)
        Path(directory, "with_numba.py").write_text(WITH_NUMBA)
        arch = "sm_{}{}".format(*cudrv.device().compute_capability)
        embed.write(Path(directory, "twice.cu"), ["twice"], Path(directory, "embedded.py"), arch=[arch])

        def one_round():
            began = time.monotonic()
            output = subprocess.check_output(command, cwd=directory, env=os.environ | {"PYTHONPATH": path})
            ended, total = map(float, output.split())
            assert total == 64
            return ended - began

        yield one_round


for _contender, _script in SCRIPTS.items():
    start.add(*_contender)(functools.partial(_starting, _script))


KERNELS, TERMS = 16, 44
builds = Row(
    "builds",
    "Build 16 different kernels of about a second each, and launch them",
    rounds=1,
    warm_up=0,
    targets=[Target("cudrv", ("CuPy",), 1 / 5)],
)


def _slow_sources():
    """Never seen by any cache."""
    body = "".join(f"v = sinf(v) + {term}e-4f;" for term in range(TERMS))
    template = 'extern "C" __global__ void slow(float* x) {{ float v = *x; {} *x = v; if (v > {}.f) x[1] = 1; }}'
    return [template.format(body, uuid.uuid4().int % 10**30 + 9) for _ in range(KERNELS)]


def _check_slow(results):
    value = 0.0
    for term in range(TERMS):
        value = np.sin(value) + term * 1e-4
    np.testing.assert_allclose(results, [[value, 0]] * KERNELS, atol=1e-3)


@builds.add("cudrv", "ours")
def _():
    results = np.zeros((KERNELS, 2), np.float32)

    def build():
        kernels = [cudrv.kernel(source, "slow") for source in _slow_sources()]
        for kernel, result in zip(kernels, results, strict=True):
            kernel[1, 1](result)

    yield timed(build)
    _check_slow(results)


@builds.add("CuPy", "peer", "cupy")
def _():
    import cupy

    results = cupy.zeros((KERNELS, 2), np.float32)

    def build():
        for source, result in zip(_slow_sources(), results, strict=True):
            cupy.RawKernel(source, "slow")((1,), (1,), (result,))

    yield timed(build)
    _check_slow(results.get())


ROWS = [start, builds]
