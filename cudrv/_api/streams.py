"""Streams, and waiting for them."""

import functools
from typing import Any, Self

from cudrv._call.capture import refuse_if_capturing
from cudrv._runtime import Runtime
from cudrv._streams.timeline import Timeline
from cudrv.state import get_runtime


class Reservation:
    """One of a state's own streams, for as long as it is reserved. A launcher reads `timeline` in every call."""

    def __init__(self, runtime: Runtime | None, timeline: Timeline | None) -> None:
        self.runtime, self.timeline = runtime, timeline


NO_RESERVATION = Reservation(None, None)


class Stream:
    """A queue of work on the current device, for the `stream=` of `Kernel.over` and `Kernel.configure`.

    Launches on different streams may overlap. Those that share arrays are ordered for you. A stream is given back when
    it is closed or dropped, or when its `with` block ends.
    """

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
        # The tick advances because another library may have added work.
        memory.lock.run(lambda: memory.lock.wait([(timeline, timeline.advance())]))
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
