"""A launch inside `torch.compile` is a graph break. Tensors are on the GPU if there is one."""

from importlib.util import find_spec

import pytest

# The compiler is told of cudrv once in a process, so each trial first takes cudrv off its list again.
PROGRAM = """
import torch
from torch._dynamo import trace_rules

import cudrv
from cudrv import _dynamo

device = "cuda" if torch.cuda.is_available() and cudrv.device().name != "cudrv simulator" else "cpu"
skipped = list(trace_rules.SKIP_DIRS)
ways = {
    "index": lambda inc, held, y: inc[1, 4](y),
    "over": lambda inc, held, y: inc.over(len(y), block=4)(y),
    "configure": lambda inc, held, y: inc.configure(1, 4)(y),
    "held": lambda inc, held, y: held(y),
}
for name, launch in ways.items():
    for earlier_calls in (0, 4):
        inc = cudrv.kernel("__global__ void inc(float* x) { x[threadIdx.x] += 1; }", "inc")
        held, graphs = inc[1, 4] if name == "held" else None, []

        def f(x):
            y = x + 1
            launch(inc, held, y)
            return y * 2

        def backend(graph, _inputs):
            graphs.append([node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"])
            return graph

        for _ in range(earlier_calls):
            f(torch.zeros(4, device=device))
        torch.compiler.reset()
        trace_rules.SKIP_DIRS[:], _dynamo._told = skipped, False
        trace_rules._recompile_re()
        compiled = torch.compile(f, backend=backend)
        for start in range(5):
            found = compiled(torch.full((4,), float(start), device=device)).tolist()
            assert found == [(start + 2) * 2] * 4, (name, earlier_calls, found)
        assert graphs == [["add"], ["mul"]], (name, earlier_calls, graphs)
print("done")
"""


@pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")
def test_a_launch_is_a_graph_break_however_it_is_written(python):
    result = python(PROGRAM)
    assert (result.stdout, result.stderr) == ("done\n", ""), result.stderr
