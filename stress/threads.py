"""`python -m stress.threads ROUTE [ROUNDS]`: eight threads on one small device, with a collection at every turn.

Each has arrays and a model of its own, and a slice of arrays that all share. A watchdog ends a deadlock.
"""

import argparse
import faulthandler
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cudrv
from stress import kernels, tuning
from stress.audit import audit_state
from stress.device import Meter, device_name, on_simulator, set_limit

THREADS = 8
WORDS = 1024
LIMIT = 24 * 4096  # the exports and one call fit, but not all the arrays
PATIENCE = 60  # seconds, for any one round


class FreesWhenCollected:
    """So that `free` arrives in any thread, in the middle of anything."""

    def __init__(self, array):
        self.array, self.cycle = array, self

    def __del__(self):
        cudrv.free(self.array)


class Worker:
    def __init__(self, number, common, host_slice, device_slice):
        self.random = random.Random(number)
        self.common = common
        self.arrays = {"host slice": host_slice, "device slice": device_slice}
        self.truth = {name: np.zeros(WORDS, np.uint32) for name in ("host slice", "device slice", "device", "used")}
        self.renew("device")
        self.renew("used")

    def renew(self, name):
        old, data = self.arrays.get(name), self.truth[name].copy()
        if old is not None:
            assert np.array_equal(cudrv.peek(old), data), f"the {name} array is wrong"
            self.random.choice([tuning.strand, FreesWhenCollected])(old)
        self.arrays[name] = cudrv.asarray(data) if name == "device" else data
        if name == "used":
            cudrv.use(data)

    def call(self, stream):
        x, y = self.random.sample(sorted(self.arrays), 2)
        salt = self.random.randrange(1000)
        kernels.launch("update", self.arrays[x], self.arrays[y], salt, stream)
        kernels.launch_on_host("update", self.truth[x], self.truth[y], salt)
        kernels.launch("update", self.common, self.arrays[y], salt)
        kernels.launch_on_host("update", np.arange(WORDS, dtype=np.uint32), self.truth[y], salt)

    def round(self):
        stream = self.random.choice([lambda: None, cudrv.Stream])()
        self.call(stream)
        with cudrv.run(self.common, self.arrays["host slice"]):
            export = self.arrays["device"].__dlpack__() if self.random.random() < 0.3 else None
            self.call(stream)
            del export
            self.call(None)
        assert np.array_equal(self.arrays["host slice"], self.truth["host slice"]), "a run's results are wrong"
        assert np.array_equal(self.arrays["device slice"], self.truth["device slice"]), "a device slice is wrong"
        self.renew(self.random.choice(["device", "used"]))


def work(state, rounds, *arguments):
    with state:
        worker = Worker(*arguments)
        for _ in range(rounds):
            worker.round()
            faulthandler.dump_traceback_later(PATIENCE, exit=True)


def main(route, rounds):
    kernels.module()
    meter = Meter(on_simulator())
    state = meter.open_state()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    with state, tuning.tuned(route):
        set_limit(state, LIMIT)
        meter.limit = LIMIT
        common, host = np.arange(WORDS, dtype=np.uint32), np.zeros((THREADS, WORDS), np.uint32)
        slices = list(zip(host, cudrv.zeros(host.shape, np.uint32), strict=True))
        gc.freeze()
        gc.set_threshold(1, 1, 1)
        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(THREADS) as pool:
            for job in [pool.submit(work, state, rounds, n, common, *slices[n]) for n in range(THREADS)]:
                job.result()
        gc.set_threshold(700)
        assert common.flags.writeable and host.flags.writeable, "a shared array was left frozen"
        del slices
        cudrv.reclaim()
        counters = cudrv.stats()
        audit_state(state, meter.blocks)
        assert not meter.blocks, "blocks outlived their arrays"
        assert not meter.misuse(), meter.misuse()
    state.close()
    print(f"Passed: {counters.launches} launches, {counters.evictions} evictions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m stress.threads", description="Eight threads on one small device.")
    parser.add_argument("route", choices=tuning.ROUTES, help="how copies travel")
    parser.add_argument("rounds", type=int, nargs="?", default=100)
    options = parser.parse_args()
    print(f"On {device_name()}")
    main(options.route, options.rounds)
