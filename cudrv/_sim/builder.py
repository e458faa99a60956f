"""Builds an image for the simulator: the CUDA compiler makes PTX, which is translated and compiled for the host.

Signatures, variables, resource use and diagnostics are therefore those of a GPU of compute capability 9.0.
"""

from contextlib import suppress

from cudrv._compile import embedded, lines, pipeline, ptx
from cudrv._compile.arch import Arch
from cudrv._compile.model import Binary, Entry
from cudrv._compile.request import Request
from cudrv._errors import CompileError
from cudrv._sim import footprint, missing_returns, toolchain, translate
from cudrv._sim.image import Footprint, Image, KernelInfo

_DEVICE = Arch(90)


def build(request: Request) -> Binary:
    binary, module = _compile(request)
    variables = {variable.symbol: module.variables[variable.symbol].size for variable in binary.variables.values()}
    # Two names may be spellings of one kernel.
    entries = {entry.symbol: (name, entry) for name, entry in binary.kernels.items()}
    translation = translate.translate(module, list(entries), list(variables))
    sizes = [
        (module.functions[symbol], kernel.shared_bytes)
        for symbol, kernel in zip(entries, translation.kernels, strict=True)
    ]
    kernels = [
        _describe(request, name, entry, module.functions[entry.symbol], kernel, needs)
        for (name, entry), kernel, needs in zip(
            entries.values(), translation.kernels, footprint.measure(sizes, binary.image), strict=True
        )
    ]
    if kernels and all(kernel.refusal for kernel in kernels):
        raise CompileError(kernels[0].refusal)
    constant_bytes = sum(variable.size for variable in module.variables.values() if variable.space == "const")
    executor = toolchain.executor()
    code = toolchain.library(translation.source, request.label)
    return binary._replace(image=Image(kernels, variables, constant_bytes, code, executor).encode())


def for_simulator(request: Request) -> Request:
    return lines.with_lines(request._replace(options=("-D__CUDRV_SIM__=1", *request.options)))


def _compile(request: Request) -> tuple[Binary, ptx.Module]:
    """Build the request as for a GPU, with a fault at the end of each function that lacks its return."""
    if embedded.holds_ptx(request):
        binary = embedded.unpack_binary(request.source)
        return binary, ptx.read(binary.image.decode(errors="replace"))
    request = for_simulator(request)
    if request.prebuilt or request.needs_linker:
        return pipeline.build(request, _DEVICE._replace(virtual=True), None)
    try:
        return pipeline.build(request._replace(options=(missing_returns.REPORT, *request.options)), _DEVICE, None)
    except CompileError as error:
        if missing_returns.COMPLAINT not in error.log:
            raise
        with suppress(CompileError):  # a constexpr function takes no mark, and other errors should quote none
            binary, module = pipeline.build(missing_returns.mark(request, error.log), _DEVICE, None)
            return binary._replace(log=binary.log.replace(missing_returns.MARK, "")), module
    return pipeline.build(request, _DEVICE, None)


def _describe(
    request: Request, name: str, entry: Entry, code: ptx.Function, kernel: translate.Kernel, needs: Footprint
) -> KernelInfo:
    sizes = [parameter.size for parameter in code.parameters]
    layout, end = "", 0
    for offset, size in zip(kernel.parameter_offsets, sizes, strict=True):
        layout, end = f"{layout}{offset - end}x{size}s", offset + size
    pointers = [parameter.position for parameter in entry.signature if parameter.pointer]
    refusal = _explain(request, name, kernel.refusal) if kernel.refusal else ""
    return KernelInfo(
        name, entry.symbol, sizes, layout, pointers, kernel.dynamic_start, kernel.uses_heap, refusal, needs
    )


def _explain(request: Request, kernel: str, refusal: translate.UnsupportedInstruction) -> str:
    instruction, detail = refusal
    what = f"{detail}, in the instruction" if detail else "the instruction"
    return (
        f"The simulator cannot run {kernel}: it does not support {what} `{instruction.name}`"
        f"{_show_line(request, instruction.source)}\n"
        "Run the kernel on a GPU, or give it a plain version under `#ifdef __CUDRV_SIM__`."
    )


def _show_line(request: Request, source: ptx.SourceLine | None) -> str:
    line, text = lines.Lines(request).find(source)
    if not line:
        return ". Its PTX has no source lines: embed it with -lineinfo to see where that is."
    return f" at {line}:\n    {text}" if text else f" at {line}."
