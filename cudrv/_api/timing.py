"""Measuring the device's time, with events on the home stream: `timer` and `bench`."""

import contextlib
import statistics
import struct
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import NamedTuple

from cudrv import _timers
from cudrv._call.capture import refuse_if_capturing
from cudrv._driver.launch import Launch, ParameterBuffer
from cudrv._errors import Error
from cudrv._locks import may_wait
from cudrv._messages import show_seconds
from cudrv._residency.residency import Residency
from cudrv._runtime import Runtime
from cudrv._shape import Shape
from cudrv.state import get_runtime

_WARM_UP_CALLS = 3  # by then the kernels are built, and their launchers generated
_ROUND_SECONDS, _MOST_CALLS = 0.003, 1000
_GROWTH = 4  # of the calls in a round, from one trial to the next
_TOTAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.2, 5, 25
_LONGEST_DELAY = 0.1  # far below the two seconds after which a display's watchdog may kill a kernel

_DELAY = "cudrv_delay"
_DELAY_PTX = f"""
.version 7.0
.target sm_50
.address_size 64

.visible .entry {_DELAY}(.param .u64 nanoseconds)
{{
    .reg .pred %p;
    .reg .u64 %now, %end;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %end;
    @%p bra AGAIN;
    ret;
}}
"""


class _TimedEvents(contextlib.AbstractContextManager["_TimedEvents"]):
    """Timed events, which are destroyed when its block ends."""

    def __init__(self, memory: Residency) -> None:
        self._memory = memory
        self._events: list[int] = []
        self._pauses: list[tuple[int, int]] = []
        self._may_pause = True

    def __exit__(self, *exception: object) -> None:
        self._may_pause = False  # an asyncio task that was made in the block may still know of it
        while self._events:
            self._memory.driver.destroy_event(self._events.pop())

    def record(self) -> int:
        """Return an event that follows everything submitted so far, on any stream. The caller holds the lock."""
        memory, home = self._memory, self._memory.streams.home
        self._events.append(event := memory.lru.retry(lambda: memory.driver.create_event(timed=True)))
        for timeline, tick in memory.streams.unfinished(besides=home):
            home.follow(timeline, tick)
        home.advance()
        memory.driver.record(event, home.handle)
        return event

    def record_and_wait(self) -> int:
        event, home = self.record(), self._memory.streams.home
        self._memory.lock.wait([(home, home.tick)])
        return event

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """The first event is reached when earlier work ends, so only the time that the device then idles is lost."""
        lock = self._memory.lock
        if not (self._may_pause and may_wait()):
            yield
            return
        start, self._may_pause = lock.run_aside(self.record), False
        try:
            yield
        finally:
            self._may_pause = bool(self._events)
            if self._may_pause and self._memory.driver.fault is None:
                self._pauses.append((start, lock.run_aside(self.record)))

    def seconds(self, start: int, end: int) -> float:
        """Between two events that have been reached, less the pauses."""
        between = self._memory.driver.seconds_between
        return max(between(start, end) - sum(between(*pause) for pause in self._pauses), 0.0)


class Timer:
    """What `cudrv.timer` gives."""

    def __init__(self, _seconds: list[float]) -> None:
        self._seconds = _seconds

    @property
    def seconds(self) -> float:
        """The device's time from the start of the block to the end of the work submitted in it."""
        if not self._seconds:
            raise Error("A timer has its seconds only once its block has ended without an error.")
        return self._seconds[0]


@contextlib.contextmanager
def timer() -> Iterator[Timer]:
    """Time a block on the device: `with cudrv.timer() as t: ...`, and then `t.seconds`.

    Entering waits for earlier work, and leaving for the block's own, on every stream. Time that this thread spends
    waiting for a build or loading a module is left out. Other time in which the device waits for the host counts, so
    use `cudrv.bench` for work that takes less than about a millisecond.
    """
    memory, seconds = get_runtime().memory, list[float]()
    refuse_if_capturing("cudrv.timer")
    with _TimedEvents(memory) as events:
        start = memory.lock.run(events.record_and_wait)  # work on other streams must not begin before the clock
        with _timers.running(events.pause):
            yield Timer(seconds)
        end = memory.lock.run(events.record_and_wait)
        seconds.append(memory.lock.run(events.seconds, start, end))


class Timing(NamedTuple):
    """What `cudrv.bench` gives. `seconds` is the median over the rounds, and `spread` their interquartile range.

    `calls` is the number in each round. With `includes_host`, the time may include the device's waits for the host.
    """

    seconds: float
    spread: float
    rounds: int
    calls: int  # in each round
    includes_host: bool  # the calls could not be queued ahead of the device, which may have waited for the host

    def __repr__(self) -> str:
        what = "on the device, with its waits for the host" if self.includes_host else "on the device"
        return (
            f"{show_seconds(self.seconds)} a call {what} (spread {show_seconds(self.spread, digits=2)}; "
            f"{self.rounds} rounds of {self.calls} call{'s' * (self.calls != 1)})"
        )


class _Round(NamedTuple):
    device_seconds: float
    host_seconds: float  # to make the calls
    ran_ahead: bool  # they were all made before the device began on them


class _Rounds:
    """Runs of calls behind a kernel that only waits, so that the device then takes them at its own pace."""

    def __init__(self, runtime: Runtime, fn: Callable[[], object]) -> None:
        self._memory, self._fn = runtime.memory, fn
        function, one = runtime.kernels.built_in(_DELAY, _DELAY_PTX), (1, 1, 1)
        self._delay = Launch("bench's delay", function, ParameterBuffer((0,), 8), Shape(one, one))

    def run(self, calls: int, delay: float = 0.0) -> _Round:
        """It counts the work on every stream of the context, whichever library submits it."""
        memory, fn = self._memory, self._fn
        home, driver = memory.streams.home, memory.driver

        def begin() -> int:
            memory.order.follow_context()
            memory.synchronize()
            home.advance()
            memory.lru.retry(lambda: driver.launch(self._delay, struct.pack("=Q", int(delay * 1e9)), home.handle))
            event = events.record()
            memory.order.make_context_wait(home)
            return event

        def end() -> _Round:
            memory.streams.send()
            host_seconds, ran_ahead = perf_counter() - began, not driver.event_done(start)
            memory.order.follow_context()
            return _Round(events.seconds(start, events.record_and_wait()), host_seconds, ran_ahead)

        with _TimedEvents(memory) as events:
            start, began = memory.lock.run(begin), perf_counter()
            for _ in range(calls):
                fn()
            return memory.lock.run(end)


def _calls_for(rounds: _Rounds) -> int:
    """Find how many calls fill a round. A long round is tried again, since making a graph slows only the first."""

    def is_short(calls: int) -> bool:
        result = rounds.run(calls)
        return max(result.device_seconds, result.host_seconds) < _ROUND_SECONDS

    calls = 1
    while calls < _MOST_CALLS and (is_short(calls) or is_short(calls)):
        calls = min(_GROWTH * calls, _MOST_CALLS)
    return calls


def _delay_for(rounds: _Rounds, calls: int) -> float:
    """How long the device must wait for the host to make all the calls, or zero if they wait for the device."""
    delay = 1.5 * rounds.run(calls).host_seconds + 0.0002
    for each in (delay, 3 * delay):
        if each <= _LONGEST_DELAY and rounds.run(calls, each).ran_ahead:
            return each
    return 0.0


def bench(fn: Callable[[], object]) -> Timing:
    """Measure the device's time for one call of `fn`: `cudrv.bench(lambda: k.over(a)(a)).seconds`.

    It warms up, and then calls `fn` in rounds for about a fifth of a second, and at least ten times. A round's calls
    are queued while the device is held back, so the result is the kernels' time and not that of launching them. If `fn`
    waits for the device, as a call on plain arrays does, the host's share counts too, and `includes_host` is true.
    Print the result, or read its `seconds` and `spread`.
    """
    if not callable(fn):
        raise TypeError(f"bench takes a function, as in cudrv.bench(lambda: k.over(a)(a)); got {type(fn).__name__}.")
    runtime = get_runtime()
    refuse_if_capturing("cudrv.bench")
    rounds = _Rounds(runtime, fn)
    rounds.run(_WARM_UP_CALLS)
    calls = _calls_for(rounds)
    delay = _delay_for(rounds, calls)
    # The driver queues about a thousand launches and then makes the host wait, so a shorter round may still run ahead.
    if not delay and calls > 1 and (delay := _delay_for(rounds, calls // _GROWTH)):
        calls //= _GROWTH
    first = rounds.run(calls, delay)
    count = min(max(int(_TOTAL_SECONDS / (delay + first.device_seconds + 1e-6)), _FEWEST_ROUNDS), _MOST_ROUNDS)
    measured = [first, *(rounds.run(calls, delay) for _ in range(count - 1))]
    low, median, high = statistics.quantiles([each.device_seconds / calls for each in measured], method="inclusive")
    ran_ahead = delay > 0 and 2 * sum(each.ran_ahead for each in measured) > count
    return Timing(median, high - low, count, calls, not ran_ahead)
