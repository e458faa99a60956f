"""Which arguments of a kernel template are left out of its name, and which parameters decide them.

This reads the source text. A wrong guess can only choose the wrong instance, whose real signature refuses the call.
"""

import re
from typing import NamedTuple

from cudrv._compile import declarations
from cudrv._compile.request import Request

_NOISE = r"\b(?:const|volatile|typename|__restrict(?:__)?|__grid_constant__)\b|(?:(?:\b\w+)?\s*::\s*)"
_ELEMENT = r"(?:(?P<complex>complex)\s*<\s*(?P<real>\w+)\s*>|(?P<type>\w+))"
_POINTER = rf"{_ELEMENT}\s*(?P<stars>[*\s]*)\w*\s*(?P<array>\[.*)?"
_VIEW = rf"(?P<template>view|span|mdspan)\s*<\s*{_ELEMENT}\s*(?:,\s*(?P<rank>\w+)\s*>|[,>].*)\s*\w*"


class Clue(NamedTuple):
    """What one of a kernel's parameters says about a template argument."""

    position: int
    says: str  # "dtype", "real dtype" or "ndim"
    depth: int = 0  # of the lists around its arrays


class Unknown(NamedTuple):
    """A template parameter that the kernel's name leaves out."""

    name: str
    default: str | None
    clues: tuple[Clue, ...]


class Deduction(NamedTuple):
    stem: str  # the name, without its template arguments
    given: tuple[tuple[str, str], ...]  # names and values
    unknowns: tuple[Unknown, ...]
    parameters: tuple[str | None, ...]  # their names


def _clues(name: str, parameters: list[str]) -> tuple[Clue, ...]:
    clues = []
    for position, text in enumerate(parameters):
        text = re.sub(_NOISE, " ", text.partition("=")[0]).strip()
        depth = 0
        if match := re.fullmatch(_VIEW, text, re.DOTALL):
            if match["template"] == "view" and match["rank"] == name:
                clues.append(Clue(position, "ndim"))
        elif match := re.fullmatch(_POINTER, text, re.DOTALL):
            depth = match["stars"].count("*") + bool(match["array"]) - 1
        if match and depth >= 0 and name in (match["type"], match["real"]):
            clues.append(Clue(position, "real dtype" if match["complex"] else "dtype", depth))
    return tuple(clues)


def _may_be_several(request: Request, arguments: list[str]) -> bool:
    """Might one of them be a macro for more than one argument?"""
    text = "\n".join([declarations.code(request), *request.options])
    words = {word for argument in arguments for word in re.findall(r"[A-Za-z_]\w*", argument)}
    return any(re.search(rf"(?:define\s+|-D\s*|^){word}\b(?:\\\n|[^\n])*,", text, re.MULTILINE) for word in words)


def for_name(request: Request, name: str) -> Deduction | None:
    """Work out what each call must deduce, or return None if `name` leaves nothing to.

    After `k<...>`, the remaining arguments take their defaults if they all have one.
    """
    if (match := re.fullmatch(r"\s*((?:::)?[\w:\s]*\w)\s*(?:<(.*)>)?\s*", name, re.DOTALL)) is None:
        return None
    stem, given = match[1], declarations.split(match[2] or "")
    found = [each for each in declarations.kernels(request) if f"::{each.name}".endswith(f"::{stem.lstrip(':')}")]
    found = [each for each in found if each.name == stem.lstrip(":")] or found
    if len({(len(each.template), len(each.parameters)) for each in found}) != 1:
        return None
    template, parameters = found[-1].template, found[-1].parameters
    if len(given) >= len(template) or "..." in "".join(template + parameters):
        return None
    names = [(re.findall(r"\w+", each.partition("=")[0]) or [""])[-1] for each in template]
    # Only one of the declarations gives a default.
    defaults = [
        max(each.partition("=")[2].strip() for each in same) or None
        for same in zip(*(each.template for each in found), strict=True)
    ]
    unknowns = [Unknown(each, default, _clues(each, parameters)) for each, default in zip(names, defaults, strict=True)]
    unknowns = unknowns[len(given) :]
    if (match[2] is not None and all(each.default for each in unknowns)) or _may_be_several(request, given):
        return None
    keywords = declarations.parameter_names(request, stem, len(parameters))
    return Deduction(stem, tuple(zip(names, given, strict=False)), tuple(unknowns), tuple(keywords))
