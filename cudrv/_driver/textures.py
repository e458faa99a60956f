"""The driver's calls for a texture: a CUDA array that holds its texels, and the object that samples them."""

from ctypes import c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from cudrv._driver import abi
from cudrv._driver.abi import DeviceAttribute
from cudrv._driver.driver import Driver

_LIMITS = {
    1: (DeviceAttribute.MAXIMUM_TEXTURE1D_WIDTH,),
    2: (DeviceAttribute.MAXIMUM_TEXTURE2D_HEIGHT, DeviceAttribute.MAXIMUM_TEXTURE2D_WIDTH),
    3: (
        DeviceAttribute.MAXIMUM_TEXTURE3D_DEPTH,
        DeviceAttribute.MAXIMUM_TEXTURE3D_HEIGHT,
        DeviceAttribute.MAXIMUM_TEXTURE3D_WIDTH,
    ),
}


class Description(NamedTuple):
    shape: tuple[int, ...]  # x last, and without the channels
    channels: int
    dtype: np.dtype[Any]
    filter: str
    address: str
    normalized: bool


def largest_shape(driver: Driver, ordinal: int, ndim: int) -> tuple[int, ...]:
    return tuple(driver.api.attribute(driver.api.device(ordinal), attribute) for attribute in _LIMITS[ndim])


class TextureObject:
    """A texture's handles, which are zero until `create`. The driver writes them in place, so none can be lost."""

    def __init__(self, driver: Driver, description: Description) -> None:
        self._driver, self._description = driver, description
        self._array, self.handle = c_void_p(), c_uint64()

    def create(self) -> None:
        """Make the array and the object. It may be called again after it has run out of memory."""
        shape, channels, dtype, filter, address, normalized = self._description
        if not self._array.value:
            width, height, depth = (*shape[::-1], 0, 0)[:3]
            layout = abi.ArrayDescriptor(width, height, depth, abi.TEXEL_FORMATS[dtype.name], channels)
            self._driver.call("cuArray3DCreate_v2", self._array, layout)
        # A GPU samples one dimension as two, so a border along the unused axis would be blended into every value.
        modes = [abi.ADDRESS_MODES.index(address if axis < len(shape) else "clamp") for axis in range(3)]
        flags = abi.CU_TRSF_READ_AS_INTEGER * (dtype.kind != "f") | abi.CU_TRSF_NORMALIZED_COORDINATES * normalized
        sampling = abi.TextureDescriptor((c_uint * 3)(*modes), abi.FILTER_MODES.index(filter), flags)
        resource = abi.ResourceDescriptor(abi.CU_RESOURCE_TYPE_ARRAY, self._array)
        self._driver.call("cuTexObjectCreate", self.handle, resource, sampling, None)

    def write(self, address: int, on_device: bool, stream: int) -> None:
        """Queue a copy of all its texels, which lie in C order at `address`."""
        shape, channels, dtype, *_ = self._description
        width, height, depth = (*shape[::-1], 1, 1)[:3]
        row = width * channels * dtype.itemsize
        source = abi.CopyEnd(pitch=row, height=height)
        if on_device:
            source.memoryType, source.device = abi.CU_MEMORYTYPE_DEVICE, address
        else:
            source.memoryType, source.host = abi.CU_MEMORYTYPE_HOST, address
        destination = abi.CopyEnd(memoryType=abi.CU_MEMORYTYPE_ARRAY, array=self._array)
        self._driver.call("cuMemcpy3DAsync_v2", abi.CopyNode(source, destination, row, height, depth), stream)

    def destroy(self) -> None:
        """Destroy the object and the array, which no work may be using. It is idempotent."""
        for symbol, handle in (("cuTexObjectDestroy", self.handle), ("cuArrayDestroy", self._array)):
            if value := handle.value:
                handle.value = 0  # first, because a leak is better than a double free
                self._driver.release(symbol, value)
