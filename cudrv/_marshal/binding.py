"""One argument, once it has been checked: the values to pack for the kernel, and the memory that they point to."""

from typing import NamedTuple

from cudrv._array.texture import Handle
from cudrv._foreign.device import Borrowed
from cudrv._residency.span import Span


class Inside(NamedTuple):
    """An address that is `offset` bytes into a span."""

    span: Span
    offset: int


class PointerTable(NamedTuple):
    """The address of a list of pointers. The list is the array in `span`, and gets `addresses` once they are known."""

    span: Span
    addresses: "tuple[Value, ...]"


Value = Span | Inside | PointerTable | Handle | int | float | bytes


class Binding(NamedTuple):
    """What one argument comes to. `layout` has a `struct` code for each of `values`. A span stands for its address."""

    layout: str
    values: tuple[Value, ...]
    borrowed: tuple[tuple[Borrowed, int], ...] = ()  # each with its access


def pointer_to(span: Span) -> Binding:
    """Bind the address of a span. An empty one is a null pointer."""
    return Binding("Q", (span if span.nbytes else 0,))
