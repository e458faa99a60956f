"""The events that a timeline shows, in words that the page and Perfetto share."""

from typing import NamedTuple

from cudrv._report.schema import Event

LANES = ("launches", "uploads", "downloads", "evictions", "cleans", "purges", "builds")


class Activity(NamedTuple):
    lane: str
    name: str
    start: float
    end: float
    nbytes: int = 0


def activity_of(event: Event) -> Activity | None:
    """An event that has a duration is emitted at its end."""
    kind, time = event["event"], event["time"]
    if kind == "op/call":
        return Activity("launches", event["name"], time, time, sum(span[3] for span in event["spans"]))
    if kind in ("upload", "download"):
        return Activity(f"{kind}s", kind, max(time - event["seconds"], 0), time, sum(event["sizes"]))
    if kind == "evict":
        return Activity("evictions", f"evict ({event['reason']})", time, time, event["size"])
    if kind in ("clean", "purge"):
        return Activity(f"{kind}s", kind, time, time, event["freed"] + event["stashed"])
    if kind == "collect":
        return Activity("cleans", "cycle collector", max(time - event["seconds"], 0), time)
    if kind == "build":
        name = f"{'cached' if event['cached'] else 'compile'} {', '.join(event['names'])}"
        return Activity("builds", name, max(time - event["seconds"], 0), time)
    return None
