"""CUDA arrays and texture objects. An array is device memory in C order, and has neither layers nor levels."""

from ctypes import c_uint64, c_void_p

import numpy as np

from cudrv._driver import abi
from cudrv._driver.abi import Status
from cudrv._host import bytes_at
from cudrv._sim import devices
from cudrv._sim.api import memory
from cudrv._sim.api.outcome import Outcome
from cudrv._sim.machine import Machine
from cudrv._sim.status import Refusal, require
from cudrv._sim.textures import CudaArray, Texture, TextureObject

_DTYPES = {number: np.dtype(name) for name, number in abi.TEXEL_FORMATS.items()}


def cuArray3DCreate_v2(machine: Machine, handle: c_void_p, layout: abi.ArrayDescriptor) -> None:
    require(not layout.Flags, Status.NOT_SUPPORTED)
    require(layout.Format in _DTYPES and layout.NumChannels in (1, 2, 4))
    lengths = (layout.Width, layout.Height, layout.Depth)[: 3 if layout.Depth else 2 if layout.Height else 1]
    require(all(0 < length <= most for length, most in zip(lengths, devices.MAX_TEXTURE[len(lengths)], strict=True)))
    shape = (layout.Depth or 1, layout.Height or 1, layout.Width, layout.NumChannels)
    dtype, pointer = _DTYPES[layout.Format], c_uint64()
    memory.cuMemAlloc_v2(machine, pointer, nbytes := int(np.prod(shape)) * dtype.itemsize)
    region = machine.memory.find(pointer.value)
    assert region is not None
    handle.value = machine.register(CudaArray(region, bytes_at(pointer.value, nbytes).view(dtype).reshape(shape)))


def cuArrayDestroy(machine: Machine, handle: int) -> None:
    memory.cuMemFree_v2(machine, machine.get(CudaArray, handle).region.start)
    del machine.objects[handle]


def cuMemcpy3DAsync_v2(machine: Machine, copy: abi.CopyNode, stream: int) -> Outcome:
    """Only of contiguous memory, over the whole of an array."""
    source = copy.src
    require(copy.dst.memoryType == abi.CU_MEMORYTYPE_ARRAY, Status.NOT_SUPPORTED)
    array = machine.get(CudaArray, copy.dst.array)
    depth, height, row = *array.texels.shape[:2], array.texels[0, 0].nbytes
    whole = (copy.WidthInBytes, copy.Height, copy.Depth) == (row, height, depth)
    contiguous = (source.pitch, source.height) == (row, height)
    require(whole and contiguous and not any((*source.position, *copy.dst.position)), Status.NOT_SUPPORTED)
    if source.memoryType == abi.CU_MEMORYTYPE_HOST:
        return memory.cuMemcpyHtoDAsync_v2(machine, array.region.start, source.host, array.region.size, stream)
    require(source.memoryType == abi.CU_MEMORYTYPE_DEVICE, Status.NOT_SUPPORTED)
    return memory.cuMemcpyDtoDAsync_v2(machine, array.region.start, source.device, array.region.size, stream)


def cuTexObjectCreate(
    machine: Machine, handle: c_uint64, resource: abi.ResourceDescriptor, sampling: abi.TextureDescriptor, view: None
) -> None:
    machine.current()
    require(resource.resType == abi.CU_RESOURCE_TYPE_ARRAY and view is None, Status.NOT_SUPPORTED)
    array = machine.get(CudaArray, resource.hArray)
    texels, (x, y, z) = array.texels, (abi.ADDRESS_MODES[mode] for mode in sampling.addressMode)
    flat = texels.shape[:2] == (1, 1) and y == "clamp"
    require((flat or y == x) and (z == x or len(texels) == 1), Status.NOT_SUPPORTED)
    unit_range = texels.dtype.kind != "f" and texels.itemsize < 4 and not sampling.flags & abi.CU_TRSF_READ_AS_INTEGER
    linear = abi.FILTER_MODES[sampling.filterMode] == "linear"
    if linear and (texels.dtype == np.int8 or not (texels.dtype.kind == "f" or unit_range)):
        raise Refusal(Status.NOT_SUPPORTED if unit_range else Status.INVALID_VALUE)
    normalized = bool(sampling.flags & abi.CU_TRSF_NORMALIZED_COORDINATES)
    texture = Texture(texels, abi.FILTER_MODES[sampling.filterMode], x, normalized, unit_range, flat)
    machine.objects[texture.handle] = TextureObject(array, texture)
    handle.value = texture.handle


def cuTexObjectDestroy(machine: Machine, handle: int) -> None:
    machine.get(TextureObject, handle)
    del machine.objects[handle]
