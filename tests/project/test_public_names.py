"""Pins the public names and their signatures. To accept a change, run this file with Python."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import cudrv

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = (
    "cudrv",
    "cudrv.state",
    "cudrv.table",
    "cudrv.nursery",
    "cudrv.remote",
    "cudrv.embed",
    "cudrv.dask",
    "cudrv.testing",
)
# Users are handed these, though they never name them.
RESULTS = {
    "cudrv._api.runtime": ["Stats"],
    "cudrv._api.timing": ["Timer", "Timing"],
    "cudrv._compile.model": ["Parameter"],
    "cudrv._device": ["Device"],
    "cudrv._graph": ["Graph"],
    "cudrv._kernels": ["Attributes"],
}


def signature(function):
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]))


def members(cls):
    """What cudrv's own classes define; what the interpreter adds differs between versions."""
    for base in cls.__mro__:
        if base.__module__.startswith("cudrv"):
            for name, member in vars(base).items():
                code = getattr(getattr(member, "fget", member), "__code__", None)
                written = code is not None and Path(code.co_filename).is_relative_to(cudrv.__path__[0])
                if not name.startswith("_") or (written and name.endswith("__") and name != "__annotate_func__"):
                    yield name


def describe(name, value):
    if inspect.isclass(value):
        yield f"class {name}"
        if issubclass(value, BaseException):
            yield f"    derives from {', '.join(base.__name__ for base in value.__bases__)}"
        fields = getattr(value, "_fields", ())
        for member in [*fields, *sorted(set(members(value)) - set(fields))]:
            yield from (f"    {line}" for line in describe(member, getattr(value, member)))
    else:
        yield name + signature(value) if inspect.isroutine(value) else name


def section(module_name):
    module = importlib.import_module(module_name)
    names = RESULTS.get(module_name) or sorted(module.__all__)
    return "\n".join([f"[{module_name}]", *(line for name in names for line in describe(name, getattr(module, name)))])


@pytest.mark.parametrize("module", [*MODULES, *RESULTS])
def test_names_and_signatures_are_the_pinned_ones(module):
    if module == "cudrv.dask":
        pytest.importorskip("distributed")
    (pinned,) = (part for part in PINNED.read_text().split("\n\n") if part.startswith(f"[{module}]"))
    assert section(module).splitlines() == pinned.splitlines(), __doc__


def words_to_explain(value):
    """A function's parameters, or a class's fields and the parameters of its constructor."""
    if inspect.isclass(value) and not issubclass(value, BaseException):
        return [*getattr(value, "_fields", ()), *words_to_explain(vars(value).get("__init__"))]
    parameters = inspect.signature(value).parameters if inspect.isfunction(value) else ()
    return [name for name in parameters if name not in ("self", "args", "kwargs") and name[0] != "_"]


def documentation_gaps(name, value):
    text = value.__doc__ or ""
    if not text or text.startswith(f"{name}("):  # the second is what a named tuple is given
        yield f"{name} has no docstring"
    yield from (
        f"{name} does not explain {word}" for word in words_to_explain(value) if not re.search(rf"\b{word}\b", text)
    )
    for member in set(members(value)) - set(getattr(value, "_fields", ())) if inspect.isclass(value) else ():
        found = getattr(value, member)
        if member.startswith("_") and member not in ("__getitem__", "__setitem__"):
            continue  # Python's protocols say what these do
        if inspect.isroutine(found) or isinstance(found, property):
            yield from documentation_gaps(f"{name}.{member}", found)
        elif member not in text:
            yield f"{name} does not explain {member}"


@pytest.mark.parametrize("module_name", [*MODULES, *RESULTS])
def test_each_name_has_a_docstring_that_explains_its_parameters(module_name):
    if module_name == "cudrv.dask":
        pytest.importorskip("distributed")
    module = importlib.import_module(module_name)
    names = set(RESULTS.get(module_name) or module.__all__) - {"__version__"}
    assert module.__doc__
    assert not [gap for name in sorted(names) for gap in documentation_gaps(name, getattr(module, name))]


def test_there_is_no_other_public_module(root):
    public = {f"cudrv.{path.stem}" for path in (root / "cudrv").glob("[a-z]*") if path.name != "py.typed"}
    assert public == set(MODULES[1:])


def test_a_state_has_its_documented_parts(state):
    parts = {name for name in vars(state) if not name.startswith("_")}
    assert parts == {"context", "device", "kernel_table", "memory_table", "remote"}


if __name__ == "__main__":
    PINNED.write_text("\n\n".join(map(section, [*MODULES, *RESULTS])) + "\n")
