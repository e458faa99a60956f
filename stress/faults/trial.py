"""One operation under one fault, and what must hold afterwards."""

import contextlib
import gc
import itertools
import tempfile
import traceback
from unittest import mock

import numpy as np

import cudrv
from cudrv import _trace
from cudrv._report.reader import Trace
from cudrv._residency import journal
from cudrv._trace import writer
from stress import gathering, tuning
from stress.audit import audit_state
from stress.device import dispose_of, memory_of, set_limit
from stress.faults.scene import HOST_ARRAYS, LIMIT, OPERATIONS, Scene
from stress.faults.tripwire import SIGNALS, Tripwire

GATHERED = "gathered"  # small copies, and launches left unsent when the operation begins
TRACED = "traced"  # the same, while a trace is written
ROUTES = [*tuning.ROUTES, GATHERED, TRACED]


def sweep(name, fault, route, stride=1):
    """Try every `stride`th point of an operation, and return the number tried."""
    tried = 0
    while trial(name, fault, route, tried * stride):
        tried += 1
    return tried


def trial(name, fault, route, point):
    """False if the operation ended before that point."""
    wire, gathers = Tripwire(), route in (GATHERED, TRACED)
    with tuning.quiet_collector(), contextlib.ExitStack() as cleanup:
        cleanup.enter_context(tuning.tuned("small" if gathers else route))
        cleanup.enter_context(gathering.gathering(gathering.AT_ONCE if gathers else gathering.NEVER))
        scene = Scene(wire)
        cleanup.callback(dispose_of, scene.state)
        cleanup.enter_context(scene.state)
        if route == TRACED:
            cleanup.enter_context(_traced(scene, fault))
        scene.fill()
        for _ in range(3 if gathers else 0):
            scene.update("used", "device")
        OPERATIONS[name].prepare(scene)
        try:
            _spoil(scene, OPERATIONS[name], fault, route, point)
        except Exception as error:
            where = "".join(traceback.format_list(wire.stack or []))
            error.add_note(f"After trial({name!r}, {fault!r}, {route!r}, {point}), which struck at:\n{where}")
            raise
    return wire.stack is not None


@contextlib.contextmanager
def _traced(scene, fault):
    """The trace opens, and times each launch once. A fault may cost a launch its count, or a list its time."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(_trace, "reading_interval", 0):
        with mock.patch.object(writer, "_BURST", 0), cudrv.tracing(f"{directory}/trace.jsonl") as path:
            journal.watch_collector(False)  # Python discards an exception in a collector's callback, as in `__del__`
            yield
        timed = sum(event["launches"] for event in Trace(path) if event["event"] == "device/kernel")
    launches = memory_of(scene.state).launches
    in_a_wait = any(frame.name == "spin" for frame in scene.meter.stack or ())  # a plain call may be timed after it
    least = 0 if fault == "sticky error" else launches - (4 if fault in SIGNALS else in_a_wait)
    assert least <= timed <= launches + 1, f"{timed} of {launches} launches were timed"


def _spoil(scene, operation, fault, route, point):
    wire = scene.meter
    scene.outcomes = outcomes = [scene.after(operation)]
    expected = SIGNALS.get(fault, (cudrv.Error, ValueError))
    try:
        with wire.armed(fault, point):
            operation(scene)
    except expected:
        assert wire.stack is not None, "the operation failed with no fault"
        outcomes.append(scene.before)
    else:
        assert fault not in SIGNALS or wire.stack is None, "the interrupt was swallowed"
    gc.collect()  # the exception's frames may hold the operation's objects
    if fault == "sticky error" and wire.stack is not None:
        _check_losses_are_named(scene, outcomes)
        return
    struck_in = {frame.name for frame in wire.stack or ()}
    if "_release_block" in struck_in:  # better a leak than a double free
        leaked = wire.blocks.keys() - scene.state._runtime.memory.table.blocks.keys()
        if leaked:
            del wire.blocks[leaked.pop()]
    cudrv.stats()
    audit_state(scene.state, wire.blocks)
    _check_contents(scene, operation, outcomes, in_pieces="ring" in route)
    _check_still_usable(scene)
    if fault in SIGNALS or "host_unregister" not in struck_in:  # nothing more can be done if the driver refuses
        assert not wire.simulator.registered(), "host memory was left page-locked"


def _check_contents(scene, operation, outcomes, in_pieces):
    """A copy that goes in pieces may stop between two, so its target may be partly new."""
    for name, array in scene.arrays.items():
        found = np.array(cudrv.peek(array))
        matches = np.array([found == outcome[name] for outcome in outcomes])
        torn = in_pieces and (name == "plain" or operation.__name__ == "assign") and "tiles" not in operation.__name__
        assert matches.any(axis=0).all() if torn else matches.all(axis=1).any(), f"results in {name!r} were lost"
        scene.before[name] = found


def _check_still_usable(scene):
    set_limit(scene.state, LIMIT)
    names = list(scene.arrays)
    for x, y in itertools.pairwise(names):
        scene.update(x, y)
    scene.update("used", "device", cudrv.Stream())
    for name, array in scene.arrays.items():
        if name in HOST_ARRAYS:
            cudrv.free(array)
            assert array.flags.writeable, f"{name!r} is still frozen after free"
        assert np.array_equal(array, scene.before[name]), f"{name!r} went wrong in later calls"
    _check_addresses_can_be_reused(scene)
    cudrv.empty(LIMIT, np.uint8)  # so nothing is left pinned or leased
    audit_state(scene.state, scene.meter.blocks)
    scene.state.close()
    assert not scene.meter.blocks, "blocks leaked"
    assert not scene.meter.misuse(), scene.meter.misuse()


def _check_addresses_can_be_reused(scene):
    """New arrays spill to the very memory that the scene's arrays had, as they might once those have died."""
    memory = memory_of(scene.state)
    storage = [scene.arrays[name].view(np.uint8) for name in HOST_ARRAYS]
    storage += [buffer.host.storage for buffer in memory.copies.with_host]
    count = len(storage)
    for name in set(scene.arrays) - set(HOST_ARRAYS):
        cudrv.free(scene.arrays[name])
    memory.copies.transfer.host_storage = lambda nbytes: (
        storage.pop()[:nbytes] if storage else np.empty(nbytes, np.uint8)
    )
    later = [cudrv.asarray(np.full(1500, value, np.uint32)) for value in range(count + 4)]
    assert not storage and all((np.asarray(d) == value).all() for value, d in enumerate(later)), (
        "a later array is wrong"
    )


def _check_losses_are_named(scene, outcomes):
    try:
        cudrv.zeros(1)
    except cudrv.CudaError as error:
        assert error.sticky and "ILLEGAL_ADDRESS" in str(error)
        message = str(error)
    else:
        raise AssertionError("a call succeeded after a sticky error")
    for name in HOST_ARRAYS:
        array = scene.arrays[name]
        assert array.flags.writeable, f"{name!r} is still frozen after a sticky error"
        intact = np.array([array == outcome[name] for outcome in outcomes]).any(axis=0).all()
        assert intact or f"uint32[{array.size}]" in message, f"{name!r} was lost, but not named in: {message}"
