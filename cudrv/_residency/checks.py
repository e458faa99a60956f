"""Stray host writes, and the check-host flag's way of showing up reads that cannot fetch."""

from collections.abc import Collection

from cudrv import _trace
from cudrv._errors import Error
from cudrv._host import bytes_at
from cudrv._residency.buffer import Hold, HostSide


def report_stray_writes(holds: Collection[Hold], once: bool = True) -> None:
    """Raise if any of the holds' memory was written on the host.

    If `once`, that write is not reported again. A host read passes False, since its caller may swallow the exception.
    """
    if written := [hold for hold in holds if hold.stray_write]:
        for hold in written:
            hold.stray_write = not once
        raise Error(
            f"The array held at {_trace.show_site(written[0].site)} was written on the host while it was resident, "
            "perhaps through a view made before the hold. Kernels did not see that write, and their results may have "
            "replaced it. Write inside `with cudrv.modify(a) as view:`."
        )


def poison(host: HostSide) -> None:
    """Set every bit of held memory, which is NaN in every floating type. Memory that may be a file is spared."""
    for hold in host.holds:
        if hold.owned and (_owner := hold()) is not None:
            bytes_at(hold.low, hold.high - hold.low).fill(0xFF)
