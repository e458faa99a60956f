"""Streams, waiting and timing."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

from cudrv._call.capture import refuse_if_capturing
from cudrv._errors import Error
from cudrv._runtime import Runtime
from cudrv._streams.timeline import Timeline
from cudrv.state import get_runtime


class Reservation:
    """One of a state's own streams, for as long as it is reserved. A launcher reads `timeline` in every call."""

    def __init__(self, runtime: Runtime | None, timeline: Timeline | None) -> None:
        self.runtime, self.timeline = runtime, timeline


NO_RESERVATION = Reservation(None, None)


class Stream:
    """Launches on different streams may overlap. Those that share arrays are ordered for you."""

    __module__ = "cudrv"

    def __init__(self) -> None:
        self._runtime = get_runtime()
        memory = self._runtime.memory
        timeline = memory.lock.run(memory.lru.retry, memory.streams.acquire)
        self._finalizer = memory.deferred.when_dropped(self, functools.partial(memory.streams.release, timeline))
        self._reservation = Reservation(self._runtime, timeline)

    def synchronize(self) -> None:
        """Wait for the work on this stream."""
        memory, timeline = self._runtime.memory, timeline_of(self, self._runtime)
        refuse_if_capturing("Stream.synchronize")
        memory.lock.run(
            lambda: memory.lock.wait([(timeline, timeline.advance())])
        )  # another library may have added work
        memory.refresh()

    def close(self) -> None:
        """Give the stream back for reuse, as dropping it does. Its work goes on."""
        if self._reservation.timeline is not None:
            self._reservation.timeline = None
            self._runtime.memory.table.enqueue(self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __cuda_stream__(self) -> tuple[int, int]:
        memory = self._runtime.memory
        return 0, memory.lock.run(memory.streams.expose, timeline_of(self, self._runtime))


def reservation_of(stream: object, runtime: Runtime | None = None) -> Reservation:
    """There is none for another library's stream, or for one that is not `runtime`'s."""
    reservation = stream._reservation if isinstance(stream, Stream) else NO_RESERVATION  # noqa: SLF001 (the one way in)
    return reservation if runtime in (None, reservation.runtime) else NO_RESERVATION


def timeline_of(stream: Any, runtime: Runtime) -> Timeline:
    """For a `stream=` argument."""
    if isinstance(stream, Stream):
        reservation = reservation_of(stream)
        if reservation.runtime is not runtime:
            raise ValueError(f"This Stream belongs to {reservation.runtime!r}, but the call is under {runtime!r}.")
        if reservation.timeline is None:
            raise ValueError("This Stream is closed. Make a new one.")
        return reservation.timeline
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple | list) and len(answer) >= 2 and isinstance(answer[1], int)):
            raise TypeError(f"The __cuda_stream__ of {type(stream).__name__} gave {answer!r}, not (version, handle).")
        handle: object = answer[1]
    else:  # PyTorch's and CuPy's, where they do not have the protocol
        handle, library = getattr(stream, "cuda_stream", None), type(stream).__module__.partition(".")[0]
        if handle is None and library == "cupy":
            handle = getattr(stream, "ptr", None)
        elif handle is None and library == "torch" and getattr(getattr(stream, "device", None), "type", None) == "cuda":
            handle = stream.native_handle
    if not isinstance(handle, int):
        raise TypeError(
            "stream must be a cudrv.Stream, one of PyTorch's or CuPy's CUDA streams, or have __cuda_stream__; "
            f"got {type(stream).__name__}."
        )
    return runtime.memory.streams.foreign(handle)


def synchronize() -> None:
    """Wait for all the work submitted so far, on every stream."""
    memory = get_runtime().memory
    refuse_if_capturing("cudrv.synchronize")
    memory.lock.run(memory.synchronize)


class Timer:
    def __init__(self, _seconds: list[float]) -> None:
        self._seconds = _seconds

    @property
    def seconds(self) -> float:
        """The device's time from the start of the block to the end of the work submitted in it."""
        if not self._seconds:
            raise Error("A timer has its seconds only once its block has ended without an error.")
        return self._seconds[0]


@contextlib.contextmanager
def timer() -> Iterator[Timer]:
    """Time a block on the device. Its start waits for earlier work, and its end for its own."""
    memory = get_runtime().memory
    refuse_if_capturing("cudrv.timer")
    home, driver, events, seconds = memory.streams.home, memory.driver, list[int](), list[float]()

    def record_and_wait() -> None:
        """After everything submitted so far, on any stream."""
        events.append(memory.lru.retry(lambda: driver.create_event(timed=True)))
        for timeline, tick in memory.streams.unfinished(besides=home):
            home.follow(timeline, tick)
        tick = home.advance()
        driver.record(events[-1], home.handle)
        memory.lock.wait([(home, tick)])

    try:
        memory.lock.run(record_and_wait)  # work on other streams must not begin before the clock does
        yield Timer(seconds)
        memory.lock.run(record_and_wait)
        seconds.append(memory.lock.run(driver.seconds_between, events[0], events[1]))
    finally:
        for event in events:
            driver.destroy_event(event)
