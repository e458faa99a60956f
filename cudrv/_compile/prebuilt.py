"""Gives compiled code the types that a C++ declaration has for it, and checks that the two agree."""

import re

from cudrv._compile import code_files, pipeline, probe, ptx, symbols, usage
from cudrv._compile.arch import Arch
from cudrv._compile.code_files import Contents
from cudrv._compile.model import Binary, Entry, Variable, opaque_type
from cudrv._compile.request import Request
from cudrv._errors import CompileError

_DRIVER_FUNCTIONS = ("malloc", "free", *ptx.PRINTING_FUNCTIONS)


def build(request: Request, device: Arch) -> tuple[Binary, ptx.Module]:
    """Load the code in `request.prebuilt`. Its types come from compiling `request.source`, the declaration."""
    assert request.prebuilt is not None
    label = request.prebuilt.label
    code = code_files.read(request.prebuilt.data, label, device)
    missing = [name for name in undefined(code.module) if not name.startswith("__cuda_syscall")] if code.module else []
    if code.relocatable or missing:
        lacks = f"does not define {', '.join(map(symbols.demangle, missing))}" if missing else "is relocatable code"
        raise CompileError(
            f"{label} {lacks}, so it must be linked. Pass the declaration as the source, and in link=[...] this file "
            "with any that it needs."
        )
    declared, _ = pipeline.build_unit(
        request._replace(prebuilt=None), device._replace(virtual=True), None, partial=True
    )
    return with_declared_types(code, label, declared, code.module), code.module or ptx.Module("")


def undefined(module: ptx.Module) -> list[str]:
    """List the names that the module uses, and expects another to define."""
    functions = [name for name, each in module.functions.items() if not each.body_span]
    variables = [name for name, each in module.variables.items() if each.linkage == "extern" and each.space != "shared"]
    return [name for name in [*functions, *variables] if module.mentions[name] > 1 and name not in _DRIVER_FUNCTIONS]


def with_declared_types(code: Contents, label: str, declared: Binary, module: ptx.Module | None) -> Binary:
    """Make the binary of `code`, with the signatures and variables of `declared`. Raise if the two disagree.

    `module` is the PTX of all that can run. Without it, every pointer counts as read and written.
    """
    kernels = {}
    for name, entry in declared.kernels.items():
        _check_kernel(code, label, name, entry)
        if module is None:
            kernels[name] = entry._replace(usage=usage.unseen(entry.signature, entry.usage.dynamic_shared))
        else:
            kernels[name] = usage.entry_for(module, entry.symbol, entry.signature)
    variables = {name: each for name, each in declared.variables.items() if each.symbol in code.variables}
    for name, variable in variables.items():
        if variable.nbytes != (size := code.variables[variable.symbol].size):
            raise CompileError(f"{name} is declared with {variable.nbytes} bytes, but has {size} in {label}.")
    described = {each.symbol for each in variables.values()}
    others = {
        symbol: each
        for symbol, each in code.variables.items()
        if not symbol.startswith(("$", "__unnamed_", "__cudart_", probe.PREFIX))  # literals, and CUDA's tables
    }
    for symbol, (size, constant) in others.items():
        if symbol not in described and not re.search(r"\$|^__", symbol) and (plain := symbols.variable_name(symbol)):
            variables.setdefault(plain, Variable(symbol, opaque_type(size, 1), (), constant))
    stateful = not all(each.constant for each in others.values())
    return declared._replace(
        image=code.image,
        kernels=kernels,
        variables=variables,
        stateful=stateful,
        prints=code.prints,
        has_statics=True,
        ptx=module.text if module else "",
    )


def _check_kernel(code: Contents, label: str, name: str, entry: Entry) -> None:
    if entry.symbol not in code.kernels:
        known = sorted(
            symbols.demangle(each) if each.startswith("_Z") else f'extern "C" {each}' for each in code.kernels
        )
        wanted = symbols.demangle(entry.symbol) if entry.symbol.startswith("_Z") else f'extern "C" {name}'
        listing = f"Its kernels are: {', '.join(known)}. Declare one exactly so." if known else "It has no kernels."
        raise CompileError(f"{label} has no kernel {wanted}. {listing}")
    sizes = code.kernels[entry.symbol]
    if len(sizes) != len(entry.signature):
        raise CompileError(
            f"The declaration of {name} has {len(entry.signature)} parameters, but in {label} it has {len(sizes)}, "
            f"whose sizes in bytes are {sizes}. Correct the declaration."
        )
    for parameter, size in zip(entry.signature, sizes, strict=True):
        if size != (expected := 8 if parameter.pointer else parameter.element.size):
            raise CompileError(
                f"The declaration gives parameter {parameter.position} ({parameter}) of {name} {expected} bytes, but "
                f"in {label} it has {size}. Correct the declaration."
            )
