"""Builds several files into one module: each source becomes relocatable PTX, and nvJitLink links them with the rest."""

import contextlib
import ctypes
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudrv._compile import code_files, hints, pipeline, prebuilt, process, ptx, symbols, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Binary, Variable
from cudrv._compile.ptx import merge
from cudrv._compile.request import CodeFile, Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

_ARCHIVE = b"!<arch>\n"
_ARCHIVE_HEADER = 60  # a member's, whose size is in decimal at 48
_UNDEFINED = r"Undefined reference to '(.+?)'"
_DEVICE_RUNTIME = re.compile(r"_*cuda[A-Z]")  # how its functions' names begin


class _Input(NamedTuple):
    label: str
    kind: str  # a member of nvJitLink's InputType
    data: bytes


def build(request: Request, device: Arch) -> tuple[Binary, ptx.Module]:
    """Compile and link a request's files. Return the binary, and the PTX of all those that have any, merged.

    The linker runs even where only PTX is wanted, since it is what finds undefined names.
    """
    options = tuple(option for option in request.options if option not in ("-dc", "--device-c"))
    if not request._replace(options=options).relocatable:
        options += ("-rdc=true",)
    sources = [each._replace(options=options, linked=()) for each in request.sources]
    units = [pipeline.build_unit(each, device._replace(virtual=True), None, partial=True)[0] for each in sources]
    files = [_checked_input(each) for each in request.linked if isinstance(each, CodeFile)]
    labels = [*(each.label for each in sources), *(each.label for each in files if each.kind == "PTX")]
    texts = [*(each.ptx for each in units), *(each.data.decode() for each in files if each.kind == "PTX")]
    apart = merge.kept_apart([ptx.read(text.rstrip("\0")) for text in texts])
    modules = [module for module, _ in apart]
    inputs = [_Input(label, "PTX", each.text.encode() + b"\0") for label, each in zip(labels, modules, strict=True)]
    machine_code = [each for each in files if each.kind != "PTX"]
    merged = merge.merge(modules)
    definitions = [*zip(labels, map(merge.defined, modules), strict=True)]
    _refuse_duplicates([*definitions, *((each.label, _defined_in(each, device)) for each in machine_code)])
    needs_runtime = any(map(_DEVICE_RUNTIME.match, prebuilt.undefined(merged)))
    target = merged.target[0]
    # A compiler that is older than the device has made PTX for an older one, which the driver must finish.
    as_ptx = device.virtual or not re.fullmatch(rf"sm_{device.number}[af]?", target)
    if as_ptx and (machine_code or needs_runtime):
        raise _needs_machine_code(machine_code, device)
    inputs += sorted(machine_code, key=lambda each: each.kind == "LIBRARY")
    linker_options = [f"-arch={target}", *_linker_options(options)]
    try:
        cubin = _link([*inputs, _device_runtime()] if needs_runtime else inputs, linker_options)
    except CompileError as error:
        reraise_if_signalled(error)
        # The runtime is large, and is linked whole. Only the linker can tell whether machine code needs it.
        if needs_runtime or not any(map(_DEVICE_RUNTIME.match, re.findall(_UNDEFINED, error.log))):
            raise
        cubin = _link([*inputs, _device_runtime()], linker_options)
    code = code_files.read_ptx(merged.text.encode()) if as_ptx else code_files.read_cubin(cubin, "The linked code")

    variables: dict[str, Variable] = {}
    for unit, (_, renamed) in zip(units, apart, strict=False):
        for name, variable in unit.variables.items():
            variables.setdefault(name, variable._replace(symbol=renamed.get(variable.symbol, variable.symbol)))
    main, renamed = units[0], apart[0][1]
    declared = main._replace(
        kernels={
            name: each._replace(symbol=renamed.get(each.symbol, each.symbol)) for name, each in main.kernels.items()
        },
        variables=variables,
        compiler="nvcc" if any(unit.compiler == "nvcc" for unit in units) else main.compiler,
        log="".join(unit.log for unit in units),
    )
    known = None if machine_code or needs_runtime else merged
    return prebuilt.with_declared_types(code, "The linked code", declared, known)._replace(ptx=merged.text), merged


def _defined_in(file: _Input, device: Arch) -> list[str]:
    """List the public names that machine code defines. A library only supplies what is missing, so it has none."""
    if file.kind == "LIBRARY":
        return []
    with code_files.refusing_damage(file.label):
        data = file.data
        if file.kind == "OBJECT":
            data = code_files.whole_elf(data).get_section_by_name("__nv_relfatbin").data()
        if file.kind != "CUBIN":
            members = [each for each in code_files.members(data) if each.arch.runs_on(device)]
            if not members:
                raise CompileError(f"{file.label} has no code for {device}. Build it with `nvcc -arch={device}`.")
            data = min(members, key=lambda each: each.arch.virtual).expanded()
        if code_files.is_ptx(data):
            return merge.defined(ptx.read(data.rstrip(b"\0").decode(errors="replace")))
        return [
            each.name
            for each in code_files.whole_elf(data).get_section_by_name(".symtab").iter_symbols()
            if each["st_info"]["bind"] == "STB_GLOBAL" and isinstance(each["st_shndx"], int) and each["st_size"]
        ]


def _refuse_duplicates(files: Sequence[tuple[str, list[str]]]) -> None:
    """Raise if two files define one name. nvJitLink would only print that, and go on with one of them."""
    homes: dict[str, str] = {}
    for label, names in files:
        for name in names:
            if name in homes:
                raise CompileError(
                    f"{symbols.demangle(name)} is defined in both {homes[name]} and {label}. "
                    "Keep one definition, or make each `static`."
                )
        homes |= dict.fromkeys(names, label)


def _needs_machine_code(files: Sequence[_Input], device: Arch) -> CompileError:
    user = "the simulator and the checks need" if device.virtual else f"a compiler that is older than {device} needs"
    if files:
        return CompileError(
            f"{files[0].label} is linked as machine code, but {user} PTX. Put its source or its PTX in link= instead."
        )
    return CompileError(
        "The code uses CUDA's device runtime, as for dynamic parallelism (a launch from a kernel). "
        f"That comes only as machine code, but {user} PTX."
    )


def _checked_input(file: CodeFile) -> _Input:
    """Find a file's kind, and refuse it if it is cut short. The linker runs in this process, and could crash it."""
    data = file.data
    with code_files.refusing_damage(file.label):
        if code_files.is_ptx(data):
            return _Input(file.label, "PTX", code_files.read_ptx(data).image)
        if data.startswith(code_files.FATBIN):
            code_files.members(data)
            return _Input(file.label, "FATBIN", data)
        if data.startswith(_ARCHIVE):
            _check_archive(data)
            return _Input(file.label, "LIBRARY", data)
        if data.startswith(code_files.ELF):
            elf = code_files.whole_elf(data)
            is_cubin = elf["e_machine"] in code_files.CUDA_MACHINE
            if elf["e_type"] != "ET_REL" or not (is_cubin or elf.get_section_by_name("__nv_relfatbin")):
                raise CompileError(f"{file.label} has no relocatable device code. Build it with `nvcc -rdc=true`.")
            return _Input(file.label, "CUBIN" if is_cubin else "OBJECT", data)
    raise CompileError(f"{file.label} is not PTX, a cubin, a fatbin, an object or a static library.")


def _check_archive(data: bytes) -> None:
    offset = len(_ARCHIVE)
    while offset < len(data):
        size = int(data[offset + 48 : offset + 58])
        offset += _ARCHIVE_HEADER
        if not 0 <= size <= len(data) - offset:
            raise ValueError("Its last member is cut short.")
        if data.startswith(code_files.ELF, offset):
            code_files.whole_elf(data[offset : offset + size])
        offset += size + size % 2


def _device_runtime() -> _Input:
    if (path := toolkit.find_device_runtime()) is None:
        raise CompileError(f"A launch from a kernel needs libcudadevrt.a, which was not found. {toolkit.GET_NVCC}")
    with open(path, "rb") as file:
        return _Input(os.path.basename(path), "LIBRARY", file.read())


def _linker_options(options: Sequence[str]) -> list[str]:
    """Pick out the options that are meant for the assembler, since in a linked build the linker assembles."""
    text = " ".join(option for option in options if not option.startswith("-D"))
    found = [f"-maxrregcount={count}" for count in re.findall(r"-maxrregcount[= ]\s*(\d+)", text)[-1:]]
    if {"-G", "--device-debug"} & set(options):
        return [*found, "-g"]
    return [*found, "-lineinfo"] if {"-lineinfo", "--generate-line-info"} & set(options) else found


def _link(inputs: Sequence[_Input], options: list[str]) -> bytes:
    with process.undisturbed():
        from cuda.bindings import nvjitlink

        linker: Any = nvjitlink
        try:
            # cuda.bindings prefers a library that is loaded already, so this makes it use the one in the cache's key.
            if path := toolkit.find_linker():
                ctypes.CDLL(path)
            linker.version()
        except (OSError, RuntimeError) as error:
            reraise_if_signalled(error)
            raise CompileError(
                f"Linking needs nvJitLink, which was not found. {toolkit.GET_NVRTC}", str(error)
            ) from None
    options = [*options, "-no-cache"]  # its own cache would start the driver
    with contextlib.ExitStack() as stack:
        handle = linker.create(len(options), options)
        stack.callback(linker.destroy, handle)
        culprit, failure = "", ""
        try:
            for culprit, kind, data in inputs:
                linker.add_data(
                    handle, getattr(linker.InputType, kind), data, len(data), culprit.encode(errors="replace").decode()
                )
            culprit = ""
            linker.complete(handle)
        except linker.nvJitLinkError as error:
            reraise_if_signalled(error)
            failure = str(error)
        linker.get_error_log(handle, log := bytearray(linker.get_error_log_size(handle) + 1))
        text = log.decode(errors="replace").strip("\0\n")
        if failure:
            raise _link_error(culprit, text or failure)
        linker.get_linked_cubin(handle, cubin := bytearray(linker.get_linked_cubin_size(handle)))
    return bytes(cubin)


def _link_error(culprit: str, log: str) -> CompileError:
    if missing := re.findall(_UNDEFINED, log):
        return CompileError(hints.undefined(missing), log)
    readable = re.sub(r"\b_Z\w+", lambda match: symbols.demangle(match[0]), log)
    return CompileError(f"The linker refused {culprit or 'the files'}:\n{readable}", log)
