import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_uint64, c_void_p

import pytest

from cudrv._driver.abi import PROTOTYPES, DeviceAttribute, Status
from cudrv._driver.api import Api
from cudrv._sim import DeviceSpec, Simulator, shared
from cudrv._sim.api import FUNCTIONS

pytestmark = pytest.mark.sim


def test_it_has_exactly_the_protocols_symbols():
    assert FUNCTIONS.keys() == PROTOTYPES.keys()
    assert Simulator().function("cuMemAlloc") is None
    assert shared() is shared()


def test_calls_before_init_are_refused():
    assert Simulator().function("cuCtxGetCurrent")(c_void_p()) == Status.NOT_INITIALIZED
    assert Simulator(devices=0).function("cuInit")(0) == Status.NO_DEVICE


def test_devices_can_differ():
    api = Api(Simulator(1000, [DeviceSpec(), DeviceSpec((8, 6), 2, capacity=500)]))
    assert [api.total_memory(device) for device in range(api.device_count())] == [1000, 500]
    assert api.name(1) == "cudrv simulator"
    assert api.attribute(1, DeviceAttribute.COMPUTE_CAPABILITY_MINOR) == 6
    assert [api.attribute(device, DeviceAttribute.CLUSTER_LAUNCH) for device in (0, 1)] == [1, 0]


def test_a_new_thread_has_no_context_but_can_use_a_stream(raw):
    stream, add = raw.stream(), raw.kernel("add")
    pointer, _ = raw.ints()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(raw.cuMemAlloc_v2, c_uint64(), 4).result() == Status.INVALID_CONTEXT
        assert pool.submit(raw.launch, add, pointer, 1).result() == Status.INVALID_CONTEXT
        assert pool.submit(raw.launch, add, pointer, 1, stream=stream).result() == 0
        assert pool.submit(raw.cuCtxPopCurrent_v2, c_void_p()).result() == Status.INVALID_CONTEXT


def test_handles_belong_to_one_context_and_one_kind(raw):
    add, event = raw.kernel("add"), raw.recorded(0)
    raw.cuCtxPushCurrent_v2(raw.make("cuDevicePrimaryCtxRetain", 1))
    assert raw.launch(add, 0, 0) == raw.cuEventRecord(event, 0) == Status.INVALID_HANDLE
    assert raw.cuStreamQuery(event) == Status.INVALID_HANDLE


def test_the_last_release_destroys_everything(raw):
    raw.launch("add", raw.ints()[0], 1, stream=raw.stream())
    assert raw.cuDevicePrimaryCtxRelease_v2(0) == 0
    assert raw.cuMemAlloc_v2(c_uint64(), 4) == Status.CONTEXT_IS_DESTROYED
    assert (raw.sim.allocations(), raw.sim.pending(), raw.sim.violations) == ({}, 0, [])
    assert not any(raw.sim.resources().values())


def test_injected_failures_are_counted_and_have_no_effect(raw):
    raw.sim.fail("cuMemAlloc_v2", Status.OUT_OF_MEMORY, after=1, times=2)
    assert [raw.cuMemAlloc_v2(c_uint64(), 4) for _ in range(4)] == [0, 2, 2, 0]
    assert (len(raw.sim.allocations()), raw.sim.calls["cuMemAlloc_v2"]) == (2, 4)
    raw.sim.fail(None, Status.UNKNOWN, times=5)
    assert raw.cuGetErrorName(Status.UNKNOWN, c_char_p()) == 0
    assert raw.cuCtxSynchronize() == Status.UNKNOWN
    raw.sim.clear_failures()
    assert raw.cuCtxSynchronize() == 0
    with pytest.raises(ValueError, match="suffix"):
        raw.sim.fail("cuMemAlloc", Status.UNKNOWN)


def test_an_injected_sticky_status_poisons_one_context(raw):
    stream = raw.stream()
    raw.cuCtxPushCurrent_v2(raw.make("cuDevicePrimaryCtxRetain", 1))
    raw.sim.fail("cuStreamQuery", Status.LAUNCH_FAILED)
    assert [raw.cuStreamQuery(stream) for _ in range(2)] == [Status.LAUNCH_FAILED] * 2
    assert raw.cuCtxSynchronize() == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_needs_a_new_simulator(raw, make_raw):
    raw.launch("add", raw.ints()[0], 1)
    raw.cuCtxSynchronize()
    if (child := os.fork()) == 0:
        good = False
        try:
            fresh = make_raw()
            pointer, view = fresh.ints()
            fresh.launch("add", pointer, 4)
            fresh.cuCtxSynchronize()
            good = raw.cuInit(0) == raw.cuCtxSynchronize() == Status.NOT_INITIALIZED and view[0] == 4
        finally:
            os._exit(0 if good else 1)
    assert os.waitpid(child, 0)[1] == 0
