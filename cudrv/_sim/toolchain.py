"""The host's C++ compiler: finding it, and building the executor and translated modules with it.

`_executor_locks` holds one lock for each process. It is held while the executor is built, and is taken before
the lock of `process`.
"""

import functools
import os
import re
import shlex
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cudrv._compile import process, toolkit
from cudrv._errors import CompileError

_PACKAGE = Path(__file__).parent
_REMEDY = "Install one (apt install g++, or dnf install gcc-c++), or set CXX to its path."

_COMMON = (
    *("-std=c++17", "-O1", "-fPIC", "-shared", "-pipe", "-s", "-w", "-fvisibility=hidden", "-fno-exceptions"),
    *("-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none", f"-I{_PACKAGE / 'include'}"),
)
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lpthread", "-lc", "-lgcc")  # libstdc++ would be most of the link's time
# The translation counts on the compiler taking none of the liberties that C++ allows and PTX does not.
_AS_WRITTEN = ("-fwrapv", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks", "-ffp-contract=off")
_FOR_MODULES = ("-fno-math-errno", "-fno-asynchronous-unwind-tables", "-Wno-narrowing", "-Wl,-z,defs")
_X86_FEATURES = ("cx16", "fma", "popcnt")

_executors: dict[tuple[str, ...], bytes] = {}
_executor_locks: dict[int, threading.Lock] = {}  # by process, since a fork may come in mid-build


def command() -> tuple[str, ...]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        program = chosen[0] if os.sep in chosen[0] else toolkit.on_path(chosen[0])
        if not program or not os.access(program, os.X_OK):
            raise CompileError(f"The simulator needs a C++ compiler, and CXX={chosen[0]} is none. {_REMEDY}")
        return (os.path.abspath(program), *chosen[1:])
    for name in ("c++", "g++", "clang++"):
        if program := toolkit.on_path(name):
            return (program,)
    raise CompileError(f"The simulator needs a C++ compiler, and found no c++, g++ or clang++. {_REMEDY}")


def identity() -> str:
    program, *options = command()
    return " ".join([toolkit.stamp(program), *options, os.uname().machine, *_features(), _own_checksum()])


@functools.cache
def _features() -> list[str]:
    """The options for this processor's own fused multiply-add and the like, which are slow as library calls."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        if flags := re.search(r"^flags\s*:(.*)", file.read(8192), re.MULTILINE):
            return [f"-m{feature}" for feature in _X86_FEATURES if feature in flags[1].split()]
    return []


@functools.cache
def _own_checksum() -> str:
    """Hash the headers, the executor, and the Python that writes and reads what is built with them."""
    patterns = ("*.py", "translate/*.py", "include/*.h", "executor/*.*")
    content = b"".join(file.read_bytes() for pattern in patterns for file in sorted(_PACKAGE.glob(pattern)))
    return f"{len(content)}-{zlib.crc32(content):08x}"


def _build(arguments: Sequence[str], directory: str, failure: str) -> bytes:
    compiler = command()
    try:
        status, log = process.run([*compiler, *_COMMON, *arguments, *_LIBRARIES, "-o", "out.so"], directory)
    except OSError as error:
        raise CompileError(f"The simulator could not start {compiler[0]}: {error}. {_REMEDY}") from None
    if status:
        raise CompileError(f"{failure}\n{log[:2000]}", log)
    return Path(directory, "out.so").read_bytes()


def executor() -> bytes:
    """The executor as a shared object, built once in a process."""
    compiler = command()
    with _executor_locks.setdefault(os.getpid(), threading.Lock()):
        if compiler not in _executors:
            failure = f"The simulator needs a C++17 compiler, and {compiler[0]} could not build its executor. {_REMEDY}"
            with process.private_directory() as directory:
                _executors[compiler] = _build([str(_PACKAGE / "executor/workers.cpp")], directory, failure)
        return _executors[compiler]


def library(source: str, label: str) -> bytes:
    """A translated module as a shared object."""
    failure = f"{command()[0]} could not compile the simulator's translation of {label}."
    with process.private_directory() as directory:
        Path(directory, "module.cpp").write_text(source, encoding="ascii")
        return _build([*_AS_WRITTEN, *_FOR_MODULES, *_features(), "module.cpp"], directory, failure)
