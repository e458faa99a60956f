"""The steps that hold host arrays, and that read and write them on the host."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import cudrv
from cudrv._residency.span import host_span
from stress.device import memory_of
from stress.law.model import Part, View, own_bytes
from stress.law.strategies import SLOTS, WARM, WINDOWS, dense_views, effects, flags, picks, sizes, slots, streams, views
from stress.law.world import HOST_READS, same
from stress.machine import reached, step


class BlockError(Exception):
    """Raised by the program inside a `with` block."""


class Holds:
    """For `LawMachine`."""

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

    @step(effect=effects, slot=slots, windows=st.lists(st.sampled_from(WINDOWS), min_size=1, max_size=3), x=picks)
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
        for _ in range(WARM):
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
            for _ in range(WARM + 1):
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
