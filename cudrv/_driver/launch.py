"""A kernel with a shape, in the structs that the driver reads for a launch and for a node of a graph.

The structs are built once and used again, so the caller holds the state's lock while it launches one.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from cudrv._driver import abi
from cudrv._shape import Shape


class ParameterBuffer:
    """Where a kernel's packed values are put for the driver to copy, with a pointer to each."""

    def __init__(self, offsets: Sequence[int], nbytes: int) -> None:
        self._storage = (ctypes.c_char * nbytes)()
        self.memory = memoryview(self._storage).cast("B") if nbytes else memoryview(bytearray())
        start = ctypes.addressof(self._storage)
        self.pointers = (ctypes.c_void_p * max(len(offsets), 1))(*(start + offset for offset in offsets))


class Launch:
    """One kernel in one shape. An `eager` one is never gathered."""

    def __init__(self, name: str, function: int, buffer: ParameterBuffer, shape: Shape, eager: bool = False) -> None:
        self.name = name
        self.shape = shape
        # A node that is overwritten keeps its attributes, so only launches with none may be gathered.
        self.suits_graphs = not (eager or shape.cooperative or shape.cluster)
        self.accepted = False  # it suits graphs, and the driver has taken it before, so it may be gathered
        self.stream = 0  # the one in `config`
        self.memory = buffer.memory
        self.config = abi.LaunchConfig(*shape.grid, *shape.block, shape.shared)
        self.node = abi.KernelNode(function, *shape.grid, *shape.block, shape.shared, buffer.pointers)
        if shape.cooperative or shape.cluster:
            attributes: list[Any] = [(abi.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 0, (1,))] * shape.cooperative
            if shape.cluster:
                attributes.append((abi.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, shape.cluster))
            self.config.attrs = (abi.LaunchAttribute * len(attributes))(*attributes)
            self.config.numAttrs = len(attributes)
        self.config_reference = ctypes.byref(self.config)
        self.function_reference = abi.handle_reference(function)
        self.pointers_reference = ctypes.byref(buffer.pointers)
        self.node_reference = ctypes.byref(self.node)
