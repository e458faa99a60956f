"""What must not grow: with the number of launches, with the table, or with spilling. No peer takes part."""

import gc
import os
import random
import time
from pathlib import Path

import numpy as np

import cudrv
from benchmarks.harness import timed
from benchmarks.peers import ours
from benchmarks.transfers import limited

N = 1024


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def million_launches():
    x, add = cudrv.asarray(np.ones(N, np.float32)), ours["add"]

    def loop(count):
        for _ in range(count):
            out = cudrv.empty(N, np.float32)
            add[4, 256](x, x, out, N)
        assert np.asarray(out).tolist() == [2] * N

    loop(20_000)
    allocations, resident = cudrv.stats().driver_allocs, _resident_bytes()
    loop(1_000_000)
    return {
        "driver allocations": cudrv.stats().driver_allocs - allocations,
        "host bytes gained": _resident_bytes() - resident,
    }


def _costs(entries, repeats=2000):
    increment = ours["increment"]
    with limited((entries + 1) * 4096) as state, state:
        arrays = [np.zeros(N, np.float32) for _ in range(entries)]
        for array in arrays:
            cudrv.use(array)
        views = [random.choice(arrays)[1:] for _ in range(repeats)]
        costs = {"lookup": timed(lambda: [cudrv.peek(view) for view in views], repeats)()}
        costs["allocation"] = timed(lambda: [cudrv.empty(N, np.float32).nbytes for _ in range(repeats)], repeats)()
        more = [np.zeros(N, np.float32) for _ in range(repeats + 2)]
        for array in more[:2]:  # the first eviction pays for a collection
            cudrv.use(array)
        evictions = cudrv.stats().evictions
        costs["use with an eviction"] = timed(lambda: [cudrv.use(array).nbytes for array in more[2:]], repeats)()
        assert cudrv.stats().evictions - evictions == repeats
        increment[4, 256](arrays[0], N)
        assert cudrv.peek(arrays[0]).tolist() == [1] * N
    return {f"{name}, us": round(seconds * 1e6, 2) for name, seconds in costs.items()}


def table_sizes():
    return {f"{entries} entries": _costs(entries) for entries in (1000, 10_000, 100_000)}


def collection_share(seconds=5):
    """Over whole periods, from the start of one full collection to the start of a later one."""
    began, spent, periods = 0.0, 0.0, []

    def note(phase, info):
        nonlocal began, spent
        if phase == "stop":
            spent += time.perf_counter() - began
        else:
            began = time.perf_counter()
            if info["generation"] == 2:
                periods.append((began, spent))

    with limited(4 << 20) as state, state:
        gc.callbacks.append(note)
        arrays = [cudrv.zeros(1 << 18, np.float32) for _ in range(16)]
        while periods[-1][0] - periods[0][0] < seconds:
            for array in arrays:
                ours["increment"].over(array.size)(array, array.size)
        gc.callbacks.remove(note)
        elapsed, collecting = np.subtract(periods[-1], periods[0])
        return {"per cent": round(100 * collecting / elapsed, 2), "evictions": cudrv.stats().evictions}


def size_classes(allocations=5000):
    rng, alive, waste = random.Random(0), [None] * 32, 0.0
    with limited(cudrv.device().total_memory) as state, state:
        for _ in range(allocations):
            array = alive[rng.randrange(32)] = cudrv.empty(int(2 ** rng.uniform(12, 26)), np.uint8)
            waste = max(waste, (array._view.buffer.size - 4096) / array.nbytes - 1)
        hits = cudrv.stats().nursery_hits
    return {"hits, per cent": 100 * hits / allocations, "worst waste above a chunk, per cent": round(100 * waste, 1)}


FACTS = {
    "million": ("A million launches, each with a new output array", million_launches),
    "table": ("Cost by the size of the table", table_sizes),
    "collections": ("Time in gc.collect under steady spilling", collection_share),
    "classes": ("5,000 sizes from 4 KiB to 64 MiB, 32 alive", size_classes),
}
