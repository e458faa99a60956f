import itertools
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
def path(tmp_path):
    return tmp_path / "trace.jsonl"


class Handwritten:
    """A trace whose times are chosen, so that the figures are known. Site N is line N of job.py."""

    def __init__(self, path):
        self.path, self.records = path, [{"format": "cudrv-trace", "version": 1, "program": "job.py"}]
        self.records += [{"event": "site", "id": n, "file": "job.py", "line": n, "source": f"f{n}()"} for n in range(9)]
        self.event("op/state", 0, state=1, total=1 << 34, chunk=4096)

    def event(self, kind, time, **fields):
        self.records.append({"event": kind, "time": time, "thread": 1, **fields})

    def kernel(self, start, seconds, name="k", launches=1, **where):
        self._on_device("device/kernel", start, seconds, where | {"name": name, "launches": launches})

    def transfer(self, start, seconds, direction="upload", nbytes=4096, **where):
        self._on_device("device/transfer", start, seconds, where | {"direction": direction, "nbytes": nbytes})

    def _on_device(self, kind, start, seconds, fields):
        self.event(kind, start + seconds, start=start, seconds=seconds, **{"state": 1, "stream": 0, "site": 1} | fields)

    def copy(self, direction, start, seconds, sizes=(4096,), site=1):
        self.event(direction, start + seconds, site=site, key=9, sizes=sizes, stream=0, seconds=seconds)

    def build(self, start, seconds):
        self.event("build", start + seconds, names=["k"], cached=False, seconds=seconds)

    def call(self, time, *arrays, site=1):
        """Each array is plain, and is its address, size and access."""
        spans = [[0, low, low + nbytes, nbytes, True, access, 4] for low, nbytes, access in arrays]
        positions = list(range(len(spans)))
        self.event(
            "op/call", time, site=site, state=1, name="k", spans=spans, positions=positions, stream=0, launches=1
        )
        self.event("lookup", time, site=site, found=[], missing=[], plain=[span[1] for span in spans])

    def end(self, time):
        self.event("op/exit", time, state=1)
        self.path.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return self.path


@pytest.fixture
def handwritten(tmp_path):
    numbers = itertools.count()
    return lambda: Handwritten(tmp_path / f"handwritten{next(numbers)}.jsonl")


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
    times = {"time": 0.2, "start": 0.19, "seconds": 0.001, "launches": 1}
    records.append({"event": "device/kernel", "thread": 1, "site": 2, "state": 1, "stream": 0, "name": "k", **times})
    for record in records:
        for name in record.keys() & {"name", "file", "source", "program", "reason"}:
            record[name] += text
    path = tmp_path / "hostile.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
