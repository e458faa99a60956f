"""Every row, by its key."""

from benchmarks import (
    allocation,
    arguments,
    cliffs,
    holds,
    jobs,
    launches,
    loops,
    plain_calls,
    startup,
    tiles,
    timing,
    transfers,
)

_GROUPS = (launches, cliffs, arguments, loops, timing, allocation, plain_calls, transfers, holds, tiles, jobs, startup)
ROWS = {row.key: row for group in _GROUPS for row in group.ROWS}
