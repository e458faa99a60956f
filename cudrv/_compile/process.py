"""Child processes and temporary directories that do not outlive the interpreter.

Builds run on daemon threads, whose `finally` blocks never run at exit, so an exit hook does their cleaning.
`_lock` is a leaf, held while a child or a directory is made, so that the hook misses none, and across
`fork`, so that a forked process inherits neither half an import nor a pipe that is still being handed over.
"""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from cudrv._errors import CompileError
from cudrv._signals import tolerating

_SIGKILL = 9  # importing `signal` would cost every start-up

# nvcc adds these to its own command line or to those of its tools, or finds its tools by them.
NVCC_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "INCLUDES", "SYSTEM_INCLUDES"),
    *("CUDAFE_FLAGS", "NVVM_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS", "NV_NVVM_VERSION", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
)

_lock = threading.RLock()
_children: set[int] = set()
_directories: set[str] = set()
exiting = False


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold off `fork` and the exit hook for a block.

    Build threads do their lazy imports in here, so that a forked child never inherits half an import.
    """
    with _lock:
        if exiting and threading.get_ident() != threading.main_thread().ident:
            raise CompileError("The interpreter is exiting, so no compiler can be started.")
        yield


@contextmanager
def private_directory() -> Iterator[str]:
    with undisturbed():
        import shutil
        import tempfile

        directory = tempfile.mkdtemp(prefix="cudrv-")
        _directories.add(directory)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _directories.discard(directory)


def run(command: Sequence[str], directory: str, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Runs `command` in a private directory, which also gets its temporary files. Gives status and output."""
    environment = {**(os.environ if env is None else env), "TMPDIR": directory, "LC_ALL": "C"}
    # These would let a compiler read headers that no cache key covers.
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        environment.pop(variable, None)
    with undisturbed():
        import subprocess

        # Its own session keeps Ctrl-C, which ends a wait, from also failing the build.
        child = subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        _children.add(child.pid)
    try:
        output = child.communicate()[0]
    except BaseException:
        kill(child.pid)
        raise
    _children.discard(child.pid)
    return child.returncode, output.decode(errors="replace").replace(directory + os.sep, "")


def spawn(command: Sequence[str], files: Sequence[int]) -> int:
    """Starts a child that runs until `kill`, or until exit. Of our open files, it gets only `files`."""
    with undisturbed():
        import subprocess

        null = subprocess.DEVNULL
        # Its own session keeps Ctrl-C from it.
        child = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, pass_fds=files, start_new_session=True)
        _children.add(child.pid)
        child.returncode = 0  # `kill` reaps it, so Popen must neither wait for it nor warn that it still runs
    return child.pid


def kill(pid: int) -> None:
    """Ends one of our children with its descendants, and reaps it."""
    with _lock:
        if pid not in _children:
            return
        _children.discard(pid)
        with tolerating(OSError):
            os.killpg(pid, _SIGKILL)
    with tolerating(OSError):
        os.waitpid(pid, 0)


def at_exit() -> None:
    """Kill the children and remove the temporary directories, and let no build thread make any more."""
    global exiting
    with _lock:
        exiting = True
    for pid in list(_children):
        kill(pid)
    for directory in list(_directories):
        import shutil

        # A build thread may still be adding its last files.
        for _ in range(100):
            shutil.rmtree(directory, ignore_errors=True)
            if not os.path.exists(directory):
                break


def _after_fork() -> None:
    _children.clear()
    _directories.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
