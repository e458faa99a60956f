"""Building for the simulator: the user's source, compiled as host C++ behind a prelude.

Where the request's CUDA compiler is installed, it goes first. Signatures, variables, resource use and
diagnostics are then a GPU's own, and a host failure can only be the simulator's limit. Without it, the
host compiler answers the same questions as well as it can.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from cudrv._compile import declarations, nvrtc, probe, ptx, staging, toolkit
from cudrv._compile.cuda import CudaTarget
from cudrv._compile.model import Binary, Entry, Request
from cudrv._sim import dialect, elf, footprint, limits, toolchain
from cudrv._sim.image import Image, KernelInfo, SharedLayout

_REFERENCE = CudaTarget("sm_90")
_POINTER_BYTES = 8
_DEVICE_VARIABLE = r"\b(__device__|__constant__|__managed__)\b(?:[^;(){}]|\([^()]*\)(?=\s*\w))*"


@dataclass(frozen=True)
class HostTarget:
    environment = ("CXX",)

    @property
    def arch(self) -> str:
        return "host"

    def identity(self, request: Request) -> str:
        reference = _REFERENCE.identity(request) if _has_cuda_compiler(request) else "alone"
        return f"host {toolchain.identity()} {reference}"

    def build(self, request: Request) -> Binary:
        reference = _REFERENCE.build(request) if _has_cuda_compiler(request) else None
        executor = toolchain.executor()
        try:
            return _build_like(reference, request, executor) if reference else _build_alone(request, executor)
        except toolchain.ToolFailure as failure:
            raise limits.explain(request, str(failure), valid=reference is not None) from None


def _has_cuda_compiler(request: Request) -> bool:
    return nvrtc.available() if request.compiler == "nvrtc" else toolkit.find_nvcc() is not None


def _build_like(reference: Binary, request: Request, executor: bytes) -> Binary:
    # A variable that is known only by its mangled name cannot be named in our table.
    variables = {name: found for name, found in reference.variables.items() if not name.startswith("_Z")}
    same_sizes = "".join(
        f"static_assert(cudrv_sim_parameter_bytes<({probe.address(name)})> == {sum(_parameter_sizes(entry))},"
        ' "a parameter has another size on the host");\n'
        for name, entry in reference.kernels.items()
    )
    _, library, layout = _build_library(request, same_sizes + _table(request, list(variables)))
    cubin = elf.parse(reference.image) if reference.image.startswith(b"\x7fELF") else elf.File({}, [])
    kernels = [
        _kernel_info(name, reference.kernels[name], footprint.from_cubin(cubin, reference.kernels[name].symbol))
        for name in request.names
    ]
    symbols = [variable.symbol for variable in variables.values()]
    image = Image(kernels, symbols, footprint.constant_bytes(cubin), layout, library, executor)
    return reference._replace(image=image.encode(), variables=variables)


def _build_alone(request: Request, executor: bytes) -> Binary:
    text = declarations.code(request)
    constant = _find_variables(request, text)
    rows = probe.table(request.names, list(constant), qualifier="__attribute__((used))")
    code, library, layout = _build_library(request, rows + _table(request, list(constant)))
    entries = {
        name: Entry(f"kernel_{index}", probe.signature(request, name, _row(code, probe.kernel_row(index))))
        for index, name in enumerate(request.names)
    }
    types = {name: _row(code, probe.variable_row(index)) for index, name in enumerate(constant)}
    variables = {name: probe.variable(name, row, constant[name]) for name, row in types.items()}
    stateful = any(not constant[name] and not probe.is_const(row) for name, row in types.items()) or any(
        symbol.kind == elf.OBJECT and symbol.name.startswith("_ZZ") and symbol.section and symbol.section.writeable
        for symbol in code.symbols
    )
    constant_bytes = sum(prod(v.shape) * v.element.size for v in variables.values() if v.constant)
    kernels = [_kernel_info(name, entry, footprint.from_host_code(code, name)) for name, entry in entries.items()]
    image = Image(kernels, list(variables), constant_bytes, layout, library, executor)
    return Binary(image.encode(), entries, variables, stateful, bool(re.search(r"\b(printf|assert)\b", text)))


def _find_variables(request: Request, text: str) -> dict[str, bool]:
    """Device variables by qualified name, and whether each is `__constant__`.

    The host compiler lists the variables, but only the text tells the device's from the host's.
    """
    declared = [match[0] for match in re.finditer(rf"{_DEVICE_VARIABLE}(?=[;{{])|{_DEVICE_VARIABLE}=", text)]
    if not declared:
        return {}
    with dialect.staged(request, "") as stage:
        code = toolchain.compile_object(stage.source, stage.options, stage.directory, optimize=False)
    found = {}
    for symbol in code.symbols:
        name = ptx.variable_name(symbol.name) or ptx.instance_name(symbol.name)
        if symbol.kind == elf.OBJECT and symbol.section and name:
            for declaration in declared:
                if re.search(rf"\b{declarations.base_name(name)}\s*([\[=,]|$)", declaration):
                    found[name] = "__constant__" in declaration
    return found


def _row(code: elf.File, name: str) -> Sequence[int]:
    symbol = next(symbol for symbol in code.symbols if symbol.name == name)
    data = symbol.section.data[symbol.value : symbol.value + symbol.size] if symbol.section else b""
    return struct.unpack(f"={symbol.size // 8}Q", data.ljust(symbol.size, b"\0"))  # zeros take no file space


def _parameter_sizes(entry: Entry) -> list[int]:
    return [_POINTER_BYTES if parameter.pointer else parameter.element.size for parameter in entry.signature]


def _kernel_info(name: str, entry: Entry, needs: footprint.Footprint) -> KernelInfo:
    pointers = [parameter.position for parameter in entry.signature if parameter.pointer]
    return KernelInfo(name, entry.symbol, _parameter_sizes(entry), pointers, needs)


def _table(request: Request, variables: Sequence[str]) -> str:
    entries = ", ".join(f"cudrv_sim_entry<({probe.address(name)})>" for name in request.names)
    places = ", ".join(
        f"{{__builtin_addressof(::{name}), sizeof(::{name}), cudrv_sim_is_const<decltype(::{name})>}}"
        for name in variables
    )
    return (
        f'#line 1 "{staging.OURS}"\nextern "C" {{ CUDRV_SIM_EXPORT '
        f"cudrv_sim_table_of<{len(request.names)}, {len(variables)}> cudrv_sim_table = "
        f"{{cudrv_sim_find_builtins, {{{entries}}}, {{{places}}}}}; }}\n"
    )


def _build_library(request: Request, after: str) -> tuple[elf.File, bytes, SharedLayout]:
    with dialect.staged(request, after) as stage:
        code = toolchain.compile_object(stage.source, stage.options, stage.directory)
        return code, *toolchain.link(code, stage.directory)
