"""Does `cudrv.bench` give a short kernel's own time, as a replayed graph of a thousand shows it?"""

import cudrv
from benchmarks.harness import Row, Target, timed

SOURCE = "__global__ void pause(int cycles) { for (long long start = clock64(); clock64() - start < cycles;) {} }"
CYCLES, LAUNCHES = 1800, 1000  # about 2 us in all
GRAPH = "a replayed graph of 1,000"
pause = cudrv.kernel(SOURCE, "pause")

bench = Row(
    "bench",
    "The time that cudrv.bench reports for a kernel of about 2 us",
    rounds=5,
    targets=[Target("cudrv.bench", (GRAPH,), 1.3), Target(GRAPH, ("cudrv.bench",), 1 / 0.7)],
)


@bench.add("cudrv.bench", "ours")
def _():
    yield lambda: cudrv.bench(lambda: pause[1, 32](CYCLES)).seconds


@bench.add(GRAPH, "limit")
def _():
    with cudrv.capture() as graph:
        for _ in range(LAUNCHES):
            pause[1, 32](CYCLES)

    def replay():
        for _ in range(10):
            graph.launch()
        cudrv.synchronize()

    yield timed(replay, 10 * LAUNCHES)
    graph.close()


ROWS = [bench]
