"""A loop over tiles is recorded as ordinary operations, so the trace's readers need to know nothing of it."""

import numpy as np
import pytest

import cudrv
from cudrv._config import Limit
from cudrv._report.reader import Trace
from cudrv._report.replay import predict
from cudrv._report.schema import COUNTERS


@pytest.mark.parametrize("rows", [None, 20])
def test_a_replay_gives_the_loops_own_counters(blend, tmp_path, rows):
    cudrv.configure(memory_limit="256KiB")
    source, target = np.ones((2, 100, 1024), np.float32)
    with cudrv.tracing(tmp_path / "trace.jsonl"):
        for tile in cudrv.tiles(cudrv.readonly(source), target, halo=1, rows=rows):
            blend(*tile)
        real = cudrv.stats()
    list(trace := Trace(tmp_path / "trace.jsonl"))
    predicted = predict(Trace(tmp_path / "trace.jsonl", trace.states[-1]), Limit(256 << 10))
    assert {name: predicted[name] for name in COUNTERS} == {name: getattr(real, name) for name in COUNTERS}
