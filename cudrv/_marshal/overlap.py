"""Arguments that overlap on the host, where one of them must be packed."""

import numpy as np

from cudrv._host import Array, alias_of, bytes_at
from cudrv._residency.span import READ, WRITE, Span
from cudrv._signals import reraise_if_signalled

_EFFORT = 100_000


def overlaps_itself(array: Array) -> bool:
    """Might two elements share bytes, as in a broadcast or a sliding window?"""
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1:
            if stride < reach:
                return True
            reach += stride * (length - 1)
    return False


def share_memory(first: Array, second: Array) -> bool:
    """Do two arrays share any byte? Where that is too hard to tell, they are taken to."""
    try:
        return np.shares_memory(first, second, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError as error:
        reraise_if_signalled(error)
        return True


def _share_memory(packed: Span, other: Span) -> bool:
    return share_memory(
        alias_of(packed.array), bytes_at(other.low, other.nbytes) if other.dense else alias_of(other.array)
    )


def reconcile(spans: list[Span]) -> None:
    """Check the arguments that must be packed, which can share device memory only with the very same view.

    Equal views are merged into one span, in place. Any other overlap raises ValueError if one side is written.
    """
    views: dict[object, Span] = {}
    for index, span in enumerate(spans):
        if not span.dense:
            first = spans[index] = views.setdefault(
                (span.low, span.array.shape, span.array.strides, span.array.dtype), span
            )
            if first is not span:
                first.access |= span.access | READ
                first.alignment = max(first.alignment, span.alignment)
    reaching: list[Span] = []
    for span in sorted((span for span in dict.fromkeys(spans) if span.buffer is None), key=lambda span: span.low):
        reaching = [other for other in reaching if other.high > span.low]
        for other in reaching:
            packed, second = (other, span) if span.dense else (span, other)
            if not packed.dense and (span.access | other.access) & WRITE and _share_memory(packed, second):
                raise ValueError(
                    f"{packed.name} overlaps another argument and one of them is written, but they cannot share "
                    "device memory, since it must be packed. Pass a copy of the one that is only read."
                )
        reaching.append(span)
