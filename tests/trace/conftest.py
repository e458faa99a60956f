import json
from pathlib import Path

import pytest

import cudrv
from cudrv._cli import main

BLEND = """__global__ void blend(const float* source, float* target, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) target[i] += source[i];
}"""


@pytest.fixture(scope="session")
def format1():
    """Recorded from data/pipeline.py. Every later version must go on reading it, so it is never made again."""
    return Path(__file__).parent / "data" / "format1.jsonl"


@pytest.fixture
def blend(state):
    kernel = cudrv.kernel(BLEND, "blend")
    return lambda source, target: kernel[1, 32](source, target, 1)


@pytest.fixture
def trace_command(capsys):
    """Run `cudrv trace ...`; gives its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["trace", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def report(trace_command):
    def run(*arguments):
        status, out, err = trace_command(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def hostile(format1, tmp_path):
    """The kept trace with markup and terminal controls in its kernel name, paths, source lines and program."""
    text = "</script><img src=x onerror=window.pwned=1>$$x$$@{a}`\x1b[2J\x07\u202e\ud800"
    records = [json.loads(line) for line in format1.read_text().splitlines()]
    for record in records:
        for name in record.keys() & {"name", "file", "source", "program", "reason"}:
            record[name] += text
    path = tmp_path / "hostile.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
