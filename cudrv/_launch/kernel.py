"""Kernel and Module: what users hold.

Nothing here is part of a reference cycle, so a module is unloaded as soon as its last holder is dropped.
"""

import contextlib
import math
import os
import weakref
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Self

from cudrv import _config
from cudrv._compile.program import Program, from_source
from cudrv._host import Array
from cudrv._launch.boot import define, get_state
from cudrv._launch.memo import NOTHING, Launcher, remember
from cudrv._launch.shape import Extent, Shape, SharedBytes, byte_count, dims

if TYPE_CHECKING:  # these bring in the whole runtime, which defining a kernel does not need
    from cudrv._compile.builds import Build
    from cudrv._compile.model import Binary, Parameter
    from cudrv._kernels import Attributes, Loaded
    from cudrv._launch.bound import Bound, Launch
    from cudrv.state import State


class _Code:
    """One program with one set of variables in each state. It is the holder of its kernel table entries."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.ahead: Build | None = None  # for an architecture that the user named
        define(self, program)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, (self.program,)

    def binary(self) -> "Binary":
        return get_state().kernel_table.entry(self, self.program).build.wait()

    def load(self, current: "State") -> "Loaded":
        return current.kernel_table.load(current.kernel_table.entry(self, self.program))


class _Cache:
    """A kernel's launches in one state."""

    def __init__(self, bound: "Bound") -> None:
        self.bound = bound
        self.launches: dict[Hashable, Launch] = {}  # by shape, and by what the user wrote
        self.launchers: dict[Hashable, Launcher] = {}  # by what the user wrote


class Kernel:
    """A CUDA C++ kernel, from `cudrv.kernel` or a module."""

    __module__ = "cudrv"

    def __init__(self, _code: _Code, _name: str) -> None:
        self._code = _code
        self._name = _name
        self._caches: dict[tuple[int, bool], _Cache] = {}  # by device, and whether the state is the global one
        # Those of the state that was last asked for. Called under another, they find their counterparts.
        self._launches: dict[Hashable, Launch] = {}
        self._launchers: dict[Hashable, Launcher] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._code, self._name)

    def __repr__(self) -> str:
        return f"<Kernel {self._name}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def signature(self) -> "tuple[Parameter, ...]":
        """The parameters, as the compiler sees them."""
        binary = self._code.binary() if self._code.ahead is None else self._code.ahead.wait()
        return binary.kernels[self._name].signature

    @property
    def attributes(self) -> "Attributes":
        """Registers, memory and the thread limit, on the current device."""
        return self._cache().bound.function.attributes

    def compile(self, arch: str | None = None) -> Self:
        """Build now: for the current device or, with no need of a GPU, for an `arch` such as "sm_90"."""
        if arch is None:
            self._code.binary()
        else:
            from cudrv._compile.cuda import CudaTarget

            build = self._code.program.start(CudaTarget(arch))
            build.wait()
            self._code.ahead = build
        return self

    def _cache(self) -> _Cache:
        current = get_state()
        # A cache keeps its state alive, so a newer state on the same device takes its place.
        key = (current.device.ordinal, current._is_global())
        cache = self._caches.get(key)
        if cache is None or cache.bound.state is not current:
            from cudrv._launch.bound import Bound

            code, name, this = self._code, self._name, weakref.ref(self)

            def relaunch(shape: Shape) -> "Launch":
                return (this() or Kernel(code, name))._launch(shape)

            cache = self._caches[key] = _Cache(Bound(current, code, code.program, name, relaunch))
        self._launches, self._launchers = cache.launches, cache.launchers
        return cache

    def _launch(self, shape: Shape) -> "Launch":
        cache = self._cache()
        launch = cache.launches.get(shape)
        if launch is None:
            remember(cache.launches, shape, launch := cache.bound.shaped(shape))
        return launch

    def _recall(self, key: Hashable, stream: object, uses: Iterable[object]) -> Launcher | None:
        try:
            if stream is None and uses is NOTHING:
                return self._launchers.get(key)
            launch = self._launches.get(key)
        except TypeError:
            return None
        return None if launch is None else launch.on(stream, uses)

    def _launcher(
        self, key: Hashable, shape: Shape, stream: object = None, uses: Iterable[object] = NOTHING
    ) -> Launcher:
        """`key` is what the user wrote, under which the result is found next time."""
        if stream is not None or uses is not NOTHING:
            launch = self._launch(shape)
            with contextlib.suppress(TypeError):
                remember(self._cache().launches, key, launch)
            return launch.on(stream, uses)
        launchers = self._cache().launchers
        launcher = launchers.get(shape) or self._launch(shape).launcher()
        remember(launchers, shape, launcher)
        with contextlib.suppress(TypeError):  # lists work too, only more slowly
            remember(launchers, key, launcher)
        return launcher

    def __getitem__(self, grid_and_block: tuple[Extent, Extent]) -> Launcher:
        try:
            return self._launchers[grid_and_block]
        except (KeyError, TypeError):
            pass
        if not isinstance(grid_and_block, tuple) or len(grid_and_block) != 2:
            raise TypeError("Launch with k[grid, block](...). For shared memory or a stream, use k.configure.")
        grid, block = grid_and_block
        return self._launcher(grid_and_block, Shape(dims(grid, "grid"), dims(block, "block")))

    def __call__(self, *args: object) -> None:
        raise TypeError(f"A launch needs a shape: {self._name}[grid, block](...) or {self._name}.over(n)(...).")

    def configure(
        self,
        grid: Extent,
        block: Extent,
        *,
        shared: int = 0,
        stream: object = None,
        uses: Iterable[object] = NOTHING,
        cooperative: bool = False,
        cluster: Extent | None = None,
    ) -> Launcher:
        """`k[grid, block]` with options. `shared` is the dynamic shared memory of a block, in bytes."""
        key = ("configure", grid, block, shared, cooperative, cluster)
        if launcher := self._recall(key, stream, uses):
            return launcher
        clustered = None if cluster is None else dims(cluster, "cluster")
        shape = Shape(dims(grid, "grid"), dims(block, "block"), byte_count(shared), bool(cooperative), clustered)
        return self._launcher(key, shape, stream, uses)

    def over(
        self,
        n: Extent,
        *,
        block: Extent | None = None,
        shared: SharedBytes = 0,
        grid_stride: bool = False,
        stream: object = None,
        uses: Iterable[object] = NOTHING,
    ) -> Launcher:
        """Cover `n` (x first) with threads. The block size is chosen by occupancy, unless it is given.

        With `grid_stride` the grid is capped at what fills the device. `shared` may be a function of the number
        of threads in a block.
        """
        key = None if callable(shared) else ("over", n, block, shared, grid_stride)
        if launcher := self._recall(key, stream, uses):
            return launcher
        extent, bound = dims(n, "n"), self._cache().bound
        shaper, exclusively = bound.shaper, bound.memory.exclusively

        def bytes_for(threads: int) -> int:
            """Never called under the lock, since it may run the user's code."""
            return byte_count(shared(threads) if callable(shared) else shared)

        if block is None:
            needs = {size: bytes_for(size) for size in shaper.candidates()} if callable(shared) else bytes_for(0)
            lengths = shaper.spread(exclusively(lambda: shaper.best_threads(needs)), extent)
        else:
            lengths = dims(block, "block")
        nbytes = bytes_for(math.prod(lengths))
        shape = exclusively(lambda: shaper.cover(extent, lengths, nbytes, grid_stride))
        return self._launcher(key or shape, shape, stream, uses)


class Module:
    """Kernels that share one set of `__device__` and `__constant__` variables."""

    __module__ = "cudrv"

    def __init__(self, _program: Program) -> None:
        self._code = _Code(_program)
        self._kernels = {name: Kernel(self._code, name) for name in _program.names}

    def __repr__(self) -> str:
        return f"<Module of {', '.join(self._kernels)}>"

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(f"{name!r} is not among this module's names. {_config.suggest(str(name), self._kernels)}")
        return self._kernels[name]

    def get(self, symbol: str) -> Array:
        """A copy of a variable, as the launches so far leave it."""
        from cudrv._launch import variables

        current = get_state()
        return variables.read(current._memory, self._code.load(current), symbol)

    def set(self, symbol: str, array: object) -> None:
        """Write a whole variable, for the launches that follow."""
        from cudrv._launch import variables

        current = get_state()
        variables.write(current._memory, self._code.load(current), symbol, array)


def module(
    source: str | os.PathLike[str],
    names: Iterable[str],
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
) -> Module:
    """Several kernels from one source. See `kernel`."""
    return Module(from_source(source, names, options, include_dirs, compiler))


def kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
) -> Kernel:
    """The kernel with the C++ name `name`, from text or a Path. It builds in the background."""
    if not isinstance(name, str):
        raise TypeError(f"name must be one kernel's name, not a {type(name).__name__}. For several, use cudrv.module.")
    return module(source, [name], options=options, include_dirs=include_dirs, compiler=compiler)[name]
