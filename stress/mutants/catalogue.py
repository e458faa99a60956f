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
        "_table.py",
        "// self.chunk) * self.chunk",
        "// self.chunk) * self.chunk * 2",
    ),
    Mutant(
        "insert overwrites a live entry",
        "table",
        "table.py",
        "if self._entry(make_stable_array(array)) is not None:",
        "if False:",
    ),
    Mutant("an unmanaged pointer enters the nursery", "table", "_table.py", "if entry.managed and size:", "if ptr:"),
    Mutant("arrays are keyed by address", "table", "table.py", "return StableArray(serial,", "return StableArray(0,"),
    Mutant(
        "a finalizer keeps the table alive",
        "table",
        "_table.py",
        "_release_all, release, self.blocks)",
        "lambda: _release_all(release, self.blocks))",
    ),
    Mutant("the ladder does not collect", "table", "_table.py", "self.clean(self._collect)", "self.drain()"),
    Mutant(
        "a restored array never turns dirty",
        "law",
        "_residency/copies.py",
        "buffer.current\n        buffer.mark_dirty()",
        "buffer.current",
    ),
    Mutant(
        "a block that another stream reads is reused", "law", "_residency/lru.py", "elif buffer.managed:", "elif False:"
    ),
    Mutant("a block in use goes back to the driver", "law", "_residency/lru.py", "timeline.wait(used)", "pass"),
    Mutant("a lease survives an exception", "faults", "_residency/residency.py", "self.lru.release_leases()", "pass"),
    Mutant(
        "a damaged kernel file is loaded",
        "cache",
        "_compile/cache.py",
        "if checksum != _checksum(key, body):",
        "if False:",
    ),
    # Others.
    Mutant(
        "nvcc's build outlives its nvcc",
        "cache",
        "_compile/builds.py",
        'if binary.compiler == "nvcc" else',
        "if False else",
    ),
    Mutant(
        "the limit ignores the nursery",
        "law",
        "_table.py",
        "if self.held_bytes + size > self.limit",
        "if self.live_bytes + size > self.limit",
    ),
    Mutant(
        "a write does not wait for readers",
        "law",
        "_streams/order.py",
        "follow(other, ticks[writes])",
        "follow(other, ticks[0])",
    ),
    Mutant("a call evicts its own argument", "law", "_residency/lru.py", "elif not self.leased(buffer):", "else:"),
    Mutant("an exported block is spilled", "law", "_residency/lru.py", "if buffer in self.pinned or not (", "if not ("),
    Mutant(
        "a consumer's writes are forgotten",
        "law",
        "_residency/copies.py",
        "not buffer.pinned_by(PinKind.EXPORT)",
        "True",
    ),
    Mutant(
        "a consumer does not wait for our work", "law", "_streams/order.py", "self._driver.context_wait(event)", "pass"
    ),
    Mutant(
        "the host is read under a page-locked copy",
        "law",
        "_residency/copies.py",
        "if wait or self._edits:",
        "if self._edits:",
    ),
    Mutant(
        "the launcher writes a clean array",
        "law",
        "_residency/copies.py",
        "buffer.writable_on = None  #",
        "pass  #",
    ),
    Mutant(
        "writeonly on a view skips the whole upload",
        "law",
        "_call/placement.py",
        "span.access if span.nbytes == buffer.nbytes else span.access | READ",
        "span.access",
    ),
    Mutant("rounding causes a failure", "law", "_call/execute.py", 'lru.evict(buffer, "rounding")', "pass"),
    Mutant(
        "no collection before the final failure",
        "law",
        "_residency/lru.py",
        "if not attempt():\n            self.table.clean(self.last_resort)",
        "if not attempt():\n            pass",
    ),
    Mutant(
        "a block is recycled while another stream reads it",
        "law",
        "_residency/arrays.py",
        "and old.writable_on is home",
        "and old.ptr and old.managed and old in self._lru.order",
    ),
    Mutant(
        "a recycled block forgets its reads",
        "law",
        "_residency/lru.py",
        "old.written_at if old.written_at > old.read_at else old.read_at",
        "old.written_at",
    ),
    Mutant(
        "a spare block is not stamped", "law", "_residency/lru.py", "self._freed_at[self._spare_block] = tick", "pass"
    ),
    Mutant(
        "the launcher parts overlapping arrays", "law", "_launch/codegen.py", "itertools.combinations(plain, 2)", "()"
    ),
    Mutant(
        "the launcher overtakes a free that was put off",
        "law",
        "_launch/codegen.py",
        'else "queue and indexed"',
        'else "False"',
    ),
    Mutant("an inner run thaws", "law", "_held/guards.py", "        if not guard.claims:", "        if True:"),
    Mutant("a write leaves held arrays current", "law", "_held/guards.py", "_retype(member, current=False)", "pass"),
    Mutant("ordinary views go unnoticed", "law", "_held/guards.py", "unguarded |= overlaps and has_views", "pass"),
    Mutant("stray writes go unnoticed", "law", "_transfer/checksums.py", "self.mismatch = True", "pass"),
    Mutant(
        "a page-locked download verifies no checksum",
        "law",
        "_transfer/routes.py",
        "self.for_each_cell(sums, sums.remove, [extent])",
        "self.for_each_cell(sums, sums.forget, [extent])",
    ),
    Mutant(
        "a sticky error names no losses",
        "faults",
        "_residency/residency.py",
        "message + describe.losses(lost)",
        "message",
    ),
    Mutant(
        "a tile comes down before its kernels end", "law", "_transfer/background.py", "not copy.may_begin()", "False"
    ),
    Mutant(
        "a tile's block is reused under its copy",
        "law",
        "_transfer/background.py",
        "unfinished | {copy: (int(copy.upload), 1)}",
        "unfinished",
    ),
    Mutant(
        "a launch through a ptr is not ordered",
        "law",
        "_streams/order.py",
        "timeline.follow(self.serial, self.serial.tick)",
        "pass",
    ),
    Mutant(
        "a launch through a ptr leaves its array clean",
        "law",
        "_residency/copies.py",
        "self.ptr_writable[buffer] = None",
        "pass",
    ),
    Mutant(
        "results are not written through",
        "law",
        "_residency/copies.py",
        "any(unguarded) or bool(host.write_through)",
        "any(unguarded)",
    ),
    Mutant(
        "a reversed view starts at its lowest address",
        "law",
        "_marshal/arguments.py",
        "into[index] = pointer + offset",
        "into[index] = pointer",
    ),
    Mutant(
        "a launcher ignores a view's strides",
        "law",
        "_array/layout.py",
        "repr((self.shape, self._strides,",
        "repr((self.shape,",
    ),
    Mutant(
        "an abandoned edit stays open", "edits", "_residency/residency.py", "else self.edits.end(item)", "else None"
    ),
    Mutant(
        "a signal handler's exception is swallowed",
        "signals",
        "_launch/codegen.py",
        "        reraise_if_signalled(error)\n    else:",
        "        pass\n    else:",
    ),
    Mutant(
        "a copy overtakes gathered launches",
        "law",
        "_streams/timeline.py",
        "            self.send()\n        return self._handle",
        "            pass\n        return self._handle",
    ),
    Mutant("a timer ignores other streams", "law", "_api/timing.py", "home.follow(timeline, tick)", "pass"),
    Mutant("a list is timed as one launch", "law", "_streams/timeline.py", "if launches > 1:", "if False:"),
    Mutant("timed events are not used again", "law", "_streams/stopwatch.py", "+= measurement.events", "+= []"),
    Mutant("a graph's nodes keep their old values", "law", "_driver/graphs.py", "if item != before:", "if not before:"),
    Mutant(
        "an interrupt repeats a list of launches",
        "lists",
        "_driver/driver.py",
        "            if status := function(*args):\n                pending[:0] = taken\n",
        "            pending[:0] = taken\n            if not (status := function(*args)):\n"
        "                del pending[:count]\n",
    ),
    Mutant(
        "the simulator's shifts wrap their count",
        "instructions",
        "_sim/include/integers.h",
        "count < width<T> ? T(a << count) : 0",
        "T(a << count % width<T>)",
    ),
    Mutant(
        "a write through a cast is lost",
        "law",
        "_marshal/parameters.py",
        "if not (use.writes or (",
        "if not ((use.writes and promise != READ) or (",
    ),
    Mutant(
        "a texture is freed under the work that reads it",
        "law",
        "_array/texture.py",
        "after(memory.streams.unfinished(), free)",
        "after([], free)",
    ),
    Mutant("linked files share their private names", "law", "_compile/ptx/merge.py", "in private & taken}", "in ()}"),
    Mutant(
        "prebuilt code is judged by its declaration",
        "law",
        "_compile/prebuilt.py",
        "usage.entry_for(module, entry.symbol, entry.signature)",
        "entry",
    ),
    Mutant("every access is taken for an atomic", "law", "_compile/checks/races.py", "+ 4 * strong", "+ 4"),
    Mutant("the launcher ignores its gaps", "law", "_launch/codegen.py", "*(gap.check for gap in checked),", ""),
    Mutant(
        "a guard allows one byte too many",
        "law",
        "_launch/checks/launch.py",
        "(each.start, each.nbytes) for each in extents",
        "(each.start, each.nbytes + 1) for each in extents",
    ),
    Mutant("a copy beside a kernel counts twice", "traces", "_report/time_shares.py", "low - hidden", "low"),
]
