"""A job with one of each mistake that the summary finds. It made format1.jsonl and the picture in the docs."""

import gc
import os

import numpy as np

import cudrv

N = int(os.environ.get("PIPELINE_SIZE", 1 << 12))
SOURCE = """__global__ void blend(float* source, float* target, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) target[i] += source[i] / 2;
}"""


class Stage:
    def __init__(self):
        self.workspace = cudrv.zeros(2 * N, np.float32)
        self.step = self.advance  # a cycle

    def advance(self, tile):
        blend(tile, self.workspace, N)


cudrv.configure(memory_limit=40 * N)
blend = cudrv.kernel(SOURCE, "blend").over(N)
weights, image = np.ones(N, np.float32), np.zeros(N, np.float32)

for _ in range(8):
    blend(weights, image, N)

tiles = []
with cudrv.run(weights, image):
    for _ in range(6):
        tiles.append(cudrv.zeros(N, np.float32))
        blend(weights, tiles[-1], N)
        blend(tiles[-1], image, N)
    stage = Stage()
    for tile in tiles:
        stage.step(tile)
    del stage
    gc.collect()
    halos = [cudrv.zeros(N, np.float32) for _ in range(3)]
    for _ in range(4):
        for index, tile in enumerate(tiles):
            blend(halos[index % 3], tile, N)
            blend(weights, image, N)
    del halos
    for tile in tiles:
        blend(tile, image, N)
print(cudrv.stats())
