"""Building for a GPU: chooses the architecture, runs NVRTC or nvcc, and reads the result from the PTX."""

import re

from cudrv._compile import arch as arches
from cudrv._compile import (
    compilers,
    computed_includes,
    declarations,
    diagnostics,
    fallback,
    nvrtc,
    nvrtc_pool,
    probe,
    process,
    ptx,
    symbols,
    toolkit,
    usage,
)
from cudrv._compile.arch import Arch
from cudrv._compile.compilers import Compiler
from cudrv._compile.model import Binary, CType, Entry, Variable, opaque_type
from cudrv._compile.request import Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

_OLDEST_IN_CUDA_12 = 50
_PTX_WORTH_A_CHILD = 400_000  # characters, whose analysis takes about as long as a child's imports


def build(request: Request, device: Arch, driver_version: int | None) -> tuple[Binary, ptx.Module]:
    """Build any request for `device`. Return the binary, and its PTX as read, which is empty for a prebuilt cubin."""
    if request.prebuilt or request.needs_linker:
        with process.undisturbed():
            from cudrv._compile import linking, prebuilt

        return prebuilt.build(request, device) if request.prebuilt else linking.build(request, device)
    return build_unit(request, device, driver_version)


def build_unit(
    request: Request, device: Arch, driver_version: int | None, partial: bool = False
) -> tuple[Binary, ptx.Module]:
    """Compile one source, without linking. If it is `partial`, it need only declare its kernels."""
    if not request.certain:
        computed_includes.check(request)
    return fallback.build_with_either_compiler(request, lambda each: _build(each, device, driver_version, partial))


def _build(request: Request, device: Arch, driver_version: int | None, partial: bool) -> tuple[Binary, ptx.Module]:
    compiler = compilers.for_request(request)
    options, asked = split_arch(request.options)
    if not any(re.match(r"--?std\b", option) for option in options):
        options += ("-std=c++17",)
    request = request._replace(options=options)
    arch = _choose_arch(compiler, device, asked)
    _check_driver(compiler, arch, driver_version)
    output = compiler.translate(request, probe.table(request.names), arch)
    if not output.image:
        raise _explain_failure(compiler, request, arch, output.log)
    module = ptx.read(output.ptx)
    entries = module.kernels
    kernels = {}
    rows = [_probe_row(module, probe.kernel_row(index)) for index in range(len(request.names))]
    found: list[dict[int, CType]] = [{} for _ in rows]
    if any(wanted := [probe.structs(row) for row in rows]):
        with process.undisturbed():
            from cudrv._compile import structs

        found = structs.describe(compiler, request, arch, wanted)
    for index, (name, symbol) in enumerate(zip(request.names, output.symbols, strict=True)):
        if symbol not in entries and not (partial and symbol):
            raise probe.not_a_kernel(name)
        kernels[name] = Entry(symbol, probe.signature(request, name, rows[index], found[index]))
    kernels |= _analysed(module, {name: each for name, each in kernels.items() if each.symbol in entries}, arch)
    users_variables = _users_variables(request, module)
    variables, stateful = _describe_variables(compiler, request, arch, users_variables)
    has_statics = len(users_variables) > len({variable.symbol for variable in variables.values()})
    binary = Binary(output.image, kernels, variables, stateful, module.prints, has_statics)
    listing = probe.without_rows(module).rstrip("\0")
    return binary._replace(compiler=compiler.NAME.lower(), log=output.log, ptx=listing), module


def _analysed(module: ptx.Module, kernels: dict[str, Entry], arch: Arch) -> dict[str, Entry]:
    """Add what each kernel's code does.

    Builds that run side by side would take turns at the GIL for this, so large ones leave it to their children.
    A build of PTX alone does not: the simulator, the checks and the linker all go on to read it in this process.
    """
    wanted = list(kernels.values())
    if len(module.text) * (nvrtc_pool.size() - 1) > _PTX_WORTH_A_CHILD and not arch.virtual:
        entries = nvrtc_pool.call(usage.entries_in, module.text, wanted)
    else:
        entries = usage.entries_for(module, wanted)
    return dict(zip(kernels, entries, strict=True))


def _probe_row(module: ptx.Module, row: str) -> list[int]:
    """Read one row of the probe's table from the PTX."""
    variable = module.variables[row]
    data = variable.initializer.data
    return [int.from_bytes(data[start : start + 8], "little") for start in range(0, variable.size, 8)]


def _choose_arch(compiler: Compiler, arch: Arch, asked: Arch | None) -> Arch:
    """Choose what to compile for: the device's architecture, an -arch option's variant of it, or older PTX."""
    if asked is not None and asked.suffix and asked.runs_on(arch):
        arch = asked._replace(virtual=arch.virtual)
    elif asked is not None and (asked.suffix or asked.number > arch.number):
        raise CompileError(
            f"The options ask for {asked}, whose code does not run on {arch}. Leave the -arch option out."
        )
    supported = compiler.architectures()
    if arch.number in supported:
        return arch
    older = [number for number in supported if number < arch.number]
    if older and not arch.suffix:
        return Arch(max(older), virtual=True)
    remedy = "Install a newer one." if older else "Older GPUs need an older one."
    if compiler is nvrtc and not older and compiler.version()[0] > 12 and arch.number >= _OLDEST_IN_CUDA_12:
        remedy = f"Older GPUs need CUDA 12: {toolkit.install_command(12)}"
    raise CompileError(
        f"{_title(compiler)} cannot build for {arch}; it knows sm_{min(supported)} to sm_{max(supported)}. {remedy}"
    )


def _check_driver(compiler: Compiler, arch: Arch, driver_version: int | None) -> None:
    """Raise before compiling if the driver could not load the result."""
    if driver_version is None or arch.loads_on(driver_version, compiler.version()):
        return
    major, driver = driver_version // 1000, arches.show_driver(driver_version)
    remedy = f"install a CUDA {driver} compiler." if major >= 12 else ""
    if compiler is nvrtc and compiler.version()[0] > major >= 12:
        remedy = f"use the matching NVRTC: {toolkit.install_command(major)}"
    raise CompileError(
        f"{_title(compiler)} makes {'PTX' if arch.virtual else 'code'} that this driver, which supports "
        f"CUDA {driver}, cannot load. Update the NVIDIA driver{f', or {remedy}' if remedy else '.'}"
    )


def _title(compiler: Compiler) -> str:
    major, minor = compiler.version()
    return f"{compiler.NAME} {major}.{minor}"


def split_arch(options: tuple[str, ...]) -> tuple[tuple[str, ...], Arch | None]:
    """The other options, and the architecture that an -arch option asks for."""
    rest, asked = [], None
    words = iter(options)
    for word in words:
        if match := re.fullmatch(r"(?:-arch|--gpu-architecture)(?:[= ]\s*(.*))?", word):
            value = match[1] or next(words, "")
            try:
                asked = None if value == "native" else arches.parse(value)
            except ValueError as error:
                reraise_if_signalled(error)
                raise CompileError(f"In the option {word}: {error}") from None
        else:
            rest.append(word)
    return tuple(rest), asked


def _explain_failure(compiler: Compiler, request: Request, arch: Arch, log: str) -> CompileError:
    """Make the error for a failed compile.

    Where only our own text drew errors, the source is compiled alone, which shows whether it or a name is at fault.
    """
    known: set[str] = set()
    if not diagnostics.blames_user(log):
        alone = compiler.translate(request._replace(names=()), "", arch._replace(virtual=True))
        if not alone.image:
            log = alone.log
        scoped = map(symbols.scopes, ptx.read(alone.ptx).kernels)
        known = {"::".join(names) for names in scoped if names}
    return diagnostics.compile_error(request, log, compiler.NAME, known)


def _users_variables(request: Request, module: ptx.Module) -> list[ptx.Variable]:
    """List the variables that the user wrote: not our probe, the compiler's literals or CUDA's tables."""
    candidates = [
        variable
        for symbol, variable in module.variables.items()
        if variable.space in ("global", "const") and variable.linkage != "extern"
        if "$" not in symbol and not symbol.startswith((probe.PREFIX, "__unnamed_", "__cudart_", "__const"))
    ]
    if not candidates:
        return []
    code = declarations.code(request) + " ".join(request.options)
    words = set(re.findall(r"\w+", code))
    constants = declarations.plain_constants(code)
    may_hide_names = "##" in code or not request.certain

    def written_by_user(symbol: str) -> bool:
        names = symbols.scopes(symbol)
        if names[:1] in (["cuda"], ["thrust"], ["cub"], ["cooperative_groups"]):
            return False
        # NVRTC also emits plain C++ constants, although their values are folded into the code.
        unused = module.mentions[symbol] <= 1
        if unused and (not symbols.variable_name(symbol) or names[-1] in constants):
            return False
        return not names or names[-1] in words or may_hide_names

    return [variable for variable in candidates if written_by_user(variable.name)]


def _describe_variables(
    compiler: Compiler, request: Request, arch: Arch, found: list[ptx.Variable]
) -> tuple[dict[str, Variable], bool]:
    """The variables by name, and whether a kernel can write any. Their types take a second compile."""
    instances = {variable.name: name for variable in found if (name := symbols.instance_name(variable.name))}
    names = instances | {variable.name: name for variable in found if (name := symbols.variable_name(variable.name))}
    rows = _probe_variables(compiler, request, arch, list(names.values()))
    variables = {}
    stateful = False
    for variable in found:
        symbol, size, alignment, constant = variable.name, variable.size, variable.alignment, variable.space == "const"
        name = names.get(symbol, symbol)
        row = rows.get(name)
        stateful |= not constant and not (row and probe.is_const(row))
        opaque = Variable(symbol, opaque_type(size, alignment), (), constant)
        if row:
            variables[name] = probe.variable(symbol, row, constant)
            if symbol in instances:  # every instance also answers to its mangled name
                variables[symbol] = opaque._replace(fixed=variables[name].fixed)
        elif not symbol.startswith("_ZZ"):  # a function's static has no name outside it
            variables[symbol if symbol in instances else name] = opaque
    return variables, stateful


def _probe_variables(compiler: Compiler, request: Request, arch: Arch, names: list[str]) -> dict[str, list[int]]:
    """Compile again with a probe of the variables' types, and return the row of each that could be probed."""
    while names:
        after = probe.table((), names)
        output = compiler.translate(request._replace(names=()), after, arch._replace(virtual=True))
        if output.image:
            module = ptx.read(output.ptx)
            return {name: _probe_row(module, probe.variable_row(index)) for index, name in enumerate(names)}
        # A name can be ambiguous, private or hidden by a macro; the others still get their types.
        failed = {diagnostic.file for diagnostic in diagnostics.parse(output.log) if diagnostic.fatal}
        rest = [name for index, name in enumerate(names) if probe.variable_row(index) not in failed]
        names = rest if rest != names else []
    return {}
