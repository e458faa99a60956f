"""The steps that launch kernels."""

import gc

import numpy as np
from hypothesis import strategies as st

import cudrv
from stress import kernels
from stress.device import UNBOUNDED
from stress.law import descriptors
from stress.law.model import CHUNK, Part, View, call_may_be_refused, own_bytes, size_class
from stress.law.strategies import (
    SLOTS,
    WARM,
    WINDOWS,
    any_layout,
    dense_views,
    effects,
    flags,
    picks,
    sizes,
    slots,
    streams,
    views,
)
from stress.law.tiles import loop_over_tiles
from stress.machine import reached, step


class Calls:
    """For `LawMachine`."""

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
        for pair in [(x, y)] * WARM + others:
            self._call(effect, *map(self.part, pair))

    @step(
        form=st.sampled_from(descriptors.FORMS),
        x=picks | views,
        y=picks | views,
        layouts=st.lists(st.tuples(any_layout, any_layout), min_size=1, max_size=2),
        stream=streams,
        indirect=flags,
    )
    def call_with_descriptors(self, form, x, y, layouts, stream, indirect):
        """The first layouts teach the launcher, which must then notice the others."""
        both = [each if isinstance(each, View) else self.resident(each) for each in (x, y)]
        if any(self.slots[view.slot].kind == "foreign" for view in both):
            return
        for pair in layouts[:1] * WARM + layouts[1:] + [("dense",) * 2, ("reversed",) * 2] * (form != "lists") * 2:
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
        for _ in range(WARM + 1):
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
        for _ in range(WARM):
            self._call(effect, self.part(x), self.part(x._replace(window=window)))

    @step(effect=effects, nbytes=sizes, others=st.lists(st.tuples(picks, flags), min_size=1, max_size=3))
    def call_on_a_temporary(self, effect, nbytes, others):
        temporary = Part(self.world.create("plain", nbytes), View(0))
        for pick, written in others * WARM:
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

    @step(stream=streams, window=st.sampled_from(WINDOWS))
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
