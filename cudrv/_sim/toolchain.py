"""The host C++ compiler: finding it, and the commands that turn a source into something to load."""

import functools
import os
import shlex
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

from cudrv._compile import process, toolkit
from cudrv._errors import CompileError
from cudrv._sim import devices, elf
from cudrv._sim.image import SharedLayout

_PACKAGE = Path(__file__).parent
_INCLUDE = _PACKAGE / "include"
_REMEDY = "Install one (apt install g++, or dnf install gcc-c++), or set CXX to its path."
_DYNAMIC_SHARED = "cudrv_sim_dynamic_shared"
_CANARY_BYTES = 4096  # as in executor.cpp

_COMMON = ("-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", "-fno-stack-protector")
_LIKE_A_GPU = (
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-delete-null-pointer-checks",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-fno-builtin-printf",
    "-fsanitize=alignment,return",
    "-fsanitize-undefined-trap-on-error",
)
# Unique symbols would keep a module loaded for good. Whole-program mode drops a file's host half.
_GCC_ONLY = ("-fno-gnu-unique", "-fno-extern-tls-init", "-fpermissive")
_OPTIMIZE = {False: ("-O2", "-fwhole-program"), True: ("-O1", "-ffunction-sections", "-fdata-sections")}

_executors: dict[tuple[str, ...], bytes] = {}
_executor_locks: dict[int, threading.Lock] = {}  # by process, since a fork may come in mid-build


class ToolFailure(Exception):
    """The compiler or the linker failed. The argument is its output."""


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
    return " ".join([toolkit.stamp(program), *options, os.uname().machine, _own_checksum()])


@functools.cache
def _own_checksum() -> str:
    """Covers the headers, the executor, and the Python that decides how they are used."""
    files = sorted([*_PACKAGE.glob("*.py"), *_PACKAGE.glob("*.cpp"), *_INCLUDE.glob("*.h")])
    content = b"".join(file.read_bytes() for file in files)
    return f"{len(content)}-{zlib.crc32(content):08x}"


def _run(arguments: Sequence[str], directory: str) -> str:
    try:
        status, log = process.run(arguments, directory)
    except OSError as error:
        raise CompileError(f"The simulator could not start {arguments[0]}: {error}. {_REMEDY}") from None
    if status:
        raise ToolFailure(log)
    return log


@functools.cache
def _is_clang(compiler: tuple[str, ...]) -> bool:
    with process.private_directory() as directory:
        return "clang" in process.run([*compiler, "--version"], directory)[1]


def executor() -> bytes:
    """executor.cpp as a shared object, built once in a process."""
    compiler = command()
    with _executor_locks.setdefault(os.getpid(), threading.Lock()):
        if compiler not in _executors:
            options = [
                "-std=c++17",
                "-O1",
                "-fno-exceptions",
                "-fcf-protection=none",
                f"-I{_INCLUDE}",
                "-shared",
            ]
            with process.private_directory() as directory:
                source = str(_PACKAGE / "executor.cpp")
                try:
                    _run([*compiler, *_COMMON, *options, "-pthread", "-s", source, "-o", "out.so"], directory)
                except ToolFailure as failure:
                    raise CompileError(
                        f"The simulator needs a C++17 compiler, and {compiler[0]} could not build its "
                        f"executor. {_REMEDY}\n{failure}",
                        str(failure),
                    ) from None
                _executors[compiler] = Path(directory, "out.so").read_bytes()
        return _executors[compiler]


def compile_object(source: str, options: Sequence[str], directory: str, optimize: bool = True) -> elf.File:
    """Compiles to module.o in `directory`. Raises ToolFailure."""
    compiler = command()
    clang = _is_clang(compiler)
    flags = [*_COMMON, *_LIKE_A_GPU, *(() if clang else _GCC_ONLY), *(_OPTIMIZE[clang] if optimize else ())]
    paths = [f"-I{_INCLUDE}", "-I.", "-include", "cudrv_sim_prelude.h"]
    _run([*compiler, *flags, *paths, *options, "-c", "-x", "c++", source, "-o", "module.o"], directory)
    return elf.parse(Path(directory, "module.o").read_bytes())


def link(code: elf.File, directory: str) -> tuple[bytes, SharedLayout]:
    """Links module.o, whose contents `code` is. Raises ToolFailure."""
    undefined = [symbol for symbol in code.symbols if symbol.section is None]
    arguments = ["-shared", "module.o", "-o", "module.so", "-Wl,-z,defs,-Bsymbolic,--gc-sections"]
    # Every `extern __shared__` array is still undefined, and they all start at one address.
    if arrays := [symbol.name for symbol in undefined if symbol.kind == elf.THREAD_LOCAL]:
        labels = "".join(f".globl {name}\n.hidden {name}\n{name}:\n" for name in (_DYNAMIC_SHARED, *arrays))
        Path(directory, "shared.s").write_text(
            f'.section .tbss,"awT",%nobits\n.balign 128\n{labels}'
            f".zero {devices.OPT_IN_SHARED + _CANARY_BYTES}\n"
            '.section .note.GNU-stack,"",%progbits\n'
        )
        arguments.append("shared.s")
    if not any(symbol.name.startswith(("_Z", "__cxa", "__gxx")) and symbol.name not in arrays for symbol in undefined):
        arguments += ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # reading libstdc++ is most of a link's time
    _run([*command(), *arguments], directory)
    library = Path(directory, "module.so").read_bytes()
    storage = [symbol for symbol in elf.parse(library).symbols if symbol.kind == elf.THREAD_LOCAL]
    anchor = next(symbol.value for symbol in storage if "cudrv_sim_builtins" in symbol.name)
    if arrays:
        end = next(symbol.value for symbol in storage if symbol.name == _DYNAMIC_SHARED)
    else:
        end = max(symbol.value + symbol.size for symbol in storage if symbol.size)
    return library, SharedLayout(anchor, end, bool(arrays))
