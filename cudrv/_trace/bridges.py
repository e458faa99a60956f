"""Sinks that pass events on to other tools: Python's `logging`, and NVTX for Nsight."""

import threading
from collections.abc import Hashable

from cudrv._errors import Error
from cudrv._messages import show_bytes
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._trace import Fields, Site, locate, printable, show_site
from cudrv._trace.dump import lines_of, topic_of

_STEPS = {"malloc/remote-malloc-failed (cleaning)": "clean", "malloc/remote-malloc-failed (purging)": "purge"}


class Log:
    """DEBUG records on the loggers `cudrv.gc`, `cc`, `exec` and `sched`, attributed to the user's line."""

    def __init__(self) -> None:
        import logging

        self._logging = logging
        self._thread = threading.local()

    def __call__(self, kind: str, fields: Fields, _time: float, site: Site) -> None:
        topic = topic_of(kind)
        if topic is None or getattr(self._thread, "busy", False):  # a handler's own events would never end
            return
        logger, level = self._logging.getLogger(f"cudrv.{topic}"), self._logging.DEBUG
        if not logger.isEnabledFor(level):
            return
        try:
            self._thread.busy = True
            with tolerating(Exception):  # a faulty filter must not cut an operation short
                for line in lines_of(kind, fields):
                    extra = {"event": kind, "fields": fields}
                    logger.handle(logger.makeRecord(logger.name, level, *locate(site), line, (), None, extra=extra))
        finally:
            self._thread.busy = False


class Nvtx:
    """In the domain `cudrv`: a range for each use of a block, hold, clean and purge; a mark for other decisions."""

    def __init__(self) -> None:
        try:
            import nvtx
        except ImportError as error:
            reraise_if_signalled(error)
            raise Error("The nvtx flag needs the nvtx package: pip install nvtx") from None
        self._nvtx = nvtx
        self._open: dict[Hashable, object] = {}

    def __call__(self, kind: str, fields: Fields, _time: float, site: Site) -> None:
        if kind == "insert":
            self._begin(fields["key"], "block", f"block of {show_bytes(fields['size'])}, {show_site(site)}")
        elif kind == "op/hold":
            self._begin(fields["key"], "hold", f"{fields['how']}, {show_site(site)}")
        elif kind in _STEPS:
            self._begin(threading.get_ident(), _STEPS[kind], _STEPS[kind])
        elif kind == "free/evict":
            self._end(fields["key"], "block")
        elif kind in ("op/release", "op/drop"):
            self._end(fields["key"], "hold")
        elif kind in ("clean", "purge"):
            self._end(threading.get_ident(), kind)
        # NVTX keeps every distinct message for good, so these name no keys or durations.
        if kind == "op/call":
            self._nvtx.mark(printable(fields["name"]), domain="cudrv", category="launch")
        elif kind in ("upload", "download"):
            self._nvtx.mark(kind, domain="cudrv", category="transfer", payload=sum(fields["sizes"]))
        elif kind == "evict":
            self._nvtx.mark(f"evict ({fields['reason']})", domain="cudrv", category="gc", payload=fields["size"])
        elif kind in ("build", "clean", "purge"):
            self._nvtx.mark(kind, domain="cudrv", category=topic_of(kind))

    def _begin(self, key: Hashable, category: str, message: str) -> None:
        self._end(key, category)
        self._open[key, category] = self._nvtx.start_range(printable(message), domain="cudrv", category=category)

    def _end(self, key: Hashable, category: str) -> None:
        if (key, category) in self._open:
            self._nvtx.end_range(self._open.pop((key, category)))
