"""The dump flags, `logging` and NVTX."""

import io
import logging
import re
import sys

import numpy as np
import pytest

import cudrv
from cudrv import _trace
from cudrv.table import MemoryTable

KIB = 1024


def dumped(capsys):
    """Each line's topic and words, less its time and source line."""
    lines = capsys.readouterr().err.splitlines()
    return [re.fullmatch(r"\[ *\d+\.\d{3}\] (.*?)(  \[.*\])?", line)[1] for line in lines]


def test_dump_gc_climbs_the_ladder_in_accelerates_words(state, capsys):
    cudrv.configure(memory_limit=8 * KIB, flags="dump-gc")
    capsys.readouterr()
    cudrv.empty(4 * KIB, np.uint8)
    cudrv.empty(4 * KIB, np.uint8)
    cudrv.empty(8 * KIB, np.uint8)
    assert [re.sub(r"#\d+", "#", line) for line in dumped(capsys) if "collect" not in line] == [
        "gc: malloc/new: 4 KiB",
        "gc: insert: # of 4 KiB",
        "gc: free/evict: # of 4 KiB",
        "gc: malloc/nursery: 4 KiB",
        "gc: insert: # of 4 KiB",
        "gc: free/evict: # of 4 KiB",
        "gc: malloc/remote-malloc-failed (cleaning): 8 KiB",
        "gc: clean (freed: 0 B, stashed: 0 B, remaining: 4 KiB of 8 KiB)",
        "gc: malloc/remote-malloc-failed (purging): 8 KiB",
        "gc: nursery/release: 4 KiB",
        "gc: purge (freed: 4 KiB, stashed: 0 B, remaining: 8 KiB of 8 KiB)",
        "gc: malloc/new: 8 KiB",
        "gc: insert: # of 8 KiB",
    ]


def test_a_table_on_its_own_dumps_too(state, capsys):
    cudrv.configure(flags="dump-gc")
    table, array = MemoryTable(state.remote), np.ones(4)
    table.lookup(array)
    table.malloc(array)
    table.lookup(array)
    table.free(array)
    table.free(array)
    assert [line.split(": ")[1] for line in dumped(capsys)] == [
        "initialise memory table", "lookup/not found", "malloc/new", "insert", "lookup/found", "free/evict",
        "free/already-removed",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("topic", "words"),
    [
        ("gc", ["lookup/found: #", "lookup/not found: host array", "upload: #"]),
        ("exec", ["blend: 2 array(s) of 64 B in all, stream 0"]),
        ("cc", ["module/load: "]),
        ("sched", ["stream/new: stream 1"]),
    ],
)
def test_each_flag_shows_its_own_topic(blend, capsys, topic, words):
    cudrv.configure(flags=f"dump-{topic}")
    blend(np.ones(8, np.float32), cudrv.zeros(8, np.float32))
    cudrv.Stream()
    lines = dumped(capsys)
    assert {line.partition(": ")[0] for line in lines} == {topic}
    assert all(any(line.startswith(f"{topic}: {word}") for line in lines) for word in words)
    cudrv.configure(flags=None)
    cudrv.zeros(8)
    assert dumped(capsys) == []


def test_builds_and_the_totals_at_exit(python):
    script = """
        import cudrv
        cudrv.kernel("__global__ void idle() {}", "idle")[1, 1]()
        kept = [cudrv.zeros(4096, "u1") for _ in range(3)]
    """
    err = python(script, CUDRV_FLAGS="dump-cc,dump-gc-stats", CUDRV_MEMORY_LIMIT="8KiB").stderr
    assert re.search(r"cc: (compiled|found in the cache): idle for ", err)
    for total in ("evictions: 1", "bytes_evicted: 4 KiB", "bytes_allocated: 8 KiB", "launches: 1"):
        assert f"gc: stats: {total}\n" in err


def test_names_stay_text_and_a_closed_stderr_is_harmless(state, capsys, monkeypatch):
    cudrv.configure(flags="dump-cc,dump-gc")
    _trace.emit("module/load", name="a\x1b[2J\nb")
    assert dumped(capsys) == [r"cc: module/load: a\x1b[2J\nb"]
    with io.StringIO() as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    assert cudrv.zeros(1).item() == 0


def test_log_records_belong_to_the_users_line(state, caplog):
    cudrv.configure(flags="log")
    with caplog.at_level(logging.DEBUG, "cudrv"):
        cudrv.empty(1)
    record = caplog.records[0]
    assert (record.name, record.getMessage(), record.pathname) == ("cudrv.gc", "malloc/new: 4 KiB", __file__)
    assert (record.event, record.fields["size"]) == ("malloc/new", 4 * KIB)


def test_nvtx_ranges_are_closed(blend, monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    begun, ended, marks = [], [], []

    def spy(name, log):
        real = getattr(nvtx, name)
        monkeypatch.setattr(nvtx, name, lambda first, **options: (log.append(first), real(first, **options))[1])

    spy("start_range", begun)
    spy("end_range", ended)
    spy("mark", marks)
    cudrv.configure(flags="nvtx")
    x = np.ones(8, np.float32)
    with cudrv.run(x):
        blend(x, x)
    assert [message.partition(",")[0] for message in begun] == ["run", "block of 4 KiB"]
    assert len(ended) == 2
    assert [mark for mark in marks if mark != "build"] == ["blend", "upload", "download"]


def test_nvtx_without_its_package_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(cudrv.Error, match="pip install nvtx"):
        cudrv.configure(flags="nvtx,dump-gc")
    assert not _trace.on
