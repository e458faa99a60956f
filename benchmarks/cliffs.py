"""The host's time for a launch with each kind of argument, beside one on plain device arrays."""

import contextlib

import numpy as np

import cudrv
from benchmarks import peers
from benchmarks.harness import Row, Target
from benchmarks.launches import GRID, LAUNCHES, N, X, Y
from benchmarks.peers import BLOCK, host_time, ours, same

row = Row("cliffs", "Launch with other kinds of argument, host time", rounds=60, warm_up=2)


def _contender(name, kernel="add", expected=X + Y, around=contextlib.nullcontext, promises=False):
    """Decorates a function from three device arrays to the launch's four arguments."""

    def register(arguments):
        @row.add(name, "ours")
        def _():
            out, add = cudrv.zeros(N, np.float32), ours[kernel]
            first, second, third, fourth = arguments(cudrv.asarray(X), cudrv.asarray(Y), out)

            def loop():
                for _ in range(LAUNCHES):
                    add[GRID, BLOCK](first, second, third, fourth)

            def loop_with_promises():
                for _ in range(LAUNCHES):
                    add[GRID, BLOCK](first, second, cudrv.writeonly(third), fourth)

            def one_round():
                with around():
                    return host_time(loop_with_promises if promises else loop, LAUNCHES)()

            yield one_round
            same(out, expected)

        if name != "cudrv":
            row.targets.append(Target(name, ("cudrv",), 1.2, goal=promises))

    return register


@contextlib.contextmanager
def _editing_another():
    with cudrv.run(other := peers.random(N)), cudrv.modify(other):
        yield


_SIZE = np.array((N, 1), [("n", np.int32), ("step", np.int32)])[()]
_contender("cudrv")(lambda x, y, out: (x, y, out, N))
_contender("cudrv, a None", "add_if_given", X)(lambda x, _, out: (x, None, out, N))
_contender("cudrv, a promise")(lambda x, y, out: (x, y, cudrv.writeonly(out), N))
_contender("cudrv, a promise made in each call", promises=True)(lambda x, y, out: (x, y, out, N))
_contender("cudrv, a view")(lambda _, y, out: (cudrv.asarray(np.concatenate([Y, X]))[N:], y, out, N))
_contender("cudrv, a struct", "add_sized")(lambda x, y, out: (x, y, out, _SIZE))
_contender("cudrv, another array in modify", around=_editing_another)(lambda x, y, out: (x, y, out, N))

ROWS = [row]
