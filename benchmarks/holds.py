"""What guarding a held array costs."""

import numpy as np

import cudrv
from benchmarks import peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, blocks, ours

N = 1 << 28

run = Row("run", "A run of one launch on 1 GiB", rounds=7, targets=[Target("cudrv", ("CuPy",), 1 / 3)])


def _updating(update):
    array, rounds = np.ones(N, np.float32), []
    yield timed(lambda: rounds.append(update(array)), 1)
    assert array.min() == array.max() == 1 + len(rounds)


def _launch(array):
    ours["increment"][blocks(N), BLOCK](array, N)


@run.add("cudrv", "ours")
def _():
    def update(array):
        with cudrv.run(array):
            _launch(array)

    yield from _updating(update)


@run.add("cudrv, plain call with no checksums", "ours")
def _():
    yield from _updating(_launch)


@run.add("CuPy", "peer", "cupy")
def _():
    import cupy

    def update(array):
        peers.cupy_kernel("increment")((blocks(N),), (BLOCK,), (copy := cupy.asarray(array), np.int32(N)))
        copy.get(out=array)

    yield from _updating(update)


ROWS = [run]
