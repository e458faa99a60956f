"""The kernel cache against a model: edits, damage, pruning and other processes never give a wrong kernel.

The model is a dict of file texts and a ten-line preprocessor. The target is a stand-in compiler that expands
the includes of the files that it is handed, so its image shows exactly what a real one would have compiled.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import strategies as st
from hypothesis.stateful import precondition

import cudrv
from cudrv import _config
from cudrv._compile import cache, staging, toolkit
from cudrv._compile.inputs import from_source
from cudrv._compile.model import Binary
from stress.machine import Machine, count_event, first_step, listening, step

ROOM = 4  # entries
# A file includes only later names, so there is no cycle. `lib` is an include directory, which `src` shadows.
NAMES = ("main.cu", "a.h", "b.h", "c.h")
FILES = ("src/main.cu", *(f"{folder}/{name}" for folder in ("src", "lib") for name in NAMES[1:]))
INCLUDE = r'#include "(.*)"'


class Expander:
    arch = "host"

    def __init__(self, version):
        self.version = version
        self.compiles = 0

    def identity(self, request):
        # A request with options needs "nvcc", and then only that compiler's identity tells the versions apart.
        return "NVRTC" if request.options and request.compiler != "nvcc" else str(self.version)

    def build(self, request):
        self.compiles += 1
        unit = staging.unit(request)

        def expand(text):
            return re.sub(INCLUDE, lambda match: expand(unit.headers.get(match[1], "missing")), text)

        words = re.sub(r"#line .*", "", expand(unit.source)).split()
        image = repr((words, request.options, self.version)).encode()
        return Binary(image, {}, {}, False, False, compiler="nvcc" if request.options else "nvrtc")


def expected_words(files, path="src/main.cu"):
    words = []
    for line in files[path].splitlines():
        if not line.startswith("#"):
            words.append(line)
            continue
        name = line.split('"')[1]
        found = [place for place in (f"{path[:3]}/{name}", f"lib/{name}") if place in files]
        words += expected_words(files, found[0]) if found else ["missing"]
    return words


class Rival:
    """Another process that builds into the same cache. It is started once, since that takes a while."""

    def __init__(self):
        path = os.pathsep.join([str(Path(cudrv.__file__).parent.parent), *sys.path])
        self.child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path},
        )

    def ask(self, *job):
        pickle.dump(job, self.child.stdin)
        self.child.stdin.flush()

    def answer(self):
        return pickle.load(self.child.stdout)


def serve_as_rival():
    toolkit.find_nvcc = lambda: "nvcc"
    while sys.stdin.buffer.peek(1):
        directory, limit, programs, version = pickle.load(sys.stdin.buffer)
        _config.install(_config.changed({"cache_dir": directory}))
        cache.LIMIT = limit
        images = [program.start(Expander(version)).wait().image for program in programs]
        pickle.dump(images, sys.stdout.buffer)
        sys.stdout.flush()


rivals = []


@atexit.register
def dismiss_rivals():
    while rivals:
        rivals.pop().child.communicate()


class CacheMachine(Machine):
    must_reach = ("cache/damaged", "cache/prune")

    @first_step(earlier_builds=st.sampled_from([0, ROOM, ROOM + 1]), options=st.sampled_from([(), ("-G",)]))
    def start(self, earlier_builds, options):
        self.root = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.cleanup.enter_context(listening(count_event))
        self.cleanup.callback(_config.install, _config.settings())
        _config.install(_config.changed({"cache_dir": self.root / "cache"}))
        self.cleanup.enter_context(mock.patch.object(cache, "LIMIT", int((ROOM + 0.5) * cache.LEAST_CHARGE)))
        self.cleanup.enter_context(mock.patch.object(toolkit, "find_nvcc", lambda: "nvcc"))
        for folder in ("src", "lib", "cache/kernels"):
            (self.root / folder).mkdir(parents=True)
        self.bystander = self.root / "cache/kernels/notes.kernel"
        self.bystander.write_text("not ours")
        self.files = {}
        self.version = 0
        self.programs = []  # each with the words and options that it must build to, whatever happens later
        self.recent = []  # builds that must still be on disk, least recently used first
        self.edit(path="src/main.cu", word=0, includes=[True, True, False])
        self.edit(path="lib/a.h", word=0, includes=[True, True, False])
        self.define(options=options)
        for version in range(earlier_builds):  # few programs would fill the cache by themselves
            self.version = version
            self.build(pick=0)

    def entries(self):
        return sorted(set((self.root / "cache/kernels").iterdir()) - {self.bystander})

    def image(self, index):
        _, words, options = self.programs[index]
        return repr((words, options, self.version)).encode()

    def compile(self, index):
        target = Expander(self.version)
        assert self.programs[index][0].start(target).wait().image == self.image(index)
        return target.compiles

    @step(
        path=st.sampled_from(FILES),
        word=st.integers(0, 2),
        includes=st.lists(st.booleans(), min_size=3, max_size=3),
    )
    def edit(self, path, word, includes):
        later = NAMES[NAMES.index(path[4:]) + 1 :]
        lines = [f'#include "{name}"' for name, wanted in zip(later, includes, strict=False) if wanted]
        self.files[path] = "\n".join([*lines, f"{path}={word}"])
        (self.root / path).write_text(self.files[path])
        os.utime(self.root / path, (0, 0))  # only the contents may tell

    @step(path=st.sampled_from(FILES[1:]))
    def delete(self, path):
        self.files.pop(path, None)
        (self.root / path).unlink(missing_ok=True)

    @step(options=st.sampled_from([(), ("-G",)]))
    def define(self, options):
        program = from_source(self.root / "src/main.cu", ["k"], options, [self.root / "lib"])
        self.programs.append((program, expected_words(self.files), options))

    @step(pick=st.integers(0, 99))
    def build(self, pick):
        index = (-1 - pick) % len(self.programs)
        compiles = self.compile(index)
        if (index, self.version) in self.recent:
            assert compiles == 0
            self.recent.remove((index, self.version))
        self.recent = [*self.recent, (index, self.version)][-ROOM:]

    @step(options=st.sampled_from([(), ("-G",)]))
    def define_and_build(self, options):
        self.define(options=options)
        self.build(pick=0)

    @step(version=st.integers(0, 2))
    def change_compiler(self, version):
        self.version = version

    @precondition(lambda self: self.entries())
    @step(how=st.sampled_from(["flip", "cut", "swap", "remove"]), pick=st.integers(0, 9999))
    def damage(self, how, pick):
        # File names depend on the temporary directory, so a choice by name would not replay.
        entries = sorted(self.entries(), key=lambda entry: entry.stat().st_mtime_ns)
        entry = entries[pick % len(entries)]
        data, used = bytearray(entry.read_bytes()), entry.stat().st_mtime_ns
        if how == "remove" or not data:
            entry.unlink()
        elif how == "swap":
            entry.write_bytes(entries[(pick + 1) % len(entries)].read_bytes())
        elif how == "cut":
            entry.write_bytes(data[: pick % len(data)])
        else:
            data[-1 - pick % len(data)] ^= 1
            entry.write_bytes(data)
        if entry.exists():  # a write takes its time from a coarse clock, so the entries' order would not replay
            os.utime(entry, ns=(used, used))
        self.recent.clear()

    @step()
    def clear(self):
        cache.Cache(_config.cache_dir()).clear()
        assert not self.entries()
        self.recent.clear()

    @step(clear=st.booleans())
    def race(self, clear):
        rivals.extend(Rival() for _ in range(2 - len(rivals)))
        indices = range(len(self.programs))[-6:]
        for rival in rivals:
            rival.ask(_config.cache_dir(), cache.LIMIT, [self.programs[i][0] for i in indices], self.version)
        try:
            for index in reversed(indices):
                self.compile(index)
                if clear:
                    cache.Cache(_config.cache_dir()).clear()
        finally:
            answers = [rival.answer() for rival in rivals]
        assert answers == [[self.image(index) for index in indices]] * len(rivals)
        # What survives a race varies, and Hypothesis needs the next steps to replay.
        self.check()
        self.clear()

    def check(self):
        assert len(self.entries()) <= ROOM
        assert all(entry.suffix == ".kernel" for entry in self.entries())
        assert self.bystander.read_text() == "not ours"


if __name__ == "__main__":
    serve_as_rival()
