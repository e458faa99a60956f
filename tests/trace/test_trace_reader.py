"""Clean, untidy, foreign and damaged files."""

import codecs
import gzip
import io
import json
import pickle
import re
import subprocess
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudrv._config import Limit
from cudrv._report import reader
from cudrv._report.perfetto import write_perfetto
from cudrv._report.reader import LONGEST_LINE, Trace, TraceError
from cudrv._report.replay import predict
from cudrv._report.replay_text import prediction_as_text
from cudrv._report.summary import Analysis, summarise, summary_of
from cudrv._report.summary_text import as_text
from cudrv._report.timeline import Timeline

FORMAT1_STATS = {
    "live_bytes": 98304, "nursery_bytes": 65536, "peak_bytes": 163840, "driver_allocs": 11, "nursery_hits": 34,
    "uploads": 43, "downloads": 43, "bytes_uploaded": 704512, "bytes_downloaded": 704512, "evictions": 25,
    "launches": 80,
}  # fmt: skip
# A replay predicts for today's runtime, whose gaps around plain arrays put one block in a larger size class.
REPLAYED_STATS = FORMAT1_STATS | {"driver_allocs": 12, "nursery_hits": 33}
ON_DEVICE = b'"time":1,"thread":1,"state":1,"stream":0,"start":1,"seconds":1'


@pytest.fixture
def written(tmp_path):
    def write(data):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(data)
        return path

    return write


def test_format_1_gives_the_stats_that_its_program_printed(format1, report):
    assert FORMAT1_STATS.items() <= report("summary", format1).items()
    assert REPLAYED_STATS.items() <= report("replay", format1, "--limit", "160KiB").items()


UNTIDY = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
    "no last newline": lambda data: data.rstrip(),
    "gzip": gzip.compress,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 with no mark": lambda data: data.decode().encode("utf-16-be"),
    "all at once": lambda data: gzip.compress(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n")),
}


@pytest.mark.parametrize("change", UNTIDY)
def test_untidy_files_read_as_clean_ones(format1, written, change):
    assert summarise(Trace(written(UNTIDY[change](format1.read_bytes())))) == summarise(Trace(format1))


def test_unknown_events_and_fields_are_ignored(format1, written):
    data = format1.read_bytes().replace(b'"thread"', b'"colour":"red","thread"')
    data += b'{"event":"op/novel","time":1,"thread":1,"state":1}\n'
    assert REPLAYED_STATS.items() <= predict(Trace(written(data)), Limit(163840)).items()


def test_a_cut_off_last_line_is_skipped_with_a_note(format1, written, trace_command):
    data = format1.read_bytes()
    status, out, err = trace_command("summary", written(data[:-9]))
    assert (status, "launches" in out) == (0, True)
    assert f"The last line ({len(data.splitlines())}) is cut off" in err


def test_cut_off_gzip_gives_what_there_is(format1, written):
    data = gzip.compress(format1.read_bytes())
    summary = summarise(Trace(written(data[: len(data) // 2])))
    assert 0 < summary["launches"] < 80
    assert any("gzip data is cut off" in note for note in summary["notes"])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "a PNG image"),
        (pickle.dumps({"segments": []}), "a Python pickle"),
        (b"<!DOCTYPE html>\n", "an HTML or XML page"),
        (b'{"traceEvents":[\n', "a Perfetto trace"),
        (b'{"a": 1}\n', "JSON of another kind"),
        (b"time,size\n1,2\n", "text of another kind"),
        (b"\x00\x01\x02", "binary data"),
        (b"\x1f\x8bnot gzip at all", "cannot be read"),
        (b'{"format":"cudrv-trace","version":2}\n', "format 2, and this cudrv reads format 1. Upgrade"),
        (b'{"format":"cudrv-trace","version":"x"}\n', "damaged at line 1"),
        (b'{"event":"insert"}\n', "damaged at line 1"),
    ],
)
def test_other_files_are_refused_by_name(written, trace_command, data, words):
    path = written(data)
    status, out, err = trace_command("summary", path)
    assert (status, out) == (1, "")
    assert words in err
    assert str(path) in err


def test_a_missing_file_and_a_folder_are_refused(tmp_path, trace_command):
    assert "No such file" in trace_command("summary", tmp_path / "none")[2]
    assert "Is a directory" in trace_command("summary", tmp_path)[2]


@pytest.mark.parametrize(
    "line",
    [
        b"{oops",
        b"[]",
        b"[" * 100_000,
        b'{"event":"x\xff","time":1,"thread":1}',
        b'{"event":"malloc/new","time":NaN,"thread":1,"size":1}',
        b'{"event":"malloc/new","time":1,"thread":1,"size":-1}',
        b'{"event":"device/kernel","name":"k","launches":0,%s}' % ON_DEVICE,
        b'{"event":"device/transfer","direction":"up","nbytes":1,%s}' % ON_DEVICE,
        b'{"event":"op/peek","time":1,"thread":1,"state":1,"span":[0,1,2]}',
    ],
    ids=lambda line: repr(line[:40]),
)
def test_a_damaged_line_is_reported_by_number(format1, written, line):
    lines = format1.read_bytes().splitlines()
    with pytest.raises(TraceError, match="damaged at line 42"):
        summarise(Trace(written(b"\n".join([*lines[:40], b"", line, *lines[40:]]))))


def test_an_endless_line_is_refused_without_being_read(format1, written):
    megabyte = gzip.compress(b"x" * (1 << 20))
    path = written(gzip.compress(format1.read_bytes().splitlines(keepends=True)[0]) + megabyte * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match="line 2: it is longer than 4 MiB"):
            summarise(Trace(path))
        assert tracemalloc.get_traced_memory()[1] < 4 * LONGEST_LINE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_the_advice_for_a_damaged_line_keeps_the_lines_before_it(format1, written, tmp_path, save):
    lines = format1.read_bytes().splitlines(keepends=True)
    path = written(save(b"".join([*lines[:40], b"{oops\n", *lines[40:]])))
    with pytest.raises(TraceError) as caught:
        summarise(Trace(path))
    command = re.search("`(.*)`", str(caught.value))[1].replace("FILE", path.name)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "NEW").read_bytes() == b"".join(lines[:40])


@pytest.mark.parametrize(
    ("limit", "save", "words"),
    [
        ("LARGEST", bytes, "the limit for a trace"),
        ("LARGEST_GZIPPED", gzip.compress, "the limit for a gzipped trace"),
    ],
)
def test_a_trace_past_its_limit_is_refused_before_it_is_parsed(format1, written, monkeypatch, limit, save, words):
    data = format1.read_bytes()
    monkeypatch.setattr(reader, limit, len(data))
    assert summarise(Trace(written(save(data))))["launches"] == 80
    trace = Trace(written(save(data + b"\n")))
    with pytest.raises(TraceError, match=f"trace.jsonl .*{words}"):
        summarise(trace)
    assert trace.line == 0


def test_source_lines_cannot_fill_the_memory(format1, written):
    site = {"event": "site", "file": "job.py", "line": 1, "source": "a" * 4_000_000}
    sites = "".join(json.dumps(site | {"id": number}) + "\n" for number in range(17))
    with pytest.raises(TraceError, match="line 18: its source lines pass the limit of 64 MiB"):
        summarise(Trace(written(format1.read_bytes().splitlines(keepends=True)[0] + sites.encode())))


def test_a_gzipped_trace_can_come_through_a_pipe(format1):
    with subprocess.Popen(["gzip", "-c", format1], stdout=subprocess.PIPE) as child:
        assert summarise(Trace(f"/dev/fd/{child.stdout.fileno()}"))["launches"] == 80


def test_a_failed_conversion_leaves_the_output_alone(format1, written, tmp_path, trace_command):
    path, output = written(format1.read_bytes().replace(b'"op/hold"', b"?")), tmp_path / "out.json"
    output.write_text("earlier")
    assert trace_command("perfetto", path, "-o", output)[0] == 1
    assert output.read_text() == "earlier"
    assert "is the trace itself" in trace_command("perfetto", path, "-o", path)[2]


def read_every_way(path):
    """Each reader gives its result or a TraceError. Returns the summary, if there is one."""
    try:
        timeline = Timeline()
        summary = summary_of([Analysis(Trace(path), timeline.tracker, timeline.watch)])
        timeline.finish()
        assert all(line.isprintable() for line in as_text(summary).split("\n"))
        write_perfetto(Trace(path), out := io.StringIO())
        assert json.loads(out.getvalue())["traceEvents"]
        assert "Recorded with" in prediction_as_text(predict(Trace(path), Limit(100_000)))
    except TraceError as error:
        assert str(path) in str(error)
        return None
    return summary


many = settings(
    max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)
numbers = st.integers(0, 50) | st.integers(-1, 1 << 64)
values = st.recursive(st.none() | st.booleans() | numbers | st.floats() | st.text(), st.lists, max_leaves=7)


@many
@given(st.data())
def test_any_prefix_opens(format1, written, data):
    whole = format1.read_bytes()
    cut = data.draw(st.integers(whole.index(b"\n"), len(whole)))
    lines = whole[: cut + 1].split(b"\n")[1:-1]
    assert summarise(Trace(written(whole[:cut])))["events"] == sum(b'"event":"site"' not in line for line in lines)


@many
@given(st.data(), st.binary(max_size=8), st.integers(0, 300), st.booleans())
def test_damaged_bytes_never_crash_a_reader(format1, written, data, junk, removed, compressed):
    whole = gzip.compress(format1.read_bytes(), mtime=0) if compressed else format1.read_bytes()
    at = data.draw(st.integers(0, len(whole)))
    read_every_way(written(whole[:at] + junk + whole[at + removed :]))


@many
@given(st.data())
def test_damaged_events_never_crash_a_reader(format1, written, data):
    records = [json.loads(line) for line in format1.read_text().splitlines()]
    on_device = {"time": 0.2, "thread": 1, "site": 2, "state": 1, "stream": 0, "start": 0.19, "seconds": 0.001}
    records.append({"event": "device/kernel", "name": "k", "launches": 1, **on_device})
    records.append({"event": "device/transfer", "direction": "upload", "nbytes": 8, **on_device})
    kinds = sorted({record.get("event", "") for record in records})
    for _ in range(data.draw(st.integers(1, 3))):
        kind = data.draw(st.sampled_from(kinds))
        index = data.draw(st.sampled_from([i for i, r in enumerate(records) if r.get("event", "") == kind] or [0]))
        damage = data.draw(st.sampled_from(["lose", "repeat", "field", "number", "kind"]))
        if damage == "lose":
            del records[index]
        elif damage == "repeat":
            records.insert(data.draw(st.integers(0, len(records))), dict(records[index]))
        elif damage == "kind":
            records[index]["event"] = data.draw(st.sampled_from(kinds))
        else:
            name = data.draw(st.sampled_from(sorted(records[index])))
            records[index][name] = data.draw(values if damage == "field" else numbers)
    read_every_way(written("\n".join(map(json.dumps, records)).encode()))
