"""The child processes in which NVRTC runs.

In one process NVRTC parses only one source at a time, its static destructors run at exit under a compile
that is still going, and a fork copies its locks. Children have none of these troubles, and can be killed.
They also have a GIL each, so they take on the slow Python of builds that run side by side.
A server takes one job at a time, and is kept for a while, since starting one costs several small compiles.
`process.undisturbed` guards `_idle` and `_all`.
"""

import _thread
import fcntl
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from cudrv._compile import nvrtc_server, process
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled, tolerating

T = TypeVar("T")

IDLE_SECONDS = 20.0

_all: "set[_Server]" = set()
_idle: "dict[_Server, float]" = {}  # with the time to retire each, soonest first
_retiring = False


def _pipe() -> list[int]:
    """Make a pipe whose ends are numbered above 2. A daemon may have closed those, and the child replaces them."""
    ends = os.pipe()
    try:
        return [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends]
    finally:
        for end in ends:
            os.close(end)


class _Server:
    """One child that runs `nvrtc_server`, with the pipes for its jobs and its replies."""

    def __init__(self, python: str) -> None:
        its_jobs, self.jobs = _pipe()
        self.replies, its_replies = _pipe()
        its_ends = (its_jobs, its_replies)
        try:
            self.pid = process.spawn([python, "-S", "-P", nvrtc_server.__file__, *map(str, its_ends)], its_ends)
        except OSError:
            self.close_pipes()
            raise
        finally:
            os.close(its_jobs)
            os.close(its_replies)
        _all.add(self)
        nvrtc_server.send(self.jobs, [os.path.abspath(entry) for entry in sys.path if os.path.exists(entry)])

    def close_pipes(self) -> None:
        os.close(self.jobs)
        os.close(self.replies)

    def retire(self) -> None:
        with process.undisturbed():
            _all.discard(self)
            self.close_pipes()
        process.kill(self.pid)


def _python() -> str | None:
    """Find a Python to start, if there is one. Where Python is embedded, `sys.executable` is the application."""
    beside = os.path.join(sys.base_exec_prefix, "bin", f"python{sys.version_info[0]}.{sys.version_info[1]}")
    for path in (sys.executable or "", beside):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path if os.path.isfile(nvrtc_server.__file__) else None
    return None


def has_children() -> bool:
    return _python() is not None


def ask(libraries: list[str], job: tuple[Any, ...] | None, directory: str = "") -> Any:
    """Have a child run `nvrtc_server.answer`. With no Python to start, it runs here, and ignores `directory`."""
    python = _python()
    if python is None:
        return nvrtc_server.answer(libraries, job)
    return _exchange(python, "answer", (libraries, job, directory))


def size() -> int:
    """Count the children, which is the number of builds that have lately run side by side."""
    return len(_all)


def call(function: Callable[..., T], *arguments: object) -> T:
    """Have a child call one of cudrv's functions. Its first such call costs it the import of NumPy."""
    python = _python()
    assert python is not None, "there is no Python to start"
    result: T = pickle.loads(_exchange(python, "call", (pickle.dumps((function, arguments)),)))
    return result


def _exchange(python: str, name: str, arguments: tuple[Any, ...]) -> Any:
    """Have an idle or new child run the function of this name in `nvrtc_server`."""
    while True:
        with process.undisturbed():
            reused = bool(_idle)
            server = _idle.popitem()[0] if reused else _Server(python)
        try:
            nvrtc_server.send(server.jobs, (name, arguments))
            reply = nvrtc_server.receive(server.replies)
        except (EOFError, BrokenPipeError) as error:
            server.retire()
            reraise_if_signalled(error)
            if reused:  # it may have been killed while it was idle
                continue
            raise CompileError(
                "NVRTC's process died. It may have run out of memory, or met a compiler bug: "
                'try compiler="nvcc", or a smaller kernel.'
            ) from None
        except BaseException:
            server.retire()
            raise
        _make_idle(server)
        return reply


def _make_idle(server: _Server) -> None:
    global _retiring
    with process.undisturbed(), tolerating(RuntimeError):
        _idle[server] = time.monotonic() + IDLE_SECONDS
        if not _retiring:
            _thread.start_new_thread(_retire_idle, ())
            _retiring = True


def _retire_idle() -> None:
    """End each idle server when its time is up. This runs on a thread of its own, until none is idle."""
    global _retiring
    with tolerating(CompileError):  # at exit, when `process` kills them all
        while True:
            with process.undisturbed():
                if not _idle:
                    _retiring = False
                    return
                server, deadline = next(iter(_idle.items()))
                delay = deadline - time.monotonic()
                if delay <= 0:
                    del _idle[server]
            if delay > 0:
                time.sleep(delay)
            else:
                server.retire()


def _after_fork() -> None:
    global _retiring
    for server in _all:
        server.close_pipes()
    _all.clear()
    _idle.clear()
    _retiring = False


os.register_at_fork(after_in_child=_after_fork)
