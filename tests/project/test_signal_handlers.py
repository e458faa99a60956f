"""A signal handler's exception reaches the caller as it is, whatever its type and wherever it strikes."""

import ast
import itertools
import logging
import sys
from pathlib import Path

import numpy as np
import pytest

import cudrv

PACKAGE = Path(cudrv.__file__).parent
# The commands and the compiler's server run in processes of their own, where the user has no handler.
EXEMPT = {"_cli", "_report", "nvrtc_server.py", "_sim"}
SOURCE = '#include "step.h"\n__global__ void k(int* x) { *x += STEP; }'


def lets_signals_through(node):
    if isinstance(node, ast.Call):
        return not ast.unparse(node.func).endswith("suppress")
    if not isinstance(node, ast.ExceptHandler):
        return True
    exits = [each for each in ast.walk(node) if isinstance(each, ast.Raise | ast.Return | ast.Break | ast.Continue)]
    only_raises_again = node.body[-1] in exits and all(ast.unparse(each) == "raise" for each in exits)
    return only_raises_again or "signalled(" in ast.unparse(node)


def test_every_clause_that_catches_an_exception_asks_where_it_came_from():
    careless = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if EXEMPT.isdisjoint(path.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if not lets_signals_through(node)
    ]
    assert not careless, f"These need _signals.reraise_if_signalled or _signals.tolerating: {careless}"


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


def test_while_a_setting_is_parsed(state):
    sweep(lambda: cudrv.configure(memory_limit="1GiB"))


@pytest.mark.parametrize("sink", ["dump-gc", "log", "trace"])
def test_while_an_event_is_reported(state, sink, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "cudrv")
    cudrv.configure(**{"trace": tmp_path / "job.jsonl"} if sink == "trace" else {"flags": sink})
    sweep(state.memory_table.purge)
