"""The steps that pin arrays: exports, pointers and graphs."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import cudrv
from stress import kernels, tuning
from stress.law.model import Part, View, chunks
from stress.law.strategies import dense_views, effects, flags, picks, slots, streams, turns
from stress.law.world import same
from stress.machine import reached, step
from stress.neighbour import address_in


class Loan(NamedTuple):
    holder: object
    ptr: int
    part: Part
    pin: object


class Recorded(NamedTuple):
    graph: object
    calls: list
    pins: list


class Sharing:
    """For `LawMachine`."""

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
