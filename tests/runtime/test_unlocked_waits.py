"""What may happen while a call waits for its plain results, and has let go of the state's lock."""

import numpy as np
import pytest
from shared_kernels import inc, ramp

import cudrv
from cudrv._residency import lock
from cudrv._streams.timeline import Timeline

pytestmark = pytest.mark.usefixtures("state")


@pytest.fixture
def during_the_next_wait(monkeypatch):
    """Runs an action in the waiting thread itself, as a signal handler or a finalizer would be run."""
    actions, poll = [], lock.poll

    def interrupted(done):
        while actions:
            actions.pop()()
        poll(done)

    monkeypatch.setattr(Timeline, "spin", lambda self, tick: tick <= self.completed)
    monkeypatch.setattr(lock, "poll", interrupted)
    yield actions.append
    assert not actions


@pytest.mark.parametrize("size", [16, 1 << 19], ids=["small", "large"])
@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_handlers_failed_call_takes_nothing_from_the_call_that_it_interrupts(
    during_the_next_wait, size, earlier_calls
):
    def handler():
        with pytest.raises(cudrv.Error, match="graph"):
            cudrv.free(captured)
        for _ in range(4):
            cudrv.asarray(np.full(256, -1, np.float32))

    captured = cudrv.zeros(16, np.float32)
    with cudrv.capture() as graph:
        inc(captured)
    for _ in range(earlier_calls):
        inc(ramp(size))
    during_the_next_wait(handler)
    inc(a := ramp(size))
    assert (a == ramp(size) + 1).all()
    graph.close()


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_small_copies_do_not_wait_under_the_lock_for_a_waiting_calls_kernel(
    during_the_next_wait, monkeypatch, earlier_calls
):
    def other_work():
        with monkeypatch.context() as patch:
            patch.setattr(Timeline, "wait", lambda self, tick: pytest.fail("It waited under the lock."))
            copies.extend(cudrv.asarray(ramp() + number) for number in range(5))

    copies = []
    for _ in range(earlier_calls):
        inc(ramp())
    during_the_next_wait(other_work)
    inc(a := ramp())
    assert [a[0], *(d[0] for d in copies)] == [1, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_large_upload_does_not_wait_for_a_waiting_calls_kernel(during_the_next_wait, monkeypatch, earlier_calls):
    def other_work():
        with monkeypatch.context() as patch:
            patch.setattr(Timeline, "wait", lambda self, tick: unfinished.append(tick > self.completed))
            copies.append(cudrv.asarray(ramp(1 << 19)))

    copies, unfinished = [], []
    for _ in range(earlier_calls):
        inc(ramp())
    during_the_next_wait(other_work)
    inc(ramp())
    assert copies[0][5] == 5 and not any(unfinished)
