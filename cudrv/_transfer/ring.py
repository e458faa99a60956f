"""Large copies, staged through a ring of pinned slots by several threads.

One core copies a tenth of what the bus carries, so each lane (a thread, a stream and two slots) copies a chunk
on the host while its previous chunk is on the bus. The calling thread is a lane too. A copy returns only once
every lane is idle, also when it fails or is interrupted. One copy runs at a time, under the state's lock,
which the lanes' threads never take.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from cudrv._driver.driver import Driver
from cudrv._errors import OutOfMemoryError
from cudrv._host import address_of
from cudrv._transfer.staging import Piece, chunks, gather, scatter

SLOT_BYTES = 4 << 20
_MAX_LANES = 14
_LEAST_CHUNK = 512 << 10
_CHUNKS_A_LANE = 4

Chunks = deque[tuple[Piece, int, int]]

# The lanes' threads. A finalizer that the collector runs in one must not wait for the state's lock, whose holder
# is waiting for that thread.
helpers: set[int] = set()


class Slot:
    """Pinned memory or, where pinning fails, ordinary memory, which is only slower."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self._driver = driver
        pinned = driver.host_malloc(nbytes)
        self._pageable = None if pinned else np.empty(nbytes, np.uint8)
        self.address = address_of(self._pageable) if self._pageable is not None else pinned or 0

    def close(self) -> None:
        if self._pageable is None:
            self._driver.host_free(self.address)


def _take(work: Chunks) -> tuple[Piece, int, int] | None:
    try:
        return work.popleft()
    except IndexError:
        return None


class _Lane:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._events: list[int] = []
        self._memory: Slot | None = None
        self._stream = driver.create_stream()
        try:
            for _ in range(2):
                self._events.append(driver.create_event())
            self._memory = Slot(driver, 2 * SLOT_BYTES)
        except BaseException:
            self.close()
            raise
        self._slots = (self._memory.address, self._memory.address + SLOT_BYTES)

    def close(self) -> None:
        for event in self._events:
            self._driver.destroy_event(event)
        self._driver.destroy_stream(self._stream)
        if self._memory is not None:
            self._memory.close()

    def upload(self, ptr: int, work: Chunks) -> None:
        driver, turn = self._driver, 0
        while (chunk := _take(work)) is not None:
            piece, start, nbytes = chunk
            slot, event = self._slots[turn % 2], self._events[turn % 2]
            if turn > 1:
                driver.finish_staged(event)
            gather(piece, start, nbytes, slot)
            self._start(ptr + piece.offset + start, slot, nbytes, event, upload=True)
            turn += 1

    def download(self, ptr: int, work: Chunks) -> None:
        turn, arriving = 0, None
        while (chunk := _take(work)) is not None or arriving is not None:
            if chunk is not None:
                piece, start, nbytes = chunk
                self._start(self._slots[turn], ptr + piece.offset + start, nbytes, self._events[turn], upload=False)
            turn ^= 1
            if arriving is not None:
                self._driver.finish_staged(self._events[turn])
                scatter(*arriving, self._slots[turn])
            arriving = chunk

    def _start(self, destination: int, source: int, nbytes: int, event: int, upload: bool) -> None:
        self._driver.start_staged(destination, source, nbytes, self._stream, event, upload)

    def settle(self) -> None:
        self._driver.synchronize_stream(self._stream)


class _Job:
    """One copy. Lanes join it as they wake; one that comes late finds no chunks left."""

    def __init__(self, move: Callable[[_Lane, int, Chunks], None], ptr: int, work: Chunks) -> None:
        self._move, self._ptr, self._work = move, ptr, work
        self._gates: list[threading.Lock] = []  # each is held by a helper for as long as it works
        self.errors: list[BaseException] = []

    def perform(self, lane: _Lane) -> None:
        if self._work:
            self._move(lane, self._ptr, self._work)
            lane.settle()

    def assist(self, lane: _Lane) -> None:
        with (gate := threading.Lock()):
            self._gates.append(gate)
            try:
                self.perform(lane)
            except BaseException as error:
                self.errors.append(error)
                self._work.clear()
                lane.settle()

    def stop(self) -> None:
        self._work.clear()
        for gate in self._gates:
            with gate:
                pass


class Ring:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lanes: list[_Lane] = []
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        while self._threads:
            self._threads.pop().join()
        while self._lanes:
            self._lanes.pop().close()

    def _serve(self, lane: _Lane) -> None:
        helpers.add(threading.get_ident())
        while (job := self._jobs.get()) is not None:
            try:
                job.assist(lane)
            except Exception as error:  # the driver is failing
                job.errors.append(error)
            del job
        helpers.discard(threading.get_ident())

    def _grow(self, wanted: int) -> int:
        """Make lanes on demand. With too little memory or no more threads, fewer will do."""
        try:
            while len(self._lanes) < wanted:
                self._lanes.append(_Lane(self._driver))
                if len(self._lanes) > 1:
                    thread = threading.Thread(
                        target=self._serve, args=(self._lanes[-1],), name="cudrv-copy", daemon=True
                    )
                    thread.start()
                    self._threads.append(thread)
        except (OutOfMemoryError, RuntimeError):
            pass
        return min(wanted, len(self._lanes))

    def copy(self, ptr: int, pieces: list[Piece], upload: bool) -> bool:
        """False, with nothing done, if not even one lane can be made."""
        total = sum(piece.nbytes for piece in pieces)
        lanes = self._grow(max(min(len(os.sched_getaffinity(0)), _MAX_LANES, total // _LEAST_CHUNK), 1))
        if not lanes:
            return False
        size = min(max(total // (_CHUNKS_A_LANE * lanes) & -4096, _LEAST_CHUNK), SLOT_BYTES)
        job = _Job(_Lane.upload if upload else _Lane.download, ptr, deque(chunks(pieces, size)))
        try:
            for _ in range(min(lanes - 1, len(self._threads))):
                self._jobs.put(job)
            job.perform(self._lanes[0])
            job.stop()
        except BaseException:
            job.stop()
            self._lanes[0].settle()
            raise
        if job.errors:
            del job.errors[1:]
            raise job.errors.pop()  # left there, it would be in a cycle that keeps the caller's arrays alive
        return True
