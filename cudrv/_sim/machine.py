"""All the state of one simulator: contexts, handles and memory. Used only under its lock."""

import itertools
import threading
from collections.abc import Sequence
from typing import TypeVar

from cudrv._driver.abi import CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, Status
from cudrv._sim.capture import ExecutableGraph, Graph, check_legacy_usable
from cudrv._sim.context import Context
from cudrv._sim.devices import HEAP_BYTES, DeviceSpec
from cudrv._sim.memory import AddressSpace, Region
from cudrv._sim.modules import Function, Module
from cudrv._sim.status import Refusal
from cudrv._sim.textures import CudaArray, TextureObject
from cudrv._sim.work import Action, CapturedPoint, Operation, Resource, Stream


class Event:
    __slots__ = ("context", "point", "timed")

    def __init__(self, context: Context, timed: bool) -> None:
        self.context = context
        self.timed = timed
        self.point: Operation | CapturedPoint | None = None


Object = Stream | Event | Module | Function | Graph | ExecutableGraph | CudaArray | TextureObject
T = TypeVar("T", bound=Object)

# Never reused, even between simulators, so that a stale or foreign handle is always noticed.
handles = itertools.count(0x5100_0000_0000, 16)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[Context] = []
        self.capture_mode = 0  # global


class Machine:
    def __init__(self, specs: Sequence[DeviceSpec], capacity: int) -> None:
        self.violations: list[str] = []
        self.contexts = [
            Context(ordinal, spec, capacity if spec.capacity is None else spec.capacity, self.violations)
            for ordinal, spec in enumerate(specs)
        ]
        self.memory = AddressSpace()
        self.objects: dict[int, Object] = {}
        self.thread = _ThreadState()

    def device(self, ordinal: int) -> Context:
        if not 0 <= ordinal < len(self.contexts):
            raise Refusal(Status.INVALID_DEVICE)
        return self.contexts[ordinal]

    def context(self, handle: int | None) -> Context:
        for context in self.contexts:
            if handle and context.handle == handle:
                return context
        raise Refusal(Status.INVALID_CONTEXT)

    def current(self) -> Context:
        """This thread's context, which must be in working order."""
        stack = self.thread.stack
        if not stack:
            raise Refusal(Status.INVALID_CONTEXT)
        context = stack[-1]
        context.check()
        return context

    def register(self, thing: Object) -> int:
        handle = next(handles)
        self.objects[handle] = thing
        return handle

    def get(self, kind: type[T], handle: int | None) -> T:
        thing = self.objects.get(handle or 0)
        if not isinstance(thing, kind):
            if handle:
                self.violations.append(f"{handle:#x} is not the handle of a live {kind.__name__}")
            raise Refusal(Status.INVALID_HANDLE)
        thing.context.check()
        return thing

    def stream(self, handle: int | None) -> Stream:
        if handle == CU_STREAM_PER_THREAD:
            return self.current().per_thread_stream()
        if handle and handle != CU_STREAM_LEGACY:
            return self.get(Stream, handle)
        context = self.current()
        check_legacy_usable(context)
        return context.legacy

    def enqueue(self, stream: Stream, action: Action) -> Operation | None:
        """Queue or capture an action. Returns what the call must wait for, if the queue is full."""
        if stream.capture:
            stream.capture.add(stream, action)
            return None
        stream.submit((action,))
        return stream.overflow()

    def release(self, region: Region, verb: str) -> None:
        self._check_unused(region, verb)
        self.memory.remove(region)

    def unload(self, module: Module) -> None:
        self._check_unused(module, "unloaded")
        for function in module.functions.values():
            self.objects.pop(function.handle, None)
        for region in module.variables.values():
            if region.alive:
                self.release(region, "unloaded")
        module.close()

    def reset(self, context: Context) -> None:
        """Destroy all that a context owns, as its last release does."""
        context.abandon_work()
        context.captures.clear()
        context.heap, context.heap_bytes = None, HEAP_BYTES
        for handle, thing in list(self.objects.items()):
            if thing.context is context:
                self.objects.pop(handle, None)
                if isinstance(thing, Module):
                    self.unload(thing)
        for region in self.memory.live():
            if region.context is context:
                self.release(region, "released")

    def close(self) -> None:
        for context in self.contexts:
            context.abandon_work()
        for thing in self.objects.values():
            if isinstance(thing, Module):
                thing.close()
        self.memory.close()

    def _check_unused(self, resource: Resource, verb: str) -> None:
        for use in resource.unfinished_uses():
            self.violations.append(f"{resource} was {verb} while {use.action} was still queued on it")
            if use.stream.queue and use.stream.queue[0].job:  # a kernel is running, perhaps on these pages
                use.stream.context.poison(Status.ILLEGAL_ADDRESS)
