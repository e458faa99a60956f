"""`configure` and the CUDRV_* variables."""

import os

import numpy as np
import pytest
from shared_kernels import CHUNK

import cudrv
from cudrv import _config


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, and forgets the settings so that they are read again."""

    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(_config, "_current", None)
        try:
            return _config.settings()
        finally:
            monkeypatch.undo()

    return read


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 << 30), ("8 gb", 8 * 10**9), (" 1.5 MiB ", 3 << 19), ("50%", 500), ("4096", 4096), ("1e9", 10**9)],
)
def test_a_limit_is_read_as_people_write_it(environment, text, nbytes):
    assert environment(CUDRV_MEMORY_LIMIT=text).memory_limit.bytes_of(1000) == nbytes


@pytest.mark.parametrize("limit", ["8KiB", 8192, np.int64(8192), 8192.0])
def test_configure_sets_and_lifts_the_limit_of_a_started_device(state, limit):
    cudrv.configure(memory_limit=limit)
    cudrv.empty(2 * CHUNK, np.uint8)
    with pytest.raises(cudrv.OutOfMemoryError, match="limit is 8 KiB"):
        cudrv.empty(2 * CHUNK + 1, np.uint8)
    cudrv.configure(memory_limit=None)
    cudrv.empty(2 * CHUNK + 1, np.uint8)


@pytest.mark.parametrize("limit", ["lots", "8 gigs", "150%", "0", -1, True, "nan", "8,5GB"])
def test_a_bad_limit_shows_good_ones(limit):
    with pytest.raises(ValueError, match=r"memory_limit.*8GiB.*50%"):
        cudrv.configure(memory_limit=limit)


def test_a_fraction_is_not_taken_for_bytes():
    with pytest.raises(ValueError, match="50%"):
        cudrv.configure(memory_limit=0.5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"memory_limt": 1}, TypeError, "Did you mean memory_limit"),
        ({"flags": "dump_gc"}, ValueError, "Did you mean dump-gc"),
        ({"device": "cuda"}, ValueError, "ordinal.*sim"),
        ({"device": -1}, ValueError, "ordinal"),
        ({"cache_dir": 3}, TypeError, "cache_dir"),
    ],
)
def test_a_refused_setting_names_the_fix_and_changes_nothing(state, changes, error, message):
    with pytest.raises(error, match=message):
        cudrv.configure(memory_limit=CHUNK, **changes)
    assert cudrv.empty(2 * CHUNK, np.uint8).size == 2 * CHUNK


def test_every_variable_is_read(environment, tmp_path):
    settings = environment(
        CUDRV_DEVICE="1",
        CUDRV_FLAGS="dump-gc, check-host",
        CUDRV_CACHE_DIR=str(tmp_path),
        CUDRV_TRACE="out.trace",
        CUDRV_MEMORY_LIMIT="",
        CUDRV_MY_OWN_THING="1",
    )
    assert (settings.device.ordinal, settings.flags, settings.memory_limit) == (1, {"dump-gc", "check-host"}, None)
    assert (settings.cache_dir, settings.trace) == (str(tmp_path), os.path.abspath("out.trace"))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CUDRV_MEMORY_LIMIT", "lots", "8GiB"),
        ("CUDRV_DEVICE", "gpu", "sim"),
        ("CUDRV_FLAGS", "checkhost", "Did you mean check-host"),
        ("CUDRV_MEMORYLIMIT", "1GiB", "Did you mean CUDRV_MEMORY_LIMIT"),
    ],
)
def test_a_bad_variable_is_named(environment, variable, value, message):
    with pytest.raises(ValueError, match=f"{variable}.*{message}"):
        environment(**{variable: value})


def test_the_device_can_change_only_until_it_has_started(python):
    finished = python("""
        import cudrv
        cudrv.configure(device="sim:2")
        cudrv.configure(device="sim:1")
        print(cudrv.device().ordinal)
        cudrv.configure(device="sim:1")
        try:
            cudrv.configure(device="sim:0")
        except cudrv.Error as error:
            print("State(device=" in str(error), cudrv.device().ordinal)
    """)
    assert (finished.stdout, finished.stderr) == ("1\nTrue 1\n", "")


def test_the_cache_directory_can_change_at_any_time(state, tmp_path):
    cudrv.configure(cache_dir=tmp_path / "cache")
    cudrv.kernel(f"__global__ void k(int*) {{}} // {tmp_path}", "k").compile()
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
