"""The real PyTorch, CuPy and JAX."""

import contextlib
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from interop_kernels import SLOW, add, apply, kernels, stall_cupy

import cudrv

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("state")]
needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
N = 4096
ONES = np.ones(N, np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("our_stream", [False, True])
@pytest.mark.parametrize("wrap", [lambda array: array, cudrv.asarray])
def test_torch_is_ordered_both_ways(torch, side_stream, our_stream, wrap):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.default_stream()):
        x, y = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
        ours, stream = (wrap(x), wrap(y)), cudrv.Stream() if our_stream else None
        for step in range(1, 4):  # the first loads kernels, which synchronises
            torch.cuda._sleep(SLOW)
            x.fill_(2)
            add(*ours, SLOW // 4, stream)
            x.fill_(-1)
            assert (y * 10).tolist() == [20 * step] * N
    assert cudrv.stats().bytes_uploaded == cudrv.stats().bytes_downloaded == 0


@pytest.mark.parametrize("side_stream", [False, True])
def test_cupy_is_ordered_both_ways(cupy, side_stream):
    with cupy.cuda.Stream(non_blocking=True) if side_stream else cupy.cuda.Stream.null:
        x, y = cupy.zeros(N, np.float32), cudrv.zeros(N, np.float32)
        z = cupy.zeros(N, np.float32)
        for step in range(1, 4):
            stall_cupy(cupy)
            x.fill(2)
            add(x, y, SLOW // 4)
            add(y, z, SLOW // 4)
            assert (z + 0).tolist() == [step * (step + 1)] * N


@needs_jax
def test_jax():
    """Seconds after JAX was last used, one of its threads queries a stream, which would spoil the captures below."""
    command = [sys.executable, "-m", "pytest", "--require-gpu", Path(__file__).with_name("jax_cases.py")]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("kernel", "dtype", "given", "expected"),
    [
        ("twice_half", "float16", 1.5, 3),
        ("twice_bfloat", "bfloat16", 1.5, 3),
        ("conjugate", "complex64", 1 + 2j, 1 - 2j),
        ("negate", "bool", True, False),
    ],
)
def test_dtypes_in_and_out(torch, kernel, dtype, given, expected):
    tensor = torch.full((8,), given, dtype=getattr(torch, dtype), device="cuda")
    apply(kernel, tensor)
    assert tensor.tolist() == [expected] * 8
    back = torch.from_dlpack(cudrv.asarray(tensor).copy())
    assert (back.dtype, back.tolist()) == (tensor.dtype, [expected] * 8)


def test_refusals_give_the_fix(torch, cupy):
    with pytest.raises(ValueError, match=r"tensor.contiguous\(\)"):
        add(ONES, torch.zeros(N, device="cuda")[::2])
    with pytest.raises(ValueError, match="ascontiguousarray"):
        add(ONES, cupy.zeros(N, np.float32)[::2])
    with pytest.raises(ValueError, match="resolve_conj"):
        apply("conjugate", torch.ones(8, dtype=torch.complex64, device="cuda").conj())
    with pytest.raises(TypeError, match=r"float32.*float64"):
        add(ONES, cupy.zeros(N))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_consumers_share_a_device_array(request, library):
    module = request.getfixturevalue(library)
    d, x = cudrv.zeros(N, np.float32), cudrv.asarray(ONES)
    add(x, d, SLOW)
    theirs = module.from_dlpack(d) if library == "torch" else module.asarray(d)
    assert theirs.tolist() == [1] * N
    for step in range(1, 4):
        module.cuda._sleep(SLOW) if library == "torch" else stall_cupy(module)
        theirs += 10
        add(x, d, SLOW // 4)
        assert theirs.tolist() == [1 + 11 * step] * N
    theirs += 100
    assert np.asarray(d).tolist() == [134] * N
    del d
    cudrv.configure(memory_limit=3 * ONES.nbytes)
    others = [cudrv.zeros(N, np.float32) for _ in range(4)]
    assert theirs.tolist() == [134] * N
    del theirs, others, x
    gc.collect()
    assert cudrv.stats().live_bytes == 0


def test_their_streams_as_ours(torch, cupy):
    from cuda.core import Device

    Device().set_current()
    y = cudrv.zeros(N, np.float32)
    streams = [torch.cuda.Stream(), cupy.cuda.Stream(), torch.cuda.default_stream(), Device().create_stream(), None]
    x = cudrv.asarray(ONES)
    for stream in streams:
        add(x, y, SLOW // 10, stream)
    assert np.asarray(y).tolist() == [len(streams)] * N


@contextlib.contextmanager
def torch_capture(torch):
    """Gives a function that replays."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield graph.replay


@contextlib.contextmanager
def cupy_capture(cupy):
    graphs = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)  # the strictest, as PyTorch's is
        yield lambda: graphs[0].launch()
        graphs.append(stream.end_capture())


@pytest.fixture(params=["torch", "cupy"])
def capturing(request):
    """A library's capture, and two of its arrays: of ones, and of zeros."""
    library = request.getfixturevalue(request.param)
    capture, on = (torch_capture, {"device": "cuda"}) if request.param == "torch" else (cupy_capture, {"dtype": "f4"})
    x, y = library.ones(N, **on), library.zeros(N, **on)
    assert y.sum() == 0
    return capture(library), x, y


@pytest.mark.parametrize("earlier_calls", [0, 4])
def test_launches_are_recorded_in_their_graph(capturing, earlier_calls):
    capture, x, y = capturing
    for _ in range(earlier_calls):
        add(x, y)
    with capture as replay:
        for _ in range(40):
            kernels["add"].over(N)(x, y, N, 0)
        y *= 2
    assert y.tolist() == [earlier_calls] * N
    replay()
    assert y.tolist() == [(earlier_calls + 40) * 2] * N


def test_what_cannot_be_recorded_leaves_their_capture_usable(capturing):
    capture, x, y = capturing
    ours, stream = cudrv.asarray(ONES), cudrv.Stream()
    with capture as replay:
        for refused in (lambda: add(ours, y), lambda: add(ONES, y), lambda: add(x, y, 0, stream)):
            with pytest.raises(cudrv.Error, match="another library's graph capture"):
                refused()
        add(x, y)
    replay(), replay()
    assert y.tolist() == [2] * N


def test_our_unfinished_business_does_not_spoil_their_capture(capturing):
    capture, x, y = capturing
    dropped = [cudrv.asarray(x), cudrv.use(ONES.copy()), cudrv.kernel("__global__ void unused() {}", "unused")]
    dropped[2][1, 1]()
    add(x, y, 0, cudrv.Stream())  # so its arrays are kept until an event has been seen to complete
    with capture as replay:
        dropped.clear()
        kernels["add"].over(N)(x, y, N, 0)
    replay()
    assert y.tolist() == [2] * N


def test_their_device_wide_wait_does_not_spoil_our_capture(cupy):
    x, y = cudrv.asarray(ONES), cudrv.zeros(N, np.float32)
    with cudrv.capture() as graph, ThreadPoolExecutor(1) as other:
        add(x, y)
        other.submit(cupy.cuda.runtime.deviceSynchronize).result()
        add(x, y)
    graph.launch()
    assert np.asarray(y).tolist() == [2] * N


@needs_jax
@pytest.mark.usefixtures("cupy", "torch")
def test_exit_with_live_exports_is_clean(python):
    done = python(
        """
        import cupy, jax.numpy, numpy, torch, cudrv
        d = cudrv.zeros(1000, numpy.float32)
        kept = torch.from_dlpack(d), cupy.asarray(d), jax.numpy.from_dlpack(d), cupy.from_dlpack(d)
        guest = cudrv.asarray(torch.ones(3, device="cuda"))
        kept[0].add_(1)
        print(d[0].item())
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "1.0\n", "")
