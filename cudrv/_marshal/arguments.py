"""One call's arguments, bound to a kernel's parameters. All errors about them arise here, without the lock."""

import copy
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from cudrv._array.texture import Handle
from cudrv._foreign.device import Borrowed
from cudrv._marshal import kinds
from cudrv._marshal.binding import Inside, PointerTable, Value
from cudrv._marshal.overlap import reconcile
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency.span import READ, WRITE, Span
from cudrv._signals import reraise_if_signalled, tolerating

# A writeonly array of up to this size is uploaded all the same, so that elements which the kernel skips are kept.
_MOST_BYTES_KEPT = 1 << 20


def offsets_of(parameters: Sequence[KernelParameter]) -> tuple[list[int], int]:
    """Where each parameter lies among the packed values, and how many bytes they take."""
    offsets, end = [], 0
    for parameter in parameters:
        offsets.append(end + -end % parameter.alignment)
        end = offsets[-1] + parameter.size
    return offsets, end


@functools.lru_cache(256)
def _packer(layouts: tuple[str, ...], gaps: tuple[int, ...]) -> Callable[..., bytes]:
    """Return the function that packs values with these `struct` layouts, and these gaps before them."""
    layout = "".join("x" * gap + codes for gap, codes in zip(gaps, layouts, strict=True))
    native = layout.replace("Q", "L").replace("q", "l")
    # Native packing is quicker, but it lets floats overflow silently.
    if {"e", "f"}.isdisjoint(layout) and struct.calcsize(native) == struct.calcsize(f"={layout}"):
        return struct.Struct(native).pack
    return struct.Struct(f"={layout}").pack


class Arguments:
    """The checked arguments of one call: the values to pack, and the spans of memory that they point to.

    `gaps` is the padding before each parameter.
    """

    def __init__(self, parameters: Sequence[KernelParameter], gaps: tuple[int, ...], args: Sequence[object]) -> None:
        self.spans: list[Span] = []
        self.borrowed: list[tuple[Borrowed, int]] = []
        self.parameters = parameters
        self.borrowers: list[KernelParameter] = []  # of each of `borrowed`
        self._values: list[Any] = []
        # For each span: its address goes into `_values` or a table, at some index, with some offset added.
        self._slots: list[tuple[Any, int, int]] = []
        self.has_tables = self.has_textures = False
        layouts = []
        for parameter, arg in zip(parameters, args, strict=True):
            try:
                layout, values, borrowed = kinds.bind(parameter, arg)
            except Exception as error:
                reraise_if_signalled(error)
                if (kind := next((kind for kind in kinds.REFUSALS if isinstance(error, kind)), None)) is not None:
                    raise kind(f"{parameter}: {str(error).rstrip('.')}.") from None
                error.add_note(f"{parameter} could not be read.")  # it is another library's own
                raise
            layouts.append(layout)
            if borrowed:
                self.borrowed += borrowed
                self.borrowers += [parameter] * len(borrowed)
            for value in values:
                self._values.append(value)
                self._add(value, self._values, len(self._values) - 1)
        if not all(span.dense for span in self.spans):
            self._reconcile()
        self.packer = _packer(tuple(layouts), gaps)

    def _add(self, value: Value, into: Any, index: int) -> None:
        """Store a value at `into[index]` or, if it stands for an address, note that the address belongs there."""
        span, offset = value if type(value) is Inside else (value.span if type(value) is PointerTable else value, 0)
        if type(span) is not Span:
            into[index] = value
            self.has_textures |= type(value) is Handle
            return
        self._slots.append((into, index, offset))
        self.spans.append(span)
        if span.access == WRITE and span.nbytes <= _MOST_BYTES_KEPT:
            span.access |= READ
        if type(value) is PointerTable:
            self.has_tables = True
            for position, address in enumerate(value.addresses):
                self._add(address, span.array, position)

    def _reconcile(self) -> None:
        """Check the packed arrays that overlap other arguments.

        Such an array cannot take results. If it is const, and only may be stored through, the call goes ahead, and
        verifies that it is not.
        """
        suspects = [
            span for span in self.spans if isinstance(span.name, KernelParameter) and span.name.const_but_stored
        ]
        if suspects:
            with tolerating(ValueError):
                reconcile([copy.copy(span) for span in self.spans])
                suspects = []
        for span in suspects:
            assert isinstance(span.name, KernelParameter)
            span.access, span.name = READ, span.name.as_unwritten
        reconcile(self.spans)

    def promises(self, all_of_them: bool) -> dict[Span, int]:
        """The promises that the call must verify: READ that a span stays the same, or WRITE that none of it does."""
        found = {}
        for span in self.spans:
            parameter = span.name
            if not isinstance(parameter, KernelParameter) or not (all_of_them or parameter.must_stay_unchanged):
                continue
            alone = span.access == READ or self.spans.count(span) == 1  # two arguments may share a span
            if alone and (parameter.promise == READ or (parameter.promise == WRITE and not parameter.use.reads)):
                found[span] = parameter.promise
        return found

    def pack(self, pointers: list[int]) -> bytes:
        """Return the bytes of the kernel's parameters. The first of `pointers` are the addresses of `spans`."""
        self._fill(pointers)
        return self.packer(*self._values)

    def _fill(self, pointers: list[int]) -> None:
        for (into, index, offset), pointer in zip(self._slots, pointers, strict=False):
            into[index] = pointer + offset

    def take_addresses(self, pointers: list[int]) -> None:
        """Fill in the spans' addresses, and check their alignment. This precedes the upload of the pointer tables."""
        self._fill(pointers)
        for span, pointer in zip(self.spans, pointers, strict=False):
            if isinstance(span.name, KernelParameter) and span.name.overaligned:
                span.name.check_overaligned(pointer)
