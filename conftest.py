"""Shared by tests/ and stress/. They run on the GPU if there is one, and otherwise on the simulator."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

import cudrv
from cudrv import _config, _lifecycle
from cudrv._compile import builds
from cudrv._driver import libcuda
from cudrv._driver.api import Api
from cudrv._sim import Simulator
from cudrv.state import State

ROOT = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, where the GPU is missing")


def why_no_gpu():
    if os.environ.get("CUDRV_DEVICE", "").startswith("sim"):
        return "no GPU is in use (CUDRV_DEVICE=sim)"
    try:
        Api(libcuda.load())
    except cudrv.NoDeviceError as error:
        return str(error).partition(". ")[0]
    return None


def pytest_configure(config):
    config.no_gpu = why_no_gpu()
    if config.no_gpu:
        if config.getoption("--require-gpu"):
            raise pytest.UsageError(f"--require-gpu: {config.no_gpu}")
        os.environ.setdefault("CUDRV_DEVICE", "sim")
    # The processes that tests start must import this checkout, and not an installed cudrv.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if "CUDRV_CACHE_DIR" not in os.environ:  # workers and subprocesses inherit it
        directory = tempfile.TemporaryDirectory(prefix="cudrv-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(directory.cleanup)
        os.environ["CUDRV_CACHE_DIR"] = directory.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.no_gpu:
        pytest.skip(item.config.no_gpu)
    if item.get_closest_marker("exhaustive") and item.config.getoption("markexpr") != "exhaustive":
        pytest.skip("it needs the GPU to itself: run pytest -m exhaustive")


@pytest.fixture(autouse=True)
def _restore_settings():
    before = _config.settings()
    yield
    if _config.settings() != before:
        _lifecycle.configure(before._replace(device=_config.settings().device))
        _config.install(before)


@pytest.fixture
def simulator():
    """A simulator of the test's own. It must have seen no misuse by the end."""
    library = Simulator()
    yield library
    assert library.violations == []


@pytest.fixture
def state(request):
    """A fresh, current State: on `simulator` in a test marked sim, and otherwise on the GPU if there is one."""
    simulated = request.node.get_closest_marker("sim") or request.config.no_gpu
    fresh = State("sim", _library_used=request.getfixturevalue("simulator")) if simulated else State()
    with fresh:
        yield fresh
    fresh.close()


@pytest.fixture(scope="session", autouse=True)
def _keep_the_context(pytestconfig):
    """Making a context takes a second, so one State outlives those of the tests."""
    if not pytestconfig.no_gpu:
        cudrv.state.get_state()


@pytest.fixture(autouse=True)
def _no_other_builds():
    """The kernels that other tests define are built in the background, and would show in counters and traces."""
    while builds._running:
        time.sleep(0.01)


@pytest.fixture
def python(tmp_path):
    """Run a script in a process of its own; keyword arguments are environment variables."""

    def run(source, *arguments, timeout=120, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        environment = os.environ | variables
        command = [sys.executable, str(script), *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=timeout)

    return run
