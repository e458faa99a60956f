"""`capture`, and the graphs that it makes."""

from types import TracebackType
from typing import Self

from cudrv._api.streams import timeline_of
from cudrv._call.capture import Recording, refuse_if_capturing
from cudrv._call.execute import execute
from cudrv._call.work import Queue, Submit, Work
from cudrv._driver.graphs import Chain, Executable
from cudrv._errors import Error
from cudrv._residency.span import whole_span
from cudrv._streams.timeline import Timeline
from cudrv.state import get_runtime


def _replay(recording: Recording, executable: Executable) -> Work:
    """All the steps as one piece of work."""
    name = f"a graph of {', '.join(dict.fromkeys(work.name for work, _ in recording.steps))}"
    launches = sum(work.launches for work, _ in recording.steps)

    def submit(_pointers: list[int], timeline: Queue) -> None:
        assert isinstance(timeline, Timeline)
        timeline.driver.note_kernel(name)
        timeline.submit_graph(executable.handle, launches)

    def checked(findings: list[Exception]) -> Submit:
        """A check reads its result after each launch, so the steps are made one by one."""
        steps = [(work, work.checked(findings) if work.checked else work.submit, at) for work, at in recording.steps]

        def submit_steps(_pointers: list[int], timeline: Queue) -> None:
            assert isinstance(timeline, Timeline)
            for work, step, pointers in steps:
                timeline.time_as(work.name if work.launches else None)
                step(pointers, timeline)
                timeline.advance()
            timeline.wait(timeline.tick)

        return submit_steps

    spans = [whole_span(buffer, access) for buffer, access in recording.accesses.items()]
    return Work(name, spans, submit, None, launches, list(recording.variables.values()), checked=checked)


class Graph:
    """Calls that `cudrv.capture` has recorded, and that `launch` replays.

    Their arrays stay at their addresses on the device, and held, until the graph is closed or dropped.
    """

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._work: Work | None = None
        self._status = "has not been captured yet: use `with cudrv.capture() as graph:`"

    def __enter__(self) -> Self:
        self._runtime = get_runtime()
        refuse_if_capturing("cudrv.capture")
        if self._recording is not None:
            raise Error("This graph has been captured already. Call cudrv.capture() for a new one.")
        self._recording, self._status = (
            Recording(self._runtime.memory),
            "is still being captured: launch it after the block",
        )
        try:
            self._recording.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if (recording := self._recording) is not None:
                recording.close()
                if failure is None:
                    if recording.steps:
                        self._runtime.memory.lock.run(self._instantiate, recording)
                    self._status = ""
        finally:
            if self._status:
                self.close()

    def _instantiate(self, recording: Recording) -> None:
        def build(chain: Chain) -> None:
            for work, pointers in recording.steps:
                work.submit(pointers, chain)

        memory = self._runtime.memory
        executable = memory.lru.retry(lambda: Executable(memory.driver, build))
        memory.deferred.when_dropped(recording, executable.destroy)
        self._work = _replay(recording, executable)

    def launch(self, stream: object = None) -> None:
        """Run the recorded calls, with the scalars that they had then and the arrays' present contents.

        It returns without waiting. `stream` is a `cudrv.Stream` or another library's, or None for the default one.

        Raises:
            Error: The graph is closed, or its capture has not ended.
        """
        if self._status:
            raise Error(f"This graph {self._status}.")
        refuse_if_capturing("graph.launch")
        if (work := self._work) is not None:
            timeline = None if stream is None else timeline_of(stream, self._runtime)
            execute(self._runtime.memory, work if timeline is None else work._replace(timeline=timeline))

    def close(self) -> None:
        """Release the graph's arrays now, as dropping it would. Closing it again does nothing."""
        self._status, self._work = "is closed, or its capture failed", None
        if (recording := self._recording) is not None:
            recording.close()
            memory, pins = self._runtime.memory, list(recording.pins)
            if memory.driver.fault is None:
                memory.run_or_postpone(lambda: memory.drop_all(pins))
            self._recording = None


def capture() -> Graph:
    """Record the calls of a `with` block as a graph, which replays them all for the price of one launch.

        with cudrv.capture() as graph:  # nothing runs here
            for _ in range(100):
                step[grid, block](d)
        graph.launch()

    It records this thread's (or asyncio task's) launches on resident arrays, and fills and copies of DeviceArrays.

    Raises:
        Error: From a call in the block that involves the host, such as one with a plain array, or a read.
    """
    return Graph()
