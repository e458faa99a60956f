"""The peers without array arithmetic, behind one face. For rows in which one more Python call does not show."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.peers import BLOCK, blocks


class Hands(NamedTuple):
    empty_like: Callable[[np.ndarray], Any]
    put: Callable[[Any, np.ndarray], object]
    get: Callable[[Any, np.ndarray], object]  # returns once the array is filled
    launch: Callable[..., object] | None  # takes a kernel's name, its blocks, and then the number of elements

    def sent(self, array):
        self.put(block := self.empty_like(array), array)
        return block

    def fetched(self, block, like):
        self.get(block, out := np.empty_like(like))
        return out


def core():
    from cuda.core import Buffer, LaunchConfig, launch

    device, stream, module = peers.core()

    def on_host(array):
        return Buffer.from_handle(array.ctypes.data, array.nbytes)

    def run(name, *arguments):
        config = LaunchConfig(grid=blocks(arguments[-1]), block=BLOCK)
        launch(stream, config, module.get_kernel(name), *arguments[:-1], np.int32(arguments[-1]))

    return Hands(
        lambda array: device.allocate(array.nbytes, stream=stream),
        lambda block, array: block.copy_from(on_host(array), stream=stream),
        lambda block, array: (block.copy_to(on_host(array), stream=stream), stream.sync()),
        run,
    )


def _pycuda():
    driver, module = peers.pycuda()

    def run(name, *arguments):
        shape = {"grid": (blocks(arguments[-1]), 1), "block": (BLOCK, 1, 1)}
        module.get_function(name)(*arguments[:-1], np.int32(arguments[-1]), **shape)

    return Hands(driver.mem_alloc_like, driver.memcpy_htod, lambda block, array: driver.memcpy_dtoh(array, block), run)


def _numba():
    cuda, kernels = peers.numba()
    return Hands(
        cuda.device_array_like,
        lambda block, array: block.copy_to_device(array),
        lambda block, array: block.copy_to_host(array),
        lambda name, *arguments: kernels[name][blocks(arguments[-1]), BLOCK](*arguments),
    )


def _rmm():
    from rmm import DeviceBuffer

    return Hands(
        lambda array: DeviceBuffer(size=array.nbytes),
        lambda block, array: block.copy_from_host(array.view(np.uint8)),
        lambda block, array: block.copy_to_host(array.view(np.uint8)),
        None,
    )


_PEERS = {"cuda.core": core, "PyCUDA": _pycuda, "Numba": _numba, "RMM": _rmm}


def add_each(row, launches=False):
    """Decorates a contender's generator that takes `Hands`. RMM launches no kernels."""

    def register(generator):
        for name, make in _PEERS.items():
            if not (launches and name == "RMM"):
                row.add(name, "peer", name.lower())(lambda make=make: generator(make()))

    return register
