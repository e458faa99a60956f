"""A full device with results in every place that can hold them, and the operations to be spoiled there."""

import contextlib

import numpy as np

import cudrv
from stress import kernels
from stress.device import set_limit
from stress.neighbour import Neighbour

LIMIT = 8 * 4096  # four arrays
SALT = 7
HOST_ARRAYS = ("used", "borrowed", "away", "plain")


class Scene:
    """`before` has each array's true contents. Their lengths differ, so that a message tells them apart."""

    def __init__(self, meter):
        kernels.module()
        self.meter, self.state = meter, meter.open_state()
        self.neighbour = Neighbour(meter.driver, 0)
        self.before, self.arrays = {}, {}
        self.outcomes = []  # what the arrays may hold once the operation is over

    def fill(self):
        set_limit(self.state, LIMIT)
        self.meter.limit = LIMIT
        for number, name in enumerate(["spilled", "away", "borrowed", "used", "device", "plain"]):
            self.before[name] = data = np.arange(2048 - 2 * number, dtype=np.uint32) + (number << 16)
            if name == "borrowed":
                self.arrays[name] = np.frombuffer(bytearray(data), np.uint32)
            else:
                self.arrays[name] = data.copy() if name in HOST_ARRAYS else cudrv.asarray(data)
            if name in ("away", "borrowed", "used"):
                cudrv.use(self.arrays[name])
            if name != "plain":
                self.update(name, name)
        self.arrays["doomed"] = cudrv.zeros(2000, np.uint32)
        self.before["doomed"] = np.zeros(2000, np.uint32)
        self.stream = cudrv.Stream()
        self.update("used", "device")
        self.update("doomed", "borrowed", self.stream)

    def launch(self, x, y, stream=None):
        kernels.launch("update", self.arrays[x] if isinstance(x, str) else x, self.arrays[y], SALT, stream)

    def update(self, x, y, stream=None):
        self.launch(x, y, stream)
        kernels.launch_on_host("update", self.before[x], self.before[y], SALT)

    def after(self, operation):
        """Each array's true contents if the operation takes effect."""
        contents = dict(self.before)
        if operation.writes:
            x, y = operation.writes
            contents[y] = contents[y].copy()
            kernels.launch_on_host("update", self.before[x][:: operation.stride], contents[y], SALT)
        return contents


OPERATIONS = {}


def _operation(*writes, stride=1, prepare=lambda scene: None):
    """`writes` names the input and the output, if the operation comes to one `update`."""

    def register(function):
        function.writes, function.stride, function.prepare = writes, stride, prepare
        OPERATIONS[function.__name__] = function
        return function

    return register


@_operation()
def allocate_by_spilling(scene):
    cudrv.zeros(3 * 1024, np.uint32)


@_operation()
def allocate_after_a_drop(scene):
    del scene.arrays["doomed"]
    cudrv.asarray(scene.before["plain"])


@_operation()
def allocate_in_a_loop(scene):
    """The second gets the first one's block, handed straight over."""
    for _ in range(2):
        cudrv.empty(2048, np.uint32)


def _teach_the_launcher(scene):
    for _ in range(2):
        scene.update("used", "device")


@_operation("used", "device", prepare=_teach_the_launcher)
def warm_call(scene):
    scene.launch("used", "device")


def _fill_a_list(scene):
    """Where launches are gathered, the next one sends a list that is written over the nodes of a graph."""
    for _ in range(8):
        scene.update("used", "device")
    pending = scene.state._runtime.memory.streams.home._pending
    while 0 < len(pending) < 4:
        scene.update("device", "used")


@_operation("used", "device", prepare=_fill_a_list)
def call_after_many(scene):
    scene.launch("used", "device")


@_operation("device", "plain")
def plain_call(scene):
    scene.launch("device", "plain")


def _teach_it_plain_arrays(scene):
    scene.stream.close()
    for _ in range(2):
        scene.update("used", "plain")


@_operation("used", "plain", prepare=_teach_it_plain_arrays)
def warm_plain_call(scene):
    scene.launch("used", "plain")


def _make_many_plain_calls(scene):
    for _ in range(2):
        _teach_it_plain_arrays(scene)


@_operation("used", "plain", prepare=_make_many_plain_calls)
def plain_call_in_a_loop(scene):
    """Where launches are gathered, it goes as one graph."""
    scene.launch("used", "plain")


@_operation("away", "spilled")
def call_on_spilled_arrays(scene):
    scene.launch("away", "spilled")


@_operation("device", "used")
def call_on_a_stream(scene):
    scene.launch("device", "used", scene.stream)


@_operation("used", "device", stride=2)
def call_that_evicts_a_range(scene):
    scene.launch(scene.arrays["used"][::2], "device")


@_operation("plain", "device")
def call_on_a_foreign_array(scene):
    scene.launch(scene.neighbour.array(scene.before["plain"]), "device")


@_operation("device", "plain")
def run_block(scene):
    with cudrv.run(scene.arrays["plain"], scene.arrays["used"]):
        scene.launch("device", "plain")


@_operation("device", "plain")
def merge_and_split_ranges(scene):
    plain = scene.arrays["plain"]
    cudrv.use(plain[:1000])
    with cudrv.run(plain[500:]):
        scene.launch("device", "plain")


@_operation()
def read_and_free(scene):
    np.asarray(scene.arrays["device"])
    cudrv.peek(scene.arrays["used"])
    cudrv.free(scene.arrays["borrowed"])


@_operation("device", "used")
def modify(scene):
    with cudrv.modify(scene.arrays["used"]) as view:
        view[:] = scene.after(modify)["used"]


@_operation("used", "device")
def modify_a_device_array(scene):
    with cudrv.modify(scene.arrays["device"]) as view:
        view[:] = scene.after(modify_a_device_array)["device"]


@_operation("used", "device")
def abandon_a_modify(scene):
    cudrv.modify(scene.arrays["device"]).__enter__()[:] = scene.after(abandon_a_modify)["device"]
    cudrv.stats()


@_operation("used", "device")
def assign(scene):
    scene.arrays["device"][...] = scene.after(assign)["device"]


@_operation()
def export(scene):
    scene.arrays["spilled"].__dlpack__()
    cudrv.use(scene.arrays["used"]).__dlpack__()
    cudrv.stats()


@_operation("device", "used")
def capture_and_replay(scene):
    with cudrv.capture() as graph:
        scene.launch("device", "used")
    graph.launch()
    graph.close()


def _update_in_tiles(scene, name, rows, last=None):
    """Each finished tile is an operation of its own, so `before` moves on with the loop."""
    start = scene.before
    try:
        with contextlib.closing(iter(cudrv.tiles(scene.arrays[name], halo=1, rows=rows))) as tiles:
            for tile in tiles:
                scene.before = scene.outcomes[0]
                kernels.launch("update", tile[0], tile[0], SALT)
                if tile.start == last:
                    break
                results = start[name][max(tile.start - 1, 0) : tile.stop + 1].copy()
                kernels.launch_on_host("update", results, results, SALT)
                scene.outcomes[0] = scene.before | {name: scene.before[name].copy()}
                scene.outcomes[0][name][tile.start : tile.stop] = results[tile.interior]
    except cudrv.CudaError as error:
        if error.sticky:  # finished tiles may have been lost with the device
            scene.before = start
        raise


@_operation()
def loop_over_tiles(scene):
    _update_in_tiles(scene, "plain", rows=1020)


@_operation()
def break_out_of_tiles(scene):
    _update_in_tiles(scene, "away", rows=1023, last=1023)


@_operation()
def lower_the_limit(scene):
    set_limit(scene.state, LIMIT // 2)
    cudrv.reclaim()
