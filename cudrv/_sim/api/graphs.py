"""Stream capture, graphs that are built node by node, and their replay."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_int, c_void_p
from typing import Any

from cudrv._driver import abi
from cudrv._driver.abi import CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_LEGACY, Status
from cudrv._sim import libc
from cudrv._sim.api import kernels, memory
from cudrv._sim.api.outcome import Outcome
from cudrv._sim.capture import ExecutableGraph, Graph
from cudrv._sim.machine import Machine, handles
from cudrv._sim.modules import Function
from cudrv._sim.status import OtherStatus, Refusal, require
from cudrv._sim.work import Action, Capture, Scheduler, Stream

Node = Callable[[Machine, int], object]  # makes the node's call on a stream
_NOT_CAPTURING, _CAPTURING, _INVALIDATED = range(3)


def cuStreamIsCapturing(machine: Machine, handle: int, status: c_int) -> None:
    if not handle or handle == CU_STREAM_LEGACY:  # asking spoils no capture, as other uses of it do
        blocked = any(capture.origin.blocking for capture in machine.current().captures)
        require(not blocked, OtherStatus.STREAM_CAPTURE_IMPLICIT)
    capture = machine.stream(handle).capture
    status.value = _NOT_CAPTURING if capture is None else _INVALIDATED if capture.invalidated else _CAPTURING


def cuStreamBeginCapture_v2(machine: Machine, handle: int, mode: int) -> None:
    machine.current()
    stream = machine.stream(handle)
    require(0 <= mode <= CU_STREAM_CAPTURE_MODE_RELAXED)
    require(stream is not stream.context.legacy, Status.STREAM_CAPTURE_UNSUPPORTED)
    require(stream.capture is None, OtherStatus.ILLEGAL_STATE)
    stream.capture = Capture(stream, mode)
    stream.context.captures.append(stream.capture)


def cuThreadExchangeStreamCaptureMode(machine: Machine, mode: c_int) -> None:
    require(0 <= mode.value <= CU_STREAM_CAPTURE_MODE_RELAXED)
    machine.thread.capture_mode, mode.value = mode.value, machine.thread.capture_mode


def cuStreamEndCapture(machine: Machine, handle: int, graph: c_void_p) -> None:
    machine.current()
    stream = machine.stream(handle)
    graph.value = None
    if stream.capture is None:
        raise Refusal(OtherStatus.ILLEGAL_STATE)
    if stream.capture.origin is not stream:
        stream.capture.refuse(OtherStatus.STREAM_CAPTURE_UNMATCHED)
    graph.value = machine.register(Graph(stream.context, stream.capture.end(), {}))


class _KernelNode:
    """It has its own copy of the parameters. What they point to is looked up anew at each launch."""

    def __init__(self, machine: Machine, node: abi.KernelNode) -> None:
        sizes = machine.get(Function, node.func).info.parameter_sizes
        self._values = [
            ctypes.create_string_buffer(ctypes.string_at(node.kernelParams[i], n)) for i, n in enumerate(sizes)
        ]
        self._pointers = (c_void_p * max(len(sizes), 1))(*map(addressof, self._values))
        self._function = abi.handle_reference(node.func)
        self._dimensions = [getattr(node, name) for name, *_ in abi.LaunchConfig._fields_[:7]]
        self.attributes: list[abi.LaunchAttribute] = []

    def __call__(self, machine: Machine, stream: int) -> object:
        attributes = (abi.LaunchAttribute * len(self.attributes))(*self.attributes)
        config = abi.LaunchConfig(*self._dimensions, stream, attributes, len(attributes))
        return kernels.cuLaunchKernelEx(machine, byref(config), self._function, byref(self._pointers), None)


def _actions(machine: Machine, context: Scheduler, nodes: Sequence[Node]) -> tuple[Action, ...]:
    """What the nodes' calls come to, which also checks them."""
    stream = Stream(context)
    stream.capture = capture = Capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED)
    handle = machine.register(stream)
    try:
        for node in nodes:
            node(machine, handle)
    finally:
        del machine.objects[handle]
    return capture.end()


def cuGraphCreate(machine: Machine, graph: c_void_p, flags: int) -> None:
    require(flags == 0)
    graph.value = machine.register(Graph(machine.current(), (), {}))


def _add(machine: Machine, out: c_void_p, handle: int, after: Any, count: int, node: Node) -> None:
    """Only chains are simulated: each node must follow the one before."""
    graph = machine.get(Graph, handle)
    require(list(after or ())[:count] == list(graph.nodes)[-1:], Status.NOT_SUPPORTED)
    _actions(machine, machine.current(), [node])
    out.value = next(handles)
    graph.nodes[out.value] = node


def cuGraphAddKernelNode_v2(machine: Machine, out: c_void_p, graph: int, after: Any, count: int, node: Any) -> None:
    _add(machine, out, graph, after, count, _KernelNode(machine, node))


def cuGraphAddMemsetNode(
    machine: Machine, out: c_void_p, graph: int, after: Any, count: int, node: abi.MemsetNode, context: int
) -> None:
    memsets = {1: memory.cuMemsetD8Async, 2: memory.cuMemsetD16Async, 4: memory.cuMemsetD32Async}
    require(node.elementSize in memsets and node.height == 1 and machine.context(context))
    memset, arguments = memsets[node.elementSize], (node.dst, node.value, node.width)
    _add(machine, out, graph, after, count, lambda machine, stream: memset(machine, *arguments, stream))


def cuGraphAddMemcpyNode(
    machine: Machine, out: c_void_p, graph: int, after: Any, count: int, node: abi.CopyNode, context: int
) -> None:
    require(node.src.memoryType == node.dst.memoryType == abi.CU_MEMORYTYPE_DEVICE, Status.NOT_SUPPORTED)
    require(node.Height == node.Depth == 1 and machine.context(context))
    copy, arguments = memory.cuMemcpyDtoDAsync_v2, (node.dst.device, node.src.device, node.WidthInBytes)
    _add(machine, out, graph, after, count, lambda machine, stream: copy(machine, *arguments, stream))


def cuGraphKernelNodeSetAttribute(machine: Machine, handle: int, attribute: int, value: Any) -> None:
    graphs = (thing for thing in machine.objects.values() if isinstance(thing, Graph) and handle in thing.nodes)
    node = next((graph.nodes[handle] for graph in graphs), None)
    if not isinstance(node, _KernelNode):
        raise Refusal(Status.INVALID_VALUE)
    node.attributes.append(abi.LaunchAttribute(attribute, 0, value))


def cuGraphInstantiateWithFlags(machine: Machine, executable: c_void_p, graph: int, flags: int) -> None:
    machine.current()
    require(graph)
    context, actions, nodes = machine.get(Graph, graph)
    executable.value = machine.register(ExecutableGraph(context, actions, nodes.copy()))


def cuGraphExecKernelNodeSetParams_v2(machine: Machine, executable: Any, handle: Any, node: Any) -> None:
    nodes, name = (
        machine.get(ExecutableGraph, addressof(libc.referent(executable))).nodes,
        addressof(libc.referent(handle)),
    )
    require(isinstance(nodes.get(name), _KernelNode))
    nodes[name] = _KernelNode(machine, libc.referent(node))


def cuGraphLaunch(machine: Machine, executable: int, handle: int) -> Outcome:
    require(executable)
    graph, stream = machine.get(ExecutableGraph, executable), machine.stream(handle)
    if stream.capture:
        stream.capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)
    require(graph.context is stream.context)
    if actions := graph.actions or _actions(machine, graph.context, list(graph.nodes.values())):
        stream.submit(actions)
    return stream.overflow()


def cuGraphDestroy(machine: Machine, graph: int) -> None:
    _destroy(machine, Graph, graph)


def cuGraphExecDestroy(machine: Machine, executable: int) -> None:
    _destroy(machine, ExecutableGraph, executable)


def _destroy(machine: Machine, kind: type[Graph | ExecutableGraph], handle: int) -> None:
    machine.current()
    require(handle)
    machine.get(kind, handle)
    del machine.objects[handle]
