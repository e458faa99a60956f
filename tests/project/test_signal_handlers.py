"""A signal handler's exception reaches the caller as it is, whatever its type and wherever it strikes."""

import itertools
import logging
import sys
from pathlib import Path

import numpy as np
import pytest

import cudrv

PACKAGE = Path(cudrv.__file__).parent
SOURCE = '#include "step.h"\n__global__ void k(int* x) { *x += STEP; }'


class Timeout(TimeoutError, ValueError, RuntimeError):
    """A TimeoutError is an OSError, so code that deals with files is apt to catch it."""


def strike_at(point, action):
    """Raise after the package's C call number `point`, as a handler would. False if there are not so many."""
    points, struck = itertools.count(), []

    def handler(_frame):
        struck.append(True)
        raise Timeout

    def profile(frame, event, _argument):
        name = frame.f_code.co_filename
        if event == "c_return" and name.startswith(str(PACKAGE)) and "_sim" not in name and next(points) == point:
            handler(sys._getframe())

    try:
        sys.setprofile(profile)
        action()
    except Timeout as error:
        assert not error.args, f"it was raised anew: {error}"
    else:
        assert not struck, f"it was swallowed at point {point}"
    finally:
        sys.setprofile(None)
    return bool(struck)


def sweep(action):
    action()
    points = next(point for point in itertools.count() if not strike_at(point, action))
    assert points > 0


def test_while_a_source_and_its_headers_are_read(state, tmp_path):
    (tmp_path / "step.h").write_text("#define STEP 2")
    (path := tmp_path / "k.cu").write_text(SOURCE)
    built = cudrv.kernel(path, "k").compile()  # the others share its build, so none has to wait for a thread
    sweep(lambda: cudrv.kernel(path, "k"))
    built[1, 1](x := np.zeros(1, np.int32))
    assert x[0] == 2


@pytest.mark.parametrize("sink", ["dump-gc", "log", "trace"])
def test_while_an_event_is_reported(state, sink, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "cudrv")
    cudrv.configure(**{"trace": tmp_path / "job.jsonl"} if sink == "trace" else {"flags": sink})
    sweep(state.memory_table.purge)
