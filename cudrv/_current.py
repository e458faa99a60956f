"""Which `State` calls go to. `cudrv.state` writes these, and the generated launchers read them in every call."""

from contextvars import ContextVar
from typing import Any

default: Any = None  # the global state, once it is made
local: ContextVar[Any] = ContextVar("cudrv_state", default=None)  # inside `with state:`
ever_entered = False  # until some `with state:`, a launch need not look at `local`
