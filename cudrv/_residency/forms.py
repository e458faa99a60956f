"""Forms: one small number for all that decides whether a resident array suits a parameter.

A parameter remembers the forms that have passed its full check, so the quick path repeats no rule.
"""

import itertools
from typing import Any

import numpy as np

from cudrv._residency.model import BLOCK_ALIGNMENT

_numbers = itertools.count(1)
_forms: dict[tuple[object, ...], int] = {}


def form_of(dtype: np.dtype[Any], offset: int, writeable: bool, kind: type | None = None) -> int:
    """`offset` is the array's place in its block, and `kind` its class if it is a host array."""
    aligned = offset | BLOCK_ALIGNMENT
    key = (dtype, aligned & -aligned, writeable, kind)
    return _forms.get(key) or _forms.setdefault(key, next(_numbers))
