"""Textures and surfaces for the simulator's kernels. include/textures.h reads what is described here."""

import ctypes
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudrv._driver.abi import ADDRESS_MODES, FILTER_MODES
from cudrv._sim.memory import Region

_DESCRIPTION = struct.Struct("=QQ4I6I")  # `Texture` in include/textures.h
_MARK = 0x7E87_0BEC_7E87_0BEC
_FORMATS = ("u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4")


class Texture:
    """A view of `texels`, whose shape is (depth, height, width, channels). It must outlive its launches.

    `handle` passes for a `cudaTextureObject_t` or a `cudaSurfaceObject_t`. Layers and a cube's faces lie along the
    depth. `normalized` is for coordinates from 0 to 1, and `unit_range` reads small integers as floats up to 1.
    A `flat` one has a single row, and clamps along y whatever `address` is.
    """

    def __init__(
        self,
        texels: NDArray[Any],
        filter: str = "nearest",
        address: str = "clamp",
        normalized: bool = False,
        unit_range: bool = False,
        flat: bool = False,
    ) -> None:
        if texels.ndim != 4 or texels.shape[3] not in (1, 2, 4) or not texels.size or not texels.flags.c_contiguous:
            raise ValueError(
                f"The texels have the shape {texels.shape}. Give a C-contiguous array of the shape "
                "(depth, height, width, channels) that is not empty, with 1, 2 or 4 channels."
            )
        formats = [np.dtype(each) for each in _FORMATS]
        for name, value, known in (
            ("dtype", texels.dtype, formats),
            ("filter", filter, FILTER_MODES),
            ("address", address, ADDRESS_MODES),
        ):
            if value not in known:
                raise ValueError(f"A texture's {name} cannot be {value}. Choose from {', '.join(map(str, known))}.")
        if unit_range and (texels.dtype.kind == "f" or texels.itemsize > 2):
            raise ValueError(f"unit_range is for integers of 8 or 16 bits, and the texels are {texels.dtype}.")
        if filter == "linear" and texels.dtype.kind != "f" and not unit_range:
            raise ValueError("Only floats can be filtered. Use float texels, or small integers with unit_range=True.")
        if filter == "linear" and texels.dtype == np.int8:
            raise ValueError("The simulator cannot filter int8 as a GPU does. Use int16 texels.")
        self._texels = texels
        depth, height, width, channels = texels.shape
        settings = (
            formats.index(texels.dtype),
            ADDRESS_MODES.index(address),
            filter == "linear",
            normalized,
            unit_range,
            flat,
        )
        self._description = ctypes.create_string_buffer(
            _DESCRIPTION.pack(_MARK, texels.ctypes.data, width, height, depth, channels, *settings)
        )
        self.handle = ctypes.addressof(self._description)


class CudaArray:
    def __init__(self, region: Region, texels: NDArray[Any]) -> None:
        self.context, self.region, self.texels = region.context, region, texels


class TextureObject:
    def __init__(self, array: CudaArray, texture: Texture) -> None:
        self.context, self.region, self.texture = array.context, array.region, texture
