"""Stream capture and graph replay."""

from ctypes import c_int, c_void_p

from cudrv._driver.abi import CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_LEGACY, Status
from cudrv._sim.api.outcome import Outcome
from cudrv._sim.capture import ExecutableGraph, Graph
from cudrv._sim.machine import Machine
from cudrv._sim.status import OtherStatus, Refusal, require
from cudrv._sim.work import Capture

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


def cuStreamEndCapture(machine: Machine, handle: int, graph: c_void_p) -> None:
    machine.current()
    stream = machine.stream(handle)
    graph.value = None
    if stream.capture is None:
        raise Refusal(OtherStatus.ILLEGAL_STATE)
    if stream.capture.origin is not stream:
        stream.capture.refuse(OtherStatus.STREAM_CAPTURE_UNMATCHED)
    graph.value = machine.register(Graph(stream.context, stream.capture.end()))


def cuGraphInstantiateWithFlags(machine: Machine, executable: c_void_p, graph: int, flags: int) -> None:
    machine.current()
    require(graph)
    executable.value = machine.register(ExecutableGraph(*machine.get(Graph, graph)))


def cuGraphLaunch(machine: Machine, executable: int, handle: int) -> Outcome:
    require(executable)
    graph, stream = machine.get(ExecutableGraph, executable), machine.stream(handle)
    if stream.capture:
        stream.capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)
    require(graph.context is stream.context)
    if graph.actions:
        stream.submit(graph.actions)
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
