"""Guesses from the source text. No check of an argument may depend on them."""

import re
from collections.abc import Iterator

from cudrv._compile.model import Request
from cudrv._compile.snapshot import COMMENT_OR_LITERAL

_ATTRIBUTE = r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__|__align__|alignas)\s*\("
_NOT_NAMES = re.compile(
    r"const|volatile|(un)?signed|void|bool|char|short|int|long|float|double|struct|enum|class|__\w+__|__restrict"
)
_QUALIFIERS = r"\b(?:const|volatile|struct|enum|class|typename|__grid_constant__)\b"


def code(request: Request) -> str:
    """All of the user's text, without comments and literals."""
    text = "\n".join([request.source, *(text for _, text in request.headers)])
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


def _kernels(text: str) -> Iterator[tuple[str, list[str]]]:
    opening = re.compile(rf"(?P<attribute>{_ATTRIBUTE})|(?P<name>\w+)\s*(?:<[^(){{}};]*>\s*)?\(|[;{{]")
    for keyword in re.finditer(r"\b__global__\b", text):
        match = opening.search(text, keyword.end())
        while match and match["attribute"]:
            match = opening.search(text, _arguments(text, match.end())[1])
        if match and match["name"]:
            yield match["name"], _arguments(text, match.end())[0]


def kernel_names(request: Request) -> list[str]:
    """Unqualified names of what look like kernels."""
    return list(dict.fromkeys(name for name, _ in _kernels(code(request))))


def plain_constant(text: str, name: str) -> bool:
    """Whether `text` declares `name` as a constant, and nowhere as a variable in device memory."""
    declarator = rf"\b[^;{{}}]*\b{re.escape(name)}\s*[=\[,;{{]"
    on_device = re.search(rf"\b__(device|constant|managed)__{declarator}", text)
    return not on_device and re.search(rf"\bconst(expr)?{declarator}", text) is not None


def base_name(name: str) -> str:
    """`k` for `ns::k<float, 4>`."""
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
    """A name for each of `count` parameters, where the kernel's declarations agree on one."""
    wanted = base_name(name)
    found = [parts for kernel, parts in _kernels(code(request)) if kernel == wanted and len(parts) == count]
    # A prototype may leave a name out, but so may the very overload that a cast selects.
    ignored = set() if "(" in name else {None}
    guesses = [{_parameter_name(parts[index]) for parts in found} - ignored for index in range(count)]
    return [names.pop() if len(names) == 1 else None for names in guesses]
