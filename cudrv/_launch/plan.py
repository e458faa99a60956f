"""The one path of a launch: bind the arguments, execute the work, and learn to repeat it.

Nothing here is part of a reference cycle, so a module is unloaded as soon as its last holder is dropped.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import Any

from cudrv import _dynamo
from cudrv._api.streams import NO_RESERVATION, Reservation, reservation_of, timeline_of
from cudrv._array.device_array import DeviceArray, view_of
from cudrv._call import capture
from cudrv._call.execute import execute
from cudrv._call.work import Queue, Submit, Work
from cudrv._driver.launch import Launch, ParameterBuffer
from cudrv._launch import codegen, keywords
from cudrv._launch.code import Code
from cudrv._launch.memo import Launcher, remember
from cudrv._launch.occupancy import Occupancy
from cudrv._launch.round_trips import RoundTrips
from cudrv._launch.tracing import Tracer
from cudrv._locks import under
from cudrv._marshal import kinds
from cudrv._marshal.arguments import Arguments, offsets_of
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency.residency import open_states, refuse_if_elsewhere
from cudrv._residency.span import READ, WRITE
from cudrv._shape import Shape
from cudrv.state import State, get_state, runtime_of

LEARNING = True  # the stress suite runs its programs without it too
_MOST_CASES = 8
_LEARNING_INTERVAL = 17  # after this many calls in a row that taught nothing, only one in this many is tried
_MOST_CONSTANTS = 100  # for each parameter; they are kept for good, and a program may make a new type for each call

Choose = Callable[[tuple[object, ...]], "Target"]


class LaunchPlan:
    """One kernel in one state. `counterpart` finds the launcher for a shape in whichever state is current."""

    def __init__(self, state: State, code: Code, name: str, counterpart: Callable[[Shape], "Target"]) -> None:
        self.state, self.code, self.name, self.counterpart = state, code, name, counterpart
        self.runtime = runtime = runtime_of(state)
        self.memory = runtime.memory
        variables = code.variables_in(runtime)
        self.function = function = runtime.kernels.function(variables.loaded, name)
        self.variables = (variables,) if variables.exist else ()
        self.occupancy = Occupancy(name, function, runtime.device, runtime.driver)
        self.usage = usage = variables.loaded.binary.kernels[name].usage
        self.parameters = [
            KernelParameter(declared, name, runtime, use=usage.of(declared.position), usage=usage)
            for declared in function.signature
        ]
        self.overaligned = any(parameter.overaligned for parameter in self.parameters)
        offsets, nbytes = offsets_of(self.parameters)
        ends = [0, *(offset + parameter.size for offset, parameter in zip(offsets, self.parameters, strict=True))]
        self._gaps = tuple(offset - end for offset, end in zip(offsets, ends, strict=False))
        self._buffer = ParameterBuffer(offsets, nbytes)
        self._home = Reservation(runtime, self.memory.streams.home)
        self._launches: dict[Hashable, Launch] = {}  # by shape
        # The launcher is one function for all shapes, so those that users hold gain each case that is learnt later.
        self._globals: dict[str, object] = {"state": state, "variables": variables, "loaded": variables.loaded}
        self._globals["trips"] = RoundTrips(runtime)
        self._globals["tracer"] = Tracer(self.memory, name, functools.partial(Arguments, self.parameters, self._gaps))
        self._names: dict[int, str] = {}
        self._cases: dict[str, bool] = {}  # by their text, with whether each has been seen twice
        self._calls_since_learning = 0
        self._keywords = [declared.name for declared in function.signature]
        self.launcher = keywords.forwarder(name, self._keywords, self._globals)

    def target(self, shape: Shape) -> "Target":
        """Return this plan with a shape, on the default stream. A new shape is checked first."""
        if (launch := self._launches.get(shape)) is None:
            self.memory.lock.run_aside(self.occupancy.check, shape)
            # A bare address may be another library's, whose waits know nothing of gathered launches.
            eager = self.occupancy.has_clusters or not self.usage.confined
            launch = Launch(self.name, self.function.handle, self._buffer, shape, eager)
            remember(self._launches, shape, launch)
        return Target(self, launch, NO_RESERVATION if 0 in shape.grid else self._home)

    def check_needs_no_shared(self) -> None:
        """Raise if the kernel uses dynamic shared memory. It is called for a launch that gives no size."""
        if self.usage.dynamic_shared:
            raise ValueError(
                f"{self.name} uses an `extern __shared__` array, but this launch gives it no size. Pass its bytes for "
                "one block, as in k.configure(grid, block, shared=1024) or k.over(n, shared=1024). If this launch "
                "does not touch it, pass shared=0."
            )

    def bind(self, args: tuple[object, ...]) -> Arguments:
        keywords.check_count(self.name, self.function.signature, args)
        return Arguments(self.parameters, self._gaps, args)

    def learn(self, args: tuple[object, ...], arguments: Arguments) -> None:
        """Teach the launcher a call that has just passed on the general path.

        That costs a third as much as the call, so it is seldom tried where it has not paid.
        """
        self._calls_since_learning += 1
        if self._calls_since_learning <= _LEARNING_INTERVAL or not self._calls_since_learning % _LEARNING_INTERVAL:
            before = self._cases.copy()
            self._note_case(args, arguments)
            if self._cases != before:
                self._calls_since_learning = 0

    def _note_case(self, args: tuple[object, ...], arguments: Arguments) -> None:
        """Work out a call's case, and add it to the launcher if it has been seen once before."""
        if len(self._names) > _MOST_CONSTANTS * (len(args) + 1):
            return
        case = Case(self._globals, self._names)
        for index, (parameter, arg) in enumerate(zip(self.parameters, args, strict=True)):
            if not kinds.repeat(parameter, arg, f"a{index}", case):
                return
        if case.plain and case.streams:
            return
        writes = self.variables[0].loaded.binary.stateful if self.variables else None
        text = codegen.case_text(case, len(args), case.constant(arguments.packer), writes)
        if text not in self._cases:
            if len(self._cases) >= _MOST_CASES:
                del self._cases[next(iter(self._cases))]
            self._cases[text] = False
        elif not self._cases[text]:
            self._globals |= codegen.names_for(self.memory)
            self._cases[text] = True
            learnt = tuple(text for text, repeated in self._cases.items() if repeated)
            # Each kernel gets its own copy of the code, which Python then specialises for its globals.
            code = codegen.launcher_code(len(args), learnt, "torch" in sys.modules)
            self.launcher.__code__ = keywords.renamed(code, self._keywords)


class Target:
    """A plan with a shape and a stream. What the user calls is the plan's launcher, bound to one of these."""

    __slots__ = ("choose", "launch", "plan", "reservation", "stream", "uses")

    def __init__(
        self,
        plan: LaunchPlan,
        launch: Launch,
        reservation: Reservation,
        stream: object = None,
        uses: Any = (),
        choose: "Choose | None" = None,
    ) -> None:
        self.plan, self.launch, self.stream, self.uses = plan, launch, stream, uses
        self.reservation = reservation  # the launcher leaves all to `call` while this has no timeline
        self.choose = choose  # for an instance of a template, it finds the one that suits some arguments

    def launcher(self) -> Launcher:
        return MethodType(self.plan.launcher, self)

    def on(self, stream: object, uses: Iterable[object]) -> "Target":
        """Return this target with another stream and other `uses`."""
        if isinstance(uses, DeviceArray) or not hasattr(uses, "__iter__"):
            raise TypeError("uses must be a list of DeviceArrays: uses=[d].")
        for array in (arrays := list(uses)):
            if not isinstance(array, DeviceArray):
                raise TypeError(f"uses holds a {type(array).__name__}. Name the DeviceArrays whose ptr is used.")
        reservation = self.reservation
        if arrays or (stream is not None and reservation is not NO_RESERVATION):
            reservation = NO_RESERVATION if arrays else reservation_of(stream, self.plan.runtime)
        return Target(self.plan, self.launch, reservation, stream, arrays, self.choose)

    def choosing(self, choose: "Choose") -> "Target":
        """Return this target as an instance of a template, whose general path first asks `choose` for the right one."""
        return Target(self.plan, self.launch, self.reservation, choose=choose)

    def call(self, args: tuple[object, ...]) -> None:
        """Make a launch by the general path, which can handle any call."""
        _dynamo.keep_out()
        plan, launch = self.plan, self.launch
        if self.choose is not None and (chosen := self.choose(args)).plan.code is not plan.code:
            chosen.on(self.stream, self.uses).launcher()(*args)
            return
        if get_state() is not plan.state:
            plan.counterpart(launch.shape).on(self.stream, self.uses).launcher()(*args)
            return
        timeline = None if self.stream is None else timeline_of(self.stream, plan.runtime)
        arguments = plan.bind(args)
        spans = arguments.spans.copy()
        for view in map(view_of, self.uses):
            if view.runtime is not plan.runtime:
                raise ValueError(f"An array in uses belongs to {view.runtime!r}, but the call is under {plan.state!r}.")
            if view.layout.nbytes:
                spans.append(view.span(READ | WRITE * view.layout.writeable, 1, "An array in uses"))
        if 0 in launch.shape.grid:
            return
        for span in spans if len(open_states) > 1 else ():
            if span.buffer is None:
                refuse_if_elsewhere(span, plan.memory)

        def submit(pointers: list[int], queue: Queue) -> None:
            queue.submit(launch, arguments.pack(pointers))

        def checked(findings: list[Exception]) -> Submit:
            from cudrv._launch.checks.launch import CheckedLaunch

            return CheckedLaunch(plan.runtime, plan.code, plan.name, launch.shape, arguments).submitter(findings)

        check = arguments.take_addresses if plan.overaligned or arguments.has_tables else None
        promises = arguments.promises(all_of_them=plan.memory.copies.checking)
        launched = Work(
            plan.name,
            spans,
            submit,
            timeline,
            1,
            plan.variables,
            arguments.borrowed,
            check,
            plan.code,
            promises,
            checked,
            arguments.has_textures,
        )
        execute(plan.memory, launched)
        repeatable = not (plan.overaligned or promises or plan.memory.obstacles or capture.recordings)
        if LEARNING and self.reservation.timeline and repeatable:
            under(plan.memory.lock.raw, plan.learn, args, arguments)
