"""Runs a kernel's checked copy in its place, and waits for it.

The copy is a module of its own. The user's variables are copied into it before each launch and back afterwards, so the
flags can change at any time. A launch holds the state's lock until it has finished, so it has the module's table to
itself. Its copies are not operations of their own: they share the launch's tick.
"""

import itertools
import weakref
from typing import Any

import numpy as np

from cudrv._call.work import Queue, Submit
from cudrv._compile.checks import table
from cudrv._compile.checks.program import CheckedProgram
from cudrv._driver.launch import Launch, ParameterBuffer
from cudrv._errors import Error
from cudrv._host import Array, address_of
from cudrv._kernels import Loaded
from cudrv._launch.checks import regions, reports, suspicions
from cudrv._launch.code import Code, Holder
from cudrv._launch.occupancy import Occupancy
from cudrv._marshal.arguments import Arguments, offsets_of
from cudrv._runtime import Runtime
from cudrv._shape import Shape
from cudrv._streams.timeline import Timeline

_holders: "weakref.WeakKeyDictionary[Code, dict[bool, Holder]]" = weakref.WeakKeyDictionary()  # by `races`
_heaps: "weakref.WeakKeyDictionary[Runtime, tuple[int, int]]" = weakref.WeakKeyDictionary()  # all modules share one
_launch_numbers = itertools.count(1)


def _load(runtime: Runtime, code: Code) -> Loaded:
    if "check-races" in runtime.checks and not runtime.simulated:
        raise Error(
            "check-races needs the simulator. Run with CUDRV_DEVICE=sim, or use the flag `check`, which turns on "
            "every check that this device has."
        )
    races = runtime.simulated and not runtime.checks.isdisjoint(("check", "check-races"))
    holder = _holders.setdefault(code, {}).setdefault(races, Holder())
    return runtime.kernels.load(runtime.kernels.entry(holder, CheckedProgram(code.program, races)))


class CheckedLaunch:
    """One call. Making it may build and load the copy, so that is done without the lock."""

    def __init__(self, runtime: Runtime, code: Code, name: str, shape: Shape, arguments: Arguments) -> None:
        self._runtime, self._driver, self._name, self._arguments = runtime, runtime.driver, name, arguments
        self._original = code.variables_in(runtime).loaded
        self._loaded = loaded = _load(runtime, code)
        assert loaded.binary.checks is not None
        self._checks = loaded.binary.checks
        function = runtime.kernels.function(loaded, name)
        runtime.memory.lock.run(Occupancy(name, function, runtime.device, runtime.driver).check, shape)
        self._offsets, nbytes = offsets_of(arguments.parameters)
        self._buffer = ParameterBuffer(self._offsets, nbytes)
        self._launch = Launch(name, function.handle, self._buffer, shape)

    def submitter(self, findings: list[Exception]) -> Submit:
        """Return the work's `submit`, which adds errors and warnings to `findings`.

        The call must run to its end before any of them is raised.
        """

        def submit(pointers: list[int], timeline: Queue) -> None:
            assert isinstance(timeline, Timeline)
            findings.extend(self._run(pointers, timeline))

        return submit

    def _variables(self) -> list[tuple[int, int, int]]:
        """Return each variable's address in the user's module, its address in the copy, and its size."""
        place, theirs, ours = self._driver.variable, self._original, self._loaded
        return [
            (place(theirs.handle, variable.symbol)[0], *place(ours.handle, ours.binary.variables[name].symbol))
            for name, variable in theirs.binary.variables.items()
            if not variable.fixed and name in ours.binary.variables and name not in self._checks.holds_addresses
        ]

    def _run(self, pointers: list[int], timeline: Timeline) -> list[Exception]:
        runtime, driver, checks, shape = self._runtime, self._driver, self._checks, self._launch.shape

        def read(ptr: int, nbytes: int) -> Array:
            data = np.empty(nbytes, np.uint8)
            driver.download(address_of(data), ptr, nbytes, timeline.handle)
            driver.synchronize_stream(timeline.handle)
            return data

        packed, variables = self._arguments.pack(pointers), self._variables()
        given = regions.of_call(self._arguments, pointers)
        reach = regions.Reach(runtime.memory, given, read)
        reach.admit_addresses_in(np.frombuffer(packed, np.uint8))
        if checks.follows_unknown_pointers:
            reach.admit_addresses_in_memory([(theirs, nbytes) for theirs, _, nbytes in variables])
        extents = [regions.behind(word, given, packed, self._offsets) for word in checks.words]
        findings: list[Exception] = []
        if "check" in runtime.checks:
            findings += suspicions.of_shape(self._name, shape, self._name in checks.reading_y, given)
            findings += suspicions.of_tables(given, reach, _heaps.get(runtime, table.NO_HEAP))

        table_at = driver.variable(self._loaded.handle, table.SYMBOL)[0]
        contents = self._table(extents, reach.ranges())
        driver.upload(table_at, address_of(contents), contents.nbytes, timeline.handle)
        for theirs, ours, nbytes in variables:
            timeline.copy(ours, theirs, nbytes)
        timeline.submit_alone(self._launch, packed)
        for theirs, ours, nbytes in variables if self._original.binary.stateful else ():
            timeline.copy(theirs, ours, nbytes)
        timeline.wait(timeline.tick)  # here Ctrl-C works
        header = read(table_at, table.HEADER.itemsize).view(table.HEADER)[0]

        _heaps[runtime] = tuple(header["heap"].tolist())
        if header["faults"]:
            findings.append(reports.bounds_error(self._name, header, checks, extents, self._arguments.parameters))
        if header["race"]["found"]:
            findings.append(reports.race_error(self._name, header["race"], checks, given))
        return findings

    def _table(self, extents: list[regions.Region | None], ranges: list[tuple[int, int]]) -> Array:
        pairs = [(table.UNKNOWN, 0) if each is None else (each.start, each.nbytes) for each in extents] + ranges
        contents = np.zeros(table.pair_offset(len(pairs)), np.uint8)
        header: Any = contents[: table.HEADER.itemsize].view(table.HEADER)
        header["heap"] = np.array(_heaps.get(self._runtime, table.NO_HEAP), np.uint64)
        header["ranges"], header["race"]["launch"] = len(ranges), next(_launch_numbers)
        contents[table.pair_offset(0) :] = np.array(pairs, np.uint64).reshape(-1).view(np.uint8)
        return contents
