"""What the state machines share: counted and recorded steps, and a search that reports a failure in full."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections import Counter, deque

import hypothesis
from hypothesis import HealthCheck, Phase, stateful

from cudrv import _trace
from cudrv._transfer import routes

_TRACE_LINES = 120
_WAITS = {"_release_block": "wait/before freeing a block", "wait_for_copies": "wait/for a page-locked copy"}

MALLOC_LADDER = (
    "malloc/nursery",
    "malloc/new",
    "malloc/remote-malloc-failed (cleaning)",
    "malloc/remote-malloc-failed (purging)",
    "malloc/remote-malloc-failed (non-recoverable)",
)

reached = Counter()  # steps, trace events and outcomes, in this process


def count_event(kind, fields, *_):
    if kind == "evict":
        kind = f"evict/{fields['reason']}"
    elif kind in ("upload", "download"):
        large = sum(fields["sizes"]) > routes.SMALL_BYTES
        kind += "/page-locked" if fields["direct"] else "/ring" if large else "/small"
    elif kind == "stream/wait":  # the event does not say what for
        callers = {frame.f_code.co_name for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 8)}
        kind = next((name for caller, name in _WAITS.items() if caller in callers), "wait/for results or a slot")
    reached[kind] += 1


@contextlib.contextmanager
def listening(sink):
    _trace.attach(sink)
    try:
        yield
    finally:
        _trace.detach(sink)


class Machine(stateful.RuleBasedStateMachine):
    """Its steps are ordinary methods, so a program that Hypothesis prints runs as it stands."""

    steps_per_program = 50
    must_reach = ()  # keys of `reached`

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.program = []
        self.in_step = False
        self.failed = ""  # the traceback, as text, since the exception would keep the program's arrays alive

    def check(self):
        """The invariants, after every step."""

    def finish(self):
        """The checks at the end of a program that has not failed."""

    def evidence(self):
        """Lines to add to the report of a failure."""
        return []

    @contextlib.contextmanager
    def watching(self):
        try:
            yield
        except BaseException as error:
            for line in self.evidence():
                error.add_note(line)
            self.failed = traceback.format_exc()
            raise

    def repeat(self, program):
        """A step is left out if what it needs, such as an earlier step's loan, did not come about this time."""
        try:
            for name, arguments in program:
                rule = getattr(getattr(type(self), name), "hypothesis_stateful_rule", None)
                if rule is None or all(holds(self) for holds in rule.preconditions):
                    getattr(self, name)(**arguments)
        finally:
            self.teardown()

    def teardown(self):
        with self.cleanup, self.watching():
            if self.program and not self.failed:
                self.finish()


def _recording(register):
    def with_strategies(**strategies):
        def decorate(method):
            @functools.wraps(method)
            def recorded(self, **arguments):
                if self.in_step:  # one step may be made of others
                    method(self, **arguments)
                    return
                self.program.append((method.__name__, arguments))
                reached["steps"] += 1
                self.in_step = True
                with self.watching():
                    method(self, **arguments)
                    self.check()
                self.in_step = False

            return register(**strategies)(recorded)

        return decorate

    return with_strategies


step = _recording(stateful.rule)
first_step = _recording(stateful.initialize)


def _gc_trace(machine, program):
    """By a replay, since the search runs many programs with no sink."""
    lines = deque(maxlen=_TRACE_LINES)

    def note(kind, fields, *_):
        lines.append(" ".join([kind, *(f"{key}={value}" for key, value in fields.items())]))

    with listening(note), contextlib.suppress(Exception):
        replay = machine()
        try:
            for name, arguments in program:
                lines.append(f"-- {name}")
                getattr(replay, name)(**arguments)
        finally:
            trace = "\n".join(lines)
            replay.teardown()
    return trace


class _Enough(BaseException):
    """Passes through Hypothesis."""


def search(machine, seed, programs, enough=lambda: False, shrink=True):
    """Run up to `programs` random programs. A failure carries its shrunk program, seed and gc trace as notes."""
    latest = failure = None
    stopped = False

    def note_failure():
        nonlocal failure
        if latest is not None and latest.failed:
            failure = latest.program, latest.failed

    class Searched(machine):
        def __init__(self):
            nonlocal latest, stopped
            note_failure()
            if failure is None and enough():
                stopped = True
                raise _Enough
            super().__init__()
            latest = self

    Searched.__name__ = machine.__name__
    settings = hypothesis.settings(
        max_examples=programs,
        stateful_step_count=machine.steps_per_program,
        deadline=None,
        database=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )
    try:
        stateful.run_state_machine_as_test(hypothesis.seed(seed)(Searched), settings=settings)
    except _Enough:
        pass
    except Exception as error:
        if stopped:  # Hypothesis takes a program that ends so early for a flaky one
            return
        error.add_note(f"Seed: {seed}")
        note_failure()
        if failure is not None:
            program, report = failure
            if isinstance(error, hypothesis.errors.Flaky):  # as a race is, and then Hypothesis may not say what failed
                steps = "\n".join(f"{name}({arguments})" for name, arguments in program)
                error.add_note(f"This program failed, but not in the same way when it was repeated:\n{steps}\n{report}")
            error.add_note(f"The end of its gc trace:\n{_gc_trace(machine, program)}")
        raise
    finally:
        latest = None  # Hypothesis keeps `Searched` for good, and the last machine refers to the whole search's records
