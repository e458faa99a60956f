"""What the states tell a trace file when it begins and before it ends. Callers hold no state's lock."""

import math

from cudrv import _config, _trace
from cudrv._compile import builds
from cudrv._residency import journal, snapshot
from cudrv._residency.residency import open_states
from cudrv._trace import sinks


def introduce(sink: _trace.Sink) -> None:
    """Attach a trace file, after telling it what exists."""
    compiles, cache_hits = builds.counters()
    if compiles or cache_hits:
        sink("had/builds", {"compiles": compiles, "cache_hits": cache_hits}, _trace.now(), None)
    journal.watch_collector(True)
    snapshot.introduce(sink)


def report_times(patience: float = math.inf) -> None:
    """Wait until the open traces have every state's device times, as they must before one ends."""
    for memory in list(open_states):
        memory.report_times(patience)


def apply_to_sinks(settings: _config.Settings) -> None:
    """Start and stop the trace file and the other sinks, as the settings say."""
    if sinks.would_end_a_file(settings):
        report_times()
    sinks.apply(settings, introduce)
    journal.watch_collector(sinks.recording())
