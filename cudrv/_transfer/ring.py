"""Large copies, staged through a ring of page-locked slots.

One core copies a seventh of what the bus carries, so several lanes work side by side: the calling thread and
some helpers. A lane takes the next chunk, and copies between the host array and one of its two slots while the
other is on the bus. A copy returns only once the lanes and the bus are idle, also when it fails or is interrupted.
One copy runs at a time, under the state's lock, which the helpers never take.

Every call in a lane hands the GIL over, and waking a thread for it can take 30 us. So lanes make few calls, and
the more lanes there are the larger their chunks must be. Each slot has a stream, on which the driver can make the
host's copy too: one call then both waits and copies. Only the largest uploads do better with `memmove`.
"""

import _thread
import itertools
import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cudrv import _trace
from cudrv._driver.driver import Driver
from cudrv._errors import OutOfMemoryError
from cudrv._locks import helpers, under
from cudrv._signals import reraise_if_signalled, signalled
from cudrv._trace import Label
from cudrv._transfer.staging import Chunk, Piece, chunks, gather, scatter
from cudrv._transfer.staging_memory import SKEW, LaneSlot, StagingMemory

SLOT_BYTES = 4 << 20
_MAX_LANES = 12
_LEAST_CHUNK = 512 << 10
_LARGEST_SHARE = 3 * SLOT_BYTES  # whole chunks in both directions
_WORTH_SHARING = 2 << 20

ExtentReader = Callable[[int, int], None]  # it is given the two ends of some host memory


class _Lane:
    def __init__(self, slots: tuple[LaneSlot, LaneSlot]) -> None:
        self.slots = slots
        self.working = threading.RLock()  # held while a helper is at work here


class _Job:
    """Work that the lanes share. `serve` gets the items that a lane takes, and its slots. Emptying `work` ends it."""

    def __init__(self, work: list[Any], serve: Callable[[Iterator[Any], Iterator[LaneSlot]], object]) -> None:
        self.work, self._serve = deque(work), serve
        self.errors: list[Exception] = []

    def _taken(self) -> Iterator[Any]:
        while True:
            try:
                chunk = self.work.popleft()
            except IndexError as error:
                reraise_if_signalled(error)
                return
            yield chunk

    def run(self, lane: _Lane) -> None:
        try:
            self._serve(self._taken(), itertools.cycle(lane.slots))
        except Exception as error:
            reraise_if_signalled(error)  # or another lane's error could take its place
            self.work.clear()
            self.errors.append(error)


class _ChunkCopier:
    """Moves the chunks of one copy. With `by_driver`, the driver makes the host's copies where it can."""

    def __init__(self, driver: Driver, ptr: int, by_driver: bool) -> None:
        self._driver, self._ptr, self._by_driver = driver, ptr, by_driver

    def upload(self, placed_chunks: Iterator[tuple[Chunk, LaneSlot]]) -> None:
        for (piece, start, nbytes), slot in placed_chunks:
            if not self._copy_by_driver(piece, slot.address, piece.address + start, nbytes, slot):
                gather(piece, start, nbytes, slot.address)
            self._driver.upload(self._ptr + piece.offset + start, slot.address, nbytes, slot.stream)

    def download(self, placed_chunks: Iterator[tuple[Chunk, LaneSlot]]) -> None:
        earlier = None
        for placed in placed_chunks:
            (piece, start, nbytes), slot = placed
            self._driver.download(slot.address, self._ptr + piece.offset + start, nbytes, slot.stream)
            if earlier is not None:
                self._empty_slot(*earlier)
            earlier = placed
        if earlier is not None:
            self._empty_slot(*earlier)

    def _empty_slot(self, chunk: Chunk, slot: LaneSlot) -> None:
        piece, start, nbytes = chunk
        if not self._copy_by_driver(piece, piece.address + start, slot.address, nbytes, slot):
            scatter(piece, start, nbytes, slot.address)

    def _copy_by_driver(self, piece: Piece, destination: int, source: int, nbytes: int, slot: LaneSlot) -> bool:
        """Wait for the slot's transfer on the bus. Return True if the driver has then made the host's copy as well."""
        suits = self._by_driver and piece.array is None
        if suits and self._driver.copy_on_host(destination, source, nbytes, slot.stream):
            return True
        self._driver.synchronize_stream(slot.stream)
        return False


def _lanes_for(nbytes: int, hashing: bool) -> int:
    most = _MAX_LANES * 4 // 3 if hashing else _MAX_LANES  # hashing lengthens the time between waits for the GIL
    return max(min(len(os.sched_getaffinity(0)), most, math.isqrt(nbytes // _LEAST_CHUNK)), 1)


def share_size(nbytes: int) -> int:
    """Return how much a lane that also hashes should take at once: a large part, and as many as any other lane."""
    lanes = _lanes_for(nbytes, hashing=True)
    return math.ceil(nbytes / (lanes * math.ceil(nbytes / (lanes * _LARGEST_SHARE))) / 4096) * 4096


class Ring:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._memory: list[StagingMemory] = []
        self._streams: list[int] = []
        self._lanes: list[_Lane] = []
        self._helpers = 0
        self._tasks: queue.SimpleQueue[tuple[_Job, _Lane] | None] = queue.SimpleQueue()

    def close(self) -> None:
        self._tasks.put(None)
        self._lanes.clear()
        while self._streams:
            self._driver.destroy_stream(self._streams.pop())
        while self._memory:
            self._memory.pop().close()

    def _serve(self) -> None:
        helpers.add(threading.get_ident())
        while (task := self._tasks.get()) is not None:
            with task[1].working:  # a helper that comes late finds no work, and touches nothing
                task[0].run(task[1])
            del task
        self._tasks.put(None)  # for the next one
        helpers.discard(threading.get_ident())

    def _grow(self, lanes: int) -> None:
        """Make lanes and helpers until there are enough. With too little memory or no more threads, fewer will do."""
        try:
            for number in range(len(self._lanes), lanes):
                while len(self._streams) < 2 * number + 2:
                    self._streams.append(self._driver.create_stream())
                if len(self._memory) == number:
                    self._memory.append(StagingMemory(self._driver, SKEW + 2 * SLOT_BYTES))
                address, (first, second) = self._memory[number].address + SKEW, self._streams[-2:]
                self._lanes.append(_Lane((LaneSlot(address, first), LaneSlot(address + SLOT_BYTES, second))))
            while self._helpers < lanes - 1:
                # Starting a bare thread waits for nothing, so neither a finalizer in it nor shutdown can hang us.
                _thread.start_new_thread(self._serve, ())
                self._helpers += 1
        except (OutOfMemoryError, RuntimeError) as error:
            reraise_if_signalled(error)

    def copy(
        self, ptr: int, pieces: list[Piece], upload: bool, label: Label | None, prepare: ExtentReader | None = None
    ) -> bool:
        """Copy pieces to or from the block at `ptr`. Return False, with nothing done, if not even one lane can be made.

        With `prepare`, each piece goes whole to one lane, which first calls that on its addresses.
        """
        total = sum(piece.nbytes for piece in pieces)
        lanes = _lanes_for(total, hashing=prepare is not None)
        # Below SLOT_BYTES the driver makes the host's copy, which suits every download. They also start and end sooner.
        largest = SLOT_BYTES if upload else SLOT_BYTES * 3 // 4
        size = min(max(total // (2 * lanes) & -4096, _LEAST_CHUNK), largest)
        copy = _ChunkCopier(self._driver, ptr, by_driver=size < SLOT_BYTES)

        def prepared(taken: Iterator[Piece], read: ExtentReader) -> Iterator[Chunk]:
            for piece in taken:
                read(piece.address, piece.address + piece.nbytes)
                yield from chunks([piece], size)

        def serve(taken: Iterator[Any], slots: Iterator[LaneSlot]) -> None:
            placed_chunks = zip(taken if prepare is None else prepared(taken, prepare), slots, strict=False)
            (copy.upload if upload else copy.download)(placed_chunks)

        return self._share(_Job(chunks(pieces, size) if prepare is None else pieces, serve), lanes, label)

    def for_each(self, read: ExtentReader, groups: list[list[tuple[int, int]]]) -> None:
        """Read extents of host memory side by side. Those of one group go to one thread."""

        def serve(taken: Iterable[list[tuple[int, int]]], _slots: object = None) -> None:
            for extent in itertools.chain.from_iterable(taken):
                read(*extent)

        total = sum(high - low for group in groups for low, high in group)
        if len(groups) < 2 or total < _WORTH_SHARING or not self._share(_Job(groups, serve), _lanes_for(total, True)):
            serve(groups)

    def _share(self, job: _Job, wanted: int, label: Label | None = None) -> bool:
        """Run a job on up to `wanted` lanes, and wait for them all. Return False if there is no lane."""
        self._grow(wanted)
        if not (lanes := self._lanes[: min(wanted, self._helpers + 1)]):
            return False
        began = _trace.now()  # making the lanes is no part of the copy
        try:
            for lane in lanes[1:]:
                self._tasks.put((job, lane))
            job.run(lanes[0])
            self._wait_until_idle(lanes)
            if job.errors:
                raise job.errors[0]
        except BaseException:
            idle, interrupts = False, list[BaseException]()
            while not idle:  # a second signal must not leave helpers at the caller's memory
                try:
                    job.work.clear()
                    self._wait_until_idle(lanes)
                    idle = True
                except BaseException as error:
                    if not (isinstance(error, KeyboardInterrupt) or signalled(error)):
                        raise
                    interrupts[:] = [error]
            job.errors.clear()  # their frames lead back to the job
            if interrupts:
                raise interrupts.pop()  # noqa: B904 (it has the first exception as its context already)
            raise
        if label is not None:
            label.report(began, _trace.now() - began)
        return True

    def _wait_until_idle(self, lanes: list[_Lane]) -> None:
        """Wait for the helpers and the bus, once no chunk is left to take."""
        for lane in lanes:
            under(lane.working, lambda: None)
        for lane in lanes:
            for slot in lane.slots:
                self._driver.synchronize_stream(slot.stream)
