"""A kernel that is loaded in one state, and the general path of a launch."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from cudrv import _trace, _transfer
from cudrv._api.streams import timeline_of
from cudrv._array import DeviceArray
from cudrv._compile.program import Program
from cudrv._launch import quick, unrolled
from cudrv._launch.direct import Direct
from cudrv._launch.memo import NOTHING, Launcher, remember
from cudrv._launch.shape import Shape
from cudrv._launch.shaper import Shaper, launch_config
from cudrv._launch.small import Small
from cudrv._launch.standins import NOWHERE, finder
from cudrv._locks import under
from cudrv._marshal import Arguments, Marshaller
from cudrv._marshal.pointers import PointerSlot
from cudrv._marshal.promises import Promise
from cudrv._residency import everyone
from cudrv._residency.model import READ, WRITE, Span
from cudrv._residency.work import Work
from cudrv.state import State, get_state


def _vouches_for_form(span: Span, slot: PointerSlot, offset: int) -> bool:
    """Did it pass as it lies in its block, and with no help from `readonly`?"""
    return span.dense and offset % span.alignment == 0 and (span.access >= WRITE or slot.access == READ)


class Bound:
    """`holder` stands for the module in the kernel table; `relaunch` finds the launch for another state."""

    def __init__(
        self, state: State, holder: object, program: Program, name: str, relaunch: Callable[[Shape], "Launch"]
    ) -> None:
        table, memory = state.kernel_table, state._memory
        self.state, self.memory, self.name, self.relaunch = state, memory, name, relaunch
        self._holder = holder
        loaded = table.load(table.entry(holder, program))
        self.function = table.function(loaded, name)
        self.extras = loaded.uses()
        self.shaper = Shaper(name, self.function, state.device, memory.driver)
        self.marshaller = marshaller = Marshaller(name, self.function.signature, memory, state.device.ordinal)
        self.stand_in = finder(memory)
        self.direct = Direct(memory, name, self.function.reference, marshaller, loaded, self.stand_in)
        names = unrolled.names_for(memory, name, self.function.reference, marshaller, loaded, self.stand_in)
        self.small = Small(memory, marshaller, loaded.binary.stateful, names)
        self.make_quick = quick.maker(state, marshaller, loaded.binary.stateful, names, self.small, self.direct)
        self._traced: dict[Hashable, dict[str, Any]] = {}

    def shaped(self, shape: Shape) -> "Launch":
        return Launch(self, shape)

    def traced_fields(self, args: tuple[object, ...], places: Hashable) -> dict[str, Any]:
        """A quick launch's event. It is the same whenever its arrays are in the same `places`."""
        fields = self._traced.get(places)
        if fields is None:
            spans = self.marshaller.check(args).spans
            fields = self.memory.call_fields(self.name, spans, self.memory.streams.home, 1)
            remember(self._traced, places, fields)
        return fields


class Launch:
    """A bound kernel with a checked shape. Calling it takes the general path."""

    def __init__(self, bound: Bound, shape: Shape) -> None:
        bound.memory.exclusively(lambda: bound.shaper.check(shape))
        self._bound = bound
        self._shape = shape
        self._empty = 0 in shape.grid
        self.config = launch_config(shape, 0)  # each launch sets its stream, under the lock

    def launcher(self) -> Launcher:
        """What the user calls: the quick path, which falls back on this one."""
        if self._empty:
            return self.on(None, NOTHING)
        config = launch_config(self._shape, self._bound.memory.streams.home.handle)
        return self._bound.make_quick(ctypes.byref(config), self)

    def on(self, stream: object, uses: Iterable[object]) -> Launcher:
        if uses is NOTHING:
            return lambda *args: self(args, stream)
        if isinstance(uses, DeviceArray) or not hasattr(uses, "__iter__"):
            raise TypeError("uses must be a list of DeviceArrays: uses=[d].")
        arrays = []
        for array in uses:
            if not isinstance(array, DeviceArray):
                raise TypeError(f"uses holds a {type(array).__name__}. Name the DeviceArrays whose ptr is used.")
            arrays.append(array)
        return lambda *args: self(args, stream, arrays)

    def __call__(self, args: tuple[object, ...], stream: object = None, uses: Iterable[DeviceArray] = ()) -> None:
        bound = self._bound
        if get_state() is not bound.state:
            launch = bound.relaunch(self._shape)
            (launch.on(stream, uses) if stream is not None or uses else launch.launcher())(*args)
            return
        memory, marshaller, driver = bound.memory, bound.marshaller, bound.memory.driver
        timeline = None if stream is None else timeline_of(stream, bound.state)
        simple = timeline and not (timeline.foreign or uses or self._empty) and len(args) == len(marshaller.slots)
        if simple and memory.exclusively(bound.direct.attempt, args, self.config, timeline):
            return
        checked = marshaller.check(args)
        spans = checked.spans
        for array in uses:
            span = array._argument(memory, READ | WRITE if array._layout.writeable else READ, 1, "An array in uses")
            if span.nbytes:
                spans.append(span)
        if self._empty:
            return
        if len(everyone) > 1:
            for span in spans:
                if span.buffer is None:
                    memory.refuse_if_elsewhere(span)
        values, positions = checked.values, checked.positions

        def submit(pointers: list[int], handle: int) -> None:
            for position, pointer in zip(positions, pointers):  # noqa: B905 (the rest are those of `uses`)
                values[position] = pointer
            marshaller.pack_into(marshaller.buffer, 0, *values)
            self.config.hStream = handle
            driver.launch(
                bound.name, ctypes.byref(self.config), bound.function.reference, marshaller.parameters, handle
            )

        vet = functools.partial(marshaller.check_addresses, positions) if marshaller.overaligned else None
        memory.call(Work(bound.name, spans, submit, timeline, 1, bound.extras, checked.guests, vet))
        if vet is None:  # no shortcut checks addresses
            under(memory.lock, self._learn, args, checked, stream is None and not uses and checked.guests is None)

    def _learn(self, args: tuple[Any, ...], checked: Arguments, on_home: bool) -> None:
        """Let the shortcuts know what has just passed."""
        bound, plain, nbytes = self._bound, set(), 0
        for position, span in zip(checked.positions, checked.spans):  # noqa: B905
            arg, slot = args[position], bound.marshaller.slots[position]
            array = arg.array if type(arg) is Promise else arg
            view = array if type(array) is DeviceArray else bound.stand_in(array)
            if view is NOWHERE:
                plain.add(position)
                nbytes += span.nbytes
            elif view._buffer.ptr and isinstance(slot, PointerSlot) and _vouches_for_form(span, slot, view._offset):
                slot.forms.add(view._form)
        if on_home and plain and nbytes <= _transfer.SMALL_BYTES:
            bound.small.learn(args, plain)

    def afterwards(self, args: tuple[object, ...], places: Hashable) -> None:
        """What the quick path must add while there are other streams, or a trace. It holds the lock."""
        memory = self._bound.memory
        memory.streams.finish(memory.streams.home)
        if _trace.on:
            fields = self._bound.traced_fields(args, places)
            if memory.dead:  # as the general path would have, so that a replay may take either
                memory.catch_up()
            _trace.repeat("op/call", fields)
