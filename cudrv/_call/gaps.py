"""The gaps between the plain arrays in a call's scratch block, which show that a kernel wrote outside one.

A gap goes up with a pattern in it. One that lies beside a written array comes back, and is compared before any result
is copied to the host. So an overrun that reaches the next array damages nothing of the user's.
"""

from typing import NamedTuple

import numpy as np

from cudrv._errors import BoundsError
from cudrv._host import address_of
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._transfer.staging import Piece

LEAST_BYTES = BLOCK_ALIGNMENT

# A kernel that runs too far reads one gap and writes another. To be noticed it must change what it writes, so the
# patterns differ from each other, and each is a number between 2 and 300 in every floating type.
_PATTERNS = [bytes([0x51 + number, 0x40]) * (2 * BLOCK_ALIGNMENT) for number in range(32)]
_ADDRESSES = [address_of(np.frombuffer(each, np.uint8)) for each in _PATTERNS]


def pattern(number: int) -> bytes:
    """Return the bytes that fill gap `number`. They are longer than any gap."""
    return _PATTERNS[number % len(_PATTERNS)]


class Gap(NamedTuple):
    offset: int  # in the scratch block
    nbytes: int
    number: int
    follows: object  # the name of the written argument that ends here, or None
    precedes: object

    @property
    def checked(self) -> bool:
        """Does it lie beside a written array, so that it comes back to be compared?"""
        return self.follows is not None or self.precedes is not None

    def filling(self) -> Piece:
        """Return the piece whose upload puts the pattern in it."""
        return Piece(self.offset, self.nbytes, _ADDRESSES[self.number % len(_PATTERNS)])

    def check(self, found: bytes | memoryview) -> None:
        if not pattern(self.number).startswith(found):
            report(found, self.number, self.follows, self.precedes)


def report(found: bytes | memoryview, number: int, follows: object, precedes: object) -> None:
    """Raise for a gap that has changed, and blame the written argument that is nearest to the change."""
    changed = np.flatnonzero(np.frombuffer(found, np.uint8) != np.frombuffer(pattern(number), np.uint8, len(found)))
    after = precedes is None or (follows is not None and changed[0] <= len(found) - 1 - changed[-1])
    raise BoundsError(
        f"{follows if after else precedes}: the kernel wrote {'past the end' if after else 'before the start'} of "
        "this array, so no plain array was copied back. Check the sizes that it was given, and its test of the index. "
        "To see the line and the thread, run again with CUDRV_FLAGS=check-bounds."
    )
