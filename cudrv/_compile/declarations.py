"""Finds kernels, their parameters' names and constants in the source text, without parsing C++.

The results are guesses, so no check of an argument may depend on them.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudrv._compile.request import Request
from cudrv._compile.sources import COMMENT_OR_LITERAL

_ATTRIBUTE = r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__|__align__|alignas)\s*\("
_NOT_NAMES = re.compile(
    r"const|volatile|(un)?signed|void|bool|char|short|int|long|float|double|struct|enum|class|__\w+__|__restrict"
)
_QUALIFIERS = r"\b(?:const|volatile|struct|enum|class|typename|__grid_constant__)\b"


def code(request: Request) -> str:
    """All of the user's text, without comments and literals."""
    return _code(request.source, request.headers)


def _code(source: str, headers: tuple[tuple[str, str], ...]) -> str:
    text = "\n".join([source, *(text for _, text in headers)])
    return re.sub(COMMENT_OR_LITERAL, " ", text, flags=re.VERBOSE | re.DOTALL)


def _arguments(text: str, start: int) -> tuple[list[str], int]:
    """The comma-separated parts of the parenthesis that opens just before `start`, and where it ends."""
    parts = []
    rounds = angles = 0
    for match in re.compile(r"[(){}\[\]<>,]").finditer(text, start):
        mark = match[0]
        rounds += (mark in "({[") - (mark in ")}]")
        if rounds == 0:
            angles = max(0, angles + (mark == "<") - (mark == ">"))
        if rounds < 0 or (mark == "," and rounds == angles == 0):
            parts.append(text[start : match.start()])
            start = match.end()
        if rounds < 0:
            break
    return parts, start


def split(text: str) -> list[str]:
    """The parts of a list of C++ arguments."""
    return [part.strip() for part in _arguments(f"{text})", 0)[0] if part.strip()]


def _declared_at(text: str, start: int) -> tuple[str, list[str]] | None:
    """The name and the parameters of the kernel whose `__global__` ends at `start`."""
    opening = re.compile(rf"(?P<attribute>{_ATTRIBUTE})|(?P<name>\w+)\s*(?:<[^(){{}};]*>\s*)?\(|[;{{]")
    match = opening.search(text, start)
    while match and match["attribute"]:
        match = opening.search(text, _arguments(text, match.end())[1])
    return (match["name"], _arguments(text, match.end())[0]) if match and match["name"] else None


def _kernels(text: str) -> Iterator[tuple[str, list[str]]]:
    return filter(None, (_declared_at(text, keyword.end()) for keyword in re.finditer(r"\b__global__\b", text)))


class Declaration(NamedTuple):
    name: str  # with its namespaces
    template: list[str]  # its template parameters
    parameters: list[str]


def kernels(request: Request) -> list[Declaration]:
    """List the kernels that the text declares. Those in a macro, and instances of a template, are left out."""
    text = re.sub(r"^[ \t]*#(?:\\\n|[^\n])*", "", code(request), flags=re.MULTILINE)
    found, statement = [], 0
    scopes: list[str] = []
    for match in re.finditer(r"\bnamespace\b([\w\s:]*)\{|[{};]|\b__global__\b", text):
        if match[0] != "__global__":
            statement = match.end()
            if match[0].endswith("{"):
                scopes.append("".join((match[1] or "").split()))
            elif match[0] == "}":
                scopes = scopes[:-1]
        elif declared := _declared_at(text, match.end()):
            head = re.search(r"\btemplate\b\s*(?:<(.*)>)?", text[statement : match.start()], re.DOTALL)
            if head is None or (head[1] or "").strip():
                name, parameters = "::".join([*filter(None, scopes), declared[0]]), declared[1]
                parameters = [each for each in parameters if each.strip() not in ("", "void")]
                found.append(Declaration(name, split(head[1]) if head else [], parameters))
    return found


def only_kernel(request: Request) -> str:
    """The name of the source's one kernel or, if it has none itself, of its headers' one."""
    found = kernels(request._replace(headers=())) or kernels(request)
    names = list(dict.fromkeys(each.name for each in found))
    if len(names) != 1:
        has = f"has {len(names)} kernels: {', '.join(names)}" if names else "shows no __global__ function"
        raise TypeError(f"{request.label} {has}. Give the name of one: cudrv.kernel(source, name).")
    return names[0]


@functools.lru_cache(maxsize=8)
def _parameter_lists(source: str, headers: tuple[tuple[str, str], ...]) -> dict[str, list[list[str]]]:
    """Return the parameters in each declaration, by kernel. It is cached, since a build asks for every kernel."""
    found: dict[str, list[list[str]]] = {}
    for name, parts in _kernels(_code(source, headers)):
        found.setdefault(name, []).append(parts)
    return found


def kernel_names(request: Request) -> list[str]:
    """Unqualified names of what look like kernels."""
    return list(_parameter_lists(request.source, request.headers))


def plain_constants(text: str) -> set[str]:
    """The names that `text` declares as constants, and nowhere as variables in device memory."""

    def declared_after(keyword: str) -> set[str]:
        statements = re.findall(rf"\b{keyword}\b([^;{{}}]*+[;{{]?)", text)
        return {name for statement in statements for name in re.findall(r"\b(\w++)\s*+[=\[,;{]", statement)}

    return declared_after("const(?:expr)?") - declared_after("__(?:device|constant|managed)__")


def base_name(name: str) -> str:
    """Strip the namespaces and template arguments from a name, so that `ns::k<float, 4>` gives `k`."""
    count = 1
    while count:
        name, count = re.subn(r"<[^<>]*>", "", name)
    return str((re.findall(r"\w+", name) or [""])[-1])


def _parameter_name(declaration: str) -> str | None:
    declaration = re.sub(rf"=.*|\[.*|<.*>|\)\s*\(.*|{_QUALIFIERS}", " ", declaration, flags=re.DOTALL)
    words = re.findall(r"\w+(?:\s*::\s*\w+)*", declaration)
    if len(words) < 2 or not words[-1].isidentifier() or _NOT_NAMES.fullmatch(words[-1]):
        return None
    return str(words[-1])


def parameter_names(request: Request, name: str, count: int) -> list[str | None]:
    """Return a name for each of `count` parameters, or None where the kernel's declarations do not agree on one."""
    declared = _parameter_lists(request.source, request.headers).get(base_name(name), [])
    found = [parts for parts in declared if len(parts) == count]
    # A prototype may leave a name out, but so may the very overload that a cast selects.
    ignored = set() if "(" in name else {None}
    guesses = [{_parameter_name(parts[index]) for parts in found} - ignored for index in range(count)]
    return [names.pop() if len(names) == 1 else None for names in guesses]
