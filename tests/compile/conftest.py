import os
import subprocess
import sys
import textwrap
import threading

import pytest

from cudrv import _config, _trace
from cudrv._compile import nvrtc, toolkit
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import from_source
from cudrv._compile.model import Binary


@pytest.fixture(autouse=True)
def cache_dir(tmp_path):
    before = _config.settings()
    _config.install(_config.changed({"cache_dir": tmp_path / "cache"}))
    yield tmp_path / "cache"
    _config.install(before)


@pytest.fixture
def needs_nvrtc():
    if not nvrtc.available():
        pytest.skip("NVRTC is not installed")


@pytest.fixture
def needs_nvcc():
    if toolkit.find_nvcc() is None:
        pytest.skip("nvcc is not installed")


@pytest.fixture(params=["nvrtc", "nvcc"])
def compiler(request):
    request.getfixturevalue(f"needs_{request.param}")
    return request.param


@pytest.fixture
def build(needs_nvrtc):
    def build(source, *names, arch="sm_90", driver=None, **settings):
        return from_source(source, names or ["k"], **settings).start(CudaTarget(arch, driver)).wait()

    return build


class EchoTarget:
    """Its image is the text that it was given. A build waits for `gate`."""

    arch = "host"

    def __init__(self):
        self.version = "1"
        self.built = []
        self.gate = threading.Event()
        self.gate.set()

    def identity(self, request):
        return self.version

    def build(self, request):
        self.built.append(request.source)
        self.gate.wait()
        text = request.source + "".join(text for _, text in request.headers)
        return Binary(text.encode(), {}, {}, False, False)


@pytest.fixture
def echo():
    target = EchoTarget()
    yield target
    target.gate.set()


@pytest.fixture
def events(monkeypatch):
    seen = []
    monkeypatch.setattr(_trace, "on", True)
    monkeypatch.setattr(_trace, "emit", lambda kind, **fields: seen.append((kind, fields)))
    return seen


@pytest.fixture
def python(cache_dir, tmp_path):
    """Starts a script in a new interpreter that has its own temporary directory."""
    (tmp_path / "tmp").mkdir()
    prologue = (
        "import os, sys, time\n"
        "from cudrv._compile import builds, process\n"
        "from cudrv._compile.cuda import CudaTarget\n"
        "from cudrv._compile.inputs import from_source\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUDRV_")}
    environment |= {"CUDRV_CACHE_DIR": str(cache_dir), "TMPDIR": str(tmp_path / "tmp")}

    def start(script):
        command = [sys.executable, "-c", prologue + textwrap.dedent(script)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, cwd=tmp_path, text=True, **pipes)

    return start


@pytest.fixture
def output():
    """The output of a process that must succeed in silence."""

    def finish(child):
        out, err = child.communicate(timeout=120)
        assert (child.returncode, err) == (0, "")
        return out.strip()

    return finish
