"""CUDA graphs whose nodes run one after another.

They are built node by node. Stream capture would be shorter, but any thread's device-wide wait spoils a capture.
The caller holds the state's lock.
"""

from collections.abc import Callable, Sequence
from ctypes import c_void_p
from itertools import zip_longest

from cudrv._driver import abi
from cudrv._driver.driver import Driver
from cudrv._driver.launch import Launch


class Chain:
    """A graph in the making. It takes the same commands as a timeline."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.handle = 0
        self.nodes: list[int] = []

    def _add(self, symbol: str, *parameters: object) -> int:
        previous = (c_void_p * 1)(self.nodes[-1]) if self.nodes else None
        self.nodes.append(self._driver.create(symbol, self.handle, previous, bool(self.nodes), *parameters))
        return self.nodes[-1]

    def submit(self, launch: Launch, packed: bytes) -> None:
        launch.memory[:] = packed
        node = self._add("cuGraphAddKernelNode_v2", launch.node)
        for index in range(launch.config.numAttrs):
            attribute = launch.config.attrs[index]
            self._driver.call("cuGraphKernelNodeSetAttribute", node, attribute.id, attribute.value)

    def memset(self, ptr: int, value: int, width: int, count: int) -> None:
        self._add("cuGraphAddMemsetNode", abi.MemsetNode(ptr, 0, value, width, count, 1), self._driver.context)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ends = [abi.CopyEnd(memoryType=abi.CU_MEMORYTYPE_DEVICE, device=ptr) for ptr in (source, destination)]
        self._add("cuGraphAddMemcpyNode", abi.CopyNode(*ends, nbytes, 1, 1), self._driver.context)


class Executable:
    """An instantiated graph of whatever `build` adds to a chain."""

    def __init__(self, driver: Driver, build: Callable[[Chain], object]) -> None:
        self._driver = driver
        self._chain = chain = Chain(driver)  # kept, since its nodes are how the executable's are named
        self._nodes: list[object] = []
        self.handle = 0
        try:
            chain.handle = driver.create("cuGraphCreate", 0)
            build(chain)
            self.handle = driver.create("cuGraphInstantiateWithFlags", chain.handle, 0)
        except BaseException:
            self.destroy()
            raise

    def set_kernels(self, new: Sequence[tuple[Launch, bytes]], old: Sequence[tuple[Launch, bytes]] | None) -> None:
        """Write `new` over the nodes that differ. Launches that were made already keep what they had."""
        symbol = "cuGraphExecKernelNodeSetParams_v2"
        update, executable = self._driver.api.functions[symbol], abi.handle_reference(self.handle)
        self._nodes = self._nodes or [abi.handle_reference(node) for node in self._chain.nodes]

        def update_all() -> int:
            for node, item, before in zip_longest(self._nodes, new, old or ()):
                if item != before:
                    launch, packed = item
                    launch.memory[:] = packed
                    if status := update(executable, node, launch.node_reference):
                        return status
            return 0

        if status := self._driver.in_context(update_all):
            raise self._driver.error(symbol, status)

    def destroy(self) -> None:
        """Destroy the graph. It is idempotent, and a launch that is under way finishes."""
        executable, graph, self.handle, self._chain.handle = self.handle, self._chain.handle, 0, 0
        if executable:
            self._driver.release("cuGraphExecDestroy", executable)
        if graph:
            self._driver.release("cuGraphDestroy", graph)
