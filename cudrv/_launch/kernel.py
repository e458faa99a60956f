"""Kernel: what users hold. It remembers a launcher for each way in which they write a shape.

Nothing here is part of a reference cycle, so a module is unloaded as soon as its last holder is dropped.
"""

import math
import weakref
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Self

from cudrv import _current, _timers
from cudrv._launch.boot import get_runtime, get_state
from cudrv._launch.code import Code
from cudrv._launch.memo import Launcher, remember
from cudrv._shape import Dims, Extent, Shape, SharedBytes, byte_count, cannot_change, dims
from cudrv._signals import reraise_if_signalled

if TYPE_CHECKING:  # these bring in the whole runtime, which defining a kernel does not need
    from cudrv._compile.model import Binary, Parameter
    from cudrv._kernels import Attributes
    from cudrv._launch.plan import LaunchPlan, Target

_Code = Code  # the name in pickles of format 1
NOTHING = ()  # the default of `uses`


class Kernel:
    """A CUDA C++ kernel, from `cudrv.kernel` or a module. There are three ways to launch it:

        k[grid, block](a, out, n)
        k.over(n)(a, out, n)  # at least n threads, in a shape that is chosen for you
        k.configure(grid, block, shared=4096, stream=stream)(a, out, n)

    Arguments go by position or by their C++ names, and are checked against `signature`. A plain NumPy array is copied
    in each call, and has its results when the call returns. A call with only resident arrays returns at once.

    A kernel pickles, so it can be sent to other processes.
    """

    __module__ = "cudrv"

    def __init__(self, _code: Code, _name: str) -> None:
        self._code = _code
        self._name = _name
        # By device, and whether the state is the global one. Each has its launchers, by what the user wrote.
        self._plans: dict[tuple[int, bool], tuple[LaunchPlan, dict[Hashable, Launcher]]] = {}
        # Those of the plan that was last asked for. Called under another state, they find their counterparts.
        self._launchers: dict[Hashable, Launcher] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._code, self._name)

    def __repr__(self) -> str:
        return f"<Kernel {self._name}>"

    @property
    def name(self) -> str:
        """The C++ name that it was given, or that was found in its source."""
        return self._name

    @property
    def signature(self) -> "tuple[Parameter, ...]":
        """Its parameters as the compiler sees them, each with `name`, `ctype`, `dtype`, `pointer` and `const`.

        It waits for the build.
        """
        return self._binary("signature").kernels[self._name].signature

    @property
    def log(self) -> str:
        """The compiler's output. It is empty for code that was built ahead of time."""
        return self._binary("log").log

    @property
    def ptx(self) -> str:
        """The PTX of the kernel's whole module. It is empty for code that was built ahead of time."""
        return self._binary("ptx").ptx

    def _binary(self, wanted: str) -> "Binary":
        """Wait for the build. `wanted` names what the user asked for, for the error of a template, which has none."""
        return (
            self._code.binary(get_runtime())
            if self._code.named_arch_build is None
            else self._code.named_arch_build.wait()
        )

    @property
    def attributes(self) -> "Attributes":
        """Its `registers`, `shared_memory`, `local_memory`, `constant_memory` and `max_threads_per_block`.

        They are those on the current device, where this loads the kernel.
        """
        return self._plan().function.attributes

    def compile(self, arch: str | None = None) -> Self:
        """Finish the build now, and return the kernel.

        It builds for the current device or, with no need of a GPU, for an `arch` such as "sm_90".

        Raises:
            CompileError: The source does not build.
        """
        if arch is None:
            self._code.binary(get_runtime())
        else:
            from cudrv._compile.cuda import CudaTarget

            build = self._code.program.start(CudaTarget(arch))
            build.wait()
            self._code.named_arch_build = build
        return self

    def _plan(self) -> "LaunchPlan":
        """Return the plan for the current state, and make its launchers the ones that are looked up."""
        state = get_state()
        # A plan keeps its state alive, so a newer state on the same device takes its place.
        key = (state.device.ordinal, state is _current.default)
        if key not in self._plans or self._plans[key][0].state is not state:
            from cudrv._launch.plan import LaunchPlan

            code, name, this = self._code, self._name, weakref.ref(self)

            def counterpart(shape: Shape) -> "Target":
                return (this() or Kernel(code, name))._target(shape)  # noqa: SLF001 (it is this kernel, or its like)

            with _timers.paused():
                self._plans[key] = LaunchPlan(state, code, name, counterpart), {}
        plan, self._launchers = self._plans[key]
        return plan

    def _target(self, shape: Shape) -> "Target":
        return self._plan().target(shape)

    def _recall(self, key: Hashable) -> Launcher | None:
        """Return the launcher that was remembered under `key`, if any."""
        try:
            return self._launchers.get(key)
        except TypeError as error:  # lists work too, only more slowly
            reraise_if_signalled(error)
            return None

    def _launcher(self, key: Hashable, shape: Shape) -> Launcher:
        """Make the launcher for a shape, and remember it under `key`, which is what the user wrote."""
        launcher = self._target(shape).launcher()
        if key is not None and cannot_change(key):
            remember(self._launchers, key, launcher)
        return launcher

    def __getitem__(self, grid_and_block: tuple[Extent, Extent]) -> Launcher:
        """Return a function that launches the kernel with this shape: `k[grid, block](*args)`.

        Each of `grid_and_block` is an int, or a tuple of up to three with x first. An empty grid launches nothing.
        """
        try:
            return self._launchers[grid_and_block]
        except (KeyError, TypeError) as error:
            reraise_if_signalled(error)
        if not isinstance(grid_and_block, tuple) or len(grid_and_block) != 2:
            raise TypeError("Launch with k[grid, block](...). For shared memory or a stream, use k.configure.")
        grid, block = grid_and_block
        shape = Shape(dims(grid, "grid"), dims(block, "block"))
        self._plan().check_needs_no_shared()
        return self._launcher(grid_and_block, shape)

    def __call__(self, *args: object, **keywords: object) -> None:
        raise TypeError(f"A launch needs a shape: {self._name}[grid, block](...) or {self._name}.over(n)(...).")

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
        """Return a function that launches the kernel, as `k[grid, block]` does but with options.

        Args:
            grid, block: Each is an int, or a tuple of up to three with x first.
            shared: A block's dynamic shared memory, in bytes. A kernel with `extern __shared__` must be given it.
            stream: A `cudrv.Stream`, or another library's.
            uses: DeviceArrays that the kernel reaches through a stored `ptr`. Only a `capture` needs them named.
            cooperative: Whether the whole grid may synchronise. It must then fit on the device at once.
            cluster: The blocks in a cluster, which must divide the grid.

        Raises:
            ValueError: The device cannot run this shape.
        """
        key = ("configure", grid, block, shared, cooperative, cluster)
        if (launcher := self._recall(key)) is None:
            if shared is None:
                self._plan().check_needs_no_shared()
                shared = 0
            clustered = None if cluster is None else dims(cluster, "cluster")
            shape = Shape(dims(grid, "grid"), dims(block, "block"), byte_count(shared), bool(cooperative), clustered)
            launcher = self._launcher(key, shape)
        return launcher if stream is None and uses is NOTHING else _with_options(launcher, stream, uses)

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
        """Return a function that launches the kernel with at least `n` threads: `k.over(a.size)(a, a.size)`.

        Args:
            n: An int, or a tuple with x first. An array stands for its shape, with its last axis on x.
            block: The block's shape. By default occupancy chooses it, and it need not be a power of two.
            shared: A block's dynamic shared memory in bytes, or a function from its number of threads to that.
            grid_stride: Cap the grid at what fills the device. The kernel must then loop over the rest.
            stream, uses, cooperative: As for `configure`. With `grid_stride`, a cooperative grid always fits.

        The grid is rounded up to whole blocks, so the kernel must check its index.
        """
        if type(n) is not int and type(n) is not tuple:
            n = extent_of(n)
        key = None if callable(shared) else ("over", n, block, shared, grid_stride, cooperative)
        if (launcher := self._recall(key)) is None:
            if shared is None:
                self._plan().check_needs_no_shared()
                shared = 0
            shape = self._cover(extent := dims(n, "n"), block, shared, grid_stride)._replace(
                cooperative=bool(cooperative)
            )
            launcher = self._launcher(key, shape._replace(covers=extent[: len(n)]) if isinstance(n, tuple) else shape)
        return launcher if stream is None and uses is NOTHING else _with_options(launcher, stream, uses)

    def _cover(self, extent: Dims, block: Extent | None, shared: SharedBytes, grid_stride: bool) -> Shape:
        """Choose the shape that `over` launches."""
        plan = self._plan()
        occupancy, locked = plan.occupancy, plan.memory.lock.run_aside

        def bytes_for(threads: int) -> int:
            """Return a block's shared memory. This may run the user's code, so it is never called under the lock."""
            return byte_count(shared(threads) if callable(shared) else shared)

        if block is None:
            needs = {size: bytes_for(size) for size in occupancy.candidates()} if callable(shared) else bytes_for(0)
            lengths = occupancy.spread(locked(occupancy.best_threads, needs), extent)
        else:
            lengths = dims(block, "block")
        return locked(occupancy.cover, extent, lengths, bytes_for(math.prod(lengths)), grid_stride)


def extent_of(n: Any) -> Any:
    """Return what `over` covers for an array: any axes before its last three share z. Anything else is unchanged."""
    if type(n) is tuple or (shape := getattr(n, "shape", None)) is None:
        return n
    if not shape:  # a number, if it can be taken for one
        return n if hasattr(n, "is_integer") or "int" in str(getattr(n, "dtype", "int")) else 1
    return shape[::-1] if len(shape) <= 3 else (shape[-1], shape[-2], math.prod(shape[:-2]))


def _with_options(launcher: Any, stream: object, uses: Iterable[object]) -> Launcher:
    target: Target = launcher.__self__
    return target.on(stream, uses).launcher()
