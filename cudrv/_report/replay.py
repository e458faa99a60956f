"""`cudrv trace replay`: what the recorded calls would do under another memory limit."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from cudrv._config import Limit
from cudrv._errors import Error, OutOfMemoryError
from cudrv._report.operation_log import OperationLog, Step, read_log
from cudrv._report.reader import Trace
from cudrv._report.schema import COUNTERS
from cudrv._report.state_replay import StateReplay
from cudrv._report.wording import counted
from cudrv._trace import sinks

Prediction = dict[str, Any]  # what --json prints

_POINTS = 8  # at most, between the smallest limit that runs and the smallest that never spills
TRAFFIC = ("evictions", "bytes_uploaded", "bytes_downloaded")
_AMPLE = 1 << 62  # bytes
# What the runtime raises when a damaged trace's operations contradict each other.
_CONTRADICTIONS = (Error, ValueError, LookupError, ArithmeticError, TypeError, AttributeError)


class Outcome(NamedTuple):
    counters: dict[str, int]
    failed_at: Step | None = None  # where memory ran out, or the run was stopped


def _replay(log: OperationLog, limit: Limit, most_evictions: int = sys.maxsize) -> Outcome:
    replays: dict[int, StateReplay] = {}
    failed_at = None
    with sinks.suspended():
        try:
            for step, line in zip(log.steps, log.lines, strict=True):
                if step.kind == "op/state" and step.state not in replays:
                    total = step.fields["total"]
                    replays[step.state] = StateReplay(total, step.fields["chunk"], limit.bytes_of(total))
                if step.kind == "op/state" or (replay := replays.get(step.state)) is None:
                    continue
                try:
                    replay.run(step)
                    if replay.evictions > most_evictions:
                        failed_at = step
                        break
                except OutOfMemoryError:
                    failed_at = step
                    break
                except _CONTRADICTIONS as error:
                    raise log.trace.damage(f"this operation cannot follow the earlier ones ({error})", line) from None
            each = [replay.counters() for replay in replays.values()]
        finally:
            for replay in replays.values():
                replay.close()
    return Outcome({name: sum(counters[name] for counters in each) for name in COUNTERS}, failed_at)


def _changes_its_limit(log: OperationLog) -> bool:
    """After a state's first work, that is. A limit from before it is the one that the replay stands in for."""
    working = set()
    for step in log.steps:
        if step.kind == "op/limit" and step.error is None and step.state in working:
            return True
        if step.kind.startswith("op/") and step.kind not in ("op/state", "op/limit"):
            working.add(step.state)
    return False


def _read(trace: Trace) -> OperationLog:
    log = read_log(trace)
    if not trace.states:
        raise trace.error("has no calls to replay: the program never used a device while it was traced.")
    if log.memory.failures:
        trace.notes.append(
            f"{counted(log.memory.failures, 'call')} raised an error in the recording. The replay tries "
            "each, and goes on as the program did after the error."
        )
    if _changes_its_limit(log):
        trace.notes.append("The program changed its memory limit midway. The replay keeps to one limit throughout.")
    if log.memory.before:
        trace.notes.append(
            "The trace began in mid-program. The limit applies from there; the counters include the past."
        )
    return log


def _prediction(log: OperationLog, limit: Limit) -> Prediction:
    counters, failed_at = _replay(log, limit)
    total = next(step.fields["total"] for step in log.steps if step.kind == "op/state")
    builds = {name: log.memory.counters[name] for name in ("compiles", "cache_hits")}
    where = None if failed_at is None else log.trace.place(failed_at.site)._asdict()
    return {"limit": limit.bytes_of(total), "runs": failed_at is None, "out_of_memory_at": where, **counters, **builds}


def predict(trace: Trace, limit: Limit) -> Prediction:
    """If memory runs out, the counters are those up to that call."""
    log = _read(trace)
    recorded = {"limit": log.memory.limit, **log.memory.totals()}
    return {**_prediction(log, limit), "recorded": recorded, "notes": trace.notes}


def _smallest(enough: int, suffices: Callable[[int], bool]) -> int:
    """By bisection, a number that suffices while the one below it does not."""
    too_few = 0
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough


def sweep(trace: Trace) -> Prediction:
    """Traffic against limit."""
    log = _read(trace)
    chunk = next(step.fields["chunk"] for step in log.steps if step.kind == "op/state")
    ample, failed_at = _replay(log, Limit(_AMPLE))
    if failed_at is not None:
        raise trace.error("asks for more memory than any device has.")
    # Overlapping views evict whatever the limit, so "never spills" means no more than with ample memory.
    unavoidable = ample["evictions"] - log.memory.before.get("evictions", 0)

    def never_spills(chunks: int) -> bool:
        counters, failed_at = _replay(log, Limit(chunks * chunk), unavoidable)
        return failed_at is None and all(counters[name] <= ample[name] for name in TRAFFIC)

    # The peak may not be enough: under a limit, pinning an array moves it to a tighter block, and so takes both.
    enough = max(-(-ample["peak_bytes"] // chunk), 1)
    while enough * chunk < _AMPLE and not never_spills(enough):
        enough *= 2
    roomy = _smallest(enough, never_spills)
    tight = _smallest(roomy, lambda chunks: _replay(log, Limit(chunks * chunk)).failed_at is None)
    stride = 1 << ((roomy - tight) // _POINTS).bit_length()  # a power of two, for round figures
    limits = sorted({tight, *range(tight - tight % stride + stride, roomy, stride), roomy})
    return {
        "smallest_that_runs": tight * chunk,
        "smallest_without_spilling": roomy * chunk,
        "limits": [_prediction(log, Limit(chunks * chunk)) for chunks in limits],
        "notes": trace.notes,
    }
