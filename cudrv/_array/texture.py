"""Texture, which is a copy of an array in the form that the GPU's samplers read.

Its memory is no block of the table's, so it is reserved against the limit, and never spills. It is filled before the
constructor returns and never written again, so launches need no order among them. It is freed once the work that was
submitted before it died has finished.
"""

import functools
import math
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from cudrv import _trace
from cudrv._array import contents
from cudrv._array.device_array import DeviceArray, asarray, view_of
from cudrv._call.capture import refuse_if_capturing
from cudrv._call.execute import execute
from cudrv._call.work import Work
from cudrv._driver.abi import ADDRESS_MODES, FILTER_MODES, TEXEL_FORMATS
from cudrv._driver.textures import Description, TextureObject, largest_shape
from cudrv._errors import OutOfMemoryError
from cudrv._foreign.device import on_device
from cudrv._foreign.host import host_array
from cudrv._host import Array, address_of
from cudrv._messages import suggest
from cudrv._residency.residency import Residency
from cudrv._runtime import Runtime
from cudrv._signals import tolerating
from cudrv.state import get_runtime


class _Owner(NamedTuple):
    """What the table records a texture's memory under. `memory_summary` reads its `site`."""

    texture: TextureObject
    site: _trace.Site


class Handle:
    """What a launch packs for a texture. The texture's memory lasts as long as this does, as in a graph."""

    def __init__(self, runtime: Runtime, description: Description, source: DeviceArray | Array) -> None:
        self.runtime, self.description, self.ndim = runtime, description, len(description.shape)
        memory, self._object = runtime.memory, TextureObject(runtime.driver, description)
        owner = _Owner(self._object, _trace.user_site())
        finalizer = memory.deferred.when_dropped(self, functools.partial(_free_after_work, memory, owner))
        try:
            memory.lock.run(self._allocate, owner, source.nbytes)
            if not (isinstance(source, DeviceArray) and self._copy_on_device(source)):
                # The driver refuses memory of which only a part is page-locked, as a held array's may be.
                texels = np.array(source, description.dtype, order="C")
                memory.lock.run(memory.lru.retry, functools.partial(self._write, address_of(texels), False))
            memory.lock.run(lambda: memory.lock.wait([(memory.streams.home, memory.streams.home.tick)]))
        except BaseException:
            memory.table.enqueue(finalizer)  # the traceback may keep this object alive for long
            raise
        self.value = self._object.handle.value

    def __index__(self) -> int:
        return self.value

    def _allocate(self, owner: _Owner, nbytes: int) -> None:
        lru = self.runtime.memory.lru
        lru.reserve(owner, nbytes)
        lru.retry(self._object.create)

    def _write(self, address: int, on_device: bool) -> None:
        home = self.runtime.memory.streams.home
        handle = home.handle
        home.advance()
        self._object.write(address, on_device, handle)

    def _copy_on_device(self, source: DeviceArray) -> bool:
        """Fill the texture from `source`. Return False if there is no room for both, or it is another State's."""
        if (view := view_of(source)).runtime is self.runtime:
            with tolerating(OutOfMemoryError):
                span = (view if view.layout.contiguous else contents.copy_of(view)).span()
                home = self.runtime.memory.streams.home
                copy = Work("texture", [span], lambda at, _: self._object.write(at[0], True, home.handle))
                execute(self.runtime.memory, copy)
                return True
        return False


def _free_after_work(memory: Residency, owner: _Owner) -> None:
    def free() -> None:
        owner.texture.destroy()
        memory.lru.unreserve(owner)

    memory.deferred.after(memory.streams.unfinished(), free)


def _split_channels(shape: tuple[int, ...], channels: int | None) -> tuple[tuple[int, ...], int]:
    """Return the texture's own shape and its number of channels, for an array of `shape`."""
    if channels is None:
        channels = shape[-1] if len(shape) > 1 and shape[-1] in (2, 4) else 1
    elif channels not in (1, 2, 4):
        raise ValueError(f"A texture has 1, 2 or 4 channels, not {channels!r}. Pad the last axis to one of those.")
    elif channels > 1 and shape[-1:] != (channels,):
        raise ValueError(f"With channels={channels}, the last axis must have that length, but the shape is {shape}.")
    axes = shape[:-1] if channels > 1 or shape[3:] == (1,) else shape
    if not 1 <= len(axes) <= 3 or not math.prod(axes):
        raise ValueError(
            f"An array of the shape {shape} cannot be a texture. Give one to three axes that are not empty and, for "
            "several channels, a last axis of 2 or 4."
        )
    return axes, int(channels)


def _check(description: Description, runtime: Runtime) -> None:
    shape, _, dtype, filter, address, normalized = description
    for name, value, known in (("filter", filter, FILTER_MODES), ("address", address, ADDRESS_MODES)):
        if value not in known:
            raise ValueError(f"A texture's {name} cannot be {value!r}. {suggest(str(value), known)}")
    if dtype.name not in TEXEL_FORMATS:
        raise TypeError(f"A texture cannot hold {dtype}. Convert the array to one of: {', '.join(TEXEL_FORMATS)}.")
    if filter == "linear" and dtype.kind != "f":
        raise TypeError(f"Only floats can be filtered, and the array is {dtype}. Convert it to float32.")
    if address in ("wrap", "mirror") and not normalized:  # the GPU would clamp, and say nothing
        raise ValueError(f"address={address!r} needs normalized=True, and coordinates that go from 0 to 1.")
    largest = largest_shape(runtime.driver, runtime.device.ordinal, len(shape))
    if any(length > most for length, most in zip(shape, largest, strict=True)):
        raise ValueError(f"A texture of the shape {shape} is too large: this device allows {largest}.")


class Texture:
    """A read-only copy of an array, which a kernel takes for a `cudaTextureObject_t`.

        sample[grid, block](cudrv.Texture(image, filter="linear"), out)

    Args:
        array: A host or device array of float32, float16 or integers of up to 32 bits. It has one to three axes, with x
            last, and perhaps a further one for the channels. Later writes to it do not reach the texture.
        filter: "nearest", or "linear" for floats.
        address: What a place outside gives: "clamp", "border" (zero) or, if `normalized`, "wrap" or "mirror".
        normalized: Whether coordinates go from 0 to 1, and not from 0 to the length.
        channels: 1, 2 or 4. By default a last axis of length 2 or 4 holds the channels. With 1, that axis is x.

    It counts towards the memory limit, and is never spilled. Once dropped, it is freed after the work that reads it.
    """

    __module__ = "cudrv"

    def __init__(
        self,
        array: object,
        filter: Literal["nearest", "linear"] = "nearest",
        address: Literal["clamp", "wrap", "mirror", "border"] = "clamp",
        normalized: bool = False,
        *,
        channels: int | None = None,
    ) -> None:
        refuse_if_capturing("cudrv.Texture")
        runtime = get_runtime()
        source: DeviceArray | Array
        if isinstance(array, DeviceArray) or on_device(array):
            source = asarray(array)
            view_of(source).check_not_freed()
        elif (host := host_array(array, written=False)) is not None:
            source = np.asarray(contents.up_to_date(host))
        else:
            raise TypeError(f"A texture is made from an array, not a {type(array).__name__}.")
        shape, channels = _split_channels(source.shape, channels)
        description = Description(shape, channels, source.dtype.newbyteorder("="), filter, address, bool(normalized))
        _check(description, runtime)
        self._handle = Handle(runtime, description, source)

    def __repr__(self) -> str:
        shape, channels, dtype, filter, address, _ = self._handle.description
        return f"<Texture of {shape} texels, each {channels} {dtype}, {filter}, {address}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A Texture cannot be pickled or copied. Make another from the array.")


def handle_of(texture: Texture) -> Handle:
    return texture._handle  # noqa: SLF001 (the one way in)
