"""Two whole jobs, from NumPy arrays to NumPy arrays."""

import ctypes
import functools
import tempfile

import numpy as np

import cudrv
from benchmarks import bare, by_hand, peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, blocks, ours, same
from benchmarks.transfers import limited

SIDE, STEPS = 128, 2000
GRID = blocks(SIDE * SIDE)
START = peers.random(SIDE * SIDE)
heat = Row("heat", "Heat diffusion, 2,000 steps of 128 x 128", 15, [Target("cudrv", ("cuda.core",), 1 / 1.8)])


def _step(u):
    """For NumPy and for PyTorch."""
    u[1:-1, 1:-1] += 0.2 * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1] - 4 * u[1:-1, 1:-1])


@functools.cache
def _diffused():
    u = START.reshape(SIDE, SIDE).copy()
    for _ in range(STEPS):
        _step(u)
    return u.ravel()


def _checked(job, expected):
    results = []
    yield timed(lambda: results.insert(0, job()), after=lambda: results.__delitem__(slice(1, None)))
    same(results[0], expected())


def _alternate(step, u, v):
    for _ in range(STEPS // 2):
        step(u, v)
        step(v, u)
    return u


@heat.add("cudrv", "ours")
def _():
    def job():
        u, v, diffuse = START.copy(), START.copy(), ours["diffuse"]
        with cudrv.run(u, v):
            return _alternate(lambda old, new: diffuse[GRID, BLOCK](old, new, SIDE), u, v)

    yield from _checked(job, _diffused)


@heat.add("CuPy", "peer", "cupy")
def _():
    from cupy import asarray

    diffuse, side = peers.cupy_kernel("diffuse"), np.int32(SIDE)

    def job():
        return _alternate(lambda old, new: diffuse((GRID,), (BLOCK,), (old, new, side)), asarray(START), asarray(START))

    yield from _checked(lambda: job().get(), _diffused)


@heat.add("PyTorch", "peer", "torch")
def _():
    import torch

    def job():
        u = torch.from_numpy(START).cuda().reshape(SIDE, SIDE)
        for _ in range(STEPS):
            _step(u)
        return u.cpu().numpy().ravel()

    yield from _checked(job, _diffused)


@heat.add("Numba", "peer", "numba")
def _():
    cuda, kernels = peers.numba()

    def job():
        u, v, diffuse = cuda.to_device(START), cuda.to_device(START), kernels["diffuse"]
        return _alternate(lambda old, new: diffuse[GRID, BLOCK](old, new, SIDE), u, v).copy_to_host()

    yield from _checked(job, _diffused)


@heat.add("PyCUDA", "peer", "pycuda")
def _():
    driver, module = peers.pycuda()
    diffuse = module.get_function("diffuse").prepare("PPi")

    def job():
        u, v = driver.to_device(START), driver.to_device(START)
        _alternate(lambda old, new: diffuse.prepared_call((GRID, 1), (BLOCK, 1, 1), old, new, SIDE), u, v)
        return driver.from_device_like(u, START)

    yield from _checked(job, _diffused)


@heat.add("cuda.core", "peer", "cuda.core")
def _():
    from cuda.core import LaunchConfig, launch

    (_, stream, module), hands = peers.core(), by_hand.core()
    diffuse, config, side = module.get_kernel("diffuse"), LaunchConfig(grid=GRID, block=BLOCK), np.int32(SIDE)

    def job():
        u, v = hands.sent(START), hands.sent(START)
        return hands.fetched(_alternate(lambda old, new: launch(stream, config, diffuse, old, new, side), u, v), START)

    yield from _checked(job, _diffused)


@heat.add("C loop", "limit")
def _():
    u, v = bare.Block(START), bare.Block(START)
    calls = [bare.Call("diffuse", GRID, old, new, ctypes.c_int(SIDE)) for old, new in ((u, v), (v, u))]
    loop = bare.c_loop(calls * (STEPS // 2))

    def job():
        u.put(START), v.put(START), loop()
        return u.get()

    yield from _checked(job, _diffused)


FRAMES, PIXELS = 16, 4096 * 4096
stack = Row("stack", "Calibrate 16 memory-mapped big-endian 4096 x 4096 images, under a limit of 256 MiB", rounds=3)


@functools.cache
def _images():
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the result)
    for _ in range(FRAMES):
        file.write((peers.random(PIXELS) * 60000).astype(">u2").tobytes())
    file.flush()
    return np.memmap(file.name, ">u2", "r", shape=(FRAMES, PIXELS)), peers.random(PIXELS), peers.random(PIXELS), file


def _calibrating(job):
    raw, dark, gain, _ = _images()
    out = np.full((FRAMES, PIXELS), np.nan, np.float32)
    yield timed(lambda: job(raw, dark, gain, out))
    for frame, result in zip(raw, out, strict=True):
        same(result, (frame - dark) * gain)


@stack.add("cudrv", "ours")
def _():
    with limited(256 << 20) as state:

        def job(raw, dark, gain, out):
            with state, cudrv.run(dark, gain):
                for frame, result in zip(raw, out, strict=True):
                    ours["calibrate"].over(PIXELS)(frame, dark, gain, cudrv.writeonly(result), PIXELS)

        yield from _calibrating(job)


@stack.add("CuPy", "peer", "cupy")
def _():
    import cupy

    def job(raw, dark, gain, out):
        dark, gain, page = cupy.asarray(dark), cupy.asarray(gain), cupy.empty(PIXELS, np.float32)
        for frame, result in zip(raw, out, strict=True):
            arguments = (cupy.asarray(frame.astype(np.uint16)), dark, gain, page, np.int32(PIXELS))
            peers.cupy_kernel("calibrate")((blocks(PIXELS),), (BLOCK,), arguments)
            page.get(out=result)

    yield from _calibrating(job)


@stack.add("PyTorch", "peer", "torch")
def _():
    from torch import from_numpy

    def job(raw, dark, gain, out):
        dark, gain = from_numpy(dark).cuda(), from_numpy(gain).cuda()
        for frame, result in zip(raw, out, strict=True):
            from_numpy(result).copy_(from_numpy(frame.astype(np.uint16)).cuda().float().sub_(dark).mul_(gain))

    yield from _calibrating(job)


@by_hand.add_each(stack, launches=True)
def _(hands):
    def job(raw, dark, gain, out):
        dark, gain, page = hands.sent(dark), hands.sent(gain), hands.empty_like(out[0])
        image = hands.empty_like(np.empty(PIXELS, np.uint16))
        for frame, result in zip(raw, out, strict=True):
            hands.put(image, np.asarray(frame, np.uint16))
            hands.launch("calibrate", image, dark, gain, page, PIXELS)
            hands.get(page, result)

    yield from _calibrating(job)


ROWS = [heat, stack]
