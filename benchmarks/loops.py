"""Loops of small kernels, until they have finished. The result depends on every launch, and on their order."""

import ctypes
import functools
import random

import numpy as np

import cudrv
from benchmarks import bare, peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, ours

START = np.arange(4 * BLOCK, dtype=np.uint32)
NAMES, GRIDS = ("shift", "scale"), (2, 4)


def _expected(steps):
    values = START.copy()
    for name, grid, k in steps:
        part, operand = values[: grid * BLOCK], START[: grid * BLOCK] + np.uint32(k)
        part[:] = part + operand if name == "shift" else part * (operand | 1)
    return values


def _cudrv(steps, waits_after):
    x, values, wait = cudrv.asarray(START), cudrv.asarray(START), cudrv.synchronize
    groups = _groups([(ours[name], grid, k) for name, grid, k in steps], waits_after)

    def loop():
        for group in groups:
            for kernel, grid, k in group:
                kernel[grid, BLOCK](x, values, k)
            wait()

    def reset():
        values[...] = x
        wait()

    return loop, reset, lambda: np.asarray(values)


def _cupy(steps, waits_after):
    import cupy

    x, values, wait = cupy.asarray(START), cupy.asarray(START), cupy.cuda.get_current_stream().synchronize
    groups = _groups([(peers.cupy_kernel(name), (grid,), np.uint32(k)) for name, grid, k in steps], waits_after)

    def loop():
        for group in groups:
            for kernel, grid, k in group:
                kernel(grid, (BLOCK,), (x, values, k))
            wait()

    return loop, lambda: (cupy.copyto(values, x), wait()), values.get


def _core(steps, waits_after):
    from cuda.core import LaunchConfig, launch

    (_, stream, module), block = peers.core(), bare.Block(START)
    x, values, wait = bare.Block(START).ptr, block.ptr, stream.sync
    kernels = {name: module.get_kernel(name) for name in NAMES}
    configs = {grid: LaunchConfig(grid=grid, block=BLOCK) for grid in GRIDS}
    groups = _groups([(kernels[name], configs[grid], np.uint32(k)) for name, grid, k in steps], waits_after)

    def loop():
        for group in groups:
            for kernel, config, k in group:
                launch(stream, config, kernel, x, values, k)
            wait()

    return loop, lambda: block.put(START), block.get


def _c(steps, waits_after):
    x, values = bare.Block(START), bare.Block(START)
    calls = [bare.Call(name, grid, x, values, ctypes.c_uint(k)) for name, grid, k in steps]
    return bare.c_loop(calls, waits_after), lambda _alive=calls: values.put(START), values.get


def _groups(calls, length):
    return [calls[start : start + length] for start in range(0, len(calls), length)]


def _row(key, title, steps, waits_after=None, faster_than_core=None):
    targets = [Target("cudrv", ("cuda.core",), 1 / faster_than_core)] if faster_than_core else []
    row = Row(key, title, rounds=25, warm_up=2, targets=targets)

    def session(prepare):
        loop, reset, result = prepare(steps, waits_after or len(steps))
        one_round = timed(loop, len(steps))
        yield lambda: (reset(), one_round())[1]
        assert np.array_equal(result(), _expected(steps))

    row.add("cudrv", "ours")(functools.partial(session, _cudrv))
    row.add("cuda.core", "peer", "cuda.core")(functools.partial(session, _core))
    row.add("CuPy", "peer", "cupy")(functools.partial(session, _cupy))
    row.add("C loop", "limit")(functools.partial(session, _c))
    return row


_choose = random.Random(0).choice
_SAME = [(NAMES[step % 2], 4, 7) for step in range(4000)]
_CHANGING = [(NAMES[step % 2], 4, step) for step in range(4000)]
_RANDOM = [(_choose(NAMES), _choose(GRIDS), step) for step in range(4000)]
ROWS = [
    _row("same", "A kernel among 4,000 small launches, until finished: the same calls", _SAME, None, 2.5),
    _row("scalar", "The same, with a scalar that changes in every call", _CHANGING, None, 1.6),
    _row("random", "The same, with kernels and grids in random order too", _RANDOM, None, 1.1),
    _row("wait", "One launch and a wait", _SAME[:400], 1),
    _row("fourth", "A launch, with a wait after every fourth", _SAME[:800], 4),
]
