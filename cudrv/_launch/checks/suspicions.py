"""What is legal but usually wrong. The flag `check` warns of it."""

from collections.abc import Iterator, Sequence

from cudrv._launch.checks.regions import Reach, Region
from cudrv._shape import Shape


def of_shape(kernel: str, shape: Shape, reads_y: bool, given: Sequence[Region]) -> Iterator[Warning]:
    if reads_y and shape.grid[1:] == shape.block[1:] == (1, 1) and shape.covers[1:] == ():
        yield RuntimeWarning(
            f"check: {kernel} reads threadIdx.y or blockIdx.y, but this launch is flat, so both are always 0. "
            "Give it two dimensions, as in k.over((width, height))."
        )
    shapes = {each.shape for each in given}
    if len(shape.covers) > 1 and shape.covers in shapes and shape.covers[::-1] not in shapes:
        yield RuntimeWarning(
            f"check: {kernel} is launched over {shape.covers}, which is an argument's shape. But `over` takes x first, "
            f"and x is usually an array's last axis. If that was meant, write k.over({shape.covers[::-1]})."
        )


def of_tables(given: Sequence[Region], reach: Reach, heap: tuple[int, int]) -> Iterator[Warning]:
    for region in given:
        parameter = region.parameter
        if parameter and parameter.pointer and parameter.element.kind == "pointer" and parameter.use.reads:
            words = reach.words_of(region.start, region.nbytes)
            reach.admit_addresses_in(words)
            strays = reach.outside(words[(words < heap[0]) | (words > heap[1])])
            if len(strays):
                yield RuntimeWarning(
                    f"check: {parameter} takes device addresses, but the array holds {int(strays[0]):#x}, which is "
                    "the address of no array on the device. Use d.ptr, and keep each d alive."
                )
