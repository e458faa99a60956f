"""Makes one module of several, as the linker would.

The linker's result is machine code, but the simulator, the checks and the analysis of pointers need PTX.
"""

import graphlib
import re
from collections.abc import Mapping, Sequence

from cudrv._compile.ptx.module import Function, Module, read
from cudrv._compile.ptx.tokens import IDENTIFIER, STRING, without_comments
from cudrv._compile.ptx.variables import Variable
from cudrv._signals import reraise_if_signalled

_LINKAGE = re.compile(r"\.(visible|extern|weak|common)\b")
_NAME_OR_FILE = re.compile(
    rf"{STRING}|(?P<lead>(?:\.loc|\.file|\binlined_at)\s+)(?P<file>\d+)|(?<![\w$.%]){IDENTIFIER}"
)
_STRINGS = re.compile(r"\.section\s+\.debug_str\s*\{([^}]*)\}")  # the names of inlined functions, for `.loc`


def _linkage(item: Function | Variable) -> str:
    match = _LINKAGE.match(item.text, item.span.start)
    return match[1] if match else ""


def _items(module: Module) -> dict[str, Function | Variable]:
    return {**module.variables, **module.functions}


def kept_apart(modules: Sequence[Module]) -> list[tuple[Module, Mapping[str, str]]]:
    """Rename private names and file numbers so that no two modules share one. Each comes with its renamings."""
    taken = {name for module in modules for name, item in _items(module).items() if _linkage(item)}
    results: list[tuple[Module, Mapping[str, str]]] = []
    files = 0
    for index, module in enumerate(modules):
        private = {name for name, item in _items(module).items() if not _linkage(item)}
        private.update(re.findall(rf"({IDENTIFIER}):", "".join(_STRINGS.findall(module.text))))
        renamed = {name: f"{name}${index}" for name in private & taken}
        taken |= private
        results.append((_renamed(module, renamed, files), renamed))
        files += max(module.files, default=0)
    return results


def _renamed(module: Module, names: Mapping[str, str], first_file: int) -> Module:
    def replace(match: re.Match[str]) -> str:
        return f"{match['lead']}{int(match['file']) + first_file}" if match["file"] else names.get(match[0], match[0])

    return read(_NAME_OR_FILE.sub(replace, without_comments(module.text))) if names or first_file else module


def _strength(item: Function | Variable) -> int:
    """Rank an item among those of its name: a definition beats a weak one, which beats a declaration."""
    if _linkage(item) == "extern" or (isinstance(item, Function) and not item.body_span):
        return 0
    return 1 if _linkage(item) in ("weak", "common") else 2


def defined(module: Module) -> list[str]:
    """The public names that no other module may define too."""
    return [name for name, item in _items(module).items() if _linkage(item) == "visible" and _strength(item)]


def merge(modules: Sequence[Module]) -> Module:
    """Make one module of those from `kept_apart`, with all declared before use. The first decides the architecture."""
    chosen: dict[str, Function | Variable] = {}
    for module in modules:
        for name, item in _items(module).items():
            if name not in chosen or _strength(item) > _strength(chosen[name]):
                chosen[name] = item
    functions = [item for name, item in chosen.items() if isinstance(item, Function) and item.name == name]
    variables = {name: item for name, item in chosen.items() if isinstance(item, Variable)}
    needs = {
        name: [each.symbol for each in item.initializer.relocations if each.symbol in variables.keys() - {name}]
        for name, item in variables.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:  # no order satisfies the assembler, but the simulator takes any
        reraise_if_signalled(error)
        order = list(variables)
    version = max((module.version for module in modules), key=lambda text: tuple(map(int, text.split("."))))
    lines = [f".version {version}", f".target {modules[0].target[0]}", ".address_size 64"]
    lines += map(_prototype, functions)
    lines += dict.fromkeys(variables[name].text[slice(*variables[name].span)] for name in order)
    lines += (each.text[slice(*each.span)] for each in functions if each.body_span)
    for module in modules:
        lines += re.findall(r"^\s*\.(?:file|alias)\s.*", module.text, re.MULTILINE)
    if strings := "".join(found for module in modules for found in _STRINGS.findall(module.text)):
        lines.append(f".section .debug_str\n{{{strings}}}")
    return read("\n".join(lines) + "\n")


def _prototype(function: Function) -> str:
    if function.body_span is None:
        return function.text[slice(*function.span)]
    heading = function.text[function.span.start : function.body_span.start - 1]
    return (heading[: heading.rfind(")") + 1] or heading if function.is_kernel else heading) + ";"
