"""The program that calls NVRTC, through `cuda.bindings`, for the process that started it.

It runs as a script, and imports nothing of cudrv until `call` needs it, so that it starts quickly. Its arguments are
the numbers of two pipes. It answers each message on the first with one on the second, and ends when the first does.

Profilers such as ncu load a library into every child process, which opens files of its own before this script
starts. So the script closes no file that it was not given, and does not use the standard streams.
"""

import ctypes
import marshal
import os
import sys
from contextlib import chdir, nullcontext, suppress
from typing import Any


def send(fd: int, message: Any) -> None:
    data = marshal.dumps(message)
    rest = memoryview(len(data).to_bytes(8, "little") + data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def _read(fd: int, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        part = os.read(fd, min(size - len(data), 1 << 20))
        if not part:
            raise EOFError
        data += part
    return data


def receive(fd: int) -> Any:
    return marshal.loads(_read(fd, int.from_bytes(_read(fd, 8), "little")))


def _check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if len(values) == 1 else tuple(values)


def load(libraries: list[str]) -> tuple[str, tuple[int, int], list[int]]:
    """NVRTC's path, version and architectures. `libraries` are the files that the caller expects."""
    # cuda.pathfinder prefers a library that is loaded already, so this steers it.
    for path in libraries:
        with suppress(OSError):
            ctypes.CDLL(path)
    from cuda.bindings import nvrtc
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return path, _check(nvrtc.nvrtcVersion()), list(_check(nvrtc.nvrtcGetSupportedArchs()))


def translate(
    title: bytes, source: bytes, headers: dict[bytes, bytes], options: list[bytes], expressions: list[bytes]
) -> tuple[bytes, bytes, bytes, list[bytes]]:
    """The log, the PTX, the cubin and the lowered names. After a failure, only the log is not empty."""
    from cuda.bindings import nvrtc

    def fetch(what: str) -> bytes:
        buffer = bytes(_check(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        if len(buffer) <= 1:
            return b""
        _check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return buffer

    program = _check(nvrtc.nvrtcCreateProgram(source, title, len(headers), [*headers.values()], [*headers]))
    try:
        for expression in expressions:
            _check(nvrtc.nvrtcAddNameExpression(program, expression))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            return log or f"error: {status.name}".encode(), b"", b"", []
        symbols = [_check(nvrtc.nvrtcGetLoweredName(program, expression)) for expression in expressions]
        return log, fetch("PTX"), fetch("CUBIN"), symbols
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def answer(libraries: list[str], job: tuple[Any, ...] | None, directory: str = "") -> Any:
    """The result of `translate(*job)` in `directory`, or of `load` where there is no job. A string is a failure."""
    try:
        facts = load(libraries)
        with chdir(directory) if directory else nullcontext():
            return facts if job is None else translate(*job)
    except (ImportError, OSError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def call(pickled: bytes) -> bytes:
    """Call a function of cudrv's, which is pickled with its arguments, and pickle the result."""
    import pickle
    from types import ModuleType

    # This is the parent's copy of cudrv even if `sys.path` does not lead there, as after an editable install.
    package = sys.modules.setdefault("cudrv", ModuleType("cudrv"))
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    function, arguments = pickle.loads(pickled)
    return pickle.dumps(function(*arguments))


def main() -> None:
    jobs, replies = map(int, sys.argv[1:])
    os.chdir("/")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or importing NumPy starts a thread for each core
    os.environ["PWD"] = "/proc/self/cwd"  # debugging information then names the working directory this way
    with suppress(EOFError, BrokenPipeError):
        sys.path[:] = receive(jobs)
        while True:
            name, arguments = receive(jobs)
            send(replies, globals()[name](*arguments))


if __name__ == "__main__":
    main()
