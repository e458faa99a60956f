"""The frame around every operation: the lock, pending finalizers, and recovery from failures.

One lock, the table's, guards a whole state. Lock order: that, then the freezer's. An operation holds it from
start to end, waits included, and cannot be re-entered: `free` and the end of a `run` that arrive from a
finalizer are put off until the next operation, and anything else raises.
"""

import functools
import gc
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from cudrv import _trace
from cudrv._config import show_bytes
from cudrv._errors import CudaError, Error
from cudrv._locks import Arguments, let_go
from cudrv._residency import everyone, freeze
from cudrv._residency.calls import Calls
from cudrv._residency.holds import Holds, holds_of
from cudrv._residency.model import DIRTY, Buffer, Hold, Pin
from cudrv._residency.storage import Storage, next_key
from cudrv._streams import Streams, Timeline
from cudrv._transfer import Transfer, ring
from cudrv.remote import RemoteMemory

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="Core")

_LOST_LISTED = 10
# A call waits for earlier ones only if both are passed: two large kernels in the queue keep the GPU busy.
_GUEST_CALLS, _GUEST_BYTES = 2, 256 << 20


def reentered() -> Error:
    return Error(
        "cudrv was called from a finalizer or signal handler that interrupted another cudrv call. "
        "Only cudrv.free may be called there."
    )


def _without_refusal(action: Callable[[], None]) -> None:
    """The call that runs an action for a finalizer has done nothing wrong, so it must not fail in its place."""
    try:
        action()
    except Error as error:
        if type(error) is not Error:
            raise
        warnings.warn(f"A finalizer's call was put off, and then refused: {error}", RuntimeWarning, stacklevel=1)


def operation(method: Callable[Concatenate[C, P], T]) -> Callable[Concatenate[C, P], T]:
    @functools.wraps(method)
    def guarded(self: C, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.nested():
            raise reentered()
        try:
            self.acquire()
            if self.dead or self.lingering or self.driver.fault or not self.quick:
                self.catch_up()
            result = method(self, *args, **kwargs)
            if self.exiting:
                for buffer in self.outliving():
                    self.storage.write_back(buffer)
            self.release_lock()
        except BaseException as error:
            self.abort(error)
            raise
        return result

    return guarded


class Core:
    def __init__(self, remote: RemoteMemory, streams: Streams, transfer: Transfer) -> None:
        self.key = next_key()
        self.streams = streams
        self.driver = streams.driver
        self.storage = Storage(remote, streams, transfer, self._drain_unleased)
        self.lru = self.storage.lru
        self.holds = Holds(self.storage)
        self.calls = Calls(self.storage, self.holds.ranges)
        self.dead = self.storage.dead
        self.lingering: deque[tuple[list[tuple[Timeline, int]], Callable[[], object]]] = deque()
        self.guests: dict[Buffer, object] = {}  # what keeps each unmanaged buffer's memory alive
        self._guest_calls = self._guest_bytes = 0  # of the lingering actions that keep other libraries' arrays alive
        self.recordings: dict[int, Any] = {}  # captures in progress, by thread
        self.launches = 0
        self.quick = True  # may launches take the quick path?
        self.exiting = False  # the exit hook has run, so any operation may be the last
        self.lost: list[Hold] | None = None  # after a sticky error
        self._cyclic: set[int] = set()  # while tracing: ids in `dead` that a collection put there
        self._dead_before_collection = 0
        self._adopt_lock()
        self.sweep_kernels: Callable[[], None] = lambda: None
        self.lru.release_others = self._release_lingering
        streams.relieve = self.lru.table.purge

    def _adopt_lock(self) -> None:
        self.lock = self.lru.table._lock
        self.busy: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        # Cheaper than `_locks.under`. Use: `try: acquire(); ...; release_lock()`, `except: abort(error); raise`.
        self.acquire, self.release_lock = self.lock.acquire, self.lock.release

    def nested(self) -> bool:
        """Is this thread in the middle of an operation, its own or one that it copies for?"""
        return self.busy() or threading.get_ident() in ring.helpers

    def must_defer(self) -> bool:
        """Could waiting for the lock deadlock? A finalizer may run while its thread holds any other."""
        return self.nested() or freeze.busy() or any(other.busy() for other in everyone)

    def exclusively_or_later(self, action: Callable[[], None]) -> None:
        """For what a finalizer may ask for."""
        if self.must_defer():
            self.storage.enqueue(functools.partial(_without_refusal, action))
            self.quick = False  # the quick path does not look at the queue
        else:
            self.exclusively(action)

    @operation
    def exclusively(self, action: Callable[[*Arguments], T], *args: *Arguments) -> T:
        return action(*args)

    def update_quick(self) -> None:
        """It calls nothing, so no other thread can put an action off between the test and the store."""
        storage = self.storage
        self.quick = not (
            storage.checking or storage.edits or self.recordings or self.driver.fault or self.dead or self.exiting
        )

    def begin_exit(self) -> None:
        """From now on, every operation ends by writing back what may outlive the process. It needs no lock."""
        self.quick, self.exiting = False, True

    def outliving(self) -> list[Buffer]:
        """The resident memory that NumPy does not own. It needs no lock."""
        buffers = list(self.holds.ranges.buffers.values())
        return [buffer for buffer in buffers if not all(hold.owned for hold in list(holds_of(buffer)))]

    def after(self, tasks: list[tuple[Timeline, int]], action: Callable[[], object]) -> None:
        """Run `action` in the first operation that finds the tasks finished."""
        self.lingering.append((tasks, action))

    def keep_guests(self, tasks: list[tuple[Timeline, int]], nbytes: int, let_go: Callable[[], object]) -> None:
        """`after`, for an action that keeps other libraries' arrays alive until it has run."""

        def end() -> None:
            self._guest_calls -= 1
            self._guest_bytes -= nbytes
            let_go()

        self._guest_calls += 1
        self._guest_bytes += nbytes
        self.after(tasks, end)

    def limit_guests(self) -> None:
        """Arrays that their library has dropped must not pile up behind the GPU."""
        while self._guest_calls >= _GUEST_CALLS and self._guest_bytes > _GUEST_BYTES and self.lingering:
            self._finish_oldest()

    def making_room(self, create: Callable[[], T]) -> T:
        """Inside an operation: a driver call that may itself run out of device memory."""
        return self.lru.retry(create)

    # Finalizers

    def catch_up(self) -> None:
        self.driver.check_alive()
        self._drain()
        while self.lingering:
            for timeline, tick in self.lingering[0][0]:
                if not timeline.done(tick):
                    return
            self.lingering.popleft()[1]()
            self._drain()  # it may have dropped the last holder of an export

    def _drain(self) -> None:
        dead = self.dead
        while dead:
            item = dead[0]
            if isinstance(item, weakref.ref):
                self.bury(item)
                dead.popleft()  # only now: burying is idempotent, so an interrupted one is made again
            else:
                dead.popleft()()
        if not self.quick:
            self.update_quick()

    def _finish_oldest(self) -> None:
        """Wait for the first lingering action's tasks, and run it."""
        for timeline, tick in self.lingering[0][0]:
            timeline.wait(tick)
        self.lingering.popleft()[1]()

    def _release_lingering(self) -> None:
        self.sweep_kernels()
        while self.lingering:
            self._finish_oldest()
            self._drain_unleased()  # it may have dropped the last holder of an export

    def _drain_unleased(self) -> None:
        """In the middle of an operation, whose own buffers must keep their shape."""
        passed = 0
        while passed < len(self.dead):  # a burial can drop an array's last reference, and so add to the queue
            item = self.dead[0]
            buffer = item._buffer if isinstance(item, Hold) else item.buffer if isinstance(item, Pin) else item
            if isinstance(item, weakref.ref) and not (buffer is not None and self.lru.leased(buffer)):
                self.bury(item)
                self.dead.popleft()
                passed = 0
            else:
                self.dead.rotate(-1)
                passed += 1

    def bury(self, item: Any) -> None:
        if _trace.on:
            self._trace_burial(item)
        if type(item) is Buffer:
            if item.pins or not item.managed:
                self._end_sharing(item)
            self.storage.discard(item)
        elif type(item) is Hold:
            self.holds.release(item)
        else:
            self.holds.unpin(item)

    def _end_sharing(self, buffer: Buffer) -> None:
        for pin in buffer.pins:
            self.holds.unpin(pin)
        if buffer in self.guests:
            guest = self.guests[buffer]
            self.keep_guests(self.streams.unfinished(), buffer.nbytes, lambda: guest)
            del self.guests[buffer]

    def _trace_burial(self, item: Buffer | Hold | Pin) -> None:
        if isinstance(item, Buffer) and item.current is None:
            return
        _trace.emit("op/drop", state=self.key, key=item.key, cyclic=id(item) in self._cyclic)
        self._cyclic.discard(id(item))

    def watch_collector(self, phase: str, _info: object) -> None:
        """A gc callback while tracing, to tell which memory only the cycle collector freed."""
        if phase == "start":
            self._dead_before_collection = len(self.dead)
        else:
            self._cyclic.update(map(id, list(self.dead)[self._dead_before_collection :]))

    # Failures

    def recover(self, error: BaseException) -> None:
        if self.driver.fault is None:
            self.streams.recover()
            self.lru.recover()
        elif isinstance(error, CudaError) and error.sticky:
            if self.lost is None:
                self._give_up(*self.driver.fault)
            error.args = (self.driver.fault[0],)

    def abort(self, error: BaseException) -> None:
        """Recover and release the lock, if the exception came while it was held."""
        if self.busy():
            try:
                self.recover(error)
            finally:
                let_go(self.lock)

    def _give_up(self, message: str, code: int) -> None:
        """The device's memory is gone: thaw everything, and say whose results went with it."""
        buffers = {**self.lru.order, **dict.fromkeys(self.lru.pinned), **self.storage.with_host}
        lost = [
            buffer
            for buffer in buffers
            if buffer.managed and (buffer.current is DIRTY or (buffer.host is not None and buffer.host.in_flight))
        ]
        lines = [line for buffer in lost for line in self._describe(buffer)]
        if len(lines) > _LOST_LISTED:
            lines[_LOST_LISTED:] = [f"  and {len(lines) - _LOST_LISTED} more"]
        verdict = "\nThe results in these arrays were lost:\n" + "\n".join(lines) if lines else ""
        self.driver.fault = (message + verdict, code)
        self.lost = [hold for buffer in lost for hold in holds_of(buffer)]
        self.update_quick()
        for hold in self.holds.all():
            self.holds.forget(hold)
        self.holds.ranges.clear()

    @staticmethod
    def _describe(buffer: Buffer) -> list[str]:
        if not holds_of(buffer):
            alive = buffer() is not None and buffer.site is not None
            return [f"  a DeviceArray of {show_bytes(buffer.nbytes)}, made at {_trace.show_site(buffer.site)}"] * alive
        lines = []
        for hold in holds_of(buffer):
            array = hold.array()
            what = show_bytes(hold.high - hold.low) if array is None else f"{array.dtype}{list(array.shape)}"
            lines.append(f"  {what}, held by {hold.kind.value} at {_trace.show_site(hold.site)}")
        return lines

    def abandon(self) -> None:
        """In a forked child, where another thread may have held the lock."""
        self.driver.abandon()
        self.lru.table._lock = threading.RLock()
        self._adopt_lock()
        self.update_quick()


def _abandon_all() -> None:
    ring.helpers.clear()
    for residency in everyone:
        residency.abandon()


def _watch_collector(phase: str, info: object) -> None:
    if _trace.on:
        for residency in everyone:
            residency.watch_collector(phase, info)


def watch_collector(wanted: bool) -> None:
    if wanted != (_watch_collector in gc.callbacks):
        (gc.callbacks.append if wanted else gc.callbacks.remove)(_watch_collector)


os.register_at_fork(after_in_child=_abandon_all)
