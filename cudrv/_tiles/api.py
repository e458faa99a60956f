"""`tiles`. The rest of the package is imported on first use, since most programs never need it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudrv._tiles.loop import Tiles


def tiles(*arrays: object, halo: int = 0, rows: int | None = None, progress: bool = False) -> "Tiles":
    """Loop over arrays that are larger than the GPU, in tiles along their first axis. Copies overlap the kernels.

        for source, target in cudrv.tiles(cudrv.readonly(a), cudrv.writeonly(b), halo=1):
            blur.over(target)(source, target)

    Args:
        arrays: NumPy arrays, memmaps, h5py datasets or the like, whose first axes are equally long. `readonly` spares
            one its writing back, and `writeonly` its reading.
        halo: The rows of its neighbours that a tile also has on each side. They are not written back.
        rows: The rows that a tile stands for. By default they are chosen for speed.
        progress: Whether to show a tqdm bar.

    Returns:
        An iterable of tiles. Each is a tuple with a DeviceArray for each array. It stands for rows `tile.start` to
        `tile.stop`, which are its own rows `tile.interior`. It is written back and freed when the loop asks for the
        next, so `break` discards the current one.

    Raises:
        OutOfMemoryError: Not even one tile fits.
    """
    from cudrv._tiles.loop import Tiles

    return Tiles(arrays, halo, rows, progress)
