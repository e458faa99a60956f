"""One program's state, its arrays beside their models, and the checks that compare the two."""

import contextlib
import gc
import itertools
import pickle
import re
from unittest import mock

import numpy as np

import cudrv
from cudrv._driver.driver import Driver
from cudrv._driver.graphs import Executable
from cudrv._held.retyping import Held
from cudrv._host import alias_of
from cudrv._launch.plan import Target
from cudrv._residency.lru import LRU
from cudrv._streams.timeline import Timeline
from stress import kernels, tensors
from stress.audit import audit_state
from stress.device import UNBOUNDED, Meter, dispose_of, memory_of, on_simulator, set_limit
from stress.law.model import Array, Part, Pin, chunks, size_class
from stress.machine import reached
from stress.neighbour import ForeignArray, Neighbour

# Each is applied to a held array and to its model.
HOST_READS = {
    "element": lambda a: np.array([a[(index,) * a.ndim] for index in (0, -1) if a.size]),
    "item": lambda a: np.array([a.item(-1)] if a.size else []),
    "slice": lambda a: a[1:3].copy(),
    "operator": lambda a: a ^ 1,
    "method": lambda a: np.array(a.sum()),
    "function": lambda a: np.concatenate([a, a]),
    "asarray": np.array,
    "flat": lambda a: a.flat[:],
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
}


def same(found, expected, what):
    assert found.shape == expected.shape, f"{what} has the shape {found.shape}, not {expected.shape}"
    if found.tobytes() != expected.tobytes():
        wrong = np.flatnonzero(found != expected)
        raise AssertionError(f"{what}: {wrong.size} of {found.size} elements are wrong, {wrong[0]} to {wrong[-1]}")


def _let_go_of_frames(error):
    """From Python 3.12, an error that a context manager's generator catches is in a cycle with its frames."""
    error.__traceback__ = None


def _counting(owner, name, key):
    method = getattr(owner, name)

    def counted(*arguments):
        reached[key] += 1
        return method(*arguments)

    return mock.patch.object(owner, name, counted)


class Real:
    """All that the program holds of one array. Dropping this drops the array."""

    def __init__(self, whole):
        self.whole = whole
        self.views = {}  # kept, since the quick path knows a host array by its identity
        self.handles = {}  # from `use`, by view, each with its extent


class World:
    def __init__(self, cleanup, check_host, old_driver):
        kernels.module()
        self.meter = Meter(on_simulator(), old_driver)
        self.state = self.meter.open_state()
        self.neighbour = Neighbour(self.meter.driver, self.state.device.ordinal)
        cleanup.callback(self._abandon)
        cleanup.enter_context(self.state)
        memory_of(self.state).set_checking(check_host)
        cleanup.enter_context(tensors.as_torch(self.neighbour.stream, self.state.device.ordinal))
        self.check_host = check_host
        self.reals = {}  # by Array, for those that the program has not dropped
        self.orphans = []  # dropped arrays over bytearrays, whose results are still due
        self.pins = []
        self.salts = itertools.count(1)
        self._closed = False
        # The generated launchers emit no events.
        cleanup.enter_context(_counting(Target, "call", "general path"))
        cleanup.enter_context(_counting(LRU, "recycle", "block handed straight over"))
        cleanup.enter_context(_counting(Timeline, "submit_as_one", "plain call as one graph"))
        cleanup.enter_context(_counting(Driver, "send_graph", "gathered graph"))
        cleanup.enter_context(_counting(Executable, "set_kernels", "overwritten graph"))

    def _abandon(self):
        if not self._closed:
            dispose_of(self.state)
            with contextlib.suppress(AssertionError):  # its context may be dead
                self.neighbour.close()

    def noise(self, nbytes):
        words = np.arange(-(-nbytes // 8), dtype=np.uint64) + np.uint64(next(self.salts) << 20)
        return (words * np.uint64(0x9E3779B97F4A7C15)).view(np.uint8)[:nbytes]

    # Arrays

    def create(self, kind, nbytes):
        """A plain array instead, if there is no room for a DeviceArray."""
        data = self.noise(nbytes).view(np.uint32)
        whole = None
        if kind == "device":
            with self.attempt(chunks(nbytes)):
                whole = cudrv.asarray(data)
        elif kind == "foreign":
            whole = self.neighbour.array(data)
        elif kind == "bytearray":
            whole = np.frombuffer(bytearray(data), np.uint32)
        elif kind == "unpickled":
            whole = pickle.loads(pickle.dumps(data, 4))
        if whole is None:
            whole, kind = data.copy(), "plain" if kind == "device" else kind
            whole.flags.writeable = kind != "read-only"
        array = Array(kind, data.view(np.uint8))
        self.reals[array] = Real(whole)
        return array

    def drop(self, array):
        real = self.reals.pop(array)
        if array.kind == "bytearray":
            self.orphans.append((array, real.whole.base))
        return real

    def real(self, part, indirect=False):
        """What the program passes for `part`: if `indirect`, a DeviceArray that stands for it, where there is one."""
        array, view = part.array, part.view
        real = self.reals[array]
        if array.kind == "foreign":
            ptr, names_stream = real.whole.ptr + part.window.low, view.dtype != "u8"
            foreign = ForeignArray(self.neighbour, ptr, part.nbytes, view.dtype, names_stream)
            if view.dtype == "u4":
                foreign = tensors.Tensor(ptr, foreign.size, view.dtype)
            return cudrv.asarray(foreign) if indirect and part.range() else foreign
        if indirect and view in real.handles:
            return real.handles[view][0]
        if view not in real.views:
            real.views[view] = real.whole if view[1:] == ("whole", "u4", "dense") else part.select(real.whole)
        return real.views[view]

    def wrote(self, part):
        part.array.stale[slice(*part.extent)] = True

    def launched(self, part):
        """Results for memory that NumPy does not own reach it at once under `use`."""
        self.wrote(part)
        if part.array.kind == "bytearray" and any(use.covers(part.extent) for use in part.array.uses):
            same(part.select(alias_of(self.reals[part.array].whole)), part.truth, "an array that is written through")

    def expect_current(self, part, what):
        same(part.select(alias_of(self.reals[part.array].whole)), part.truth, what)
        if part.dense:
            part.array.stale[slice(*part.extent)] = False

    def read(self, part, indirect=False):
        """Compare, by the way that the law gives for this kind of array."""
        value = self.real(part, indirect)
        if isinstance(value, ForeignArray | tensors.Tensor):
            found = self.neighbour.read(value.ptr, part.nbytes).view(part.view.dtype) if part.nbytes else part.truth
            same(found, part.truth, "the other library's array")
        elif isinstance(value, cudrv.DeviceArray):
            same(np.asarray(value), part.truth, "a DeviceArray")
        else:
            assert cudrv.peek(value) is value or part.array.pins or part.array.fading
            self.expect_current(part, "an array after peek")

    # Pins

    def charge(self, array, extent):
        """With no limit, a block is pinned in its size class, which may waste a quarter."""
        earlier = [pin.charge for pin in (*array.pins, *array.fading) if pin.extent == extent]
        own = chunks(extent.nbytes) if self.meter.limit < UNBOUNDED else size_class(extent)
        return 0 if array.kind == "foreign" else max([own, *earlier])

    def pin(self, array, extent, kind):
        pin = Pin(array, extent, kind, self.charge(array, extent))
        array.pins.append(pin)
        self.pins.append(pin)
        return pin

    def unpin(self, pins, stranded=False):
        for pin in pins:
            if pin in self.pins:
                self.pins.remove(pin)
                pin.array.pins.remove(pin)
                pin.array.fading.append(pin)
                pin.array.stranded |= stranded

    def pinned_bytes(self):
        return sum({(pin.array, pin.extent): pin.charge for pin in self.pins}.values())

    def settle(self):
        """Have the runtime notice every drop."""
        if any(array.stranded for array in self.reals):
            gc.collect()
        counters = cudrv.stats()
        for array in self.reals:
            array.fading, array.stranded = [], False
        return counters

    # Outcomes

    @contextlib.contextmanager
    def attempt(self, needed=0, refusable=False, refusal=ValueError):
        """The block may stop early only where the promise does not cover it, or where it is `refusable`."""
        room = min(self.meter.limit, self.meter.capacity) - self.pinned_bytes()
        try:
            yield
        except cudrv.OutOfMemoryError as error:
            assert needed > room, f"out of memory, though {needed} bytes were needed and {room} could be had"
            assert self.meter.overhead or re.search("requested.*live.*pinned down.*cached.*free", str(error))
            reached["out of memory"] += 1
            _let_go_of_frames(error)
        except refusal as error:
            if not refusable:
                raise
            reached["refused"] += 1
            _let_go_of_frames(error)

    def set_limit(self, limit):
        try:
            self.meter.limit = max(limit, self.meter.limit)
            before = self.state._runtime.memory.table.limit
            set_limit(self.state, limit)
        except cudrv.OutOfMemoryError:
            assert self.pinned_bytes() > limit, f"a limit of {limit} was refused, with {self.pinned_bytes()} pinned"
            limit = min(before, UNBOUNDED)
        self.meter.limit = limit

    def check(self):
        """This calls nothing in cudrv, so that pending work and finalizers stay pending."""
        assert not self.meter.misuse(), self.meter.misuse()
        assert self.meter.held() <= self.meter.limit, "the limit is passed"
        audit_state(self.state, self.meter.blocks)
        for array, real in self.reals.items():
            if array.on_host:
                self._check_host_array(array, real)

    def _check_host_array(self, array, real):
        found = alias_of(real.whole).view(np.uint8)  # a read would fetch
        if array.holds() or array.fading:
            held = array.held_mask()
            array.stale = held if self.check_host else array.stale & held  # check-host poisons whole ranges
            same(np.where(array.stale, array.truth, found), array.truth, "the current bytes of a held array")
            assert not (array.holds() and real.whole.flags.writeable), "a held array is not frozen"
            for view, value in real.views.items():
                if type(value) is Held:
                    same(alias_of(value), Part(array, view).truth, "a held array that C code can read")
            return
        array.stale[:] = False
        same(found, array.truth, "a plain array")
        assert real.whole.flags.writeable == array.writeable, "an array's flag was not restored"
        assert type(real.whole) is np.ndarray, "an array's type was not restored"
        for value in real.views.values():
            assert type(value) is np.ndarray and value.flags.writeable == array.writeable, "a view was not restored"
        if self.meter.simulator:
            start = found.ctypes.data
            locked = [at for at in self.meter.simulator.registered() if start <= at < start + found.size]
            assert not locked, "an array that nothing holds is page-locked"

    def close(self, whole_view):
        """Every result arrives, every flag is restored, and the driver gets everything back."""
        for array in self.reals:
            if not array.on_host:
                self.read(Part(array, whole_view))
        self.state.close()
        self.neighbour.close()
        self._closed = True
        for array in self.reals:
            array.uses, array.runs, array.pins, array.fading = set(), [], [], []
        self.check()
        for array, memory in self.orphans:
            same(np.frombuffer(memory, np.uint8), array.truth, "the bytearray under a dropped array")
        assert not self.meter.blocks, f"blocks leaked: {self.meter.blocks}"
        if simulator := self.meter.simulator:
            assert not any(simulator.resources().values()), f"handles leaked: {simulator.resources()}"
            assert not simulator.registered() and not simulator.pinned_bytes(), "page-locked memory leaked"
