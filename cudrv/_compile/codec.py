"""Binaries as plain data, for the disk cache and embedded modules. Neither unpickles anything.

Embedded modules of format 1 hold this form, so it may gain keys but never change them.
"""

from typing import Any

from cudrv._compile.model import (
    Binary,
    Checks,
    CType,
    Entry,
    Field,
    Indexing,
    Parameter,
    PointerUse,
    Site,
    Usage,
    Variable,
)

_TEXTS = ("compiler", "log", "ptx")


def describe(binary: Binary) -> dict[str, Any]:
    """Everything but the image, as JSON values."""
    return {
        "kernels": {
            name: (entry.symbol, [(p.position, p.name, p.element[:5], p.pointer, p.const) for p in entry.signature])
            for name, entry in binary.kernels.items()
        },
        "types": {name: [p.element for p in entry.signature] for name, entry in binary.kernels.items()},
        "grid_of_clusters": [name for name, entry in binary.kernels.items() if entry.grid_of_clusters],
        "usage": {name: entry.usage for name, entry in binary.kernels.items()},
        "variables": {name: (v.symbol, v.element[:5], v.shape, v.constant) for name, v in binary.variables.items()},
        "fixed": [name for name, variable in binary.variables.items() if variable.fixed],
        "stateful": binary.stateful,
        "prints": binary.prints,
        "has_statics": binary.has_statics,
        **({"checks": binary.checks} if binary.checks else {}),
        **{field: text for field in _TEXTS if (text := getattr(binary, field))},
    }


def _ctype(values: list[Any]) -> CType:
    ctype = CType(*values)
    indexing: Any = ctype.indexing
    target: Any = ctype.target
    fields: Any = ctype.fields
    return ctype._replace(
        fields=tuple(Field(name, offset, _ctype(each), tuple(shape)) for name, offset, each, shape in fields),
        target=target and _ctype(target),
        indexing=indexing and Indexing(tuple(indexing[0]), *indexing[1:]),
    )


def _usage(pointers: list[list[Any]], *rest: Any) -> Usage:
    usage = Usage(tuple(PointerUse(*use) for use in pointers), *rest)
    return usage._replace(samplers=tuple(usage.samplers))


def _checks(sites: list[list[Any]], words: list[list[int]], follows: bool, *names: list[str]) -> Checks:
    restored = tuple(site._replace(words=tuple(site.words)) for site in map(Site._make, sites))
    return Checks(restored, tuple((position, offset) for position, offset in words), follows, *map(tuple, names))


def restore(image: bytes, description: dict[str, Any]) -> Binary:
    types = description.get("types")  # in full, where "kernels" has only their first five values
    kernels = {
        name: Entry(
            symbol,
            tuple(Parameter(i, n, _ctype(types[name][i] if types else t), p, c) for i, n, t, p, c in signature),
            name in description.get("grid_of_clusters", ()),
            _usage(*description.get("usage", {}).get(name, Usage())),
        )
        for name, (symbol, signature) in description["kernels"].items()
    }
    variables = {
        name: Variable(symbol, CType(*element), tuple(shape), constant, name in description.get("fixed", ()))
        for name, (symbol, element, shape, constant) in description["variables"].items()
    }
    facts = description["stateful"], description["prints"], description.get("has_statics", True)
    checks = _checks(*description["checks"]) if "checks" in description else None
    return Binary(image, kernels, variables, *facts, checks, **{field: description.get(field, "") for field in _TEXTS})
