"""A pytest plugin for testing kernels. Put `pytest_plugins = ["cudrv.testing"]` in the top conftest.py.

It adds the marker `gpu` and the fixture `cudrv_state`. See docs/mistakes.md.
"""

import functools
from collections.abc import Iterator

import pytest

from cudrv import _config
from cudrv._driver import libcuda
from cudrv._driver.api import Api
from cudrv._errors import NoDeviceError
from cudrv._signals import reraise_if_signalled
from cudrv.state import State, get_state, leak_check, runtime_of

__all__ = ["cudrv_state"]


@functools.cache
def _why_no_driver() -> str | None:
    try:
        Api(libcuda.load())
    except NoDeviceError as error:
        reraise_if_signalled(error)
        return str(error).partition(". ")[0]
    return None


def _why_no_gpu() -> str | None:
    return "no GPU is in use (CUDRV_DEVICE=sim)" if _config.settings().device.simulated else _why_no_driver()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped where there is none")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture
def cudrv_state() -> Iterator[State]:
    """A fresh, current State: on the GPU if there is one, and otherwise on a simulator of the test's own.

    Afterwards it waits for the test's kernels, so that a fault is this test's, and runs the leak check.
    """
    if _why_no_gpu():
        from cudrv._sim import Simulator

        state = State("sim", _library_used=Simulator())
    else:
        get_state()  # it keeps the context between tests, since making one takes a second
        state = State()
    memory = runtime_of(state).memory
    try:
        with state:
            check = leak_check(state)
            yield state
            if memory.driver.fault is None:  # otherwise the test has been told already
                memory.lock.run(memory.synchronize)
                check()
    finally:
        state.close()
