"""Every command, where its output cannot be written as it is."""

import pytest

# As in a shell: output waits in a buffer, so the failure comes after the last `print`.
BUFFERED = {"PYTHONUNBUFFERED": None}


@pytest.fixture(params=["cache", "--help", "trace"])
def arguments(request, root):
    return [request.param, *["summary", root / "tests/trace/data/format1.jsonl"] * (request.param == "trace")]


def test_a_closed_pipe_ends_it_quietly(command, arguments):
    result = command(*arguments, prelude="import os; r, w = os.pipe(); os.close(r); os.dup2(w, 1)", **BUFFERED)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_full_disk_is_reported_once(command, arguments):
    result = command(*arguments, prelude="import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)", **BUFFERED)
    assert (result.returncode, result.stderr) == (1, "cudrv: [Errno 28] No space left on device\n")


def test_it_runs_with_no_standard_output(command, arguments):
    result = command(*arguments, prelude="sys.stdout = None")  # as after `>&-`
    assert result.returncode == 0, result.stderr


def test_text_that_the_terminal_cannot_show_is_spelt_out(command, tmp_path):
    result = command("cache", CUDRV_CACHE_DIR=tmp_path / "café", PYTHONIOENCODING="ascii")
    assert (result.returncode, "caf\\xe9" in result.stdout) == (0, True)
