"""Sending a list of launches as one graph.

A launch costs the driver about 4 us, and a node of a graph about 1. A list of a usual length is written over the nodes
of a spare graph, and one that keeps coming back gets a graph of its own. What is left goes one by one.

A graph holds only packed bytes, so it keeps no array alive. Callers hold the state's lock.
"""

from collections.abc import Callable, Hashable

from cudrv._driver.driver import Driver
from cudrv._driver.graphs import Chain, Executable
from cudrv._driver.launch import Launch
from cudrv._errors import CudaError, OutOfMemoryError
from cudrv._signals import reraise_if_signalled

Pending = list[tuple[Launch, bytes]]

LENGTHS = (8, 16, 32)  # of a burst's first list, its second, and all the rest, so that the device soon has more to do
_SHORTEST_GRAPH = 4
_MOST_GRAPHS = 64
_SIGHTINGS = 16  # before a list gets its own graph, which costs as much to make as this many cost to overwrite


class _Graph:
    """A graph of launches, which can be overwritten with as many others."""

    def __init__(self, driver: Driver, launches: tuple[tuple[Launch, bytes], ...]) -> None:
        def build(chain: Chain) -> None:
            for launch, packed in launches:
                chain.submit(launch, packed)

        self.launches: tuple[tuple[Launch, bytes], ...] | None = launches  # None while it is being overwritten
        self.names = _names_in(launches)
        self.executable = Executable(driver, build)

    def overwrite(self, launches: tuple[tuple[Launch, bytes], ...]) -> None:
        before, self.launches = self.launches, None
        self.executable.set_kernels(launches, before)
        self.launches, self.names = launches, _names_in(launches)


def _names_in(launches: tuple[tuple[Launch, bytes], ...]) -> dict[str, None]:
    return {launch.name: None for launch, _ in launches}


class Batches:
    """One state's cache of graphs for gathered launches."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # Oldest first: by the hash of their launches, by stream and length, or by their sender's key.
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: dict[int, int] = {}  # how often recent lists that have no graph have come, by their hashes

    def send(self, pending: Pending, stream: int, through: Callable[..., None]) -> None:
        """Send all of `pending`, as one graph if one can be had, and otherwise one by one.

        Each launch leaves `pending` just as the driver takes it, so an interrupt neither loses nor repeats one.
        `through(count, call, *arguments)` makes each call that launches `count` of them, so that it can time that.
        """
        try:
            if len(pending) >= _SHORTEST_GRAPH and (graph := self._graph_of(tuple(pending), stream)) is not None:
                for name in graph.names:
                    self._driver.note_kernel(name)
                through(len(pending), self._driver.send_graph, graph.executable.handle, pending, stream)
        except (CudaError, OutOfMemoryError) as error:
            reraise_if_signalled(error)
            self._drop_graphs_after_failure()
        while pending:
            through(1, self._driver.send_first, pending, stream)

    def send_whole(self, key: Hashable, launches: tuple[tuple[Launch, bytes], ...], stream: int) -> bool:
        """Send the launches in the graph that is kept under `key`. Return False if none of them was sent.

        A key always comes with the same number of launches.
        """
        try:
            graph = self._graphs.get(key) or self._add(key, launches)
            if graph.launches != launches:
                graph.overwrite(launches)
            self._driver.note_kernel(launches[1][0].name)  # the others are our own
            self._driver.launch_graph(graph.executable.handle, stream)
        except (CudaError, OutOfMemoryError) as error:
            reraise_if_signalled(error)
            self._drop_graphs_after_failure()
            return False
        return True

    def _drop_graphs_after_failure(self) -> None:
        """Raise if the device has failed. Otherwise free the graphs, which are only a saving and take memory."""
        self._driver.check_alive()
        self.clear()

    def _graph_of(self, launches: tuple[tuple[Launch, bytes], ...], stream: int) -> _Graph | None:
        """Find, make or overwrite a graph for these launches. Return None if they are better sent one by one."""
        spare = self._graphs.get((stream, len(launches)))
        if spare is not None and spare.launches == launches:
            return spare
        graph = self._graphs.get(key := hash(launches))
        if graph is not None and graph.launches == launches:
            return graph
        sightings = self._seen.pop(key, 0) + 1
        if graph is None and sightings >= _SIGHTINGS:
            return self._add(key, launches)
        if len(self._seen) >= _MOST_GRAPHS:  # a longer cycle would only push its own graphs out
            self._seen.clear()
        self._seen[key] = sightings
        if len(launches) not in LENGTHS:
            return None
        if spare is None:
            return self._add((stream, len(launches)), launches)
        spare.overwrite(launches)
        return spare

    def _add(self, key: Hashable, launches: tuple[tuple[Launch, bytes], ...]) -> _Graph:
        if len(self._graphs) >= _MOST_GRAPHS:
            self._graphs.pop(next(iter(self._graphs))).executable.destroy()
        graph = self._graphs[key] = _Graph(self._driver, launches)
        return graph

    def clear(self) -> None:
        """Destroy every graph, as must be done before a kernel's code is unloaded."""
        while self._graphs:
            self._graphs.popitem()[1].executable.destroy()
