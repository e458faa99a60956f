"""The events that a timeline shows, in words that the page and Perfetto share."""

from typing import NamedTuple

from cudrv._report.schema import Event, interval_of

HOST_KINDS = ("launches", "uploads", "downloads", "evictions", "cleans", "purges", "builds")
DEVICE_KINDS = ("kernels", "uploads", "downloads")


class DeviceStream(NamedTuple):
    state: int
    number: int

    def label(self, several_states: bool) -> str:
        return f"state {self.state}, stream {self.number}" if several_states else f"stream {self.number}"


class Activity(NamedTuple):
    kind: str
    name: str
    start: float
    end: float
    nbytes: int = 0
    times: int = 1  # one measurement on the device may cover several launches
    stream: DeviceStream | None = None  # None for what the host did


def activity_of(event: Event) -> Activity | None:
    kind, time = event["event"], event["time"]
    if kind == "op/call":
        return Activity("launches", event["name"], time, time, sum(span[3] for span in event["spans"]))
    if kind == "device/kernel":
        stream = DeviceStream(event["state"], event["stream"])
        return Activity("kernels", event["name"], *interval_of(event), 0, event["launches"], stream)
    if kind == "device/transfer":
        stream, direction = DeviceStream(event["state"], event["stream"]), event["direction"]
        return Activity(f"{direction}s", direction, *interval_of(event), event["nbytes"], 1, stream)
    if kind in ("upload", "download"):
        return Activity(f"{kind}s", kind, *interval_of(event), sum(event["sizes"]))
    if kind == "evict":
        return Activity("evictions", f"evict ({event['reason']})", time, time, event["size"])
    if kind in ("clean", "purge"):
        return Activity(f"{kind}s", kind, time, time, event["freed"] + event["stashed"])
    if kind == "collect":
        return Activity("cleans", "cycle collector", *interval_of(event))
    if kind == "build":
        name = f"{'cached' if event['cached'] else 'compile'} {', '.join(event['names'])}"
        return Activity("builds", name, *interval_of(event))
    return None
