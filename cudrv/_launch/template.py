"""A kernel template, whose arguments are deduced at each call. Each instance is a kernel of its own.

A template's launcher is a `functools.partial` around the launcher of the instance that it last used. That one has
learnt only calls for which it was deduced, so a warm call deduces nothing. Any other call reaches the general path,
which asks `_Choice` for the right instance first.

Nothing here is part of a reference cycle, so a module is unloaded as soon as its last holder is dropped.
"""

import functools
import os
import re
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from cudrv._compile.deduction import Clue, Deduction, Unknown, for_name
from cudrv._compile.program import SourceProgram
from cudrv._compile.request import Request
from cudrv._errors import CompileError
from cudrv._launch import keywords
from cudrv._launch.code import Code
from cudrv._launch.kernel import NOTHING, Kernel, extent_of
from cudrv._launch.memo import Launcher, remember
from cudrv._shape import Extent, SharedBytes, cannot_change
from cudrv._signals import reraise_if_signalled

if TYPE_CHECKING:
    from cudrv._launch.plan import Target

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
# By the name of a dtype: the C++ type, and the header that defines it.
_TYPES = {
    "bool": ("bool", ""),
    **{f"int{bits}": ("signed " * (bits == 8) + name, "") for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": (f"unsigned {name}", "") for bits, name in _INTEGERS.items()},
    "float16": ("__half", "<cuda_fp16.h>"),
    "float32": ("float", ""),
    "float64": ("double", ""),
    "bfloat16": ("__nv_bfloat16", "<cuda_bf16.h>"),
    "float8_e4m3fn": ("__nv_fp8_e4m3", "<cuda_fp8.h>"),
    "float8_e5m2": ("__nv_fp8_e5m2", "<cuda_fp8.h>"),
    "float8_e8m0fnu": ("__nv_fp8_e8m0", "<cuda_fp8.h>"),
    "complex64": ("cuda::std::complex<float>", "<cuda/std/complex>"),
    "complex128": ("cuda::std::complex<double>", "<cuda/std/complex>"),
}
_REALS = {"complex64": "float32", "complex128": "float64"}
_HEADERS = dict(_TYPES.values())


def _evidence(clue: Clue, value: Any) -> str | None:
    """Return what an argument says of a clue: a dtype's name, or a number of dimensions. None if it is no array."""
    from cudrv._array.like import shape_and_dtype
    from cudrv._foreign import torch
    from cudrv._marshal.promises import Promise

    value = value.array if type(value) is Promise else value
    if clue.depth:
        items = value if isinstance(value, list | tuple) else ()
        return next(filter(None, (_evidence(clue._replace(depth=clue.depth - 1), item) for item in items)), None)
    if value is None or (found := shape_and_dtype(value)) is None:
        return None
    if clue.says == "ndim":
        return str(len(found[0]))
    name = str(value.dtype).removeprefix("torch.") if torch.is_tensor(value) else _name_of(found[1])
    return _REALS.get(name, name) if clue.says == "real dtype" else name


@functools.lru_cache(256)
def _name_of(dtype: Any) -> str:
    return str(dtype.newbyteorder("="))


class _Instances:
    """A template's instances so far. `identity` is that of the template which this is an unpickled copy of."""

    def __init__(self, request: Request, deduction: Deduction, identity: bytes | None) -> None:
        self.request, self.deduction, self._copied = request, deduction, identity is not None
        self.identity = identity or os.urandom(16)
        self.forward = keywords.forwarder(deduction.stem, deduction.parameters, {})
        self._kernels: dict[tuple[str | None, ...], Kernel] = {}

    def _example(self) -> str:
        stem, given, unknowns, _ = self.deduction
        return f"{stem}<{', '.join([*(value for _, value in given), *(each.name for each in unknowns)])}>"

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for asking a template for something that only an instance has."""
        left = ", ".join(each.name for each in self.deduction.unknowns)
        raise CompileError(
            f"{self.request.names[0]!r} is a template, which has no {what} until a call decides {left}. Or give every "
            f"template argument in its name: {self._example()}."
        )

    def _deduce(self, unknown: Unknown, args: tuple[object, ...]) -> str | None:
        """Return the C++ text of one template argument for a call, or None for its default."""
        names = self.deduction.parameters
        said = {
            found: names[clue.position] or f"argument {clue.position}"
            for clue in reversed(unknown.clues)
            if (found := _evidence(clue, args[clue.position])) is not None
        }
        found = next(iter(said), None)
        if len(said) == 1 and found is not None and (found.isdigit() or found in _TYPES):
            return _TYPES[found][0] if found in _TYPES else found
        if not said and unknown.default:
            return None
        title = f"The template argument {unknown.name} of {self.deduction.stem} cannot be deduced"
        advice = f"Give it in the name, after any that come before it: {self._example()}."
        if not unknown.clues:
            raise CompileError(f"{title}, since no array's dtype or number of dimensions decides it. {advice}")
        if len(said) > 1:
            arrays = " and ".join(f"{value} for {name}" for value, name in reversed(said.items()))
            raise TypeError(f"{title}: it is {arrays}. Make those arrays agree.")
        if found is not None:
            raise TypeError(f"{title}: {said[found]} has the dtype {found}, which names no C++ type. {advice}")
        places = " or ".join(names[clue.position] or f"argument {clue.position}" for clue in unknown.clues)
        raise TypeError(f"{title}: {places} would decide it, but got no array. Pass one, or else: {advice}")

    def kernel_for(self, args: tuple[object, ...]) -> Kernel:
        """Return the instance that suits a call's arguments."""
        deduction = self.deduction
        names = [name or f"argument {position}" for position, name in enumerate(deduction.parameters)]
        keywords.check_count(deduction.stem, names, args)
        values = tuple([self._deduce(unknown, args) for unknown in deduction.unknowns])
        return self._kernels.get(values) or self._kernels.setdefault(values, self._instantiate(values))

    def _instantiate(self, values: tuple[str | None, ...]) -> Kernel:
        stem, given, unknowns, _ = self.deduction
        chosen = dict(given)
        last = max((index for index, value in enumerate(values) if value), default=-1)
        for unknown, value in zip(unknowns[: last + 1], values, strict=False):
            # A default before a deduced argument must be written out, and may speak of the earlier ones.
            chosen[unknown.name] = value or re.sub(r"\w+", lambda m: chosen.get(m[0], m[0]), unknown.default or "")
        name = f"{stem}<{', '.join(chosen.values())}>"
        headers = tuple(dict.fromkeys(header for value in values if (header := _HEADERS.get(value or ""))))
        request = self.request._replace(names=(name,), preincludes=headers + self.request.preincludes)
        return Kernel(Code(SourceProgram(request), self.identity + name.encode() if self._copied else None), name)


class _Choice:
    """Finds the instance for a call, and points `launcher` at it. `launcher_in` gives an instance its shape."""

    def __init__(self, instances: _Instances, launcher_in: Callable[[Kernel], Any], launcher: Any) -> None:
        self._instances, self._launcher_in, self._launcher = instances, launcher_in, weakref.ref(launcher)

    def __call__(self, args: tuple[object, ...]) -> "Target":
        target: Target = self._launcher_in(self._instances.kernel_for(args)).__self__
        if (launcher := self._launcher()) is not None:
            launcher.__setstate__((target.choosing(self).launcher(), (), {}, None))
        return target


class _Undecided:
    """Stands in for a `Target` until the first call."""

    def __init__(self, forward: Any, choose: _Choice, stream: object = None, uses: Iterable[object] = NOTHING) -> None:
        self._forward, self._choose, self._stream, self._uses = forward, choose, stream, uses

    def on(self, stream: object, uses: Iterable[object]) -> "_Undecided":
        return _Undecided(self._forward, self._choose, stream, uses)

    def launcher(self) -> Launcher:
        return MethodType(self._forward, self)

    def call(self, args: tuple[object, ...]) -> None:
        self._choose(args).on(self._stream, self._uses).launcher()(*args)


class Template(Kernel):
    def __init__(self, request: Request, deduction: Deduction, identity: bytes | None = None) -> None:
        self._name = request.names[0]
        self._instances = _Instances(request, deduction, identity)
        self._launchers = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._instances.request, self._instances.identity)

    def _binary(self, wanted: str) -> NoReturn:
        self._instances.refuse(wanted)

    @property
    def attributes(self) -> NoReturn:
        self._instances.refuse("attributes")

    def compile(self, arch: str | None = None) -> NoReturn:
        self._instances.refuse("code")

    def _dispatcher(
        self, key: Hashable, launcher_in: Callable[[Kernel], Launcher], stream: object, uses: Iterable[object]
    ) -> Launcher:
        """Return the launcher for a shape, which passes each call on to the right instance."""
        launcher: Any = self._recall(key)
        if launcher is None:
            launcher = functools.partial(print)
            first = _Undecided(self._instances.forward, _Choice(self._instances, launcher_in, launcher))
            launcher.__setstate__((first.launcher(), (), {}, None))
            if key is not None and cannot_change(key):
                remember(self._launchers, key, launcher)
        if stream is not None or uses is not NOTHING:
            launcher = launcher.func.__self__.on(stream, uses).launcher()
        return launcher  # type: ignore[no-any-return]

    def __getitem__(self, grid_and_block: tuple[Extent, Extent]) -> Launcher:
        try:
            return self._launchers[grid_and_block]
        except (KeyError, TypeError) as error:
            reraise_if_signalled(error)
        return self._dispatcher(grid_and_block, lambda kernel: kernel[grid_and_block], None, NOTHING)

    def configure(
        self,
        grid: Extent,
        block: Extent,
        *,
        shared: int | None = None,
        stream: object = None,
        uses: Iterable[object] = NOTHING,
        cooperative: bool = False,
        cluster: Extent | None = None,
    ) -> Launcher:
        return self._dispatcher(
            ("configure", grid, block, shared, cooperative, cluster),
            lambda kernel: kernel.configure(grid, block, shared=shared, cooperative=cooperative, cluster=cluster),
            stream,
            uses,
        )

    def over(
        self,
        n: object,
        *,
        block: Extent | None = None,
        shared: SharedBytes | None = None,
        grid_stride: bool = False,
        stream: object = None,
        uses: Iterable[object] = NOTHING,
        cooperative: bool = False,
    ) -> Launcher:
        extent = n if type(n) is int else extent_of(n)
        return self._dispatcher(
            None if callable(shared) else ("over", extent, block, shared, grid_stride, cooperative),
            lambda kernel: kernel.over(
                extent, block=block, shared=shared, grid_stride=grid_stride, cooperative=cooperative
            ),
            stream,
            uses,
        )


def _restore(request: Request, identity: bytes) -> Template:
    """Unpickle a template. Stored pickles call this by name."""
    deduction = for_name(request, request.names[0])
    assert deduction is not None
    return Template(request, deduction, identity)
