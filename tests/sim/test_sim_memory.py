import ctypes
import gc
import mmap
from ctypes import c_int, c_size_t, c_uint64

import numpy as np
import pytest

from cudrv._driver.abi import CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Status
from cudrv._sim import libc

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("size", [1, 255, 4096, 100_001])
def test_fresh_memory_is_aligned_garbage(raw, size):
    pointer = raw.make("cuMemAlloc_v2", size, kind=c_uint64)
    assert pointer % 256 == 0
    assert 0 not in ctypes.string_at(pointer, size)
    assert raw.sim.allocations() == {pointer: size}


def test_capacity_is_enforced_and_given_back(make_raw):
    raw = make_raw(capacity=4096)
    pointer, _ = raw.ints(1000)
    assert raw.cuMemAlloc_v2(c_uint64(), 97) == Status.OUT_OF_MEMORY
    assert raw.cuMemAlloc_v2(c_uint64(), 0) == Status.INVALID_VALUE
    free, total = c_size_t(), c_size_t()
    raw.cuMemGetInfo_v2(free, total)
    assert (free.value, total.value) == (96, 4096)
    assert raw.cuMemFree_v2(pointer) == 0
    raw.ints(1024)
    assert raw.sim.peak_bytes() == 4096
    assert raw.sim.peak_bytes(1) == 0


def test_bad_frees_are_refused_and_recorded(raw):
    pointer, _ = raw.ints(4)
    assert raw.cuMemFree_v2(pointer + 4) == Status.INVALID_VALUE
    assert raw.cuMemFreeHost(pointer) == Status.INVALID_VALUE
    assert raw.cuMemFree_v2(pointer) == 0
    assert raw.cuMemFree_v2(pointer) == Status.INVALID_VALUE
    assert [text.split(":")[0][:11] for text in raw.sim.violations] == ["free of an "] * 2 + ["double free"]


def test_a_transfer_must_stay_inside_one_live_block(raw):
    pointer, _ = raw.ints(4)
    host = np.zeros(8, np.int32)
    assert raw.cuMemcpyHtoDAsync_v2(pointer + 4, host.ctypes.data, 16, 0) == Status.INVALID_VALUE
    assert raw.cuMemcpyHtoDAsync_v2(host.ctypes.data, host.ctypes.data, 4, 0) == Status.INVALID_VALUE
    assert raw.cuMemsetD32Async(pointer + 2, 0, 1, 0) == Status.INVALID_VALUE
    raw.cuMemFree_v2(pointer)
    assert raw.cuMemcpyDtoHAsync_v2(host.ctypes.data, pointer, 4, 0) == Status.INVALID_VALUE
    assert "use after free" in raw.sim.violations[-1]
    assert raw.sim.pending() == 0


def test_freeing_is_no_fence(raw):
    pointer, _ = raw.ints()
    raw.cuMemsetD32Async(pointer, 1, 1, 0)
    assert raw.cuMemFree_v2(pointer) == 0
    assert "still queued" in raw.sim.violations[0]
    assert raw.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS
    assert raw.cuMemAlloc_v2(c_uint64(), 4) == Status.ILLEGAL_ADDRESS


def test_fills_of_each_width(raw):
    pointer, view = raw.ints(7)
    raw.cuMemsetD32Async(pointer, 0x01020304, 7, 0)
    raw.cuMemsetD16Async(pointer + 4, 0x0506, 6, 0)
    raw.cuMemsetD8Async(pointer + 8, 7, 4, 0)
    raw.cuCtxSynchronize()
    assert view.tolist() == [0x01020304, 0x05060506, 0x07070707, 0x05060506, *[0x01020304] * 3]


@pytest.mark.parametrize(("registered", "uploaded"), [(False, 1), (True, 2)])
def test_only_page_locked_sources_are_read_late(raw, registered, uploaded):
    pointer, view = raw.ints()
    host = np.ones(1, np.int32)
    if registered:
        assert raw.cuMemHostRegister_v2(host.ctypes.data, 4, 0) == 0
    raw.cuMemcpyHtoDAsync_v2(pointer, host.ctypes.data, 4, 0)
    host[0] = 2
    assert view[0] == 0
    raw.cuCtxSynchronize()
    assert view[0] == uploaded


def test_a_pinned_download_is_deferred_and_a_pageable_one_blocks(raw):
    pointer, _ = raw.ints(value=9)
    pinned = raw.make("cuMemHostAlloc", 4, 0)
    assert raw.sim.pinned_bytes() == 4
    raw.cuMemcpyDtoHAsync_v2(pinned, pointer, 4, 0)
    assert raw.view(pinned, 1)[0] != 9
    pageable = np.zeros(1, np.int32)
    raw.cuMemcpyDtoHAsync_v2(pageable.ctypes.data, pointer, 4, 0)
    assert raw.view(pinned, 1)[0] == pageable[0] == 9


def test_registration_rules(raw):
    host = np.zeros(64, np.uint8)
    address = host.ctypes.data
    assert raw.cuMemHostRegister_v2(address + 16, 16, 0) == 0
    assert raw.cuMemHostRegister_v2(address, 17, 0) == Status.HOST_MEMORY_ALREADY_REGISTERED
    assert raw.cuMemHostRegister_v2(address, 16, 0) == 0
    assert raw.sim.registered() == {address: 16, address + 16: 16}
    assert raw.cuMemHostUnregister(address) == 0
    assert raw.cuMemHostUnregister(address) == Status.HOST_MEMORY_NOT_REGISTERED
    assert raw.sim.violations == []


@pytest.mark.parametrize("how", ["unregister", "unmap"])
def test_host_memory_taken_from_under_a_copy(raw, how):
    pointer, _ = raw.ints()
    mapping = mmap.mmap(-1, 4096)
    address = ctypes.addressof(c_int.from_buffer(mapping))
    raw.cuMemHostRegister_v2(address, 4096, 0)
    raw.cuMemcpyDtoHAsync_v2(address, pointer, 4, 0)
    if how == "unregister":
        raw.cuMemHostUnregister(address)
    else:
        mapping.close()
    assert raw.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS
    assert "use after free" in raw.sim.violations[-1]


def test_a_pointer_knows_its_device(raw):
    raw.cuCtxPushCurrent_v2(raw.make("cuDevicePrimaryCtxRetain", 2))
    pointer, _ = raw.ints(4)
    ask = (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer + 8)
    assert raw.make("cuPointerGetAttribute", *ask, kind=c_int) == 2
    assert (raw.sim.allocations(0), raw.sim.allocations(2)) == ({}, {pointer: 16})
    raw.cuMemFree_v2(pointer)
    assert raw.cuPointerGetAttribute(c_int(), *ask) == Status.INVALID_VALUE


def test_a_collected_simulator_unmaps_its_memory(make_raw):
    raw = make_raw()
    size = 64 << 20
    pointer = raw.make("cuMemAlloc_v2", size, kind=c_uint64)
    assert libc.is_mapped(pointer, size)
    del raw
    gc.collect()
    assert not libc.is_mapped(pointer, size)
