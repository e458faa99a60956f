"""`cudrv info`: what cudrv finds on this machine, and how to get what it does not.

It makes no context and needs no valid settings, since it is what people run when something is wrong.
"""

import argparse
import os
import sys
from collections.abc import Iterator

import numpy as np

from cudrv import _config, _device
from cudrv._compile import toolkit
from cudrv._compile.arch import show_driver
from cudrv._driver import libcuda
from cudrv._driver.api import Api
from cudrv._errors import Error
from cudrv._messages import show_bytes
from cudrv._version import __version__

Row = tuple[str, str]


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the devices, compilers and settings, and what is missing",
        description="Show the devices, compilers and settings, and what is missing. Exits with 1 on a bad setting.",
    )
    parser.set_defaults(func=_info)


def _info(args: argparse.Namespace) -> int:
    try:
        choice, settings, status = _config.settings().device, list(_settings()), 0
    except ValueError as error:
        given = [(name, value) for name, value in sorted(os.environ.items()) if name.startswith("CUDRV_")]
        choice, settings, status = None, [*given, ("error", str(error))], 1
    _show("Packages", list(_packages()))
    _show("Devices", list(_devices(choice)))
    _show("Compilers", [*_nvrtc(), _nvcc(), _host_compiler()])
    _show("Settings", settings)
    return status


def _show(title: str, rows: list[Row]) -> None:
    width = max(len(label) for label, _ in rows)
    print(title)
    for label, text in rows:
        print(f"  {label:{width}}  {text}".replace("\n", "\n" + " " * (width + 4)))


def _packages() -> Iterator[Row]:
    from importlib import metadata

    yield "cudrv", f"{__version__}, {os.path.dirname(_config.__file__)}"
    yield "Python", f"{sys.version.split()[0]}, {sys.executable}"
    yield "NumPy", np.__version__
    try:
        yield "cuda-bindings", metadata.version("cuda-bindings")
    except metadata.PackageNotFoundError:
        yield "cuda-bindings", f"missing, and NVRTC is called through it. {toolkit.GET_NVRTC}"


def _devices(choice: _config.DeviceChoice | None) -> Iterator[Row]:
    simulated = choice is not None and choice.simulated
    if simulated:
        yield "in use", f"the simulator (CUDRV_DEVICE={choice})"
    try:
        api = Api(libcuda.load())
        yield "driver", f"supports CUDA {show_driver(api.version)}"
        for ordinal in range(api.device_count()):
            device = _device.describe(api, ordinal)
            arch = "sm_{}{}".format(*device.compute_capability)
            memory = show_bytes(device.total_memory)
            yield f"GPU {ordinal}", f"{device.name}, {arch}, {memory}, {device.multiprocessors} multiprocessors"
        if choice is not None and not simulated:
            yield "in use", f"GPU {_device.candidates(api, choice.ordinal)[0].ordinal}"
    except Error as error:
        yield "GPU", str(error)


def _nvrtc() -> Iterator[Row]:
    from cudrv._compile import nvrtc

    try:
        (major, minor), library = nvrtc.version(), nvrtc.library()
    except Error as error:
        yield "NVRTC", str(error)
        return
    yield "NVRTC", f"{major}.{minor}, {library.path}"
    directories = toolkit.header_directories(library)
    yield from (("headers", directory) for directory in directories)
    if missing := toolkit.missing_headers(directories):
        yield "headers", f"missing for {'; '.join(missing)}. Run: {toolkit.install_command(major)}"


def _nvcc() -> Row:
    from cudrv._compile import nvcc

    try:
        major, minor = nvcc.version()
    except Error as error:
        return "nvcc", str(error)
    return "nvcc", f"{major}.{minor}, {toolkit.find_nvcc()}"


def _host_compiler() -> Row:
    from cudrv._sim import toolchain

    try:
        return "C++", f"{' '.join(toolchain.command())} (for the simulator)"
    except Error as error:
        return "C++", str(error)


def _settings() -> Iterator[Row]:
    settings = _config.settings()
    values = {
        "device": settings.device,
        "memory_limit": settings.memory_limit,
        "cache_dir": _config.cache_dir(),
        "flags": ",".join(sorted(settings.flags)),
        "trace": settings.trace,
        "heap_size": settings.heap_size,
    }
    for variable, name in _config.VARIABLES.items():
        default = "" if os.environ.get(variable, "").strip() else " (default)"
        yield variable, f"{values[name] or 'none'}{default}"
