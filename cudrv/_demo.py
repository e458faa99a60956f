"""The demo's job: heat spreading from a spiral element through a plate with cold edges."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cudrv._api.holds import run
from cudrv._api.streams import synchronize
from cudrv._launch.module import kernel

Plate = NDArray[np.float32]

_SOURCE = r"""
__global__ void diffuse(const float* now, float* next, const bool* element, float rate, int size) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= size - 1 || y >= size - 1) return;
    long long i = (long long)y * size + x;
    float around = now[i - size] + now[i + size] + now[i - 1] + now[i + 1];
    next[i] = element[i] ? 1.0f : now[i] + rate * (around - 4.0f * now[i]);
}"""
_RATE = 0.2  # stable up to 0.25
_STEPS_PER_REPORT = 20
_GLOW = np.array([(4, 2, 18), (60, 14, 104), (160, 40, 100), (232, 96, 40), (250, 186, 40), (255, 252, 214)])


class Heat:
    """Temperatures run from 0 at the edges to 1 on the element."""

    def __init__(self, size: int) -> None:
        y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")
        radius, turn = np.hypot(x, y), np.arctan2(y, x) / (2 * np.pi)
        self.size = size
        self._element = ((radius / 0.34 - turn) % 1 < 0.07) & (radius < 0.78)
        self._diffuse = kernel(_SOURCE, "diffuse")

    def compile(self) -> None:
        self._diffuse.compile()

    def on_device(self, steps: int, report: Callable[[int], object]) -> Plate:
        """`report` is given the number of steps that have finished since it was last called."""
        now, following = self._element.astype(np.float32), np.zeros((self.size, self.size), np.float32)
        step = self._diffuse.over((self.size, self.size))
        with run(now, following, self._element):
            for done in range(0, steps, _STEPS_PER_REPORT):
                batch = min(_STEPS_PER_REPORT, steps - done)
                for _ in range(batch):
                    step(now, following, self._element, _RATE, self.size)
                    now, following = following, now
                synchronize()  # the bar shows work that is done, not work that is queued
                report(batch)
        return now

    def with_numpy(self, steps: int, report: Callable[[int], object]) -> Plate:
        plate = self._element.astype(np.float32)
        inner = plate[1:-1, 1:-1]
        for _ in range(steps):
            around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
            inner += _RATE * (around - 4 * inner)
            plate[self._element] = 1
            report(1)
        return plate


def colours(plate: Plate) -> NDArray[np.uint8]:
    """RGB pixels, from black through red to white."""
    stops = np.linspace(0, 1, len(_GLOW))
    return np.stack([np.interp(plate, stops, channel) for channel in _GLOW.T], axis=-1).astype(np.uint8)
