import argparse
import errno
import os
import warnings

import pytest

from cudrv._cli import cache as command
from cudrv._compile import builds, cache
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import from_source


@pytest.fixture
def get(echo):
    """Builds through an equal but separate target, so that only the disk is shared. Tells if it compiled."""

    def get(source="a;", names=("k",), version="1", **settings):
        target = type(echo)()
        target.version = version
        assert from_source(source, names, **settings).start(target).wait().image.startswith(source.encode())
        return bool(target.built)

    return get


def entries(cache_dir):
    return sorted((cache_dir / "kernels").glob("*.kernel"))


def test_everything_that_matters_is_in_the_key(get, tmp_path):
    (tmp_path / "a.h").write_text('#include "b.h"')
    (tmp_path / "b.h").write_text("1")
    base = {"source": "#include <a.h>", "include_dirs": [tmp_path]}
    hits = builds.counters()[1]
    assert (get(**base), get(**base)) == (True, False)
    assert builds.counters()[1] == hits + 1
    for change in ({"names": ["j"]}, {"options": ["-G"]}, {"compiler": "nvcc"}, {"version": "2"}):
        assert get(**base, **change)
    before = (tmp_path / "b.h").stat()
    (tmp_path / "b.h").write_text("2")
    os.utime(tmp_path / "b.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert get(**base)


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:-1] + b"?", lambda d: d * 2])
def test_a_damaged_entry_is_rebuilt(get, cache_dir, events, damage):
    get()
    [entry] = entries(cache_dir)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (get(), get()) == (True, False)
    assert ("cache/damaged", {"path": str(entry)}) in events


def test_it_is_private(get, cache_dir):
    get()
    [entry] = entries(cache_dir)
    assert [path.stat().st_mode & 0o777 for path in (cache_dir, entry.parent, entry)] == [0o700, 0o700, 0o600]
    entry.chmod(0o666)
    assert get()


@pytest.mark.parametrize("trouble", ["unwritable", "full"])
def test_a_bad_directory_costs_one_warning(get, cache_dir, monkeypatch, trouble):
    def full(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if trouble == "full":
        monkeypatch.setattr(os, "replace", full)
    else:
        cache_dir.touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all([get("a;"), get("b;"), get("a;")])
    assert ["CUDRV_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert cache.Cache(str(cache_dir)).files() == []


def test_the_least_recently_used_go_first(get, monkeypatch, events):
    monkeypatch.setattr(cache, "LIMIT", int(3.5 * cache.LEAST_CHARGE))
    assert [get(text) for text in ("a;", "b;", "c;", "a;", "d;")] == [True, True, True, False, True]
    assert [get(text) for text in ("a;", "c;", "d;", "b;")] == [False, False, False, True]
    assert "cache/prune" in dict(events)


def test_the_command_clears_only_our_files(get, cache_dir, capsys):
    get("a;"), get("b;")
    others = [cache_dir / "notes.txt", cache_dir / "kernels/mine.kernel"]
    for path in others:
        path.touch()
    parser = argparse.ArgumentParser()
    command.add_parser(parser.add_subparsers())
    for action, expected in (("info", "entries    2"), ("clear", "Removed 2"), ("info", "entries    0")):
        args = parser.parse_args(["cache", action])
        assert args.func(args) == 0
        assert expected in capsys.readouterr().out
    assert {path for path in cache_dir.rglob("*") if path.is_file()} == set(others)


def test_sixteen_processes_fill_one_cache(python, output, cache_dir):
    script = """
    from cudrv._compile.model import Binary

    class Target:
        arch = "host"
        identity = lambda self, request: ""
        build = lambda self, request: Binary(request.source.encode() * 9999, {}, {}, False, False)

    open(f"ready{os.getpid()}", "w").close()
    while sum(name.startswith("ready") for name in os.listdir()) < 16:
        time.sleep(0.02)
    for n in range(20):
        assert from_source(f"{n};", ["k"]).start(Target()).wait().image == b"%d;" % n * 9999
    """
    for child in [python(script) for _ in range(16)]:
        output(child)
    assert len(list((cache_dir / "kernels").iterdir())) == 20


def test_a_hit_is_the_same_and_loads_no_compiler(python, output, compiler):
    script = f"""
    source = "__constant__ float2 c[3]; __global__ void k(const float* x) {{}}"
    print(from_source(source, ["k"], compiler={compiler!r}).start(CudaTarget("sm_90")).wait())
    heavy = ("cuda.bindings", "cuda.pathfinder", "subprocess", "cudrv._compile.nvrtc_pool", "cudrv._compile.pipeline")
    heavy += ("cudrv._compile.ptx", "cudrv._compile.symbols")
    with open("/proc/self/maps") as maps:
        print(builds.counters(), any(map(sys.modules.get, heavy)), "libnvrtc" in maps.read())
    """
    cold, warm = (output(python(script)).splitlines() for _ in range(2))
    assert cold[0] == warm[0]
    assert (cold[1], warm[1]) == ("(1, 0) True False", "(0, 1) False False")


@pytest.mark.parametrize("variable", ["NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "INCLUDES", "SYSTEM_INCLUDES"])
def test_a_header_that_nvcc_finds_through_the_environment_is_read_anew(tmp_path, monkeypatch, needs_nvcc, variable):
    monkeypatch.setenv(variable, f"-I {tmp_path}")
    held = []
    for name in ("float", "int"):
        (tmp_path / "real.h").write_text(f"typedef {name} Real;")
        program = from_source("#include <real.h>\n__global__ void k(Real x) {}", ["k"], compiler="nvcc")
        held.append(program.start(CudaTarget("compute_90")))
        assert program.start(CudaTarget("compute_90")) is held[-1]
        assert held[-1].wait().kernels["k"].signature[0].ctype == name


@pytest.mark.parametrize(
    ("flags", "cached"),
    [
        ("-ccbin g++ -allow-unsupported-compiler", True),
        ("-I/x", False),
        ('"-isystem" "/x"', False),
        ("--include-path=/x", False),
        ("--pre-include /x.h", False),
        ("-Xcompiler -O2,-iquote,/x", False),
        ("--options-file /x", False),
    ],
)
def test_only_flags_that_name_files_cost_the_cache(get, monkeypatch, flags, cached):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", flags)
    assert [get(compiler="nvcc"), get(compiler="nvcc")] == [True, not cached]
    assert [get(), get()] == [True, False]


def test_an_option_for_the_host_compiler_can_name_files_too(get):
    assert all(get(options=["-Xcompiler", "-iquote/x"], compiler="nvcc") for _ in range(2))


@pytest.mark.parametrize("variable", ["NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "NVVM_FLAGS", "CUDAFE_FLAGS"])
def test_a_change_of_nvccs_environment_is_a_new_build(echo, monkeypatch, variable):
    held = []
    for flags in ("-O1", "-O2"):
        monkeypatch.setenv(variable, flags)
        held.append(from_source("a;", ["k"], compiler="nvcc").start(echo))
        held[-1].wait()
    assert len(echo.built) == 2


def test_every_module_of_the_compiler_is_in_the_key_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    monkeypatch.setattr(cache, "_package_digest", cache._package_digest.__wrapped__)
    (tmp_path / "part").mkdir()
    keys = set()
    for name, text in [("renamed.py", "1"), ("renamed.py", "2"), ("part/moved.py", "3")]:
        (tmp_path / name).write_text(text)
        keys.add(cache.key(from_source("a;", ["k"]).request, ""))
    assert len(keys) == 3
