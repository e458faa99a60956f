"""CUDA graphs.

Calls inside `capture` are checked and kept, not submitted. The driver sees them only at the block's end, all
at once on a stream of their own, so nothing that happens in the block can spoil a capture or a stream.
"""

import functools
import threading
import weakref
from types import TracebackType
from typing import Self

from cudrv._api.streams import timeline_of
from cudrv._errors import Error
from cudrv._residency.model import READ, Buffer, Span
from cudrv._residency.residency import Residency
from cudrv._residency.work import Recording, Work
from cudrv._streams import Used
from cudrv.state import get_state


def _instantiate(memory: Residency, recording: Recording) -> int:
    driver, timeline = memory.driver, memory.streams.acquire()
    graph = None
    try:
        driver.begin_capture(timeline.handle)
        for work, pointers, _ in recording.steps:
            work.submit(pointers, timeline.handle)
        graph = driver.end_capture(timeline.handle)
        if graph is None:
            raise Error("The driver could not capture these calls. Launch them outside a capture to see why.")
        return driver.instantiate(graph)
    finally:
        if graph is None:  # the stream may still be capturing, and must not be lent like that
            graph = driver.end_capture(timeline.handle)
        memory.streams.release(timeline)
        if graph is not None:
            driver.destroy_graph(graph)


def _whole(buffer: Buffer, access: int) -> Span:
    if buffer.host is not None and buffer.host.holds:
        return Span(None, buffer.host.address, buffer.host.address + buffer.nbytes, buffer.nbytes, True, None, access)
    return Span(buffer, 0, buffer.nbytes, buffer.nbytes, True, None, access)


def _replay(memory: Residency, recording: Recording, executable: int) -> Work:
    """All the steps as one piece of work."""
    accesses: dict[Buffer, int] = {}
    extras: dict[Used, bool] = {}
    for work, _, buffers in recording.steps:
        for span, buffer in zip(work.spans, buffers, strict=True):
            accesses[buffer] = accesses.get(buffer, READ) | span.access
        for used, writes in work.extras:
            extras[used] = extras.get(used, False) or writes
    name = f"a graph of {', '.join(dict.fromkeys(work.name for work, _, _ in recording.steps))}"
    driver = memory.driver

    def submit(_pointers: list[int], stream: int) -> None:
        driver.note_kernel(name)
        driver.launch_graph(executable, stream)

    spans = [_whole(buffer, access) for buffer, access in accesses.items()]
    launches = sum(work.launches for work, _, _ in recording.steps)
    return Work(name, spans, submit, None, launches, tuple(extras.items()))


class Graph:
    """Recorded calls. Their arrays stay in place, and held, until it is closed or dropped."""

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._work: Work | None = None
        self._status = "has not been captured yet: use `with cudrv.capture() as graph:`"

    def __enter__(self) -> Self:
        self._state = get_state()
        memory = self._state._memory
        memory.refuse_if_capturing("cudrv.capture")
        if self._recording is not None:
            raise Error("This graph has been captured already. Call cudrv.capture() for a new one.")
        self._thread = threading.get_ident()
        # Should an interrupt keep `__exit__` from running, the thread must not go on recording for ever.
        self._stop = weakref.finalize(self, memory.recordings.pop, self._thread, None)
        self._recording, self._status = Recording(), "is still being captured: launch it after the block"
        try:
            memory.set_recording(self._thread, self._recording)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        memory, recording = self._state._memory, self._recording
        try:
            self._stop_recording()
            if failure is None and recording is not None:
                if recording.steps:
                    executable = memory.exclusively(lambda: memory.making_room(lambda: _instantiate(memory, recording)))
                    self._work = _replay(memory, recording, executable)
                    destroy = functools.partial(memory.driver.destroy_executable, executable)
                    self._destroy = weakref.finalize(self, memory.storage.enqueue, destroy)
                    self._destroy.atexit = False
                self._status = ""
        finally:
            if self._status:
                self.close()

    def _stop_recording(self) -> None:
        memory = self._state._memory
        if memory.recordings.get(self._thread) is self._recording:
            memory.set_recording(self._thread, None)
        self._stop.detach()

    def launch(self, stream: object = None) -> None:
        """Run the recorded calls, with the scalars that they had then and the arrays' present contents."""
        if self._status:
            raise Error(f"This graph {self._status}.")
        memory = self._state._memory
        memory.refuse_if_capturing("graph.launch")
        if (work := self._work) is not None:
            memory.call(work if stream is None else work._replace(timeline=timeline_of(stream, self._state)))

    def close(self) -> None:
        """Let go of the arrays now. Idempotent."""
        self._status = "is closed, or its capture failed"
        if self._work is not None:
            self._work = None
            self._destroy()
        if self._recording is not None:
            self._stop_recording()
            if self._state._memory.driver.fault is None:
                self._state._memory.unpin(list(self._recording.pins))
            self._recording = None


def capture() -> Graph:
    """`with capture() as graph:` records this thread's calls on resident arrays, without running them."""
    return Graph()
