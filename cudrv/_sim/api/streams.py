"""Streams and events."""

from ctypes import c_float, c_void_p

from cudrv._driver.abi import CU_EVENT_DISABLE_TIMING, CU_STREAM_NON_BLOCKING, Status
from cudrv._sim.api.outcome import Outcome
from cudrv._sim.capture import check_no_capture, check_unsafe_call
from cudrv._sim.context import Context
from cudrv._sim.machine import Event, Machine
from cudrv._sim.status import OtherStatus, Refusal, require
from cudrv._sim.work import CapturedPoint, Operation, Stream, advance

_EVENT_FLAGS = 0b111
_NOT_READY = int(Status.NOT_READY)


def cuStreamCreate(machine: Machine, handle: c_void_p, flags: int) -> None:
    context = machine.current()
    require(not flags & ~CU_STREAM_NON_BLOCKING)
    handle.value = machine.register(Stream(context, blocking=not flags))


def cuStreamDestroy_v2(machine: Machine, handle: int) -> None:
    machine.current()
    capture = machine.get(Stream, handle).capture
    if capture and capture.origin is machine.objects[handle]:
        capture.close()
    del machine.objects[handle]


def cuStreamQuery(machine: Machine, handle: int) -> Outcome:
    return _poll(_end_of(machine.stream(handle)))


def cuStreamSynchronize(machine: Machine, handle: int) -> Outcome:
    return _end_of(machine.stream(handle))


def cuStreamWaitEvent(machine: Machine, handle: int, event: int, flags: int) -> Outcome:
    stream, point = machine.stream(handle), machine.get(Event, event).point
    require(flags == 0)
    if isinstance(point, CapturedPoint):
        capture = point.capture
        require(capture.active)
        if stream is stream.context.legacy:
            capture.refuse(OtherStatus.STREAM_CAPTURE_IMPLICIT)
        if stream.capture and stream.capture is not capture:
            stream.capture.refuse(OtherStatus.STREAM_CAPTURE_MERGE)
        capture.join(stream, point)
    elif point:
        if stream.capture:
            stream.capture.refuse(OtherStatus.STREAM_CAPTURE_ISOLATION)
        stream.mark((point,))
    return stream.overflow()


def cuEventCreate(machine: Machine, handle: c_void_p, flags: int) -> None:
    context = machine.current()
    require(not flags & ~_EVENT_FLAGS)
    handle.value = machine.register(Event(context, timed=not flags & CU_EVENT_DISABLE_TIMING))


def cuEventDestroy_v2(machine: Machine, handle: int) -> None:
    machine.current()
    machine.get(Event, handle)
    del machine.objects[handle]


def cuEventRecord(machine: Machine, handle: int, stream_handle: int) -> Outcome:
    event, stream = machine.get(Event, handle), machine.stream(stream_handle)
    require(event.context is stream.context, Status.INVALID_HANDLE)
    event.point = stream.capture.point(stream) if stream.capture else stream.mark()
    return stream.overflow()


def cuEventQuery(machine: Machine, handle: int) -> Outcome:
    return _poll(_recorded(machine.get(Event, handle)))


def cuEventSynchronize(machine: Machine, handle: int) -> Outcome:
    return _recorded(machine.get(Event, handle))


def cuEventElapsedTime(machine: Machine, milliseconds: c_float, first: int, second: int) -> Outcome:
    check_unsafe_call(machine.current(), machine.thread.capture_mode)
    events = machine.get(Event, first), machine.get(Event, second)
    start, end = map(_recorded, events)
    if not (start and end and all(event.timed and event.context is events[0].context for event in events)):
        raise Refusal(Status.INVALID_HANDLE)
    if not (start.done and end.done):  # unlike a query, this is never a way to wait
        return _NOT_READY
    milliseconds.value = (end.time - start.time) * 1000
    return None


def cuCtxRecordEvent(machine: Machine, context_handle: int, handle: int) -> Outcome:
    context, event = _whole_context(machine, context_handle), machine.get(Event, handle)
    require(event.context is context, Status.INVALID_HANDLE)
    event.point = marker = context.mark_all()
    return marker.stream.overflow()


def cuCtxWaitEvent(machine: Machine, context_handle: int, handle: int) -> Outcome:
    context = _whole_context(machine, context_handle)
    if point := _recorded(machine.get(Event, handle)):
        context.gate.mark((point,))
    return context.gate.overflow()


def _whole_context(machine: Machine, handle: int) -> Context:
    context = machine.context(handle) if handle else machine.current()
    context.check()
    check_no_capture(context)
    return context


def _end_of(stream: Stream) -> Operation | None:
    if stream.capture:
        stream.capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)
    if stream is stream.context.legacy:  # waiting for it is waiting for the blocking streams too
        last = stream.tail()
        if any(not last or other not in last[0].after for other in stream.implicit_waits()):
            return stream.mark()
    return stream.queue[-1] if stream.queue else None


def _recorded(event: Event) -> Operation | None:
    if isinstance(event.point, CapturedPoint):
        require(event.point.capture.active)
        event.point.capture.refuse(OtherStatus.CAPTURED_EVENT)
    return event.point


def _poll(operation: Operation | None) -> int:
    """One query is a look, and leaves the work undone. A second is a wait."""
    if operation is None or operation.done:
        return 0
    if not operation.polled:
        operation.polled = True
        return _NOT_READY
    finished = advance(operation)
    operation.stream.context.check()
    return 0 if finished else _NOT_READY
