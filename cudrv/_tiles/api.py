"""`tiles`. The rest of the package is imported on first use, since most programs never need it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudrv._tiles.loop import Tiles


def tiles(*arrays: object, halo: int = 0, rows: int | None = None, progress: bool = False) -> "Tiles":
    """Cut arrays along their first axis, for a loop. Each tile is a tuple with a DeviceArray for each array.

    A tile stands for rows `tile.start` to `tile.stop`, and has up to `halo` more on each side. It is written back, and
    its arrays are freed, once the loop asks for the next. With no `rows`, the size is chosen for speed.
    """
    from cudrv._tiles.loop import Tiles

    return Tiles(arrays, halo, rows, progress)
