"""Start-up, error names, devices and contexts."""

import hashlib
import os
from ctypes import Array, c_char, c_char_p, c_int, c_size_t, c_void_p

from cudrv._driver.abi import CU_LIMIT_MALLOC_HEAP_SIZE, Status
from cudrv._sim import devices
from cudrv._sim.capture import check_no_capture
from cudrv._sim.machine import Machine, handles
from cudrv._sim.status import DESCRIPTIONS, NAMES, require
from cudrv._sim.work import Operation


def cuInit(machine: Machine, flags: int) -> None:
    require(flags == 0)
    require(machine.contexts, Status.NO_DEVICE)


def cuDriverGetVersion(machine: Machine, version: c_int) -> None:
    version.value = devices.DRIVER_VERSION


def cuGetErrorName(machine: Machine, status: int, name: c_char_p) -> None:
    name.value = NAMES.get(status)
    require(status in NAMES)


def cuGetErrorString(machine: Machine, status: int, description: c_char_p) -> None:
    description.value = None
    require(status in DESCRIPTIONS)
    # This text is all that reaches a user's exception, and compute-sanitizer cannot look into a simulator.
    causes = [f"; on device {c.ordinal}, {c.cause}" for c in machine.contexts if c.sticky == status and c.cause]
    description.value = DESCRIPTIONS[status] + "".join(causes).encode()


def cuDeviceGetCount(machine: Machine, count: c_int) -> None:
    count.value = len(machine.contexts)


def cuDeviceGet(machine: Machine, device: c_int, ordinal: int) -> None:
    device.value = machine.device(ordinal).ordinal


def cuDeviceGetName(machine: Machine, name: "Array[c_char]", length: int, device: int) -> None:
    machine.device(device)
    require(length > 0)
    name.value = devices.NAME[: length - 1]


def cuDeviceGetUuid_v2(machine: Machine, uuid: "Array[c_char]", device: int) -> None:
    uuid.raw = hashlib.sha256(f"{os.uname().nodename} {machine.device(device).ordinal}".encode()).digest()[:16]


def cuDeviceGetAttribute(machine: Machine, value: c_int, attribute: int, device: int) -> None:
    attributes = machine.device(device).spec.attributes()
    require(attribute in attributes)
    value.value = attributes[attribute]


def cuDeviceTotalMem_v2(machine: Machine, size: c_size_t, device: int) -> None:
    size.value = machine.device(device).capacity


def cuDevicePrimaryCtxRetain(machine: Machine, handle: c_void_p, device: int) -> None:
    context = machine.device(device)
    handle.value = context.handle = context.handle or next(handles)
    context.retains += 1


def cuDevicePrimaryCtxRelease_v2(machine: Machine, device: int) -> None:
    context = machine.device(device)
    if not context.retains:
        machine.violations.append(f"the context of device {device} was released more often than retained")
    require(context.retains, Status.INVALID_CONTEXT)
    context.retains -= 1
    if not context.retains:
        machine.reset(context)


def cuCtxGetCurrent(machine: Machine, handle: c_void_p) -> None:
    stack = machine.thread.stack
    handle.value = stack[-1].handle if stack else None


def cuCtxPushCurrent_v2(machine: Machine, handle: int) -> None:
    require(handle)
    machine.thread.stack.append(machine.context(handle))


def cuCtxPopCurrent_v2(machine: Machine, handle: c_void_p | None) -> None:
    require(machine.thread.stack, Status.INVALID_CONTEXT)
    context = machine.thread.stack.pop()
    if handle is not None:
        handle.value = context.handle


def cuCtxGetLimit(machine: Machine, value: c_size_t, limit: int) -> None:
    require(limit == CU_LIMIT_MALLOC_HEAP_SIZE, Status.NOT_SUPPORTED)
    value.value = machine.current().heap_bytes


def cuCtxSetLimit(machine: Machine, limit: int, value: int) -> None:
    context = machine.current()
    require(limit == CU_LIMIT_MALLOC_HEAP_SIZE, Status.NOT_SUPPORTED)
    require(context.heap is None)
    context.heap_bytes = min(devices.round_up(max(value, 1), 1 << 20), context.capacity)  # a GPU too says nothing


def cuCtxSynchronize(machine: Machine) -> Operation:
    context = machine.current()
    check_no_capture(context)
    return context.mark_all()
