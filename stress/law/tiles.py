"""A loop over tiles of one of a program's arrays, beside its model."""

import contextlib

import numpy as np

import cudrv
from stress import kernels
from stress.law.model import chunks
from stress.law.world import same
from stress.machine import reached


def loop_over_tiles(world, part, value, count, halo, last, stream, meanwhile):
    """Update `part`, which the program has as `value`, in about `count` tiles. It breaks off in tile number `last`."""
    original, length = part.truth.copy(), len(part.truth)
    rows, weights = -(-length // count), world.noise(length)
    needed = sum(chunks(array[: rows + 2 * halo].nbytes) for array in (original, weights))
    with world.attempt(needed, refusable=not part.array.writeable):
        tiles = iter(cudrv.tiles(cudrv.readonly(weights), value, halo=halo, rows=rows))
        assert part.array.writeable, "tiles took a read-only array to write"
        with contextlib.closing(tiles):
            for number, tile in enumerate(tiles):
                window, salt = slice(max(tile.start - halo, 0), tile.stop + halo), next(world.salts)
                expected = np.array(original[window], tile[1].dtype, order="C")
                if salt % 3 == 0:
                    same(np.asarray(tile[1]), expected, "a tile")
                kernels.launch("update", *tile, salt, stream, linger=salt % 2 == 0)
                kernels.launch_on_host("update", weights[window], expected, salt)
                meanwhile()
                if number == last:
                    break
                part.truth[tile.start : tile.stop] = expected[tile.interior]
                world.wrote(part)
                reached["finished tile"] += 1
    if part.array.on_host and not part.array.holds() and not part.array.fading:
        world.expect_current(part, "an array after its tiles")
