"""Large copies, staged through a ring of pinned slots.

One core copies a tenth of what the bus carries, so helper threads move chunks between the host array and the
slots, while other slots are on the bus. Only the calling thread talks to the driver. A chunk costs about 90 us
whatever its size, so chunks are large. A copy returns only once the helpers and the bus are idle, also when it
fails or is interrupted. One copy runs at a time, under the state's lock, which the helpers never take.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudrv._driver.driver import Driver
from cudrv._errors import OutOfMemoryError
from cudrv._host import address_of
from cudrv._transfer.staging import Piece, chunks, gather, scatter

SLOT_BYTES = 4 << 20
_MAX_HELPERS = 10
_LEAST_CHUNK = 1 << 20
_CHUNKS_A_HELPER = 2

Chunk = tuple[Piece, int, int]

# A finalizer that the collector runs in one of these threads must not wait for the state's lock, whose holder is
# waiting for that thread.
helpers: set[int] = set()


class Pinned:
    """Pinned memory or, where pinning fails, ordinary memory, which is only slower."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self._driver = driver
        pinned = driver.host_malloc(nbytes)
        self._pageable = None if pinned else np.empty(nbytes, np.uint8)
        self.address = address_of(self._pageable) if self._pageable is not None else pinned or 0

    def close(self) -> None:
        if self._pageable is None:
            self._driver.host_free(self.address)


class _Slot(NamedTuple):
    address: int
    event: int  # of its last trip on the bus


class _Job:
    """The host's half of one copy."""

    def __init__(self, move: Callable[[Piece, int, int, int], None]) -> None:
        self._move = move
        self._results: queue.SimpleQueue[tuple[Chunk, _Slot] | BaseException] = queue.SimpleQueue()
        self.outstanding = 0  # chunks that were handed out and not yet collected
        self.cancelled = False

    def perform(self, chunk: Chunk, slot: _Slot) -> None:
        try:
            if not self.cancelled:
                self._move(*chunk, slot.address)
            self._results.put((chunk, slot))
        except Exception as error:
            self._results.put(error)

    def has_result(self) -> bool:
        return not self._results.empty()

    def collect(self) -> tuple[Chunk, _Slot]:
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        self.outstanding -= 1
        return result


class Ring:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._stream = 0
        self._memory: list[Pinned] = []
        self._slots: list[_Slot] = []
        self._threads: list[threading.Thread] = []
        self._working: list[threading.Lock] = []  # each helper holds its own while it copies
        self._tasks: queue.SimpleQueue[tuple[_Job, Chunk, _Slot] | None] = queue.SimpleQueue()
        self._alone = True  # for this copy, the caller does the host's half too

    def close(self) -> None:
        self._tasks.put(None)
        while self._threads:
            self._threads.pop().join()
        while self._slots:
            self._driver.destroy_event(self._slots.pop().event)
        while self._memory:
            self._memory.pop().close()
        stream, self._stream = self._stream, 0
        if stream:
            self._driver.destroy_stream(stream)

    def _serve(self, working: threading.Lock) -> None:
        helpers.add(threading.get_ident())
        while (task := self._tasks.get()) is not None:
            with working:
                task[0].perform(*task[1:])
            del task
        self._tasks.put(None)  # for the next one
        helpers.discard(threading.get_ident())

    def _grow(self, slots: int, threads: int) -> None:
        """On demand. With too little memory or no more threads, fewer will do."""
        try:
            self._stream = self._stream or self._driver.create_stream()
            while len(self._slots) < slots:
                if len(self._memory) == len(self._slots):
                    self._memory.append(Pinned(self._driver, SLOT_BYTES))
                self._slots.append(_Slot(self._memory[-1].address, self._driver.create_event()))
            while len(self._threads) < threads:
                self._working.append(working := threading.Lock())  # first: an interrupted start may yet start it
                thread = threading.Thread(target=self._serve, args=(working,), name="cudrv-copy", daemon=True)
                thread.start()
                self._threads.append(thread)
        except (OutOfMemoryError, RuntimeError):
            pass

    def copy(self, ptr: int, pieces: list[Piece], upload: bool) -> bool:
        """False, with nothing done, if not even one slot can be made."""
        total = sum(piece.nbytes for piece in pieces)
        wanted = max(min(len(os.sched_getaffinity(0)), _MAX_HELPERS, total // _LEAST_CHUNK), 1)
        self._grow(2 * wanted, wanted if wanted > 1 else 0)
        if not self._slots:
            return False
        self._alone = wanted == 1 or not self._threads
        size = min(max(total // (_CHUNKS_A_HELPER * wanted) & -4096, _LEAST_CHUNK), SLOT_BYTES)
        job = _Job(gather if upload else scatter)
        try:
            move = self._upload if upload else self._download
            move(job, ptr, deque(chunks(pieces, size)), self._slots[: 2 * wanted])
            self._driver.synchronize_stream(self._stream)
        except BaseException:
            job.cancelled = True
            for working in self._working:
                with working:
                    pass
            self._driver.synchronize_stream(self._stream)
            raise
        return True

    def _hand_out(self, job: _Job, chunk: Chunk, slot: _Slot) -> None:
        job.outstanding += 1
        if self._alone:
            job.perform(chunk, slot)
        else:
            self._tasks.put((job, chunk, slot))

    def _upload(self, job: _Job, ptr: int, work: deque[Chunk], free: list[_Slot]) -> None:
        driver, on_bus = self._driver, deque[_Slot]()
        while work or job.outstanding:
            if work and free and not (self._alone and job.outstanding):
                self._hand_out(job, work.popleft(), free.pop())
            elif work and not free and on_bus and driver.staged_done(on_bus[0].event, wait=not job.outstanding):
                free.append(on_bus.popleft())
            else:
                (piece, start, nbytes), slot = job.collect()
                driver.start_staged(ptr + piece.offset + start, slot.address, nbytes, self._stream, slot.event, True)
                on_bus.append(slot)

    def _download(self, job: _Job, ptr: int, work: deque[Chunk], free: list[_Slot]) -> None:
        driver, on_bus = self._driver, deque[tuple[Chunk, _Slot]]()
        while work or on_bus or job.outstanding:
            if work and free:
                (piece, start, nbytes), slot = trip = work.popleft(), free.pop()
                driver.start_staged(slot.address, ptr + piece.offset + start, nbytes, self._stream, slot.event, False)
                on_bus.append(trip)
            elif on_bus and driver.staged_done(on_bus[0][1].event, wait=not job.has_result()):
                self._hand_out(job, *on_bus.popleft())
            else:
                free.append(job.collect()[1])
