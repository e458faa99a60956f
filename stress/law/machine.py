"""A random program, whose steps each do one thing to cudrv and the same to the model. The other steps are mixed in."""

import gc
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import cudrv
from cudrv._launch import plan
from stress import gathering, kernels, tuning
from stress.device import UNBOUNDED, memory_of
from stress.law import descriptors
from stress.law.accounts import Accounts
from stress.law.calls import Calls
from stress.law.compiled_code import CompiledCode
from stress.law.holds import Holds
from stress.law.mistakes import Mistakes
from stress.law.model import CHUNK, Part, View, chunks, size_class
from stress.law.races import Races
from stress.law.sharing import Sharing
from stress.law.strategies import (
    SLOTS,
    WARM,
    WINDOWS,
    flags,
    kinds,
    picks,
    rooms,
    sizes,
    slots,
    streams,
)
from stress.law.textures import Textures
from stress.law.timing import Timing
from stress.law.world import World, same
from stress.machine import MALLOC_LADDER, Machine, count_event, first_step, listening, step


class LawMachine(Calls, Holds, Sharing, CompiledCode, Mistakes, Races, Textures, Timing, Machine):
    steps_per_program = 80
    must_reach = (
        *MALLOC_LADDER,
        "evict/pressure",
        "evict/overlap",
        "evict/partial",
        "evict/rounding",
        "evict/limit",
        "evict/driver",
        "wait/for results or a slot",
        "wait/for a page-locked copy",
        "wait/before freeing a block",
        "stream/follow",
        "upload/ring",
        "download/ring",
        "upload/page-locked",
        "download/page-locked",
        "generated launch",
        "generated launch on plain arrays",
        "generated launch on a stream",
        "generated launch on tensors",
        "generated launch with descriptors",
        "gathered graph",
        "overwritten graph",
        "plain call as one graph",
        "traced plain call",
        "traced list of launches",
        "block handed straight over",
        "graph replay",
        "timed call",
        "stray write",
        "finished tile",
        "consumer's write",
        "out of memory",
        "refused",
        "bounds error",
        "linked kernel",
        "prebuilt kernel",
        "sampled texture",
    )

    def __init__(self, generated_launchers=True):
        super().__init__()
        self.generated_launchers = generated_launchers
        self.slots, self.runs, self.loans, self.graphs = [], [], [], []
        self.held_views = []  # that have been given to `run` or `use`

    @first_step(
        arrays=st.lists(st.tuples(kinds, sizes), min_size=SLOTS, max_size=SLOTS),
        held=st.lists(st.sampled_from([None, "run", "use"]), min_size=SLOTS, max_size=SLOTS),
        limit=rooms,
        route=st.sampled_from(list(tuning.ROUTES)),
        mode=st.sampled_from(["silent", "traced", "silent", "file", "file", "check-host"]),
        quirks=st.sets(st.sampled_from(["eager collector", "one stream", "old driver", "gathering"])),
    )
    def start(self, arrays, held, limit, route, mode, quirks):
        kernels.module()
        descriptors.module()
        self.cleanup.enter_context(tuning.quiet_collector())
        self.cleanup.enter_context(tuning.tuned(route, "eager collector" in quirks))
        self.cleanup.enter_context(mock.patch.object(plan, "_LEARNING_INTERVAL", 1 << 30))  # each call must be learnt
        pace = gathering.AT_ONCE if "gathering" in quirks else gathering.NEVER
        self.alarm = self.cleanup.enter_context(gathering.gathering(pace))
        self.cleanup.enter_context(mock.patch.object(plan, "LEARNING", self.generated_launchers))
        self.accounts = Accounts() if mode == "file" else None
        if mode != "silent":
            self.cleanup.enter_context(listening(self.accounts or count_event))
        self.world = World(self.cleanup, check_host=mode == "check-host", old_driver="old driver" in quirks)
        self.world.set_limit(UNBOUNDED if limit is None else limit * CHUNK)
        self.slots = [self.world.create(kind, nbytes) for kind, nbytes in arrays]
        self.streams = {"home": None, "neighbour's": self.world.neighbour}
        self.one_stream = "one stream" in quirks  # with no Stream about, the runtime records no events
        for slot, how in enumerate(held):
            if how is not None and self.slots[slot].on_host:
                part = self.part(View(slot))
                self._enter([part]) if how == "run" else self._use(part)

    def kept(self):
        """The arrays that something keeps alive."""
        kept = {*self.slots, *(part.array for _, parts in self.runs for part in parts)}
        return (
            kept | {loan.part.array for loan in self.loans} | {pin.array for each in self.graphs for pin in each.pins}
        )

    def check(self):
        world = self.world
        kept = self.kept()  # a DeviceArray's `ptr` pins it for as long as it lives
        world.unpin([pin for pin in world.pins if pin.array not in kept])
        world.check()
        if self.accounts:
            self.accounts.check(memory_of(world.state))

    def finish(self):
        while self.runs:
            self._leave(-1, failing=False)
        self.loans.clear()  # a State does not close under an export
        gc.collect()
        self.world.close(View(0))
        if self.accounts:
            self.accounts.finish(memory_of(self.world.state), any("tiles" in name for name, _ in self.program))

    def teardown(self):
        """Each program is run again with every launch on the general path."""
        super().teardown()
        if self.generated_launchers and self.program and not self.failed:
            again = LawMachine(generated_launchers=False)
            with self.watching():
                again.repeat(self.program)

    def evidence(self):
        return self.world.meter.misuse() if self.slots else []

    def part(self, view):
        return Part(self.slots[view.slot], view)

    def settled_part(self, view):
        """For steps whose outcome depends on exactly which pins there are."""
        if self.slots[view.slot].stranded:
            self.world.settle()
        return self.part(view)

    def resident(self, pick):
        """A view that is likely to be on the device."""
        choices = [view for view in self.held_views if self.slots[view.slot].holds()][-4:]
        choices += [View(slot) for slot, array in enumerate(self.slots) if array.kind == "device"]
        return choices[pick % len(choices)] if choices else View(pick % SLOTS)

    def resident_bytes(self, pick, window):
        """Such a view as dense bytes, which is all that a kernel with a bare pointer takes."""
        return self.part(self.resident(pick)._replace(window=window, dtype="u1", layout="dense"))

    def stream(self, name):
        if self.one_stream:
            return None
        if name not in self.streams:
            self.streams[name] = cudrv.Stream()
        return self.streams[name]

    # Lifetimes and memory pressure

    @step(slot=slots, kind=kinds, nbytes=sizes, in_cycle=flags)
    def replace(self, slot, kind, nbytes, in_cycle):
        (tuning.strand if in_cycle else id)(self.world.drop(self.slots[slot]))
        self.slots[slot] = None
        self.slots[slot] = self.world.create(kind, nbytes)

    @step(slot=slots, readers=st.lists(streams, min_size=1, max_size=2))
    def recycle(self, slot, readers):
        """Drop an array that a stream is still reading, and ask at once for a block of its size."""
        for stream in readers:
            old = self.slots[slot]
            self._call("update", self.part(View(slot)), self.part(self.resident(slot + 1)), stream)
            self.world.drop(old)
            self.slots[slot] = self.world.create("device", old.extent.nbytes)

    @step(nbytes=sizes, pick=picks, readers=st.lists(streams, min_size=2, max_size=4))
    def allocate_in_a_loop(self, nbytes, pick, readers):
        for stream in ["home", *readers]:
            temporary = self.world.create("device", nbytes)
            self._call("update", Part(temporary, View(0)), self.part(self.resident(pick)), stream)
            self.world.drop(temporary)

    @step(plain=flags, pick=picks, stream=st.sampled_from(["first", "second"]))
    def reuse_a_block_that_is_still_read(self, plain, pick, stream):
        """At once, on another stream, and with no upload that would have to wait for the reader."""
        world, y = self.world, self.part(self.resident(pick))
        x = Part(world.create("plain" if plain else "device", 64), View(0))
        for _ in range(WARM + 1):
            cudrv.synchronize()
            self._call("update", x, y)
        stream = self.stream(stream)
        world.drop(x.array)
        with world.attempt(CHUNK):
            kernels.launch("writeonly", (new := cudrv.empty(16, np.uint32))[:0], new, 1, stream)
            np.asarray(new) if stream is None else stream.synchronize()
            cudrv.synchronize()  # the earlier work, had it been overtaken, would now write over the new array
            kernels.launch_on_host("writeonly", (expected := np.empty(16, np.uint32))[:0], expected, 1)
            same(np.asarray(new), expected, "an array in a block that was just reused")
        world.read(y)

    @step(how=st.sampled_from(["stats", "collect", "reclaim", "synchronize", "drop streams", "wait for streams"]))
    def tidy(self, how):
        world = self.world
        if how == "stats":
            counters = world.settle()
            assert counters.live_bytes + counters.nursery_bytes == world.meter.held(), "stats differ from the driver's"
        elif how == "collect":
            gc.collect()
        elif how == "reclaim":
            cudrv.reclaim()
            assert world.settle().nursery_bytes == 0, "reclaim left blocks in the nursery"
            alive = self.kept() | {array for array, _ in world.orphans}
            most = sum(size_class(extent) for array in alive for extent in array.ranges())
            assert world.meter.held() <= most, "reclaim left a dead array's block"
        elif how == "synchronize":
            cudrv.synchronize()
        else:
            for name in sorted(self.streams.keys() & {"first", "second"}):
                self.streams.pop(name) if how == "drop streams" else self.streams[name].synchronize()

    @step(limit=rooms)
    def set_limit(self, limit):
        self.world.set_limit(UNBOUNDED if limit is None else limit * CHUNK)

    @step(room=rooms)
    def crowd(self, room):
        """Another library takes all of the device but this."""
        meter = self.world.meter
        meter.capacity = UNBOUNDED if room is None else max(room * CHUNK, meter.held())

    # DeviceArray's own operations

    def _device_array(self, part):
        """None if the program has none for `part`."""
        value = self.world.real(part, indirect=True)
        return value if isinstance(value, cudrv.DeviceArray) and part.array.writeable else None

    @step(pick=picks, window=st.sampled_from(WINDOWS), how=st.sampled_from(["fill", "upload", "shift", "copy"]))
    def assign(self, pick, window, how):
        view, world = self.resident(pick), self.world
        part = self.settled_part(view if self.slots[view.slot].on_host else view._replace(window=window))
        if (target := self._device_array(part)) is None or not part.nbytes:
            return
        with world.attempt(chunks(part.nbytes) * {"upload": 0, "fill": 1}.get(how, 2), part.range() is None):
            if how == "copy":
                same(np.asarray(target.copy()), part.truth, "a copy")
                return
            if how == "fill":
                target[...] = part.truth[...] = next(world.salts) % 256
            elif how == "upload":
                target[...] = part.truth[...] = world.noise(part.nbytes).view(part.view.dtype)[::-1]
            else:
                target[1:] = target[:-1]
                part.truth[1:] = part.truth[:-1].copy()
            world.wrote(part)
