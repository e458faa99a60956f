"""What a PTX text says about its module: kernels, variables and their initial values."""

import re
from typing import NamedTuple

_VARIABLE = re.compile(
    r"^(?:\.(?:visible|weak|common)\s+)?\.(?P<space>global|const)\s+(?:\.attribute\([^)]*\)\s+)?"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+(?P<symbol>[\w$]+)"
    r"(?:\[(?P<count>\d+)\])?\s*(?:=\s*(?P<value>[^;]*))?;",
    re.MULTILINE,
)

_MANGLED_TYPES = {
    "b": "bool",
    "c": "char",
    "a": "signed char",
    "h": "unsigned char",
    "f": "float",
    "d": "double",
    "s": "short",
    "i": "int",
    "l": "long",
    "x": "long long",
    "t": "unsigned short",
    "j": "unsigned int",
    "m": "unsigned long",
    "y": "unsigned long long",
}


class Global(NamedTuple):
    symbol: str
    size: int
    alignment: int
    constant: bool
    width: int  # of one item of `value`, in bytes
    value: str

    @property
    def words(self) -> list[int]:
        """The initial value as 64-bit words. PTX leaves out trailing zeros."""
        items = (int(item) % 256**self.width for item in re.findall(r"-?\d+", self.value))
        data = b"".join(item.to_bytes(self.width, "little") for item in items)
        return [int.from_bytes(data[start : start + 8], "little") for start in range(0, self.size, 8)]


def variables(ptx: str) -> dict[str, Global]:
    found = {}
    for match in _VARIABLE.finditer(ptx):
        width = int(match["bits"]) // 8
        found[match["symbol"]] = Global(
            match["symbol"],
            width * int(match["count"] or 1),
            int(match["alignment"] or width),
            match["space"] == "const",
            width,
            match["value"] or "",
        )
    return found


def without_variables(ptx: str, prefix: str) -> str:
    return _VARIABLE.sub(lambda match: "" if match["symbol"].startswith(prefix) else match[0], ptx)


def kernels(ptx: str) -> set[str]:
    return set(re.findall(r"^(?:\.(?:visible|weak)\s+)?\.entry\s+([\w$]+)", ptx, re.MULTILINE))


def grid_of_clusters(ptx: str, symbol: str) -> bool:
    return re.search(rf"\.entry\s+{re.escape(symbol)}\s*\([^{{]*\.blocksareclusters", ptx) is not None


def refers_to(ptx: str, symbol: str) -> bool:
    """Whether the variable is mentioned beyond its own definition."""
    name = re.escape(symbol)
    return len(re.findall(rf"{name}(?![\w$])(?<![\w$.%]{name})", ptx)) > 1


def prints(ptx: str) -> bool:
    return re.search(r"\b(vprintf|__assertfail|__assert_fail)\b", ptx) is not None


def scopes(symbol: str) -> tuple[list[str], str]:
    """The leading names of a mangled symbol, as source code would qualify them, and the rest of it."""
    if not symbol.startswith("_Z"):
        return [symbol], ""
    nested = symbol.startswith("_ZN")
    rest = symbol[2 + nested :]
    names: list[str] = []
    while (nested or not names) and (match := re.match(r"L?(\d+)", rest)):
        end = match.end() + int(match[1])
        names.append(rest[match.end() : end])
        rest = rest[end:]
    return [name for name in names if not name.startswith(("_GLOBAL__N_", "_INTERNAL_"))], rest


def variable_name(symbol: str) -> str | None:
    """As source code outside any scope would write it. None for a function's static, or a template's instance."""
    names, rest = scopes(symbol)
    return "::".join(names) if names and rest in ("", "E") else None


def instance_name(symbol: str) -> str | None:
    """`vt<int, 4>`, for a variable template's instance whose arguments are numbers or types with plain names."""
    names, rest = scopes(symbol)
    if not names or not rest.startswith("I"):
        return None
    arguments, rest = [], rest[1:]
    code = f"[{''.join(_MANGLED_TYPES)}]"
    while match := re.match(rf"L(?![fd])({code})(n?\d+)E|(\d+)|{code}", rest):
        end = match.end() + int(match[3] or 0)
        if match[1] == "b":
            arguments.append("false" if match[2] == "0" else "true")
        elif match[1]:
            arguments.append(match[2].replace("n", "-"))
        else:
            arguments.append(rest[match.end() : end] or _MANGLED_TYPES[match[0]])
        rest = rest[end:]
    return f"{'::'.join(names)}<{', '.join(arguments)}>" if arguments and rest in ("E", "EE") else None
