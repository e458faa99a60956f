"""Modules, function attributes, occupancy and launches."""

import sys
from collections.abc import Sequence
from ctypes import addressof, c_int, c_size_t, c_uint64, c_void_p
from math import prod
from typing import Any

from cudrv._driver.abi import (
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    FunctionAttribute,
    LaunchConfig,
    Status,
)
from cudrv._errors import CompileError
from cudrv._sim import devices, image, libc
from cudrv._sim.api.outcome import Outcome
from cudrv._sim.machine import Machine
from cudrv._sim.memory import Region
from cudrv._sim.modules import Function, Launch, Module
from cudrv._sim.status import Refusal, require
from cudrv._sim.textures import TextureObject

_UNREACHABLE = 1 << 54  # above every user address, and below the bits that aarch64 ignores


def cuModuleLoadData(machine: Machine, handle: c_void_p, data: bytes) -> None:
    context = machine.current()
    require(data)
    decoded = image.decode(data)
    if decoded is None:
        raise Refusal(Status.NO_BINARY_FOR_GPU if data.startswith(b"\x7fELF") else Status.INVALID_IMAGE)
    try:
        module = Module(context, decoded)
    except OSError as error:  # built for another kind of host
        machine.violations.append(f"an image did not load: {error}")
        raise Refusal(Status.INVALID_IMAGE) from None
    for region in module.variables.values():
        machine.memory.add(region)
    handle.value = machine.register(module)


def cuModuleUnload(machine: Machine, handle: int) -> None:
    machine.current()
    module = machine.get(Module, handle)
    del machine.objects[handle]
    machine.unload(module)


def cuModuleGetFunction(machine: Machine, handle: c_void_p, module: int, symbol: bytes) -> None:
    machine.current()
    function = machine.get(Module, module).functions.get(symbol.decode(errors="replace"))
    if function is None:
        raise Refusal(Status.NOT_FOUND)
    if function.info.refusal:  # no status could carry the reason, and the module's other kernels must still run
        raise CompileError(function.info.refusal)
    handle.value = function.handle = function.handle or machine.register(function)


def cuModuleGetGlobal_v2(
    machine: Machine, pointer: c_uint64 | None, size: c_size_t | None, module: int, symbol: bytes
) -> None:
    machine.current()
    region = machine.get(Module, module).variables.get(symbol.decode(errors="replace"))
    if region is None:
        raise Refusal(Status.NOT_FOUND)
    if pointer is not None:
        pointer.value = region.start
    if size is not None:
        size.value = region.size


def cuFuncGetAttribute(machine: Machine, value: c_int, attribute: int, handle: int) -> None:
    function = _function(machine, handle)
    width, height, depth = function.footprint.cluster or (0, 0, 0)
    attributes: dict[int, int] = {
        FunctionAttribute.MAX_THREADS_PER_BLOCK: function.footprint.max_threads,
        FunctionAttribute.SHARED_SIZE_BYTES: function.footprint.shared_bytes,
        FunctionAttribute.CONST_SIZE_BYTES: function.module.constant_bytes,
        FunctionAttribute.LOCAL_SIZE_BYTES: function.footprint.local_bytes,
        FunctionAttribute.NUM_REGS: function.footprint.registers,
        FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES: function.max_dynamic_shared,
        FunctionAttribute.REQUIRED_CLUSTER_WIDTH: width,
        FunctionAttribute.REQUIRED_CLUSTER_HEIGHT: height,
        FunctionAttribute.REQUIRED_CLUSTER_DEPTH: depth,
    }
    require(attribute in attributes)
    value.value = attributes[attribute]


def cuFuncSetAttribute(machine: Machine, handle: int, attribute: int, value: int) -> None:
    function = _function(machine, handle)
    require(attribute == FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES)
    require(0 <= value <= devices.OPT_IN_SHARED - function.footprint.shared_bytes)
    function.max_dynamic_shared = value


def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    machine: Machine, blocks: c_int, handle: int, threads: int, shared: int
) -> None:
    function = _function(machine, handle)
    require(threads > 0)
    blocks.value = function.resident_blocks(threads, shared)


def cuOccupancyMaxPotentialBlockSize(
    machine: Machine, grid: c_int, block: c_int, handle: int, callback: int | None, shared: int, limit: int
) -> None:
    function = _function(machine, handle)
    require(limit >= 0)
    require(not callback, Status.NOT_SUPPORTED)
    largest = min(limit or devices.MAX_THREADS, function.footprint.max_threads)
    sizes = [largest, *reversed(range(devices.WARP_SIZE, largest, devices.WARP_SIZE))]
    best = max(sizes, key=lambda threads: threads * function.resident_blocks(threads, shared))
    blocks = function.resident_blocks(best, shared)
    grid.value, block.value = blocks * function.context.spec.multiprocessors, best if blocks else 0


def cuLaunchKernelEx(machine: Machine, reference: Any, handle: Any, parameters: Any, extra: None) -> Outcome:
    config: LaunchConfig = libc.referent(reference)
    stream = machine.stream(config.hStream)
    function = machine.get(Function, addressof(libc.referent(handle)))
    require(function.context is stream.context, Status.INVALID_HANDLE)
    require(extra is None, Status.NOT_SUPPORTED)
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    block = config.blockDimX, config.blockDimY, config.blockDimZ
    shared = config.sharedMemBytes
    _check_shape(function, grid, block, shared)
    cooperative = bool(config.numAttrs or function.footprint.cluster) and _check_attributes(
        function, config, grid, prod(block)
    )
    values, regions = _read_parameters(machine, function, libc.referent(parameters))
    return machine.enqueue(stream, Launch(function, (*grid, *block, shared), cooperative, values, regions))


def _function(machine: Machine, handle: int) -> Function:
    machine.current()
    return machine.get(Function, handle)


def _check_shape(function: Function, grid: Sequence[int], block: Sequence[int], shared: int) -> None:
    for size, limit in zip((*grid, *block), devices.MAX_GRID + devices.MAX_BLOCK, strict=True):
        if not 0 < size <= limit:
            raise Refusal(Status.INVALID_VALUE)
    threads = prod(block)
    require(threads <= devices.MAX_THREADS and shared <= function.max_dynamic_shared)
    if threads > function.footprint.max_threads:
        require(
            threads <= devices.threads_for_registers(function.footprint.registers),
            Status.LAUNCH_OUT_OF_RESOURCES,
        )
        raise Refusal(Status.INVALID_VALUE)


def _check_attributes(function: Function, config: LaunchConfig, grid: Sequence[int], threads: int) -> bool:
    """Returns whether the launch is cooperative."""
    spec, cluster, cooperative = function.context.spec, function.footprint.cluster, False
    require(config.attrs or not config.numAttrs)
    for attribute in config.attrs[: config.numAttrs]:
        if attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
            cooperative = bool(attribute.value[0])
        elif attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            require(function.footprint.cluster in (None, attribute.value[:3]), Status.INVALID_CLUSTER_SIZE)
            cluster = attribute.value[:3]
        else:
            require(attribute.id == 0)  # CU_LAUNCH_ATTRIBUTE_IGNORE
    if cluster:
        require(spec.has_clusters, Status.NOT_SUPPORTED)
        require(0 < prod(cluster) <= devices.MAX_CLUSTER_BLOCKS, Status.INVALID_CLUSTER_SIZE)
        require(
            not any(size % part for size, part in zip(grid, cluster, strict=True)),
            Status.INVALID_CLUSTER_SIZE,
        )
    if cooperative:
        resident = function.resident_blocks(threads, config.sharedMemBytes) * spec.multiprocessors
        require(prod(grid) <= resident, Status.COOPERATIVE_LAUNCH_TOO_LARGE)
    return cooperative


def _read_parameters(machine: Machine, function: Function, addresses: Sequence[int]) -> tuple[bytes, list[Region]]:
    """The values as the kernel wants them laid out, and the memory that the pointers among them lead to."""
    sizes = function.info.parameter_sizes
    addresses = addresses[: len(sizes)]
    require(len(addresses) == len(sizes) and all(addresses))
    values = list(map(libc.read, addresses, sizes))
    named = (machine.objects.get(int.from_bytes(value, sys.byteorder)) for value in values if len(value) == 8)
    regions = [thing.region for thing in named if isinstance(thing, TextureObject)]
    for position in function.info.pointers:
        pointer = int.from_bytes(values[position], sys.byteorder)
        region = machine.memory.find(pointer) or machine.memory.find(pointer - 1)  # or one past the end
        if region and (region.context is function.context or not region.on_device):
            regions.append(region)
        elif pointer and libc.is_mapped(pointer, 1):
            # Pageable memory, or another device's. A GPU cannot reach it, so following it must fault.
            values[position] = (pointer | _UNREACHABLE).to_bytes(8, sys.byteorder)
    return function.parameters.pack(*values), regions
