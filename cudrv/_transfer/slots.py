"""Page-locked slots for small copies.

A slot is busy until the last copy that used it has finished. One that waits for results also has an owner, because
its thread may let go of the state's lock meanwhile. Callers hold that lock.
"""

import threading
from collections.abc import Callable

from cudrv._driver.driver import Driver
from cudrv._host import bytes_at
from cudrv._streams.timeline import Task
from cudrv._transfer.staging_memory import StagingMemory

SMALL_SLOT_BYTES = 1 << 20
_MOST_SLOTS = 32  # beyond this, more are made only if every one has an owner


class Slot:
    def __init__(self, address: int) -> None:
        self.address = address
        self.bytes = bytes_at(address, SMALL_SLOT_BYTES).data
        self.task: Task | None = None
        self.owner: int | None = None  # the thread that is waiting for its results


class Slots:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._memory: list[StagingMemory] = []
        self._slots: list[Slot] = []  # the least recently taken first

    def take(self) -> Slot:
        """Return an idle slot, whose `task` the caller then sets.

        Two take turns, and more are made rather than hold the lock for a long kernel.
        """
        slots = self._slots
        if not slots or slots[0].owner is not None or (slots[0].task and slots[0].task[1] > slots[0].task[0].completed):
            self._put_an_idle_one_first()
        slot = slots[0]
        slots[:] = *slots[1:], slot
        return slot

    def _put_an_idle_one_first(self) -> None:
        slots = self._slots
        slots.sort(key=lambda slot: slot.owner is not None)
        if slots and slots[0].owner is None:
            if (task := slots[0].task) is None or task[0].spin(task[1]):
                return
            if len(slots) >= _MOST_SLOTS:
                task[0].wait(task[1])
                return
        self._memory.append(memory := StagingMemory(self._driver, 2 * SMALL_SLOT_BYTES))
        slots[:0] = Slot(memory.address), Slot(memory.address + SMALL_SLOT_BYTES)

    def wait(self, slot: Slot, wait: Callable[[list[Task]], None]) -> None:
        """Own a slot while `wait`, which lets go of the lock, waits for its copy."""
        assert slot.task is not None
        slot.owner = threading.get_ident()
        wait([slot.task])
        slot.owner = None

    def recover(self) -> None:
        """Give up the slots that this thread owns, after an exception."""
        for slot in self._slots:
            if slot.owner == threading.get_ident():
                slot.owner = None

    def close(self) -> None:
        self._slots = []
        while self._memory:
            self._memory.pop().close()
