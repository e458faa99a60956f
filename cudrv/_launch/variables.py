"""A module's `__device__` and `__constant__` variables, reached in launch order."""

import math

import numpy as np

from cudrv import _config, _foreign
from cudrv._array import DeviceArray, current
from cudrv._compile.model import Variable
from cudrv._host import Array, address_of
from cudrv._kernels import Loaded
from cudrv._marshal.pointers import suits
from cudrv._marshal.scalars import to_bytes
from cudrv._residency.residency import Residency
from cudrv._transfer.staging import Piece


def _find(memory: Residency, loaded: Loaded, symbol: str, call: str) -> tuple[Variable, int, int]:
    """The variable, its address and its size."""
    memory.refuse_if_capturing(call)
    known = loaded.binary.variables
    if symbol not in known and isinstance(symbol, str):  # template arguments may be spaced in any way
        symbol = next((name for name in known if name.replace(" ", "") == symbol.replace(" ", "")), symbol)
    if symbol not in known:
        advice = _config.suggest(str(symbol), known) if known else "It has none."
        raise KeyError(f"{symbol!r} is not a __device__ or __constant__ variable of this module. {advice}")
    variable = known[symbol]
    place = memory.exclusively(
        lambda: memory.making_room(lambda: memory.driver.variable(loaded.handle, variable.symbol))
    )
    return variable, *place


def read(memory: Residency, loaded: Loaded, symbol: str) -> Array:
    variable, ptr, nbytes = _find(memory, loaded, symbol, "Module.get")
    element = variable.element
    data = np.empty(nbytes, np.uint8)
    pieces = [Piece(ptr, nbytes, address_of(data))]
    memory.exclusively(lambda: memory.storage.transfer.download(loaded, pieces, memory.streams.home))
    return data.view(element.dtype).reshape(variable.shape + (element.lanes,) * (element.lanes > 1))


def _bytes_of(value: object, variable: Variable) -> Array:
    element = variable.element
    array = np.asarray(value) if isinstance(value, DeviceArray) else _foreign.host_array(value, shared=False)
    if array is None:
        if variable.shape:
            raise TypeError(f"got {type(value).__name__}. Pass np.array(values, '{element.dtype}')")
        return np.frombuffer(to_bytes(value, element), np.uint8)
    native = array.dtype.newbyteorder("=")
    # A struct is checked by its size alone, which the caller does.
    if element.kind != "struct" and not suits(element, native):
        raise TypeError(f"it takes {element.dtype}, but the array is {array.dtype}. Convert it with astype")
    return np.array(current(array), native, order="C")


def write(memory: Residency, loaded: Loaded, symbol: str, value: object) -> None:
    variable, ptr, nbytes = _find(memory, loaded, symbol, "Module.set")
    if variable.fixed:
        raise ValueError(
            f"{symbol} cannot be set: it is const, so its value may be compiled into the kernels. "
            "Remove `const` or `constexpr` from its definition; `__constant__` alone keeps kernels from writing it."
        )
    try:
        data = _bytes_of(value, variable)
    except (TypeError, OverflowError) as error:
        raise type(error)(f"{symbol} cannot be set: {error}.") from None
    if data.nbytes != nbytes:
        raise ValueError(
            f"{symbol} is {nbytes} bytes ({math.prod(variable.shape)} of {variable.element.name}), "
            f"but the array is {data.nbytes}. Set the whole variable."
        )

    def upload() -> None:
        home = memory.streams.home
        loaded.read_at = home.tick  # the quick path does not stamp reads of constants
        memory.storage.transfer.upload(loaded, [Piece(ptr, nbytes, address_of(data))], home)

    memory.exclusively(upload)
