"""The defects. Each replaces one piece of text, which must occur exactly once in its file."""

from typing import NamedTuple


class Mutant(NamedTuple):
    name: str
    judge: str  # the part of the suite that must catch it
    path: str
    old: str
    new: str


MUTANTS = [
    # Those that Accelerate's runtime has, or would have in Python.
    Mutant(
        "rounding multiplies twice",
        "table",
        "table.py",
        "// self._chunk) * self._chunk",
        "// self._chunk) * self._chunk * 2",
    ),
    Mutant("insert overwrites a live entry", "table", "table.py", "if entry.key in self._entries:", "if False:"),
    Mutant("an unmanaged pointer enters the nursery", "table", "table.py", "if entry.managed and size:", "if ptr:"),
    Mutant("arrays are keyed by address", "table", "table.py", "return StableArray(serial,", "return StableArray(0,"),
    Mutant("a finalizer keeps the table alive", "table", "table.py", "this = weakref.proxy(self)", "this = self"),
    Mutant("the ladder does not collect", "table", "table.py", "self._clean(self._collect)", "self._finalise()"),
    Mutant(
        "a restored array never turns dirty",
        "law",
        "_residency/storage.py",
        "self.seal(buffer)\n        buffer.current = DIRTY",
        "self.seal(buffer)",
    ),
    Mutant(
        "a block that another stream reads is reused", "law", "_lru.py", "if entry.away and entry.managed:", "if False:"
    ),
    Mutant("a block in use goes back to the driver", "law", "_lru.py", "self._home.wait(self._freed_at)", "pass"),
    Mutant("a lease survives an exception", "faults", "_lru.py", "for lease in list(self.leases):", "for lease in ():"),
    Mutant(
        "a damaged kernel file is loaded",
        "cache",
        "_compile/cache.py",
        "if checksum != _checksum(key, body):",
        "if False:",
    ),
    # Others.
    Mutant(
        "the limit ignores the nursery",
        "law",
        "table.py",
        "if self._held_bytes + size > self._limit",
        "if self._live_bytes + size > self._limit",
    ),
    Mutant("a write does not wait for readers", "law", "_streams.py", "ticks[writes]", "ticks[0]"),
    Mutant("a call evicts its own argument", "law", "_lru.py", "elif not self.leased(entry):", "else:"),
    Mutant("an exported block is spilled", "law", "_lru.py", "if entry in self.pinned or not (", "if not ("),
    Mutant(
        "a consumer's writes are forgotten", "law", "_residency/storage.py", "pin.kind is not PinKind.EXPORT", "True"
    ),
    Mutant("a consumer does not wait for our work", "law", "_streams.py", "self.driver.context_wait(mark[1])", "pass"),
    Mutant(
        "the host is read under a direct copy",
        "law",
        "_residency/storage.py",
        "if wait or self.edits:",
        "if self.edits:",
    ),
    Mutant(
        "the quick path writes a clean array",
        "law",
        "_residency/storage.py",
        "buffer.gate = min(buffer.gate, READABLE)",
        "pass",
    ),
    Mutant(
        "writeonly on a view skips the whole upload",
        "law",
        "_residency/plan.py",
        "span.access if span.nbytes == buffer.nbytes else span.access | READ",
        "span.access",
    ),
    Mutant(
        "rounding causes a failure",
        "law",
        "_residency/calls.py",
        'lru.evict(buffer, "rounding")\n        for',
        "pass\n        for",
    ),
    Mutant(
        "no collection before the final failure",
        "law",
        "_lru.py",
        "if not attempt():\n            self.table._clean(self.last_resort)",
        "if not attempt():\n            pass",
    ),
    Mutant(
        "a block is handed over while another stream reads it",
        "law",
        "_residency/operations/arrays.py",
        "and old.gate == WRITEABLE ",
        "",
    ),
    Mutant(
        "the small path parts overlapping arrays",
        "law",
        "_launch/small.py",
        '< n{other}" for other in plain',
        '< n{other}" for other in ()',
    ),
    Mutant(
        "the quick path overtakes a free that was put off",
        "law",
        "_residency/core.py",
        "self.quick = False  # the quick path",
        "pass  # the quick path",
    ),
    Mutant("an inner run thaws", "law", "_residency/freeze.py", "if not frozen.claims:", "if True:"),
    Mutant(
        "a sticky error names no losses", "faults", "_residency/core.py", "(message + verdict, code)", "(message, code)"
    ),
]
