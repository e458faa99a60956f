"""Taking turns against another checkout of cudrv, which runs these same rows in a process of its own."""

import atexit
import functools
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Row, Target

_WORKER = """
import sys
sys.path.insert(0, sys.argv[1])
import cudrv
sys.path[0] = sys.argv[2]
from benchmarks.checkout import serve
serve()
"""
_SLOWER_AT_MOST = 1.05


class Checkout:
    def __init__(self, path: Path) -> None:
        self._label = path.resolve().name
        command = [sys.executable, "-c", _WORKER, str(path.resolve()), str(Path(__file__).parents[1])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._process.communicate)

    def _ask(self, *request: str) -> float:
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        if isinstance(answer := pickle.load(self._process.stdout), str):
            raise AssertionError(answer)
        return answer

    def _session(self, key: str, name: str):
        self._ask("open", key, name)
        yield functools.partial(self._ask, "round", key, name)
        self._ask("close", key, name)

    def join(self, row: Row) -> None:
        """Each of our contenders gets a rival, which is itself as the other checkout runs it."""
        for name in [each.name for each in row.contenders if each.role == "ours"]:
            row.add(rival := f"{name} ({self._label})", "checkout")(functools.partial(self._session, row.key, name))
            row.targets.append(Target(name, (rival,), _SLOWER_AT_MOST))


def serve() -> None:
    """Answer each request with seconds, with None, or with the text of a failure."""
    import cudrv
    from benchmarks.rows import ROWS

    answers, sys.stdout, sessions = sys.stdout.buffer, sys.stderr, {}
    while sys.stdin.buffer.peek(1):
        action, key, name = pickle.load(sys.stdin.buffer)
        answer = None
        try:
            if action == "open":
                contender, stack = next(each for each in ROWS[key].contenders if each.name == name), ExitStack()
                sessions[name] = stack, stack.enter_context(contender.session())
            elif action == "round":
                answer = sessions[name][1]()
            else:
                sessions.pop(name)[0].close()
                cudrv.reclaim()
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()
