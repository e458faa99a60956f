"""What every group of operations needs."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cudrv import _trace
from cudrv._errors import Error
from cudrv._residency.core import Core, operation
from cudrv._residency.model import Buffer, Span
from cudrv._residency.plan import freed_error

T = TypeVar("T")


class Operations(Core):
    def _note(self, kind: str, **fields: Any) -> None:
        _trace.emit(f"op/{kind}", state=self.key, **fields)

    def _note_failure(self, error: BaseException) -> None:
        """The operation that was noted last did not take effect."""
        if _trace.on:
            self._note("failed", error=type(error).__name__)

    def _noting_failure(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except BaseException as error:
            self._note_failure(error)
            raise

    def refuse_if_capturing(self, call: str) -> None:
        if self.recordings and threading.get_ident() in self.recordings:
            raise Error(f"{call} cannot be captured, since it involves the host. Move it out of the capture block.")

    @operation
    def refresh(self) -> None:
        """Only what precedes any operation: run pending finalizers, or raise if the state has failed or closed."""

    def _locate(self, span: Span) -> tuple[Buffer, int]:
        """The buffer that a resident span lies in, and its offset."""
        if span.buffer is not None:
            if span.buffer.current is None:
                raise freed_error(span.name)
            return span.buffer, span.low
        for buffer in self.holds.ranges.overlapping(span.low, span.high):
            if span.dense and (offset := buffer.offset_of(span.low, span.nbytes, span.alignment)) is not None:
                return buffer, offset
        raise ValueError(
            f"{span.name} is not resident, or is not a contiguous, aligned part of what is. "
            "Hold it with cudrv.use or cudrv.run, or pass a DeviceArray."
        )
