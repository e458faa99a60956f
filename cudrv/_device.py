"""Device properties, and the choice of the best device."""

from typing import NamedTuple

from cudrv._driver.abi import DeviceAttribute as Attribute
from cudrv._driver.abi import Status
from cudrv._driver.api import Api, no_device
from cudrv._driver.driver import Driver
from cudrv._errors import CudaError, OutOfMemoryError
from cudrv._signals import reraise_if_signalled


class Device(NamedTuple):
    """A device's properties, as `cudrv.device()` gives them. Memory sizes are in bytes.

    Attributes:
        ordinal, name: Its number among the visible devices, and its model.
        compute_capability: Major and minor, such as (9, 0).
        total_memory, multiprocessors, clock_khz, warp_size: Its size and its speed.
        max_threads_per_block, max_block, max_grid: The largest launch. The last two give x, y and z.
        default_shared_per_block, max_shared_per_block: A block's shared memory, without and with opting in, which
            cudrv does for you.
        cooperative_launch, cluster_launch: Whether it takes `cooperative=True` and `cluster=`.
    """

    ordinal: int
    name: str
    compute_capability: tuple[int, int]
    total_memory: int
    multiprocessors: int
    clock_khz: int
    warp_size: int
    max_threads_per_block: int
    max_block: tuple[int, ...]
    max_grid: tuple[int, ...]
    default_shared_per_block: int
    max_shared_per_block: int
    cooperative_launch: bool
    cluster_launch: bool


def describe(api: Api, ordinal: int) -> Device:
    device = api.device(ordinal)

    def read(*attributes: Attribute) -> tuple[int, ...]:
        return tuple(api.attribute(device, attribute) for attribute in attributes)

    major, minor = read(Attribute.COMPUTE_CAPABILITY_MAJOR, Attribute.COMPUTE_CAPABILITY_MINOR)
    return Device(
        ordinal=ordinal,
        name=api.name(device),
        compute_capability=(major, minor),
        total_memory=api.total_memory(device),
        multiprocessors=api.attribute(device, Attribute.MULTIPROCESSOR_COUNT),
        clock_khz=api.attribute(device, Attribute.CLOCK_RATE),
        warp_size=api.attribute(device, Attribute.WARP_SIZE),
        max_threads_per_block=api.attribute(device, Attribute.MAX_THREADS_PER_BLOCK),
        max_block=read(Attribute.MAX_BLOCK_DIM_X, Attribute.MAX_BLOCK_DIM_Y, Attribute.MAX_BLOCK_DIM_Z),
        max_grid=read(Attribute.MAX_GRID_DIM_X, Attribute.MAX_GRID_DIM_Y, Attribute.MAX_GRID_DIM_Z),
        default_shared_per_block=api.attribute(device, Attribute.MAX_SHARED_MEMORY_PER_BLOCK),
        max_shared_per_block=api.attribute(device, Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        cooperative_launch=bool(api.attribute(device, Attribute.COOPERATIVE_LAUNCH)),
        cluster_launch=bool(api.attribute(device, Attribute.CLUSTER_LAUNCH)),
    )


def candidates(api: Api, ordinal: int | None) -> list[Device]:
    """The device asked for, or else all in the order of Accelerate's selectBestDevice: newest, fastest, first.

    Devices of equal capability have equal cores per multiprocessor, so that factor is left out.
    """
    count = api.device_count()
    if not count:
        raise no_device("the driver found none", "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if ordinal is not None and ordinal >= count:
        raise no_device(f"there is no device {ordinal}", f"Choose one from 0 to {count - 1}")
    devices = [describe(api, each) for each in (range(count) if ordinal is None else [ordinal])]
    return sorted(devices, key=_rank, reverse=True)


def _rank(device: Device) -> tuple[tuple[int, int], int]:
    return device.compute_capability, device.multiprocessors * device.clock_khz


def open_first(api: Api, devices: list[Device]) -> tuple[Device, Driver]:
    """Open the first device that gives a context, passing over any that another process has to itself or has filled."""
    for device in devices:
        try:
            return device, Driver(api, device.ordinal)
        except (CudaError, OutOfMemoryError) as error:
            reraise_if_signalled(error)
            if isinstance(error, CudaError) and error.code != Status.DEVICE_UNAVAILABLE:
                raise
            refusal = str(error).partition(". ")[0].rstrip(".")
    which = "every device is" if len(devices) > 1 else f"device {devices[0].ordinal} is"
    raise no_device(f"{which} busy ({refusal})", "See in nvidia-smi who is using it")
