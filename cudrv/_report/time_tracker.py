"""Where a trace's time went: the job's shares, each kernel's total by source line, and what a line's copies cost."""

from collections import defaultdict
from dataclasses import dataclass

from cudrv._report.schema import Event, interval_of
from cudrv._report.time_shares import TimeShares

# A copy has a fixed cost, for the driver's calls and the wait, in which about this many more bytes could have moved.
FIXED_COST = 256 << 10

CopySite = tuple[int, str]  # a site, and "upload" or "download"


@dataclass(slots=True)
class KernelTime:
    launches: int = 0
    seconds: float = 0.0

    def add(self, launches: int, seconds: float) -> None:
        self.launches += launches
        self.seconds += seconds


class TimeTracker:
    """Feed it every event, and then call `finish`. `start` is when the trace began."""

    def __init__(self, start: float) -> None:
        self.shares = TimeShares(start)
        self.kernels: defaultdict[tuple[str, int], KernelTime] = defaultdict(KernelTime)  # by name and site
        self.has_device_times = False
        # A site's first copy may set up page-locked memory or touch fresh pages, so only its later copies are charged
        # to it. A site enters each of these at its first copy: the host's event for it, and the device's.
        self._bytes: dict[CopySite, int] = {}  # of its later copies, with their fixed costs
        self._seen_on_device: set[CopySite] = set()
        self._handlers = {
            "device/kernel": self._kernel,
            "device/transfer": self._device_transfer,
            "upload": self._host_transfer,
            "download": self._host_transfer,
            "build": self._build,
        }

    def feed(self, event: Event) -> None:
        if (handler := self._handlers.get(event["event"])) is not None:
            handler(event)

    def finish(self) -> None:
        self.shares.finish()

    def cost(self, copy_site: CopySite, nbytes: int) -> float:
        """The seconds of the job that copying `nbytes` took at this site. Include FIXED_COST for each whole copy."""
        if not (total := self._bytes.get(copy_site, 0)):
            return 0.0
        return self.shares.of_account("transfers", copy_site) * min(nbytes / total, 1)

    def _kernel(self, event: Event) -> None:
        self.has_device_times = True
        self.kernels[event["name"], event.get("site", 0)].add(event["launches"], event["seconds"])
        self.shares.add("kernels", *interval_of(event))

    def _device_transfer(self, event: Event) -> None:
        self.has_device_times = True
        copy_site = event.get("site", 0), event["direction"]
        self.shares.add("transfers", *interval_of(event), copy_site if copy_site in self._seen_on_device else None)
        self._seen_on_device.add(copy_site)

    def _host_transfer(self, event: Event) -> None:
        """The host copies ordinary memory to or from page-locked memory, which often takes longer than the bus does."""
        copy_site = event.get("site", 0), event["event"]
        if copy_site in self._bytes:
            self.shares.add("transfers", *interval_of(event), copy_site)
            self._bytes[copy_site] += sum(event["sizes"]) + FIXED_COST
        else:
            self.shares.add("transfers", *interval_of(event))
            self._bytes[copy_site] = 0

    def _build(self, event: Event) -> None:
        self.shares.add("builds", *interval_of(event))
