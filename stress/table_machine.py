"""The nursery and the memory table alone, over any RemoteMemory.

The model is what a user of the table can know: each live array's pointer, and the blocks that the
RemoteMemory has handed out.
"""

import contextlib
import gc
import weakref
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import cudrv
from cudrv.table import MemoryTable, make_stable_array
from stress import tuning
from stress.audit import audit_table
from stress.machine import MALLOC_LADDER, Machine, count_event, first_step, listening, reached, step

_PLACES = 12
_LARGEST = 12  # chunks

# In halves of a chunk, so that half of them need rounding.
sizes = st.sampled_from([2, 1, 3, 4, 8, 17, 20, 2 * _LARGEST, 0])
picks = st.integers(0, 11)
flags = st.booleans()


class Ledger:
    """Stands between the table and the RemoteMemory under test, and makes it look small."""

    def __init__(self, remote, capacity):
        self.remote, self.capacity, self.chunk_size = remote, capacity, remote.chunk_size
        self.blocks = {}
        self.mallocs = 0
        self.refusals = []  # the size of each, and the blocks that were out at the time
        self.misuse = []  # noted rather than raised, since a finalizer may be the caller

    def malloc(self, nbytes):
        if nbytes <= 0 or nbytes % self.chunk_size:
            self.misuse.append(f"the table asked for {nbytes} bytes")
        ptr = self.remote.malloc(nbytes) if nbytes <= self.available_memory() else None
        if ptr is None:
            self.refusals.append((nbytes, set(self.blocks)))
            return None
        if not ptr or any(start < ptr + nbytes and ptr < start + size for start, size in self.blocks.items()):
            self.misuse.append(f"the RemoteMemory gave {ptr:#x} for {nbytes} bytes, which is null or in use")
        self.blocks[ptr] = nbytes
        self.mallocs += 1
        return ptr

    def free(self, ptr):
        if self.blocks.pop(ptr, None) is None:
            self.misuse.append(f"the table freed {ptr:#x}, which is unmanaged or freed already")
        else:
            self.remote.free(ptr)

    def available_memory(self):
        return min(self.capacity - sum(self.blocks.values()), self.remote.available_memory())

    def total_memory(self):
        return min(self.capacity, self.remote.total_memory())


class Entry(NamedTuple):
    ptr: int
    nbytes: int
    managed: bool


class TableMachine(Machine):
    """To test a RemoteMemory of your own, override `make_remote`."""

    must_reach = (*MALLOC_LADDER, "finalise", "insertUnmanaged", "array at a dead one's address")
    frees_show = False  # set it if `available_memory` must return to where it began: not on a shared device

    def make_remote(self):
        return cudrv.state.get_state().remote

    def __init__(self):
        super().__init__()
        self.arrays = {}  # by place in the arena
        self.entries = {}  # likewise
        self.stranded = []  # dropped arrays that wait for a collection, each with its place and entry
        self.names = []  # of arrays that have died
        self.used_places = set()

    @first_step(capacity=st.sampled_from([24, 12, 16, 64]))
    def start(self, capacity):
        remote = self.make_remote()
        self.cleanup.enter_context(tuning.quiet_collector())
        self.cleanup.enter_context(listening(count_event))
        self.unmanaged = self.cleanup.enter_context(contextlib.ExitStack())
        self.chunk, self.available_at_first = remote.chunk_size, remote.available_memory()
        self.ledger = Ledger(remote, capacity * self.chunk)
        self.table = MemoryTable(self.ledger)
        # Arrays are made in fixed places, so that a new one is sure to get a dead one's address.
        self.arena = [bytearray(_LARGEST * self.chunk) for _ in range(_PLACES)]

    def place(self, pick):
        return sorted(self.arrays)[pick % len(self.arrays)]

    def live_blocks(self, stranded=True):
        entries = [
            *self.entries.values(),
            *(entry for alive, _, entry in self.stranded if stranded and alive() is not None),
        ]
        return [entry for entry in entries if entry is not None and entry.managed and entry.nbytes]

    def _new_array(self, halves):
        self.stranded = [each for each in self.stranded if each[0]() is not None]
        taken = {*self.arrays, *(place for _, place, _ in self.stranded)}
        place = next((place for place in range(len(self.arena)) if place not in taken), None)
        if place is not None:
            self.arrays[place] = np.frombuffer(self.arena[place], np.uint8, halves * self.chunk // 2)
            reached["array at a dead one's address"] += place in self.used_places
            self.used_places.add(place)
            assert self.table.lookup(self.arrays[place]) is None, "a new array has a dead one's entry"
        return place

    def _malloc(self, place, n=None):
        array, known = self.arrays[place], self.entries.get(place)
        nbytes = array.nbytes if n is None else n
        self.ledger.refusals.clear()
        try:
            ptr = self.table.malloc(array, n)
        except ValueError:
            assert known is not None and known.nbytes < nbytes, "malloc refused a sound request"
            return
        if known is not None:
            assert known.nbytes >= nbytes and ptr == known.ptr, "malloc replaced a live entry"
        elif ptr is None:
            last = (-(-nbytes // self.chunk) * self.chunk, {entry.ptr for entry in self.live_blocks(stranded=False)})
            assert self.ledger.refusals[-1:] == [last], "malloc failed before the end of the ladder"
        else:
            assert (ptr == 0) == (nbytes == 0), f"malloc gave {ptr:#x} for {nbytes} bytes"
            self.entries[place] = Entry(ptr, nbytes, True)

    @step(halves=sizes)
    def malloc_new(self, halves):
        if (place := self._new_array(halves)) is not None:
            self._malloc(place)

    @precondition(lambda self: self.arrays)
    @step(pick=picks, halves=st.none() | sizes)
    def malloc_again(self, pick, halves):
        self._malloc(self.place(pick), None if halves is None else halves * self.chunk // 2)

    @step(pick=st.none() | picks)
    def insert_unmanaged(self, pick):
        place = self._new_array(2) if pick is None or not self.arrays else self.place(pick)
        if place is None or (ptr := self.ledger.remote.malloc(self.chunk)) is None:
            return
        self.unmanaged.callback(self.ledger.remote.free, ptr)
        try:
            self.table.insert_unmanaged(self.arrays[place], ptr)
        except ValueError:
            assert place in self.entries, "insert_unmanaged refused an array with no entry"
        else:
            assert place not in self.entries, "insert_unmanaged replaced a live entry"
            self.entries[place] = Entry(ptr, self.arrays[place].nbytes, False)

    @precondition(lambda self: self.arrays)
    @step(pick=picks)
    def lookup(self, pick):
        array, entry = self.arrays[self.place(pick)], self.entries.get(self.place(pick))
        assert self.table.lookup(array) == self.table.lookup(array.view()) == (entry and entry.ptr)
        try:
            assert self.table.lookup(array.view(np.int8)) is None, "lookup took a changed dtype"
        except TypeError:
            assert entry is not None

    @precondition(lambda self: self.arrays)
    @step(pick=picks, by_name=flags)
    def free(self, pick, by_name):
        array = self.arrays[self.place(pick)]
        self.table.free_stable(make_stable_array(array)) if by_name else self.table.free(array)
        self.entries.pop(self.place(pick), None)
        assert self.table.lookup(array) is None

    @precondition(lambda self: self.names)
    @step(pick=picks)
    def free_by_a_dead_name(self, pick):
        """It must not reach whichever array is at that address now."""
        self.table.free_stable(self.names[-1 - pick % len(self.names)])

    @precondition(lambda self: self.arrays)
    @step(pick=picks, in_cycle=flags)
    def drop(self, pick, in_cycle):
        place = self.place(pick)
        array, entry = self.arrays.pop(place), self.entries.pop(place, None)
        if in_cycle:
            self.stranded.append((weakref.ref(array), place, entry))
            tuning.strand(array)
        else:
            self.names.append(make_stable_array(array))

    @step(how=st.sampled_from(["collect", "clean", "purge", "reclaim"]))
    def tidy(self, how):
        before = dict(self.ledger.blocks)
        gc.collect() if how == "collect" else getattr(self.table, how)()
        live = {entry.ptr: before[entry.ptr] for entry in self.live_blocks(stranded=how == "purge")}
        if how in ("purge", "reclaim"):
            assert self.ledger.blocks == live, f"{how} left more or less than what is alive"
        elif how == "clean":
            assert self.table._table.live_bytes == sum(live.values()), "clean left a dead array's entry"

    def check(self):
        """This calls nothing in the table, so that pending finalizers stay pending."""
        ledger, live = self.ledger, self.live_blocks()
        assert not ledger.misuse, ledger.misuse
        audit_table(self.table._table, ledger.blocks)
        assert self.table._table.driver_allocs == ledger.mallocs, "allocations differ from a recount"
        assert self.table._table.nursery.size() <= ledger.total_memory() // 4, "the nursery has passed its bound"
        assert len({entry.ptr for entry in live}) == len(live), "two live arrays share a block"
        waiting = {ptr for _, ptr in self.table._table.nursery.contents()}
        for ptr, nbytes, _ in live:
            assert ptr in ledger.blocks and ptr not in waiting, "a live array's block was freed, or is unmanaged"
            assert nbytes <= ledger.blocks[ptr] <= -(-nbytes // self.chunk) * self.chunk * 1.25, "a block's size is off"

    def finish(self):
        for place, array in self.arrays.items():
            assert self.table.lookup(array) == (self.entries[place].ptr if place in self.entries else None)
        del self.table
        assert not self.ledger.blocks, "a dropped table kept its blocks"
        assert not self.ledger.misuse, self.ledger.misuse
        self.unmanaged.close()
        if self.frees_show:
            lost = self.available_at_first - self.ledger.remote.available_memory()
            assert lost <= 0, f"the RemoteMemory has {lost} bytes less, although every block was freed"
