"""Finds NVRTC, nvcc, the linker and CUDA's headers.

A cache hit must identify its compiler, and importing `cuda.pathfinder` takes longer than the whole of cudrv's
start-up. So this module looks in the usual places itself: the wheels, and the toolkits that the environment names.
For a tool that is anywhere else, `cuda.pathfinder` is asked. Headers are chosen here in any case,
because they must have NVRTC's major version, which `cuda.pathfinder` does not check.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudrv._compile import process
from cudrv._signals import reraise_if_signalled, tolerating

# What the extras cu12 and cu13 install. Advice names these, since the name `cudrv` on a package index is not ours.
PACKAGES = {
    12: (
        "cuda-bindings>=12.9.1,<13",
        *(f"nvidia-cuda-{part}-cu12>=12.4" for part in ("nvrtc", "runtime", "nvcc")),
        "nvidia-cuda-cccl-cu12>=12.8",
        "nvidia-curand-cu12>=10.3.5",
        "nvidia-nvjitlink-cu12>=12.4",
    ),
    13: ("cuda-bindings>=13,<14", "cuda-toolkit[nvrtc,cudart,cccl,crt,curand,nvjitlink]>=13,<14"),
}


def install_command(major: int) -> str:
    """Return the command that installs NVRTC and CUDA's headers. Put it last in a message, so that it copies whole."""
    return "pip install " + " ".join(f"'{package}'" for package in PACKAGES[min(major, max(PACKAGES))])


GET_NVRTC = f"For a driver from 580 on, run: {install_command(13)}\nFor an older driver, run: {install_command(12)}"
GET_NVCC = "Install the CUDA toolkit, and put its bin directory on PATH or set CUDA_HOME."

_DEFAULT_ROOT = "/usr/local/cuda"
_TARGET = f"targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux"
# A file that shows each part of the headers to be present, and what needs it.
_PARTS = {
    "cuda_fp16.h": "cuda_fp16.h and cuda_bf16.h",
    "cuda/std/version": "<cuda/std/...>, CUB and cooperative groups",
    "crt/mma.h": "mma.h",
    "curand_kernel.h": "curand_kernel.h",
}


class Library(NamedTuple):
    """An NVRTC library, and its version."""

    path: str
    major: int
    minor: int | None  # None where the file names do not tell

    @property
    def files(self) -> list[str]:
        """The files to load, in order. Some releases do not look for libnvrtc-builtins beside themselves."""
        companion = f"libnvrtc-builtins.so.{self.major}.{self.minor}"
        return [os.path.join(os.path.dirname(self.path), companion), self.path]


class HeaderSet(NamedTuple):
    """The include directories of one installation."""

    directories: tuple[str, ...]
    major: int
    minor: int | None

    def has(self, name: str) -> bool:
        return _holds(self.directories, name)


def _holds(directories: Iterable[str], name: str) -> bool:
    return any(os.path.isfile(os.path.join(directory, name)) for directory in directories)


def _list(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory), reverse=True)
    except OSError as error:
        reraise_if_signalled(error)
        return []


def stamp(path: str) -> str:
    """Return text that changes when the file is replaced."""
    try:
        status = os.stat(path)
    except OSError as error:
        reraise_if_signalled(error)
        return f"{path}:missing"
    return f"{os.path.realpath(path)}:{status.st_size}:{status.st_mtime_ns}"


def _wheel_roots() -> list[str]:
    roots = (os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path if os.path.isabs(entry))
    return [root for root in dict.fromkeys(roots) if os.path.isdir(root)]


def on_path(program: str) -> str | None:
    return _first_program(os.path.join(directory, program) for directory in os.get_exec_path())


def _first_program(paths: Iterable[str]) -> str | None:
    found = (path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK))
    return next(map(os.path.abspath, found), None)


def _chosen_roots() -> list[str]:
    return [root for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]


def _toolkit_roots() -> list[str]:
    roots = [*_chosen_roots(), os.environ.get("CONDA_PREFIX", ""), sys.prefix]
    if nvcc := on_path("nvcc"):
        roots.append(os.path.dirname(os.path.dirname(os.path.realpath(nvcc))))
    roots += [_DEFAULT_ROOT, "/usr"]  # Debian's packages install into /usr
    return list(dict.fromkeys(os.path.realpath(root) for root in roots if os.path.isdir(root)))


def find_nvcc() -> str | None:
    def within(roots: Iterable[str]) -> str | None:
        return _first_program(os.path.join(root, "bin", "nvcc") for root in roots)

    if found := within(_chosen_roots()) or on_path("nvcc") or within(_toolkit_roots()):
        return found
    with process.undisturbed():
        from cuda.pathfinder import find_nvidia_binary_utility

    elsewhere: str | None = find_nvidia_binary_utility("nvcc")
    return elsewhere


def library_at(path: str) -> Library:
    """Describe the NVRTC at `path`. If its name lacks the minor version, that of libnvrtc-builtins gives it."""
    path = os.path.realpath(path)
    directory, name = os.path.split(path)
    numbers = [int(number) for number in re.findall(r"\.(\d+)", name)] or [0]
    companion = re.search(rf"libnvrtc-builtins\.so\.{numbers[0]}\.(\d+)", " ".join(_list(directory)))
    minor = numbers[1] if len(numbers) > 1 else int(companion[1]) if companion else None
    return Library(path, numbers[0], minor)


def _library_directories() -> Iterator[str]:
    for root in _wheel_roots():
        yield from (os.path.join(root, part, "lib") for part in ("cu13", "cuda_nvrtc", "nvjitlink"))
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    layouts = ("lib64", "lib", f"{_TARGET}/lib", f"lib/{os.uname().machine}-linux-gnu")
    yield from (os.path.join(root, layout) for root in _toolkit_roots() for layout in layouts)


def find_device_runtime() -> str | None:
    """Find libcudadevrt.a, which a launch from a kernel needs. Wheels come before toolkits, as for NVRTC."""
    part = "cuda_runtime" if _bindings_major() == 12 else "cu13"
    directories = [*(os.path.join(root, part, "lib") for root in _wheel_roots()), *_library_directories()]
    return next(filter(os.path.isfile, (os.path.join(each, "libcudadevrt.a") for each in directories)), None)


def _bindings_major() -> int | None:
    for entry in sys.path:
        installed = os.path.isdir(os.path.join(entry, "cuda", "bindings"))
        if installed and (match := re.search(r"\bcuda_bindings-(\d+)", " ".join(_list(entry)))):
            return int(match[1])
    return None


def _find_library(name: str) -> str | None:
    """Find one of CUDA's libraries, in wheels before toolkits, with the major version of `cuda.bindings`."""
    wanted = _bindings_major()
    for major in (wanted,) if wanted else (13, 12):
        for directory in _library_directories():
            if os.path.isfile(path := os.path.join(directory, f"lib{name}.so.{major}")):
                return path
    return None


def find_nvrtc() -> Library | None:
    return None if (path := _find_library("nvrtc")) is None else library_at(path)


def find_linker() -> str | None:
    """Return the path of the nvJitLink that links in this process, or None if there is none."""
    if (path := _find_library("nvJitLink")) is not None:
        # The linker runs in this process, so a copy that another library has loaded takes the place of ours.
        with tolerating(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
            if loaded := re.search(rf"/.*/{re.escape(os.path.basename(path))}[\d.]*$", maps.read(), re.MULTILINE):
                return loaded[0]
        return path
    with process.undisturbed(), tolerating(OSError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        elsewhere: str | None = load_nvidia_dynamic_lib("nvJitLink").abs_path
        return elsewhere
    return None


def linker_identity() -> str:
    """Return text that changes when the linker, or the device runtime that it may add, is replaced."""
    return " ".join(stamp(path) if path else "none" for path in (find_linker(), find_device_runtime()))


def _header_set(directories: Iterable[str], major: int | None = None) -> HeaderSet | None:
    """Describe the headers in some directories, if there are any. `major` serves if they do not give a version."""
    present = [os.path.realpath(d) for top in directories for d in (top, f"{top}/cccl") if os.path.isdir(d)]
    for directory in present:
        try:
            with open(os.path.join(directory, "cuda_runtime_api.h"), "rb") as file:
                match = re.search(rb"define\s+CUDART_VERSION\s+(\d+)", file.read(32768))
        except OSError as error:
            reraise_if_signalled(error)
            continue
        if match:
            return HeaderSet(tuple(present), int(match[1]) // 1000, int(match[1]) % 1000 // 10)
    return HeaderSet(tuple(present), major, None) if present and major else None


def _wheel_sets() -> Iterator[HeaderSet | None]:
    for root in _wheel_roots():
        yield _header_set([os.path.join(root, "cu13", "include")], 13)
        parts = ("cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand")
        yield _header_set((os.path.join(root, part, "include") for part in parts), 12)


def wheel_directories(major: int | None = None) -> list[str]:
    """The include directories that our extras installed, for that major version or for any."""
    sets = (found for found in _wheel_sets() if found and major in (None, found.major))
    return [directory for found in sets for directory in found.directories]


def _header_sets(library: Library) -> Iterator[HeaderSet | None]:
    yield from _wheel_sets()
    for root in (os.path.dirname(os.path.dirname(library.path)), *_toolkit_roots()):
        yield _header_set([os.path.join(root, _TARGET, "include")]) or _header_set([f"{root}/include"])


def header_directories(library: Library) -> list[str]:
    """Include directories of NVRTC's major version, best first.

    The best installation is the nearest in version, then the most complete. Others only fill its gaps.
    """

    def rank(headers: HeaderSet) -> tuple[bool, int, int]:
        gap = 99 if headers.minor is None or library.minor is None else headers.minor - library.minor
        return gap > 0, abs(gap), -sum(map(headers.has, _PARTS))

    sets = [found for found in dict.fromkeys(_header_sets(library)) if found and found.major == library.major]
    directories: list[str] = []
    missing = set(_PARTS)
    for headers in sorted(sets, key=rank):
        if supplied := set(filter(headers.has, missing)):
            directories += [directory for directory in headers.directories if directory not in directories]
            missing -= supplied
    return directories


def header_stamps(directories: Iterable[str]) -> list[str]:
    paths = (os.path.join(directory, part) for directory in directories for part in _PARTS)
    return [stamp(path) for path in paths if os.path.exists(path)]


def headers_command() -> str:
    """Return the command that installs the headers which go with the `cuda.bindings` in use."""
    return install_command(_bindings_major() or max(PACKAGES))


def missing_headers(directories: Sequence[str]) -> list[str]:
    """Say what cannot be included from these directories."""
    return [need for part, need in _PARTS.items() if not _holds(directories, part)]
