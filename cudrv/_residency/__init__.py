"""Who holds the truth: which copy of an array is current, and what must move for a call to see it.

Everything here decides from keys, addresses and sizes. Data is touched only through `Transfer` and the
check-host checks, so a trace can be replayed without it. `Residency` is the way in.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudrv._residency.residency import Residency

everyone: "list[Residency]" = []  # those of the open states; read without a lock
