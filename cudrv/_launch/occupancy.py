"""Shapes on a device: checking one, and choosing one by occupancy (Accelerate's launchConfig)."""

import functools
import math

from cudrv._device import Device
from cudrv._driver import abi
from cudrv._driver.driver import Driver
from cudrv._kernels import Function
from cudrv._shape import Dims, Shape

_PORTABLE_CLUSTER = 8
_CLUSTER_ATTRIBUTES = (
    abi.FunctionAttribute.REQUIRED_CLUSTER_WIDTH,
    abi.FunctionAttribute.REQUIRED_CLUSTER_HEIGHT,
    abi.FunctionAttribute.REQUIRED_CLUSTER_DEPTH,
)


def _within(what: str, lengths: Dims, limits: tuple[int, ...]) -> None:
    for axis, length, limit in zip("xyz", lengths, limits, strict=True):
        if length > limit:
            raise ValueError(f"The {what} {lengths} is too large: this device allows {limit} in {axis}.")


class Occupancy:
    """Checks and chooses one function's shapes. Its methods call the driver, so the caller holds the state's lock."""

    def __init__(self, name: str, function: Function, device: Device, driver: Driver) -> None:
        self._name = name
        self._function = function
        self._device = device
        self._driver = driver
        self._best_threads: dict[int, int] = {}  # by dynamic shared bytes

    @functools.cached_property
    def _own_cluster(self) -> Dims | None:
        """The kernel's `__cluster_dims__`, which its grid must be a multiple of, or None."""
        if not self._device.cluster_launch or self._function.grid_of_clusters:
            return None
        x, y, z = (self._driver.function_attribute(self._function.handle, each) for each in _CLUSTER_ATTRIBUTES)
        return (x, y, z) if x * y * z else None

    @property
    def has_clusters(self) -> bool:
        """Whether the kernel declares clusters. It needs no lock once a shape has been checked."""
        return self._function.grid_of_clusters or self._own_cluster is not None

    def check(self, shape: Shape) -> None:
        """Raise ValueError if the device cannot run this shape, and opt in to the shared memory that it needs."""
        device, attributes = self._device, self._function.attributes
        threads = math.prod(shape.block)
        if not threads:
            raise ValueError(f"The block {shape.block} has no threads.")
        if threads > attributes.max_threads_per_block:
            raise ValueError(
                f"The block {shape.block} has {threads} threads, but {self._name} can run at most "
                f"{attributes.max_threads_per_block} on this device. Use a smaller block, or k.over(n)."
            )
        _within("block", shape.block, device.max_block)
        _within("grid", shape.grid, device.max_grid)
        self._allow_shared(shape.shared)
        if (cluster := shape.cluster or self._own_cluster) and 0 not in shape.grid:
            self._check_cluster(cluster, shape.grid)
        if shape.cooperative:
            most = self._resident_blocks(threads, shape.shared) if device.cooperative_launch else 0
            if math.prod(shape.grid) > most:
                raise ValueError(
                    f"A cooperative grid must fit on the device at once: {math.prod(shape.grid)} blocks were asked "
                    f"for, and {most} of this size fit. Use a grid-stride loop, and grid_stride=True in over."
                )

    def _check_cluster(self, cluster: Dims, grid: Dims) -> None:
        if not self._device.cluster_launch:
            raise ValueError(f"{self._device.name} cannot launch clusters: they need compute capability 9.0.")
        if not 0 < math.prod(cluster) <= _PORTABLE_CLUSTER:
            raise ValueError(f"The cluster {cluster} must have 1 to {_PORTABLE_CLUSTER} blocks.")
        if self._own_cluster not in (None, cluster):
            raise ValueError(f"The cluster {cluster} differs from {self._name}'s own, {self._own_cluster}.")
        if any(length % size for length, size in zip(grid, cluster, strict=True)):
            raise ValueError(f"The grid {grid} must be a multiple of the cluster {cluster}.")

    def _allow_shared(self, dynamic: int) -> None:
        function, device = self._function, self._device
        total = function.attributes.shared_memory + dynamic
        if total > device.max_shared_per_block:
            raise ValueError(
                f"{self._name} asks for {total} bytes of shared memory a block ({dynamic} dynamic and "
                f"{total - dynamic} static), but this device has at most {device.max_shared_per_block}."
            )
        if total > device.default_shared_per_block and dynamic > function.dynamic_shared_allowed:
            self._driver.allow_dynamic_shared(function.handle, dynamic)
            function.dynamic_shared_allowed = dynamic

    def _resident_blocks(self, threads: int, shared: int) -> int:
        self._allow_shared(shared)
        per_multiprocessor = self._driver.blocks_per_multiprocessor(self._function.handle, threads, shared)
        return per_multiprocessor * self._device.multiprocessors

    def candidates(self) -> range:
        """Return the block sizes that `best_threads` chooses among."""
        warp = self._device.warp_size
        most = self._function.attributes.max_threads_per_block
        return range(min(warp, most), most + 1, warp)

    def best_threads(self, shared: int | dict[int, int]) -> int:
        """The block size with the highest occupancy, the largest on a tie. `shared` may be given for each size."""
        if isinstance(shared, dict):
            room = self._device.max_shared_per_block - self._function.attributes.shared_memory
            fitting = [threads for threads, nbytes in shared.items() if nbytes <= room] or [min(shared)]
            return max(
                fitting, key=lambda threads: (threads * self._resident_blocks(threads, shared[threads]), threads)
            )
        if shared not in self._best_threads:
            self._allow_shared(shared)
            self._best_threads[shared] = self._driver.best_block_size(self._function.handle, shared)
        return self._best_threads[shared]

    def spread(self, threads: int, extent: Dims) -> Dims:
        """Shape `threads` into a block. For a 2-D or 3-D extent it has a warp along x, to keep accesses together."""
        if extent[1] == extent[2] == 1:
            return threads, 1, 1
        x = min(self._device.warp_size, threads)
        y = threads // x if extent[2] == 1 else max(min(extent[1], math.isqrt(threads // x)), 1)
        while (threads // x) % y:
            y -= 1
        return x, y, threads // (x * y)

    def cover(self, extent: Dims, block: Dims, shared: int, grid_stride: bool) -> Shape:
        """Return the shape whose grid of these blocks covers an extent or, with `grid_stride`, fills the device."""
        if 0 in block:
            raise ValueError(f"The block {block} has no threads.")
        x, y, z = (-(-length // size) for length, size in zip(extent, block, strict=True))
        if grid_stride and x * y * z:
            self.check(Shape(self._own_cluster or (1, 1, 1), block, shared))
            most = max(self._resident_blocks(math.prod(block), shared), 1)
            x = min(x, most)
            y = min(y, most // x)
            z = min(z, most // (x * y))
        if self._own_cluster:
            x, y, z = (length + -length % size for length, size in zip((x, y, z), self._own_cluster, strict=True))
        return Shape((x, y, z), block, shared)
