"""Staged copies that go on, in both directions at once, while their caller does something else.

A `Copy` is a timeline of one tick, which stands in its block's history like a stream's work. So whatever would evict,
reuse or free the block waits for it first, and the block needs no lease or pin.

One thread watches the copies whose earlier work is unfinished, and then queues their chunks. The lanes take chunks of
any copy, so the bus does not idle between two copies as it does with the ring. These threads never take the state's
lock and never run the user's code, so a copy may be waited for under any lock. Signals reach only the caller, which
shares no lock with them.
"""

import _thread
import os
import queue
import threading

from cudrv import _trace
from cudrv._locks import helpers
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._streams.events import poll
from cudrv._streams.order import History, Order, Used
from cudrv._streams.pool import Streams
from cudrv._streams.timeline import Timeline
from cudrv._transfer.staging import Chunk, Piece, chunks, gather, scatter
from cudrv._transfer.staging_memory import SKEW, LaneSlot, StagingMemory

# Each call in a lane hands the GIL over, which on a slow host takes 35 us, so chunks are as large as lanes can share.
CHUNK_BYTES = 8 << 20
_LEAST_CHUNK = 2 << 20
_MAX_LANES = 16
_LONGEST_WAIT = 0.05  # before looking again, in case another waiter was interrupted while it had the latch


def _chunk_size(total: int) -> int:
    """Return a size that cuts a copy into equal parts for half of the lanes. The others have the opposite direction."""
    count = max(-(-total // CHUNK_BYTES), min(total // _LEAST_CHUNK, _MAX_LANES // 2))
    return min(-(-total // (count * 4096)) * 4096, CHUNK_BYTES)


class Copy(Timeline):
    """One background copy. `keep` keeps the pieces' memory alive.

    No element of a piece that must be packed may be larger than CHUNK_BYTES.
    """

    def __init__(self, streams: Streams, ptr: int, pieces: list[Piece], upload: bool, keep: object) -> None:
        super().__init__(streams.resources, 0, streams.home.number)
        self.tick = self.completed = 1  # until it is submitted, there is nothing to wait for
        self.ptr, self.upload = ptr, upload
        nbytes = sum(piece.nbytes for piece in pieces)
        self.chunks = chunks(pieces, _chunk_size(nbytes))
        self._label = None
        if _trace.files:
            self._label = streams.stopwatch.transfer_label(upload, nbytes, self.number, _trace.user_site())
        self.began = 0.0  # when a lane took its first chunk, on the trace's clock
        self.earlier: list[tuple[Timeline, int, int]] = []  # the work that comes first, each with its event
        self.seen = False  # by the thread that watches
        self.cancelled = True  # no chunk is begun while this is set
        self.error: Exception | None = None
        self._keep = keep
        self._unfinished = len(self.chunks)
        self._counting = threading.Lock()
        self._latch = threading.Lock()
        self._latch.acquire()

    def event_for(self, tick: int) -> None:
        """Return None: no event stands for this copy, so a stream that must follow it makes the host wait."""

    def done(self, tick: int) -> bool:
        return tick <= self.completed

    spin = done

    def wait(self, tick: int = 1) -> None:
        while tick > self.completed:
            if self._latch.acquire(timeout=_LONGEST_WAIT):
                self._latch.release()

    def may_begin(self) -> bool:
        """Has the earlier work finished?

        An event is used again only once its timeline's `completed` has passed it, so either answer is safe.
        """
        return all(tick <= other.completed or self.driver.event_done(event) for other, tick, event in self.earlier)

    def fail(self, error: Exception) -> None:
        self.error, self.cancelled = self.error or error.with_traceback(None), True

    def raise_error(self) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # its frames lead back to here

    def count_finished(self, count: int) -> None:
        """Count chunks as finished. The last one completes the copy, and wakes those that wait for it."""
        with self._counting:
            self._unfinished -= count
            if not self._unfinished:
                self.chunks, self.earlier, self._keep = [], [], None
                if self._label is not None and not self.cancelled:
                    self._label.report(self.began, _trace.now() - self.began)
                self.completed = 1
                self._latch.release()


def unfinished_work(block: Used) -> History:
    """Return a block's `others` without the work that has ended, since nothing else would take the copies out."""
    return {other: ticks for other, ticks in (block.others or {}).items() if ticks[1] > other.completed}


class Background:
    """The threads that make background copies, started on first need. Its callers hold the state's lock."""

    def __init__(self, streams: Streams, order: Order) -> None:
        self._driver, self._order = streams.driver, order
        self._submitted: queue.SimpleQueue[Copy | None] = queue.SimpleQueue()
        self._watching = threading.Lock()  # held by the one thread that watches
        self._chunks: queue.SimpleQueue[tuple[Copy, Chunk] | None] = queue.SimpleQueue()
        self._memory: list[StagingMemory] = []
        self._streams: list[int] = []
        self._lanes = 0

    def close(self) -> None:
        """Stop the threads and free the slots. Every block has been given back, so no copy is still under way."""
        self._submitted.put(None)
        while self._streams:
            self._driver.destroy_stream(self._streams.pop())
        while self._memory:
            self._memory.pop().close()

    def start(self) -> bool:
        """Start the watching thread, before `submit`. Return False if none can be had, as at exit.

        The caller then copies by itself.
        """
        with tolerating(RuntimeError):
            if not self._watching.locked():
                _thread.start_new_thread(self._watch, ())
            return True
        return False

    def submit(self, copy: Copy, block: Used) -> None:
        """Queue a copy behind the work on its block.

        If this is interrupted, the copy may be cancelled. It can be waited for in any case.
        """
        for timeline, tick in self._order.conflicts(block, writes=copy.upload):
            if (event := timeline.event_for(tick)) is None:
                timeline.wait(tick)
            else:
                copy.earlier.append((timeline, tick, event))
        unfinished = unfinished_work(block)
        try:
            copy.completed, copy.cancelled = 0, False
            block.readable_on = block.writable_on = None
            block.others = unfinished | {copy: (int(copy.upload), 1)}
            self._submitted.put(copy)
        except BaseException:
            copy.cancelled = True
            self._submitted.put(copy)
            raise

    # The thread that watches

    def _watch(self) -> None:
        helpers.add(threading.get_ident())
        if self._watching.acquire(blocking=False):
            self._release_copies()
            self._chunks.put(None)
        helpers.discard(threading.get_ident())

    def _release_copies(self) -> None:
        """Pass each submitted copy to the lanes once its earlier work has finished, until `close`."""
        waiting: list[Copy] = []

        def nothing_to_poll() -> bool:
            waiting[:] = [copy for copy in waiting if not self._release(copy)]
            return not (waiting and self._submitted.empty())

        while (new := self._submitted.get()) is not None:
            if not new.seen:  # an interrupted `submit` may have sent it twice
                new.seen = True
                waiting.append(new)
            poll(nothing_to_poll)

    def _release(self, copy: Copy) -> bool:
        """Give a copy's chunks to the lanes. Return False if it must wait longer."""
        try:
            if not copy.cancelled:
                if not copy.may_begin():
                    return False
                self._grow(2 * len(copy.chunks))
        except Exception as error:
            reraise_if_signalled(error)
            copy.fail(error)
        if copy.cancelled:
            copy.count_finished(len(copy.chunks))
            return True
        for chunk in copy.chunks:
            self._chunks.put((copy, chunk))
        return True

    def _grow(self, wanted: int) -> None:
        """Start lanes until there are `wanted`. With too little memory or no more threads, one will do."""
        for number in range(self._lanes, min(wanted, _MAX_LANES, len(os.sched_getaffinity(0)))):
            with tolerating(*(MemoryError, RuntimeError) if number else ()):
                if len(self._streams) == number:
                    self._streams.append(self._driver.create_stream())
                if len(self._memory) == number:
                    self._memory.append(StagingMemory(self._driver, SKEW + CHUNK_BYTES))
                _thread.start_new_thread(
                    self._serve, (LaneSlot(self._memory[number].address + SKEW, self._streams[-1]),)
                )
                self._lanes += 1
            if self._lanes == number:
                return

    # The lanes

    def _serve(self, slot: LaneSlot) -> None:
        """Copy chunks through one slot, until `close`.

        One slot is enough. The host's copy takes most of the time, and other lanes use the bus meanwhile.
        """
        helpers.add(threading.get_ident())
        while (task := self._chunks.get()) is not None:
            copy, chunk = task
            try:
                if not copy.cancelled:
                    copy.began = copy.began or _trace.now()
                    (self._upload if copy.upload else self._download)(copy.ptr, chunk, slot)
            except Exception as error:
                reraise_if_signalled(error)
                copy.fail(error)
                with tolerating(Exception):  # the slot and the block must be idle before either is used again
                    self._driver.synchronize_stream(slot.stream)
            copy.count_finished(1)
        self._chunks.put(None)  # for the next one
        helpers.discard(threading.get_ident())

    def _upload(self, ptr: int, chunk: Chunk, slot: LaneSlot) -> None:
        piece, start, nbytes = chunk
        gather(piece, start, nbytes, slot.address)
        self._driver.upload(ptr + piece.offset + start, slot.address, nbytes, slot.stream)
        self._driver.synchronize_stream(slot.stream)

    def _download(self, ptr: int, chunk: Chunk, slot: LaneSlot) -> None:
        """Download one chunk. Where the driver can make the host's copy, that one call also waits for the bus."""
        (piece, start, nbytes), driver = chunk, self._driver
        driver.download(slot.address, ptr + piece.offset + start, nbytes, slot.stream)
        if piece.array is not None or not driver.copy_on_host(piece.address + start, slot.address, nbytes, slot.stream):
            driver.synchronize_stream(slot.stream)
            scatter(piece, start, nbytes, slot.address)
