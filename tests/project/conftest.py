import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def root(pytestconfig):
    return Path(pytestconfig.rootpath)


@pytest.fixture
def interpreter(tmp_path):
    """Run Python on this checkout, in `tmp_path`. Keyword arguments are environment variables; None unsets one."""

    def run(*arguments, **variables):
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    return run


@pytest.fixture
def command(interpreter):
    """Run the `cudrv` command, after the statements in `prelude`."""

    def run(*arguments, prelude="", **variables):
        source = f"import sys\n{prelude}\nfrom cudrv._cli import main\nsys.exit(main())"
        return interpreter("-c", source, *arguments, **variables)

    return run


@pytest.fixture
def no_driver():
    """A prelude after which the driver cannot be loaded, even where there is one."""
    return "from cudrv._driver import libcuda; libcuda.SONAME = 'libcuda-absent.so.1'"


@pytest.fixture
def no_nvrtc():
    """A prelude after which NVRTC is not found: no file of it, and no cuda.bindings to search further."""
    return (
        "import sys; sys.modules['cuda.bindings'] = None\n"
        "from cudrv._compile import nvrtc_pool, toolkit\n"
        "toolkit._library_directories = lambda: iter(())\n"
        "nvrtc_pool._python = lambda: None  # a child process would search the system's toolkit"
    )
