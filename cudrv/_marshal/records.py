"""Comparing a record dtype or a ctypes structure with a C++ struct, field by field.

Both are reduced to what lies at each offset, so types with the same bytes agree however they are nested.
"""

import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cudrv._compile.model import FLOAT8, CType

_LANE_NAMES = ("x", "y", "z", "w")
_CHARACTERS = np.dtype("S1")


class _Run(NamedTuple):
    """Numbers of one type, side by side."""

    path: str
    offset: int
    nbytes: int
    lanes: tuple[np.dtype[Any], ...]  # the types that will do; none where any bytes will
    title: str


def _lane(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return {"S": _CHARACTERS, "U": np.dtype("u4"), "m": np.dtype("i8"), "M": np.dtype("i8")}.get(dtype.kind, dtype)


def _lanes_for(ctype: CType) -> tuple[np.dtype[Any], ...]:
    """Return the dtypes that will do for one lane of a field, or none if any bytes will."""
    width = ctype.size // ctype.lanes
    if ctype.kind in ("char", "pointer") or ctype.name.startswith("enum "):  # their signs mean nothing, or are unknown
        return np.dtype(f"i{width}"), np.dtype(f"u{width}"), *[_CHARACTERS] * (ctype.kind == "char")
    if ctype.kind in FLOAT8:
        return ctype.dtype, np.dtype(np.uint8)
    return () if ctype.kind == "struct" else (_lane(ctype.dtype),)


def _paths(path: str, shape: tuple[int, ...]) -> Iterator[tuple[int, str]]:
    return enumerate(path + "".join(f"[{each}]" for each in index) for index in np.ndindex(shape))


def _declared_runs(ctype: CType, path: str, base: int, places: dict[str, set[int]]) -> Iterator[_Run]:
    """Flatten a C++ struct into runs. `places` gathers the offsets at which each field's name occurs."""
    for name, offset, inner, shape in ctype.fields:
        places.setdefault(name, set()).add(at := base + offset)
        if inner.fields:
            for index, each in _paths(path + name, shape):
                yield from _declared_runs(inner, f"{each}.", at + index * inner.size, places)
        else:
            title = inner.name + "".join(f"[{length}]" for length in shape)
            yield _Run(path + name, at, inner.size * math.prod(shape), _lanes_for(inner), title)


def _given_runs(dtype: np.dtype[Any], path: str, base: int, names: list[tuple[str, int]]) -> Iterator[_Run]:
    """Flatten a dtype into runs. `names` gathers each field's name, with its offset."""
    if dtype.base.fields is None:
        yield _Run(
            path, base, dtype.itemsize, (_lane(dtype.base),), str(dtype.base) + "".join(f"[{n}]" for n in dtype.shape)
        )
        return
    for index, each in _paths(path, dtype.shape):
        for name in dtype.base.names or ():
            inner, offset = dtype.base.fields[name][:2]
            names.append((name, at := base + index * dtype.base.itemsize + offset))
            yield from _given_runs(inner, f"{each}.{name}" if each else name, at, names)


def _covers(given: list[_Run], wanted: _Run) -> bool:
    """Do the given runs fill the wanted one with numbers of a type that will do?"""
    reached, end = wanted.offset, wanted.offset + wanted.nbytes
    for run in given:
        if run.offset <= reached < run.offset + run.nbytes and reached < end:
            (lane,) = run.lanes
            if lane in wanted.lanes and not (reached - run.offset) % lane.itemsize:
                reached = run.offset + run.nbytes
    return reached >= end


def _found_instead(given: list[_Run], wanted: _Run) -> str:
    there = [run for run in given if -run.nbytes < run.offset - wanted.offset < wanted.nbytes]
    runs = [run for run in given if run.path == wanted.path] or there[:2]
    found = " and ".join(f"{run.title}{f' `{run.path}`' * bool(run.path)} at offset {run.offset}" for run in runs)
    return found or "nothing there"


@functools.lru_cache(256)
def difference(struct: CType, dtype: np.dtype[Any]) -> str | None:
    """Return a phrase about the first way in which a native `dtype` does not suit one lane of `struct`, or None."""
    size = struct.size // struct.lanes
    if struct.fields and not (dtype.type is np.void and dtype.fields is None):  # bare bytes claim nothing
        places: dict[str, set[int]] = {}
        names: list[tuple[str, int]] = []
        declared = list(_declared_runs(struct, "", 0, places))
        given = sorted(_given_runs(dtype, "", 0, names), key=lambda run: run.offset)
        problems = [
            (
                run.offset,
                f"its field `{run.path}` is {run.title} at offset {run.offset}, but got {_found_instead(given, run)}",
            )
            for run in declared
            if run.lanes and not _covers(given, run)
        ]
        in_vectors = {at for run in declared for lane in run.lanes for at in _inside_vector(run, lane.itemsize)}
        problems += [
            (min(offset, own), f"its field `{name}` is at offset {own}, but got `{name}` at offset {offset}")
            for name, offset in names
            if name in places and offset not in places[name] and not (name in _LANE_NAMES and offset in in_vectors)
            for own in [min(places[name])]
        ]
        if problems:
            return min(problems, key=lambda problem: problem[0])[1]
    return None if dtype.itemsize == size else f"it takes {size} bytes, but got a struct of {dtype.itemsize}"


def _inside_vector(run: _Run, width: int) -> range:
    """The offsets of a vector's lanes, which have the names x, y, z and w too."""
    return range(run.offset, run.offset + run.nbytes * (run.nbytes > width), width)


@functools.lru_cache(64)
def dtype_of(ctype: Any) -> np.dtype[Any]:
    """Return the dtype of a ctypes type. NumPy cannot give it if the type holds pointers or bit-fields."""
    if issubclass(ctype, ctypes.Array):
        element, length = getattr(ctype, "_type_"), getattr(ctype, "_length_")  # noqa: B009 (they are public in ctypes)
        return np.dtype((dtype_of(element), (length,)))
    if issubclass(ctype, ctypes.Union):
        return np.dtype(f"V{ctypes.sizeof(ctype)}")
    if issubclass(ctype, ctypes.Structure):
        members = [each for base in reversed(ctype.__mro__) for each in vars(base).get("_fields_", ())]
        whole = {name: inner for name, inner, *bits in members if not bits}
        formats, offsets = list(map(dtype_of, whole.values())), [getattr(ctype, name).offset for name in whole]
        return np.dtype({"names": [*whole], "formats": formats, "offsets": offsets, "itemsize": ctypes.sizeof(ctype)})
    code = getattr(ctype, "_type_", None)
    if not isinstance(code, str) or code in "zZO":  # a pointer
        return np.dtype(np.uint64)
    return np.dtype(np.int32 if code == "u" else ctype)
