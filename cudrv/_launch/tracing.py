"""What a generated launcher tells a trace.

A call's events are the same whenever it comes from the same line with its arrays in the same places. So they are
worked out once, from the general path's own rules, and sinks may remember their text. Callers hold the state's lock.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from cudrv import _trace
from cudrv._call.execute import call_fields, lookup_fields
from cudrv._call.placement import Placement
from cudrv._driver.launch import Launch
from cudrv._launch.memo import remember
from cudrv._marshal.arguments import Arguments
from cudrv._residency.residency import Residency
from cudrv._residency.span import Span
from cudrv._streams.stopwatch import Step, report
from cudrv._streams.timeline import Timeline
from cudrv._table import next_key
from cudrv._trace import Label


class TracedCall(NamedTuple):
    """The events and labels of a call that repeats."""

    events: list[tuple[str, _trace.Fields]]
    site: _trace.Site
    addresses: tuple[int, ...]  # of its plain arrays
    kernel: Label
    transfers: list[Label]  # of its plain arrays: the upload, and the download if there is one

    def moved_to(self, addresses: tuple[int, ...]) -> "TracedCall":
        """Return this call with its plain arrays at other addresses.

        That is much quicker than binding, and a loop over the rows of an array needs it in every call.
        """
        new = dict(zip(self.addresses, addresses, strict=True))
        (_, call), (_, lookup), *others = self.events
        spans = [
            [0, new[low], new[low] + high - low, *rest] if not key and low in new else [key, low, high, *rest]
            for key, low, high, *rest in call["spans"]
        ]
        plain = [new.get(address, address) for address in lookup["plain"]]
        events = [("op/call", call | {"spans": spans}), ("lookup", lookup | {"plain": plain}), *others]
        return self._replace(events=events, addresses=addresses)

    def report_finished(self, seconds: list[float]) -> None:
        """Report the times of the upload, the kernel and the download, which has just ended."""
        upload, download = self.transfers
        report([upload, self.kernel, download], _trace.now() - sum(seconds), seconds)


class Tracer:
    """Works out and remembers the events of one kernel's calls."""

    def __init__(self, memory: Residency, name: str, bind: Callable[[tuple[object, ...]], Arguments]) -> None:
        self._memory, self._name, self._bind = memory, name, bind
        self._stopwatch = memory.streams.stopwatch
        self._calls: dict[Hashable, TracedCall] = {}

    def begin(self, timeline: Timeline, args: tuple[object, ...], places: tuple[int, ...], plain: int) -> TracedCall:
        """Return the events of a call that is about to be launched, and label its timeline.

        `places` determine the spans, and the first `plain` of them are the plain arrays' addresses.
        """
        site = _trace.user_site(3)
        # By id, since code objects hash slowly. The value keeps the id in use.
        key = (id(site[0]), site[1], timeline, places) if site else (0, 0, timeline, places)
        call = self._calls.get(key)
        if call is None or call.kernel.files is not _trace.files:
            alike = self._calls.get(anywhere := (*key[:3], places[plain:]))
            if alike is None or alike.kernel.files is not _trace.files:
                call = self._describe(timeline, self._bind(args).spans, places[:plain], site)
                remember(self._calls, anywhere, call)
            else:
                call = alike.moved_to(places[:plain])
            remember(self._calls, key, call)
        if call.kernel is not timeline.label and call.kernel.files:
            timeline.set_label(call.kernel)
        return call

    def _describe(
        self, timeline: Timeline, spans: list[Span], addresses: tuple[int, ...], site: _trace.Site
    ) -> TracedCall:
        """Work out the events that the general path would emit for a call."""
        memory, stopwatch, stream = self._memory, self._stopwatch, timeline.number
        events = [("op/call", call_fields(memory, self._name, spans, timeline, 1))]
        call = TracedCall(events, site, addresses, stopwatch.kernel_label(self._name, stream, site), [])
        placement = Placement(spans, memory.buffers, with_gaps=True)
        if not placement.scratch_bytes:
            return call
        key, size = next_key(), memory.table.size_class(placement.scratch_bytes)
        events += [("lookup", lookup_fields(spans, placement)), ("malloc/nursery", {"size": size})]
        events.append(("insert", {"key": key, "size": size}))
        uploads = placement.uploads + placement.unfilled  # a launcher sends all of its slot
        for kind, copies in {"upload": uploads, "download": placement.downloads}.items():
            if sizes := [each.nbytes for each in copies]:
                # The host only queues the copy. How long it takes is for the device's own event to say.
                events.append((kind, {"key": key, "sizes": sizes, "stream": stream, "seconds": 0.0, "direct": False}))
                call.transfers.append(stopwatch.transfer_label(kind == "upload", sum(sizes), stream, site))
        events.append(("free/evict", {"key": key, "size": size}))
        return call

    def send_plain(
        self, call: TracedCall, launch: Launch, packed: bytes, block: int, slot: int, nbytes: int, first: int
    ) -> None:
        """Upload the page-locked `slot`, launch, and download what lies from `first` on, timing each step."""
        driver, stream = self._memory.driver, self._memory.streams.home.handle
        steps: list[Step] = [
            (call.transfers[0], driver.upload, (block, slot, nbytes, stream)),
            (call.kernel, driver.launch, (launch, packed, stream)),
        ]
        if first < nbytes:
            steps.append((call.transfers[1], driver.download, (slot + first, block + first, nbytes - first, stream)))
        self._stopwatch.measure(stream, *steps)
