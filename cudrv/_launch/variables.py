"""One module's `__device__` and `__constant__` variables in one state, reached in launch order.

Unpickled copies of a module share its loaded code, but each has values of its own. So they take turns: when another
copy is to run, the values of the last are saved and its own are put in their place, under the state's lock.
"""

import math
import operator
import weakref

import numpy as np

from cudrv._array.device_array import DeviceArray
from cudrv._array.fetching import fetched
from cudrv._call.capture import refuse_if_capturing
from cudrv._compile.model import Binary, Variable
from cudrv._foreign.host import host_array
from cudrv._host import Array, address_of
from cudrv._kernels import Loaded
from cudrv._launch.values import Place, overwrite, symbol_of
from cudrv._marshal.parameters import suits
from cudrv._marshal.scalars import to_bytes
from cudrv._messages import suggest
from cudrv._residency.residency import Residency
from cudrv._signals import reraise_if_signalled
from cudrv._streams.timeline import Timeline
from cudrv._transfer.staging import Piece

_MOST_BYTES_IN_A_TURN = 1 << 20


def can_take_turns(binary: Binary) -> bool:
    """Can copies of a module share its code? Their variables must be small, and none a function's nameless static."""
    nbytes = sum(variable.nbytes for variable in binary.variables.values() if not variable.fixed)
    return nbytes <= _MOST_BYTES_IN_A_TURN and not (binary.stateful and binary.has_statics)


def _bytes_of(value: object, variable: Variable, whole: bool) -> bytes:
    element = variable.element
    array = np.asarray(value) if isinstance(value, DeviceArray) else host_array(value, written=False)
    if array is None:
        if variable.shape and (whole or isinstance(value, list)):
            raise TypeError(f"got {type(value).__name__}. Pass np.array(values, '{element.dtype}')")
        return to_bytes(value, element)
    native = array.dtype.newbyteorder("=")
    # A struct is checked by its size alone, which the caller does.
    if element.kind != "struct" and not suits(element, native):
        addresses = "Pass np.array([d.ptr for d in arrays], np.uint64)"
        advice = addresses if element.kind == "pointer" else "Convert it with astype"
        raise TypeError(f"it takes {element.dtype}, but the array is {array.dtype}. {advice}")
    return np.asarray(fetched(array), native).tobytes()


class Variables:
    def __init__(self, memory: Residency, loaded: Loaded, takes_turns: bool) -> None:
        self.loaded = loaded
        self.exist = bool(loaded.binary.variables) or loaded.binary.stateful
        self.reference = weakref.ref(self)
        self.pending: dict[Place, bytes] = {}  # values that must go up before the next use
        self._memory, self._takes_turns = memory, takes_turns
        self._set_here: set[str] = set()

    def inherit(self, values: dict[Place, bytes]) -> None:
        """Take on values that were set in another state or process, unless they were set here. This needs no lock."""
        for place, data in values.copy().items():
            if symbol_of(place) not in self._set_here:
                overwrite(self.pending, place, data)

    def activate(self) -> tuple[Loaded, bool]:
        """Put this copy's values on the device. Return their memory, and whether a launch may write it."""
        loaded = self.loaded
        if loaded.variables_owner is not self.reference:
            if self._takes_turns:
                self._take_turn()
            loaded.variables_owner = self.reference
        # Taking a turn adds whole values, which the parts that were set before must go on top of.
        for place, data in sorted(self.pending.copy().items(), key=lambda item: not isinstance(item[0], str)):
            self._upload(place, data)
            if self.pending.get(place) is data:
                del self.pending[place]
        return loaded, loaded.binary.stateful

    def _take_turn(self) -> None:
        """Save the values of the copy that ran last, and queue the initial values that this one has not replaced."""
        loaded = self.loaded
        symbols = {variable.symbol for variable in loaded.binary.variables.values() if not variable.fixed}
        if loaded.variables_owner is None:
            loaded.initial_values = {symbol: self._download(symbol).tobytes() for symbol in symbols}
            return
        if isinstance(last := loaded.variables_owner(), Variables):
            for symbol in symbols - last.pending.keys():
                last.pending.setdefault(symbol, self._download(symbol).tobytes())
        for symbol, data in loaded.initial_values.items():
            self.pending.setdefault(symbol, data)

    def make_ready(self, timeline: Timeline) -> bool:
        """Order `timeline` for a generated launcher, as `Buffers.make_ready` does."""
        self._memory.order.prepare(timeline, self.loaded, self.loaded.binary.stateful)
        self.loaded.readable_on = self.loaded.writable_on = timeline
        return True

    def _place(self, symbol: str) -> tuple[int, int]:
        return self._memory.lru.retry(lambda: self._memory.driver.variable(self.loaded.handle, symbol))

    def _download(self, symbol: str) -> Array:
        ptr, nbytes = self._place(symbol)
        data = np.empty(nbytes, np.uint8)
        self._memory.copies.transfer.download(
            self.loaded, [Piece(ptr, nbytes, address_of(data))], self._memory.streams.home
        )
        return data

    def _upload(self, place: Place, data: bytes) -> None:
        ptr = self._place(symbol_of(place))[0] + (0 if isinstance(place, str) else place[1])
        piece = Piece(ptr, len(data), address_of(np.frombuffer(data, np.uint8)))
        self._memory.copies.transfer.upload(self.loaded, [piece], self._memory.streams.home)

    def _find(self, name: str, call: str) -> Variable:
        refuse_if_capturing(call)
        known = self.loaded.binary.variables
        if name not in known and isinstance(name, str):  # template arguments may be spaced in any way
            name = next((other for other in known if other.replace(" ", "") == name.replace(" ", "")), name)
        if name not in known:
            advice = suggest(str(name), known) if known else "It has none."
            raise KeyError(f"{name!r} is not a __device__ or __constant__ variable of this module. {advice}")
        return known[name]

    def get(self, name: str) -> Array:
        variable = self._find(name, "Module.get")
        data = self._memory.lock.run(lambda: (self.activate(), self._download(variable.symbol))[1])
        lanes = variable.element.lanes
        return data.view(variable.element.dtype).reshape(variable.shape + (lanes,) * (lanes > 1))

    def set(self, name: str, value: object, offset: int | None) -> tuple[Place, bytes]:
        """Check and write a value. Return the place that was set, and its new bytes."""
        variable = self._find(name, "Module.set")
        if variable.fixed:
            raise ValueError(
                f"{name} cannot be set: it is const, so its value may be compiled into the kernels. "
                "Remove `const` or `constexpr` from its definition; `__constant__` alone keeps kernels from writing it."
            )
        try:
            data = _bytes_of(value, variable, offset is None)
        except (TypeError, OverflowError) as error:
            reraise_if_signalled(error)
            raise type(error)(f"{name} cannot be set: {error}.") from None
        place: Place = variable.symbol
        nbytes, size = self._memory.lock.run(self._place, variable.symbol)[1], variable.element.size
        if offset is not None:
            start = operator.index(offset) * size
            if len(data) % size or not 0 <= start <= nbytes - len(data):
                raise ValueError(
                    f"{name} has {nbytes // size} elements of {variable.element.name}, so {len(data) / size:g} cannot "
                    f"be set from offset {offset}. Give whole elements that lie inside it."
                )
            place = (variable.symbol, start, start + len(data))
        elif len(data) != nbytes:
            raise ValueError(
                f"{name} is {nbytes} bytes ({math.prod(variable.shape)} of {variable.element.name}), "
                f"but the array is {len(data)}. Set the whole variable, or pass offset= to set a part."
            )
        if data:
            self._set_here.add(variable.symbol)
            overwrite(self.pending, place, data)
            self._memory.lock.run(self.activate)
        return place, data
