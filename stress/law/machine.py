"""The steps of a random program. Each does one thing to cudrv, and the same to the model."""

import gc
from typing import NamedTuple
from unittest import mock

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import cudrv
from cudrv._launch import plan
from cudrv._residency.span import host_span
from stress import gathering, kernels, tuning
from stress.device import UNBOUNDED, memory_of
from stress.law import descriptors
from stress.law.accounts import Accounts
from stress.law.compiled_code import CompiledCode
from stress.law.mistakes import Mistakes
from stress.law.model import CHUNK, Part, View, call_may_be_refused, chunks, own_bytes, size_class
from stress.law.races import Races
from stress.law.textures import Textures
from stress.law.tiles import loop_over_tiles
from stress.law.timing import Timing
from stress.law.world import HOST_READS, World, same
from stress.machine import MALLOC_LADDER, Machine, count_event, first_step, listening, reached, step
from stress.neighbour import address_in

SLOTS = 5
_WARM = 3  # calls, of which the last may take a shortcut

# Repeats are weights. Failures shrink towards the first of each list.
_WINDOWS = ["whole"] * 8 + ["front", "back", "middle"] * 2 + ["tail", "off by 4", "off by 1", "empty"]
_DTYPES = ["u4"] * 4 + ["u1", "u8"]
_LAYOUTS = ["dense"] * 16 + ["strided", "reversed", "swapped", "transposed"]
_KINDS = ["plain", "device"] * 4 + ["bytearray", "unpickled", "read-only", "foreign"]
# Of 9 and 11 chunks too, since their size classes are larger.
_SIZES = [64, CHUNK, CHUNK + 8, 2 * CHUNK, 20000, 9 * CHUNK - 8, 9 * CHUNK, 11 * CHUNK]

slots = st.integers(0, SLOTS - 1)
views = st.builds(View, slots, *map(st.sampled_from, (_WINDOWS, _DTYPES, _LAYOUTS)))
dense_views = st.builds(View, slots, *map(st.sampled_from, (_WINDOWS[:-1], _DTYPES, ["dense"])))
_any_layout = st.sampled_from(["dense", "dense", "strided", "reversed", "transposed", "swapped"])
kinds, sizes = st.sampled_from(_KINDS), st.sampled_from(_SIZES)
effects = st.sampled_from(kernels.EFFECTS)
streams = st.sampled_from(["home", "home", "first", "second", "home", "first", "neighbour's"])
rooms = st.sampled_from([None, 24, 12, 20, 16, 32, 4])  # in chunks
picks = st.integers(0, 7)
flags = st.booleans()
turns = st.lists(st.sampled_from(["they write", "we read", "we write", "they read"]), max_size=6)


class Loan(NamedTuple):
    holder: object
    ptr: int
    part: Part
    pin: object


class Recorded(NamedTuple):
    graph: object
    calls: list
    pins: list


class BlockError(Exception):
    """Raised by the program inside a `with` block."""


class LawMachine(CompiledCode, Mistakes, Races, Textures, Timing, Machine):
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

    def stream(self, name):
        if self.one_stream:
            return None
        if name not in self.streams:
            self.streams[name] = cudrv.Stream()
        return self.streams[name]

    # Calls

    def _call(self, effect, x, y, stream="home", indirect=False, besides=0, salt=None):
        """False if it was refused, or ran out of memory."""
        world, salt = self.world, salt or next(self.world.salts)
        written = [y, x] if effect == "both" else [y]
        read_only = not all(part.array.writeable for part in written)
        arguments = world.real(x, indirect), world.real(y, indirect)
        with world.attempt(max(own_bytes(x, y), besides), read_only or call_may_be_refused(x, y)):
            general = reached["general path"]
            kernels.launch(effect, *arguments, salt, self.stream(stream), linger=salt % 4 == 0)
            assert not read_only, "a read-only array was taken for a written parameter"
            if reached["general path"] == general:
                how = " on a stream" if self.stream(stream) else "" if x.range() and y.range() else " on plain arrays"
                how = " on tensors" if "foreign" in (x.array.kind, y.array.kind) else how
                reached[f"generated launch{how}"] += 1
            kernels.launch_on_host(effect, x.truth, y.truth, salt)
            for part in written:
                world.launched(part)
            return True
        return False

    @step(effect=effects, x=views, y=views, stream=streams, indirect=flags)
    def call(self, effect, x, y, stream, indirect):
        self._call(effect, self.part(x), self.part(y), stream, indirect)

    @step(effect=effects, x=picks, y=picks, stream=streams, indirect=flags)
    def call_on_resident(self, effect, x, y, stream, indirect):
        self._call(effect, self.part(self.resident(x)), self.part(self.resident(y)), stream, indirect)

    @step(x=picks, y=picks, indirect=flags, route=st.lists(st.tuples(flags, streams, flags), max_size=4))
    def call_repeatedly(self, x, y, indirect, route):
        """Twice at home, to teach the launcher; then there and back, on any stream."""
        x, y = self.part(self.resident(x)), self.part(self.resident(y))
        for backwards, stream, read in [(False, "home", False), (False, "home", False), *route]:
            self._call("update", *((y, x) if backwards else (x, y)), stream, indirect)
            if read:
                self.world.read(x if backwards else y)

    @step(cycle=st.lists(st.tuples(picks, picks), min_size=1, max_size=2), stream=streams, repeats=flags, extra=picks)
    def call_in_a_burst(self, cycle, stream, repeats, extra):
        """Enough to fill lists of gathered launches, and to leave some unsent for the next step."""
        pairs = [[self.part(self.resident(pick)) for pick in pair] for pair in cycle]
        for x, y in (pairs * 16)[: 9 + extra]:
            self._call("update", x, y, stream, salt=repeats and 1)

    @step(times=st.integers(1, 2))
    def go_quiet(self, times):
        self.alarm.ring(times)

    @step(effect=effects, x=dense_views, y=dense_views, then=st.lists(st.tuples(dense_views, dense_views), max_size=2))
    def call_again(self, effect, x, y, then):
        """The launcher takes plain arrays too. It must notice what is new about others of the same types."""
        others = [(a._replace(dtype=x.dtype), b._replace(dtype=y.dtype)) for a, b in then]
        for pair in [(x, y)] * _WARM + others:
            self._call(effect, *map(self.part, pair))

    @step(
        form=st.sampled_from(descriptors.FORMS),
        x=picks | views,
        y=picks | views,
        layouts=st.lists(st.tuples(_any_layout, _any_layout), min_size=1, max_size=2),
        stream=streams,
        indirect=flags,
    )
    def call_with_descriptors(self, form, x, y, layouts, stream, indirect):
        """The first layouts teach the launcher, which must then notice the others."""
        both = [each if isinstance(each, View) else self.resident(each) for each in (x, y)]
        if any(self.slots[view.slot].kind == "foreign" for view in both):
            return
        for pair in layouts[:1] * _WARM + layouts[1:] + [("dense",) * 2, ("reversed",) * 2] * (form != "lists") * 2:
            arranged = [view._replace(layout=layout) for view, layout in zip(both, pair, strict=True)]
            x, y = (descriptors.part_for(form, self.slots[view.slot], view) for view in arranged)
            general = reached["general path"]
            if descriptors.call(self.world, form, x, y, self.stream(stream), indirect):
                reached["generated launch with descriptors"] += reached["general path"] == general
        if x.array.kind == y.array.kind == "device":
            descriptors.assign(self.world, x, y)
        if not y.array.on_host:
            with self.world.attempt():
                self.world.read(y)

    @step(effect=effects, other=st.none() | picks, written=flags, byte=st.integers(0, 255))
    def call_on_tensors(self, effect, other, written, byte):
        """Alone or beside an array of ours, between their library's own writes."""
        made = [Part(self.world.create("foreign", 64), View(0)) for _ in range(2)]
        x, y = made[0], made[1] if other is None else self.part(self.resident(other))
        for _ in range(_WARM + 1):
            self.world.neighbour.fill(self.world.real(x).ptr, x.nbytes, byte)
            x.truth.view(np.uint8)[:] = byte
            self._call(effect, *((y, x) if written else (x, y)))
        for part in (x, y):
            self.world.read(part)
        for part in made:
            self.world.drop(part.array)

    @step(effect=effects, x=dense_views, window=st.sampled_from(["whole", "front", "middle", "back"]))
    def call_again_on_one_array(self, effect, x, window):
        """Overlapping arguments must share memory in the launcher too."""
        for _ in range(_WARM):
            self._call(effect, self.part(x), self.part(x._replace(window=window)))

    @step(effect=effects, nbytes=sizes, others=st.lists(st.tuples(picks, flags), min_size=1, max_size=3))
    def call_on_a_temporary(self, effect, nbytes, others):
        temporary = Part(self.world.create("plain", nbytes), View(0))
        for pick, written in others * _WARM:
            other = self.part(self.resident(pick))
            self._call(effect, *((other, temporary) if written else (temporary, other)))
            self.world.expect_current(temporary, "a plain array")
        self.world.drop(temporary.array)

    @step(pick=picks, window=st.sampled_from(["front", "back", "middle"]))
    def overwrite_part_of_a_spilled_array(self, pick, window):
        """The rest of it must still go up."""
        view, limit = self.resident(pick), self.world.meter.limit
        self.world.set_limit(CHUNK)
        self.world.set_limit(limit)
        self._call("writeonly", self.part(view._replace(window="empty")), self.part(view._replace(window=window)))
        self.world.read(self.part(view))

    @step(stream=streams, window=st.sampled_from(_WINDOWS))
    def sweep(self, stream, window):
        """Each array into the next, which under a limit spills them all."""
        for slot in range(SLOTS):
            self._call("update", self.part(View((slot - 1) % SLOTS, window)), self.part(View(slot)), stream)

    @step(effect=effects, x=picks | views, y=picks | views, stream=streams, by_limit=flags)
    def call_with_no_room_to_spare(self, effect, x, y, stream, by_limit):
        x, y = (self.part(each if isinstance(each, View) else self.resident(each)) for each in (x, y))
        self._call_with_no_room(effect, x, y, stream, by_limit)

    @step(slot=slots, window=st.sampled_from(["front", "back", "middle"]))
    def call_on_a_window_with_no_room_for_the_rest(self, slot, window):
        """The range is on the device, and must make way for the call's other argument."""
        whole, other = self._holdable(View(slot)), Part(self.world.create("plain", 11 * CHUNK), View(0))
        self._use(whole)
        self._call_with_no_room("update", other, self.part(whole.view._replace(window=window)))
        self.world.drop(other.array)

    def _call_with_no_room(self, effect, x, y, stream="home", by_limit=True):
        world = self.world
        limit, capacity, room = world.meter.limit, world.meter.capacity, own_bytes(x, y) + world.pinned_bytes()
        world.set_limit(max(room, CHUNK))
        if not by_limit:
            world.meter.capacity = max(room, world.meter.held())
            world.set_limit(UNBOUNDED)
        self._call(effect, x, y, stream)
        world.check()
        world.meter.capacity = max(capacity, world.meter.held())
        world.set_limit(limit)

    @step(x=picks, y=picks)
    def call_beside_an_old_export(self, x, y):
        """Garbage pins memory that the call needs, and is too old for any collection but a full one to find."""
        cycle = []
        with self.world.attempt(CHUNK):
            cycle += [cycle, cudrv.empty(CHUNK, np.uint8).__dlpack__(max_version=(1, 0))]
        gc.collect()
        del cycle
        self._call_with_no_room("update", self.part(self.resident(x)), self.part(self.resident(y)))
        gc.collect()

    @step(x=picks, y=picks, stream=streams)
    def call_while_the_driver_is_short(self, x, y, stream):
        """Launches, streams and events take device memory of their own, and there is none until a block goes."""
        x, y, meter = self.part(self.resident(x)), self.part(self.resident(y)), self.world.meter
        self.alarm.ring()  # a driver has all that it needs for a launch that it has taken before
        capacity, meter.capacity, meter.overhead = meter.capacity, meter.held(), CHUNK
        # The driver's needs come after the call has its blocks, whole and in their size classes.
        self._call("update", x, y, stream, besides=CHUNK + sum(size_class(part.array.extent) for part in (x, y)))
        meter.capacity, meter.overhead = capacity, 0

    @step(
        view=views,
        indirect=flags,
        shape=st.tuples(st.integers(1, 5), st.sampled_from([0, 1, 3, 700])),
        last=picks,
        stream=streams,
        inside=st.none() | st.tuples(effects, views, views, streams),
    )
    def tiles(self, view, indirect, shape, last, stream, inside):
        """The body may also make a call on other arrays, which can spill the tiles."""
        part = self.settled_part(view)

        def meanwhile():
            if inside is not None and view.slot not in (inside[1].slot, inside[2].slot):
                self._call(inside[0], self.part(inside[1]), self.part(inside[2]), inside[3])

        if part.nbytes and part.array.kind != "foreign":
            value = self.world.real(part, indirect)
            loop_over_tiles(self.world, part, value, *shape, last, self.stream(stream), meanwhile)

    # Holds

    def _holdable(self, view):
        """The nearest host array's, so that the step is seldom wasted."""
        for slot in [*range(view.slot, SLOTS), *range(view.slot)]:
            if self.slots[slot].on_host:
                return self.settled_part(view._replace(slot=slot))
        return self.settled_part(view)

    @step(first=dense_views, others=st.lists(views, max_size=2))
    def enter_run(self, first, others):
        self._enter([self._holdable(first), *map(self.settled_part, others)])

    def _enter(self, parts):
        held = [part for part in parts if part.array.on_host and part.nbytes]
        refusable = any(not part.dense or part.array.holding_may_be_refused(part.extent) for part in held)
        with self.world.attempt(refusable=refusable):
            block = cudrv.run(*map(self.world.real, parts))
            block.__enter__()
            assert all(part.dense for part in held), "run took an array that must be packed"
            self.runs.append((block, parts))
            for part in held:
                part.array.runs.append(part.extent)
                self.held_views.append(part.view)
                assert not self.world.real(part).flags.writeable, "the array that run was given is not frozen"

    def _leave(self, index, failing):
        block, parts = self.runs.pop(index)
        assert not block.__exit__(*((BlockError, BlockError(), None) if failing else (None, None, None)))
        for part in parts:
            if part.array.on_host and part.nbytes:
                part.array.runs.remove(part.extent)
                if part.array in self.world.reals:
                    self.world.expect_current(part, "an array after its run")

    @precondition(lambda self: self.runs)
    @step(depth=picks, failing=flags)
    def leave_run(self, depth, failing):
        """Not always the innermost: threads end theirs in any order."""
        self._leave(-1 - depth % len(self.runs), failing)

    @step(effect=effects, slot=slots, windows=st.lists(st.sampled_from(_WINDOWS), min_size=1, max_size=3), x=picks)
    def run_over_windows(self, effect, slot, windows, x):
        """A whole block, in which only parts of the array are ever passed."""
        whole, depth = self._holdable(View(slot)), len(self.runs)
        self._enter([whole])
        for window in windows:
            self._call(effect, self.part(self.resident(x)), self.part(whole.view._replace(window=window)))
        if len(self.runs) > depth:
            self._leave(-1, failing=False)

    @step(effect=effects, slot=slots, x=picks)
    def run_that_a_finalizer_ends(self, effect, slot, x):
        """Inside another call, so that its end is put off. The next launch must find the array plain."""
        whole, depth = self._holdable(View(slot)), len(self.runs)
        self._enter([whole])
        if len(self.runs) == depth:
            return
        if not (whole.array.on_host and whole.nbytes):
            self._leave(-1, failing=False)
            return
        other = self.part(self.resident(x))
        for _ in range(_WARM):
            self._call(effect, other, whole)
        with self.world.state._runtime.memory.lock.raw:
            self.runs.pop()[0].__exit__(None, None, None)
        whole.array.runs.remove(whole.extent)
        if self._call(effect, other, whole) and not whole.array.holds():
            self.world.expect_current(whole, "an array whose run a finalizer ended")
        self.world.settle()

    def _use(self, part):
        array, handle = part.array, None
        if array.kind == "foreign":
            return None
        with self.world.attempt(own_bytes(part), array.holding_may_be_refused(part.extent)):
            handle = cudrv.use(self.world.real(part))
            if array.on_host:
                array.uses.add(part.extent)
                self.held_views.append(part.view)
        return handle

    @step(view=dense_views, keep_handle=flags)
    def use(self, view, keep_handle):
        part = self._holdable(view)
        handle = self._use(part)
        if keep_handle and handle is not None and part.array.on_host:
            self.world.reals[part.array].handles[part.view] = handle, part.extent

    @step(pick=picks)
    def fetch(self, pick):
        self._use(self.settled_part(self.resident(pick)))

    @step(view=views, indirect=flags)
    def read(self, view, indirect):
        self.world.read(self.part(view), indirect)

    @step(view=picks | views, how=st.sampled_from(list(HOST_READS)), x=picks, turns=st.integers(1, 3))
    def read_on_host(self, view, how, x, turns):
        """With no `peek`, between calls that the launcher comes to take."""
        part = self.part(view if isinstance(view, View) else self.resident(view))
        for _ in range(turns if part.array.on_host else 0):
            found = HOST_READS[how](part.select(self.world.reals[part.array].whole))
            same(found, HOST_READS[how](part.truth), f"a host read ({how})")
            self._call("update", self.part(self.resident(x)), part)

    @step(pick=picks, x=picks, stream=streams)
    def keep_an_ordinary_view(self, pick, x, stream):
        """Its reads cannot fetch, so results must reach it by themselves."""
        part = self.settled_part(self.resident(pick))
        if part.array.on_host and part.array.holds() and not (part.array.pins or part.array.fading):
            kept = np.asarray(part.select(self.world.reals[part.array].whole))
            for _ in range(_WARM + 1):
                self._call("update", self.part(self.resident(x)), part, stream)
                same(kept, part.truth, "an ordinary view of a held array")

    @step(nbytes=sizes, at=picks, effect=effects, x=picks, fetched=flags, evicted=flags)
    def write_past_the_freeze(self, nbytes, at, effect, x, fetched, evicted):
        """Through an older view. The hold must not end as if nothing had happened."""
        world = self.world
        part = Part(world.create("plain", nbytes), View(0))
        older = world.real(part)[:]
        try:
            with cudrv.run(world.real(part)):
                if self._call(effect, part, part):
                    fetched and world.real(part)[at]
                    if memory_of(world.state).buffers.touched(host_span(older))[0].ptr:
                        older[at * (older.size - 1) // 7] ^= 1
                        older = None
                    evicted and self._call(
                        "update", self.part(self.resident(x)), Part(part.array, View(0, layout="strided"))
                    )
            assert older is not None, "a stray write went unnoticed"
        except cudrv.Error as error:
            assert older is None and "written on the host" in str(error), error
            reached["stray write"] += 1
        assert world.drop(part.array).whole.flags.writeable, "an array is still frozen after a stray write"

    @step(view=views, indirect=flags, inside=st.none() | st.tuples(effects, views, views, streams))
    def modify(self, view, indirect, inside):
        part, world = self.settled_part(view), self.world
        if part.array.kind == "foreign":
            return

        def edit(target):
            same(target, part.truth, "the view that modify gave")
            target[::2] = part.truth[::2] = next(world.salts) % 256

        with world.attempt(refusable=not part.array.writeable), cudrv.modify(world.real(part, indirect)) as target:
            assert part.array.writeable, "modify took a read-only array"
            edit(target)
            if inside is not None:
                effect, x, y, stream = inside
                self._call(effect, self.part(x), self.part(y), stream)
                edit(target)

    @step(view=views)
    def write_on_host(self, view):
        part = self.settled_part(view)
        if part.array.fading:
            self.world.settle()
        if part.array.on_host and part.array.writeable and not part.array.holds():
            self.world.real(part)[...] = part.truth[...] = next(self.world.salts) % 256

    @step(view=views)
    def free(self, view):
        part, world = self.settled_part(view), self.world
        array, value = part.array, world.real(part)
        extent = part.extent if array.on_host else array.extent
        if array.kind == "foreign":
            return
        refused = array.freeing_is_refused(extent)
        with world.attempt(refusable=refused, refusal=cudrv.Error):
            cudrv.free(value)
            assert not refused, "an array was freed under an export or a graph"
            ended = {use for use in array.uses if use.meets(extent)} if array.on_host else {extent}
            pins = [pin for pin in array.pins if any(pin.extent.meets(use) for use in ended)]
            world.unpin(pins)
            self.loans = [loan for loan in self.loans if loan.pin not in pins]
            array.uses -= ended
            handles = world.reals[array].handles
            freed = [handles.pop(key)[0] for key in list(handles) if handles[key][1] in ended]
            if array.on_host:
                world.expect_current(part, "an array after free")
            else:
                freed.append(world.drop(array).whole)
                self.slots[view.slot] = world.create("device", array.extent.nbytes)
            for each in freed:
                with world.attempt(refusable=True):
                    np.asarray(each)
                    raise AssertionError("a DeviceArray was read after free")

    # Lives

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
        for _ in range(_WARM + 1):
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

    @step(pick=picks, window=st.sampled_from(_WINDOWS), how=st.sampled_from(["fill", "upload", "shift", "copy"]))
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

    # Exports and pointers

    @step(view=dense_views, how=st.sampled_from(["dlpack", "interface", "ptr"]), turns=turns)
    def lend(self, view, how, turns):
        part, world = self.settled_part(view), self.world
        array = part.array
        lender = self._use(part) if array.on_host else None
        if array.kind == "device":
            lender = world.real(part)[...]  # a view of its own, since an export lasts as long as that
        if lender is None:
            return
        extent = next(extent for extent in array.ranges() if extent.covers(part.extent))
        with world.attempt(0 if part.pinned() else chunks(extent.nbytes)):
            if how == "dlpack":
                lender = lender.__dlpack__(stream=world.neighbour.stream, max_version=(1, 0))
                ptr = address_in(lender)
            else:
                ptr = lender.ptr if how == "ptr" else lender.__cuda_array_interface__["data"][0]
            self.loans.append(Loan(lender, ptr, part, world.pin(array, extent, how)))
        if self.loans and self.loans[-1].part is part:
            self._take_turns(self.loans[-1], turns, "home")

    @precondition(lambda self: self.loans)
    @step(pick=picks, turns=turns, stream=streams)
    def use_loan(self, pick, turns, stream):
        self._take_turns(self.loans[pick % len(self.loans)], turns, stream)

    @step(slot=slots, route=st.permutations(["home", "first", "second"]))
    def write_through_a_ptr_on_each_stream(self, slot, route):
        """Only some of the launches name the array, and yet each must follow the last."""
        count = len(self.loans)
        self.lend(view=View(slot), how="ptr", turns=[])
        for loan in self.loans[count:]:
            for stream in route:
                self._take_turns(loan, ["they write"], stream)
            self._take_turns(loan, ["we read"], "home")
            self.drop_loan(pick=count, in_cycle=False)

    def _take_turns(self, loan, turns, stream):
        (holder, ptr, part, pin), world = loan, self.world
        if pin.kind == "ptr":
            assert holder.ptr == ptr, "a pinned block has moved"
        for turn in turns:
            salt = next(world.salts) % 256
            if turn.startswith("we"):
                if part.array in world.reals:
                    world.read(part) if turn == "we read" else self._call("update", part, part, stream)
            elif pin.kind == "ptr":
                if part.array.writeable and part.range() and not part.array.stranded:
                    kernels.poke(holder, ptr, salt, self.stream(stream), named=salt % 2)
                    kernels.poke_on_host(part.truth, salt)
                    world.wrote(part)
            elif turn == "they write" and part.array.writeable:
                world.neighbour.fill(ptr, part.nbytes, salt)
                part.truth.view(np.uint8)[:] = salt
                world.wrote(part)
                reached["consumer's write"] += 1
            else:
                same(world.neighbour.read(ptr, part.nbytes), part.truth.view(np.uint8), "what the consumer reads")

    @precondition(lambda self: self.loans)
    @step(pick=picks, in_cycle=flags)
    def drop_loan(self, pick, in_cycle):
        loan = self.loans.pop(pick % len(self.loans))
        if loan.pin.kind != "ptr" or loan.part.array.on_host:
            self.world.unpin([loan.pin], in_cycle)
        if in_cycle:
            tuning.strand(loan.holder)

    @precondition(lambda self: any(array.kind == "foreign" for array in self.slots))
    @step(view=dense_views)
    def write_as_producer(self, view):
        for slot, array in enumerate(self.slots):
            if array.kind == "foreign":
                part, byte = self.part(view._replace(slot=slot)), next(self.world.salts) % 256
                self.world.neighbour.fill(self.world.real(part).ptr, part.nbytes, byte)
                part.truth.view(np.uint8)[:] = byte

    # Graphs

    @step(calls=st.lists(st.tuples(effects, picks, picks), min_size=1, max_size=3), indirect=flags)
    def capture(self, calls, indirect):
        world = self.world
        calls = [
            (effect, *(self.settled_part(self.resident(pick)) for pick in pair), next(world.salts))
            for effect, *pair in calls
        ]
        parts = [part for _, x, y, _ in calls for part in (x, y)]
        arguments = {part: world.real(part, indirect or part.array.kind == "foreign") for part in parts}
        ranges = {(part.array, part.range()): part.pinned() for part in parts}
        refusable = any(extent is None or not array.writeable for array, extent in ranges)
        needed = sum(world.charge(*key) for key, pinned in ranges.items() if key[1] and not pinned)
        with world.attempt(needed, refusable, (cudrv.Error, ValueError)):
            with cudrv.capture() as graph:
                for effect, x, y, salt in calls:
                    kernels.launch(effect, arguments[x], arguments[y], salt)
            assert all(extent for _, extent in ranges), "a call on a plain array was captured"
            self.graphs.append(Recorded(graph, calls, [world.pin(*key, "graph") for key in ranges]))

    @precondition(lambda self: self.graphs)
    @step(pick=picks, stream=streams)
    def replay(self, pick, stream):
        graph, calls, _ = self.graphs[pick % len(self.graphs)]
        graph.launch(self.stream(stream))
        reached["graph replay"] += 1
        for effect, x, y, salt in calls:
            kernels.launch_on_host(effect, x.truth, y.truth, salt)
            for part in [y, x] if effect == "both" else [y]:
                self.world.wrote(part)

    @precondition(lambda self: self.graphs)
    @step(pick=picks, how=st.sampled_from(["close", "drop", "drop in a cycle"]))
    def end_graph(self, pick, how):
        graph, _, pins = self.graphs.pop(pick % len(self.graphs))
        self.world.unpin(pins, how == "drop in a cycle")
        if how == "close":
            graph.close()
        elif how == "drop in a cycle":
            tuning.strand(graph)
