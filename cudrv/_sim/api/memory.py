"""Allocation, page-locking, copies and fills."""

import ctypes
import sys
from ctypes import c_size_t, c_uint64, c_void_p

from cudrv._driver.abi import (
    CU_MEMHOSTREGISTER_READ_ONLY,
    CU_POINTER_ATTRIBUTE_CONTEXT,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    Status,
)
from cudrv._sim import libc
from cudrv._sim.api.outcome import Outcome, Then
from cudrv._sim.capture import check_unsafe_call
from cudrv._sim.context import Context
from cudrv._sim.machine import Machine
from cudrv._sim.memory import Kind, Region
from cudrv._sim.status import Refusal, require
from cudrv._sim.transfers import Copy, Fill, StagedUpload
from cudrv._sim.work import Stream

_HOST_ALLOC_FLAGS = 0b111
_HOST_REGISTER_FLAGS = 0b1111


def cuMemAlloc_v2(machine: Machine, pointer: c_uint64, size: int) -> None:
    context = _allocating_context(machine)
    require(size > 0)
    require(context.used_bytes + size <= context.capacity, Status.OUT_OF_MEMORY)
    pointer.value = machine.memory.allocate(Kind.DEVICE, context, size).start
    context.peak_bytes = max(context.peak_bytes, context.used_bytes)


def cuMemFree_v2(machine: Machine, pointer: int) -> None:
    _free(machine, pointer, Kind.DEVICE)


def cuMemGetInfo_v2(machine: Machine, free: c_size_t, total: c_size_t) -> None:
    context = machine.current()
    free.value, total.value = context.capacity - context.used_bytes, context.capacity


def cuMemHostAlloc(machine: Machine, pointer: c_void_p, size: int, flags: int) -> None:
    context = _allocating_context(machine)
    require(size >= 0 and not flags & ~_HOST_ALLOC_FLAGS)
    pointer.value = machine.memory.allocate(Kind.PINNED, context, size).start if size else None


def cuMemFreeHost(machine: Machine, pointer: int) -> None:
    _free(machine, pointer, Kind.PINNED)


def cuMemHostRegister_v2(machine: Machine, pointer: int, size: int, flags: int) -> None:
    context = _allocating_context(machine)
    require(pointer and size > 0 and not flags & ~_HOST_REGISTER_FLAGS)
    if other := machine.memory.overlapping(pointer, size):
        require(other.kind is Kind.REGISTERED)
        raise Refusal(Status.HOST_MEMORY_ALREADY_REGISTERED)
    require(libc.is_mapped(pointer, size))
    read_only = bool(flags & CU_MEMHOSTREGISTER_READ_ONLY)
    machine.memory.add(Region(Kind.REGISTERED, context, pointer, size, read_only))


def cuMemHostUnregister(machine: Machine, pointer: int) -> None:
    _allocating_context(machine)
    require(pointer)
    region = machine.memory.find(pointer)
    if region is None:
        raise Refusal(Status.HOST_MEMORY_NOT_REGISTERED)
    require(region.kind is Kind.REGISTERED and region.start == pointer)
    machine.release(region, "unregistered")


def cuPointerGetAttribute(machine: Machine, value: c_uint64, attribute: int, pointer: int) -> None:
    region = machine.memory.find(pointer)
    if region is None or not region.alive:
        raise Refusal(Status.INVALID_VALUE)
    attributes = {
        CU_POINTER_ATTRIBUTE_CONTEXT: region.context.handle,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: region.context.ordinal,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: region.start,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE: region.size,
    }
    require(attribute in attributes)
    value.value = attributes[attribute]


def cuMemcpyHtoDAsync_v2(machine: Machine, destination: int, source: int, size: int, handle: int) -> Outcome:
    stream = machine.stream(handle)
    if not size:
        return None
    device = _device_region(machine, destination, size, written=True)
    if host := _locked_region(machine, source, size):
        return machine.enqueue(stream, Copy(destination, source, size, (device, host)))
    _check_pageable(stream, source)
    return machine.enqueue(stream, StagedUpload(destination, source, size, device))


def cuMemcpyDtoHAsync_v2(machine: Machine, destination: int, source: int, size: int, handle: int) -> Outcome:
    stream = machine.stream(handle)
    if not size:
        return None
    device = _device_region(machine, source, size)
    if host := _locked_region(machine, destination, size, written=True):
        return machine.enqueue(stream, Copy(destination, source, size, (device, host)))
    _check_pageable(stream, destination)

    # It blocks, as on a GPU. Were it queued, Ctrl-C would leave it aimed at memory that may be freed.
    def copy() -> None:
        _device_region(machine, source, size)
        ctypes.memmove(destination, source, size)

    return Then(stream.mark(), copy)


def cuMemcpyDtoDAsync_v2(machine: Machine, destination: int, source: int, size: int, handle: int) -> Outcome:
    stream = machine.stream(handle)
    if not size:
        return None
    regions = _device_region(machine, destination, size, written=True), _device_region(machine, source, size)
    if 0 < abs(destination - source) < size:
        machine.violations.append(f"a copy of {size} bytes from {source:#x} overlaps its destination")
    return machine.enqueue(stream, Copy(destination, source, size, regions))


def cuMemcpyAsync(machine: Machine, destination: int, source: int, size: int, handle: int) -> Outcome:
    """From host to host, which blocks."""
    stream = machine.stream(handle)
    if not size:
        return None
    for address in (destination, source):
        region = machine.memory.find(address)
        require(not (region and region.kind is Kind.REGISTERED and address + size > region.start + region.size))
        _locked_region(machine, address, size, written=address == destination)
        _check_pageable(stream, address)

    def copy() -> None:
        ctypes.memmove(destination, source, size)

    return Then(stream.mark(), copy)


def cuMemsetD8Async(machine: Machine, destination: int, value: int, count: int, handle: int) -> Outcome:
    return _fill(machine, destination, value, 1, count, handle)


def cuMemsetD16Async(machine: Machine, destination: int, value: int, count: int, handle: int) -> Outcome:
    return _fill(machine, destination, value, 2, count, handle)


def cuMemsetD32Async(machine: Machine, destination: int, value: int, count: int, handle: int) -> Outcome:
    return _fill(machine, destination, value, 4, count, handle)


def _fill(machine: Machine, destination: int, value: int, width: int, count: int, handle: int) -> Outcome:
    stream = machine.stream(handle)
    if not count:
        return None
    require(destination % width == 0)
    region = _device_region(machine, destination, count * width, written=True)
    pattern = (value % 256**width).to_bytes(width, sys.byteorder)
    return machine.enqueue(stream, Fill(destination, pattern, count * width, region))


def _allocating_context(machine: Machine) -> Context:
    context = machine.current()
    check_unsafe_call(context, machine.thread.capture_mode)
    return context


def _free(machine: Machine, pointer: int, kind: Kind) -> None:
    _allocating_context(machine)
    if not pointer:
        return
    region = machine.memory.find(pointer)
    if region is None or region.kind is not kind or region.start != pointer:
        machine.violations.append(f"free of an unknown pointer: no {kind.value} starts at {pointer:#x}")
    elif not region.alive:
        machine.violations.append(f"double free of {region}")
    else:
        machine.release(region, "freed")
        return
    raise Refusal(Status.INVALID_VALUE)


def _device_region(machine: Machine, address: int, size: int, written: bool = False) -> Region:
    region = _reachable_region(machine, address, size, written)
    if region is None:
        machine.violations.append(f"a transfer uses {address:#x}, which is not device memory")
        raise Refusal(Status.INVALID_VALUE)
    return region


def _locked_region(machine: Machine, address: int, size: int, written: bool = False) -> Region | None:
    """The page-locked region for the host side of a copy, or None if that is pageable."""
    region = _reachable_region(machine, address or 0, size, written)
    if region and region.on_device:
        machine.violations.append(f"a transfer takes {region} for host memory")
        raise Refusal(Status.INVALID_VALUE)
    return region


def _reachable_region(machine: Machine, address: int, size: int, written: bool) -> Region | None:
    region = machine.memory.find(address)
    if region is None:
        return None
    if not region.alive:
        machine.violations.append(f"use after free: a transfer uses {region}")
    elif not 0 < size <= region.start + region.size - address:
        machine.violations.append(f"a transfer of {size} bytes at {address:#x} runs past the end of {region}")
    elif written and region.read_only:
        machine.violations.append(f"a transfer writes to read-only {region}")
    else:
        return region
    raise Refusal(Status.INVALID_VALUE)


def _check_pageable(stream: Stream, address: int) -> None:
    require(address)
    if stream.capture:
        stream.capture.refuse(Status.STREAM_CAPTURE_UNSUPPORTED)
