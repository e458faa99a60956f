"""Advice: what each finding says to the user, ranked by the time that following it would save."""

from collections.abc import Iterable
from typing import Any

from cudrv._messages import show_bytes, show_seconds
from cudrv._report.findings import Finding
from cudrv._report.wording import counted

# A saving is trivial if it is less than either of these.
_LEAST_SECONDS = 1e-3
_LEAST_SHARE = 0.01


def _listed(positions: Iterable[int]) -> str:
    *most, last = map(str, sorted(positions))
    return f"parameters {', '.join(most)} and {last}" if most else f"parameter {last}"


def _repeated_upload(finding: Finding) -> str:
    them = "them" if len(finding.positions) > 1 else "it"
    text = (
        f"The same host memory was copied again {counted(finding.times, 'time')} ({show_bytes(finding.nbytes)}) for "
        f"{_listed(finding.positions)} of {finding.kernel}. Unless the host changes {them} between calls, put the loop "
        f"inside `with cudrv.run(...)` and name {them} there."
    )
    if "strided" in finding.remarks:
        text += (
            " An array with gaps cannot be held: make a contiguous copy before the loop, use only the copy, and "
            "afterwards assign any results back."
        )
    if "written" in finding.remarks:
        text += (
            " This assumes that the host does not read the results between calls. The calls then no longer wait for "
            "them either, which saves more."
        )
    return text


def _thrashing(finding: Finding) -> str:
    fix = (
        "Pass only contiguous, aligned views of them: any other view evicts the array."
        if "overlap" in finding.remarks
        else "Finish with some arrays before starting on others, or raise the limit: "
        "`cudrv trace replay` finds the smallest that never spills."
    )
    return (
        f"Thrashing: arrays from this line were evicted and brought back {counted(finding.times, 'time')}, which moved "
        f"{show_bytes(finding.nbytes)}. {fix}"
    )


def _cyclic_garbage(finding: Finding) -> str:
    return (
        f"Memory ran short while reference cycles kept {counted(finding.times, 'array')} from this line "
        f"({show_bytes(finding.nbytes)}), so cudrv had to run Python's cycle collector. Break the cycle, or call "
        "`cudrv.free`."
    )


_WORDINGS = {"repeated-upload": _repeated_upload, "thrashing": _thrashing, "cyclic-garbage": _cyclic_garbage}


def advice_from(findings: Iterable[Finding], working_seconds: float, has_device_times: bool) -> list[dict[str, Any]]:
    """The largest saving comes first."""
    least = max(_LEAST_SECONDS, _LEAST_SHARE * working_seconds)
    # Without the kernels' times, a download's includes its wait for them, and that would not be saved.
    roughly = "about" if has_device_times else "up to"
    return [
        {
            "kind": each.kind,
            **each.place._asdict(),
            "seconds": round(each.seconds, 6),
            "count": each.times,
            "bytes": each.nbytes,
            "text": f"Saves {roughly} {show_seconds(each.seconds, digits=2)}. {_WORDINGS[each.kind](each)}",
        }
        for each in sorted(findings, key=lambda each: -each.seconds)
        if each.seconds >= least
    ]
