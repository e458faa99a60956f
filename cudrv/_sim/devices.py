"""What a simulated device reports about itself, and how many blocks it can hold at once."""

import functools
from typing import NamedTuple

from cudrv._driver.abi import DeviceAttribute

NAME = b"cudrv simulator"
DRIVER_VERSION = 13000

WARP_SIZE = 32
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_BLOCKS = 8
MAX_TEXTURE = {1: (131072,), 2: (131072, 65536), 3: (16384, 16384, 16384)}  # by its axes, x first
DEFAULT_SHARED = 48 * 1024
OPT_IN_SHARED = 227 * 1024
RESERVED_SHARED = 1024  # taken from every block by the system
HEAP_BYTES = 8 << 20

_SM_THREADS = 2048
_SM_BLOCKS = 32
_SM_SHARED = OPT_IN_SHARED + RESERVED_SHARED
_SM_REGISTERS = 65536


class DeviceSpec(NamedTuple):
    """The properties in which simulated devices may differ."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 4
    clock_khz: int = 1_000_000
    capacity: int | None = None  # bytes; None for the simulator's

    def attributes(self) -> dict[int, int]:
        return {
            DeviceAttribute.MAX_THREADS_PER_BLOCK: MAX_THREADS,
            DeviceAttribute.MAX_BLOCK_DIM_X: MAX_BLOCK[0],
            DeviceAttribute.MAX_BLOCK_DIM_Y: MAX_BLOCK[1],
            DeviceAttribute.MAX_BLOCK_DIM_Z: MAX_BLOCK[2],
            DeviceAttribute.MAX_GRID_DIM_X: MAX_GRID[0],
            DeviceAttribute.MAX_GRID_DIM_Y: MAX_GRID[1],
            DeviceAttribute.MAX_GRID_DIM_Z: MAX_GRID[2],
            DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK: DEFAULT_SHARED,
            DeviceAttribute.WARP_SIZE: WARP_SIZE,
            DeviceAttribute.CLOCK_RATE: self.clock_khz,
            DeviceAttribute.MULTIPROCESSOR_COUNT: self.multiprocessors,
            DeviceAttribute.MAXIMUM_TEXTURE1D_WIDTH: MAX_TEXTURE[1][0],
            DeviceAttribute.MAXIMUM_TEXTURE2D_WIDTH: MAX_TEXTURE[2][0],
            DeviceAttribute.MAXIMUM_TEXTURE2D_HEIGHT: MAX_TEXTURE[2][1],
            DeviceAttribute.MAXIMUM_TEXTURE3D_WIDTH: MAX_TEXTURE[3][0],
            DeviceAttribute.MAXIMUM_TEXTURE3D_HEIGHT: MAX_TEXTURE[3][1],
            DeviceAttribute.MAXIMUM_TEXTURE3D_DEPTH: MAX_TEXTURE[3][2],
            DeviceAttribute.COMPUTE_CAPABILITY_MAJOR: self.capability[0],
            DeviceAttribute.COMPUTE_CAPABILITY_MINOR: self.capability[1],
            DeviceAttribute.COOPERATIVE_LAUNCH: 1,
            DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: OPT_IN_SHARED,
            DeviceAttribute.CLUSTER_LAUNCH: int(self.has_clusters),
        }

    @property
    def has_clusters(self) -> bool:
        return self.capability >= (9, 0)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def threads_for_registers(registers: int) -> int:
    """How many threads one multiprocessor's register file serves. It is split four ways, by warp."""
    per_warp = round_up(max(registers, 1), 8) * WARP_SIZE
    return _SM_REGISTERS // 4 // per_warp * 4 * WARP_SIZE


@functools.lru_cache(maxsize=1024)  # every launch asks
def resident_blocks(threads: int, shared: int, registers: int) -> int:
    """How many blocks of this shape fit on one multiprocessor."""
    by_threads = min(_SM_THREADS, threads_for_registers(registers)) // round_up(threads, WARP_SIZE)
    by_shared = _SM_SHARED // round_up(shared + RESERVED_SHARED, 128)
    return min(_SM_BLOCKS, by_threads, by_shared)
