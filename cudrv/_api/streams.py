"""Streams, waiting and timing."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Self

from cudrv._errors import Error
from cudrv._streams import Timeline
from cudrv.state import State, get_state


class Stream:
    """Launches on different streams may overlap. Those that share arrays are ordered for you."""

    __module__ = "cudrv"

    def __init__(self) -> None:
        self._state = get_state()
        memory = self._state._memory
        self._timeline = memory.exclusively(lambda: memory.making_room(memory.streams.acquire))
        release = functools.partial(memory.streams.release, self._timeline)
        self._finalizer = weakref.finalize(self, memory.storage.enqueue, release)
        self._finalizer.atexit = False

    def _open_timeline(self) -> Timeline:
        if not self._finalizer.alive:
            raise ValueError("This Stream is closed. Make a new one.")
        return self._timeline

    def synchronize(self) -> None:
        """Wait for the work on this stream."""
        memory, timeline = self._state._memory, self._open_timeline()
        memory.refuse_if_capturing("Stream.synchronize")

        def mark() -> int:
            timeline.advance()  # another library may have added work
            timeline.mark()
            return timeline.tick

        memory.wait([(timeline, memory.exclusively(mark))])

    def close(self) -> None:
        """Give the stream back for reuse, as dropping it does. Its work goes on."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._open_timeline().handle


def timeline_of(stream: Any, state: State) -> Timeline | None:
    """For a `stream=` argument."""
    if stream is None:
        return None
    if isinstance(stream, Stream):
        if stream._state is not state:
            raise ValueError(f"This Stream belongs to {stream._state!r}, but the call is under {state!r}.")
        return stream._open_timeline()
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple | list) and len(answer) >= 2 and isinstance(answer[1], int)):
            raise TypeError(f"The __cuda_stream__ of {type(stream).__name__} gave {answer!r}, not (version, handle).")
        handle: object = answer[1]
    else:  # PyTorch's and CuPy's, before they had the protocol
        handle = getattr(stream, "cuda_stream", None)
        if handle is None and type(stream).__module__.startswith("cupy"):
            handle = getattr(stream, "ptr", None)
    if not isinstance(handle, int):
        raise TypeError(
            f"stream must be a cudrv.Stream, PyTorch's or CuPy's, or have __cuda_stream__; got {type(stream).__name__}."
        )
    return state._memory.streams.foreign(handle)


def synchronize() -> None:
    """Wait for all the work submitted so far, on every stream."""
    memory = get_state()._memory
    memory.refuse_if_capturing("cudrv.synchronize")
    memory.wait(memory.exclusively(memory.streams.unfinished))


class Timer:
    _seconds: float | None = None

    @property
    def seconds(self) -> float:
        """The device's time from the start of the block to the end of the work submitted in it."""
        if self._seconds is None:
            raise Error("A timer has its seconds only once its block has ended without an error.")
        return self._seconds


@contextlib.contextmanager
def timer() -> Iterator[Timer]:
    """Time a block on the device. Its start waits for earlier work, and its end for its own."""
    memory = get_state()._memory
    memory.refuse_if_capturing("cudrv.timer")
    streams, driver, events = memory.streams, memory.driver, list[int]()

    def record() -> list[tuple[Timeline, int]]:
        """After everything submitted so far, on any stream."""
        events.append(memory.making_room(lambda: driver.create_event(timed=True)))
        for timeline, tick in streams.unfinished(besides=streams.home):
            streams.home.follow(timeline, tick)
        tick = streams.home.advance()
        driver.record(events[-1], streams.home.handle)
        return [(streams.home, tick)]

    result = Timer()
    try:
        memory.wait(memory.exclusively(record))  # work on other streams must not begin before the clock does
        yield result
        memory.wait(memory.exclusively(record))
        result._seconds = memory.exclusively(lambda: driver.seconds_between(*events))
    finally:
        for event in events:
            driver.destroy_event(event)
