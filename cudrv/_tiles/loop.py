"""The loop over tiles. While the body has one, later ones go up and earlier ones come down.

Invariants: each row of a store is read once, in order, and before that row of any store is written. The rows that two
tiles share are copied from the first before the body can change them, so a halo holds the original values. A tile is
finished by one store to `finished`, and from then on all of it is written back, whatever happens.

A loop's own lock, which only `close` takes, comes before the state's.
"""

import _thread
import atexit
import operator
import os
import threading
from collections import deque
from collections.abc import Generator
from importlib.util import find_spec
from typing import Any

from cudrv import _locks
from cudrv._api.holds import end_block
from cudrv._array import contents
from cudrv._array.device_array import DeviceArray, wrap
from cudrv._array.view import View
from cudrv._call.capture import refuse_if_capturing
from cudrv._held import guards
from cudrv._host import Array
from cudrv._runtime import Runtime
from cudrv._signals import reraise_if_signalled
from cudrv._tiles import sizing
from cudrv._tiles.stores import Reader, Store, stores_of
from cudrv._tiles.tile_arrays import TileArray
from cudrv.state import get_runtime

_open_loops: "dict[_Loop, None]" = {}


class Tile(tuple[DeviceArray, ...]):
    """One DeviceArray for each array. They stand for rows `start` to `stop`, which are their rows `interior`."""

    start: int
    stop: int
    interior: slice

    def __repr__(self) -> str:
        return f"<Tile of rows {self.start} to {self.stop}: {super().__repr__()}>"


class _Step:
    """One tile on the device. It stands for rows `start` to `stop`, and with its halos has rows `low` to `high`."""

    def __init__(self, start: int, stop: int, low: int, high: int) -> None:
        self.start, self.stop, self.low, self.high = start, stop, low, high
        self.arrays: list[TileArray] = []
        self.finished = False


class _Loop:
    """One pass over the stores."""

    def __init__(self, runtime: Runtime, stores: list[Store], halo: int, sizes: sizing.Sizes) -> None:
        self._runtime, self._stores, self._halo, self._sizes = runtime, stores, halo, sizes
        self._length = stores[0].shape[0]
        self._readers = [Reader(store, sizes.rows) for store in stores]
        self._next_start = 0
        self._steps: deque[_Step] = deque()  # those that are on the device, in order
        self._shared: dict[Store, View | Array] = {}  # the original rows with which the next tile begins
        self._lost: tuple[int, int] | None = None  # finished rows that could not be saved
        self._bar: Any = None
        self._closing, self._process = threading.RLock(), os.getpid()

    def open(self, progress: bool) -> None:
        _open_loops[self] = None
        for store in self._stores:
            store.claim(self)
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._bytes_in(self._length), unit="B", unit_scale=True, unit_divisor=1024)

    def _bytes_in(self, rows: int) -> int:
        return rows * sum(store.row_bytes for store in self._stores)

    def advance(self) -> Tile | None:
        """Finish the body's tile, if it has one, and give it the next."""
        refuse_if_capturing("cudrv.tiles")
        steps, ahead = self._steps, self._sizes.ahead
        done = sum(step.finished for step in steps)
        if steps:
            self._finish(steps[done])
            done += 1
        new = []
        while len(steps) <= done + ahead and self._next_start < self._length:
            new.append(self._add_step())
        self._begin_uploads(new, written=False)
        while done > ahead:
            self._retire_oldest()
            done -= 1
        self._begin_uploads(new, written=True)  # into the memory that has just come free
        return self._hand_over(steps[done]) if done < len(steps) else None

    def _add_step(self) -> _Step:
        start, rows, halo = self._next_start, self._sizes.rows, self._halo
        self._next_start = stop = min(start + rows, self._length)
        step = _Step(start, stop, max(start - halo, 0), min(stop + halo, self._length))
        capacity = min(rows + 2 * halo, self._length)
        step.arrays = [TileArray(self._runtime, store, step.low, capacity) for store in self._stores]
        self._steps.append(step)
        return step

    def _begin_uploads(self, steps: list[_Step], written: bool) -> None:
        for step in steps:
            for array, reader in zip(step.arrays, self._readers, strict=True):
                if array.store.reads and array.store.writes == written:
                    array.begin_upload(reader.position, reader.up_to(step.high))

    def _hand_over(self, step: _Step) -> Tile:
        """Wait for a step's uploads, complete its halo, and make the tile for the body."""
        next_low = max(step.stop - self._halo, 0) if step.stop < self._length else step.high
        for array in step.arrays:
            array.end_upload()
            if not array.store.reads:  # so that rows which the body leaves out never get another tile's results
                contents.fill_bytes(array.rows(step.low, step.high), b"\0")
            elif self._halo:
                self._pass_on_halo(array, step, next_low)
        tile = Tile(wrap(array.rows(step.low, step.high)) for array in step.arrays)
        tile.start, tile.stop = step.start, step.stop
        tile.interior = slice(step.start - step.low, step.stop - step.low)
        return tile

    def _pass_on_halo(self, array: TileArray, step: _Step, next_low: int) -> None:
        """Give an array the rows that it shares with the last tile, and save those that it shares with the next.

        They are saved on the host if the device has room for only one tile.
        """
        if step.start:
            end = min(step.start + self._halo, self._length)
            contents.assign(array.rows(step.low, end), self._shared.pop(array.store))
        if next_low < step.high:
            rows = array.rows(next_low, step.high)
            self._shared[array.store] = contents.copy_of(rows) if self._sizes.ahead else rows.read()

    def _finish(self, step: _Step) -> None:
        """Take a tile back from the body, and begin its downloads."""
        for array in step.arrays:
            array.check_not_freed()
        step.finished = True
        for array in step.arrays:
            array.end_views()
            array.begin_download(step.start, step.stop)
        for array in step.arrays:
            if not array.store.writes:
                array.free()

    def _retire_oldest(self) -> None:
        """Save and free the oldest tile. If this fails, it can be called again."""
        step = self._steps[0]
        for array in step.arrays:
            array.save(step.start, step.stop)
        for array in step.arrays:
            array.free()
        del self._steps[0]
        if self._bar is not None:
            self._bar.update(self._bytes_in(step.stop - step.start))

    def close(self) -> None:
        """Save the finished tiles, and free everything. It is idempotent.

        If a first interrupt or error stops it, it tries once more to save them.
        """
        if os.getpid() != self._process:  # a forked child has neither the copies' threads nor the device
            guards.thaw(self)
        elif _locks.may_wait():
            _locks.under(self._closing, self._close)
        else:  # the cycle collector has found the loop in the middle of another call
            _thread.start_new_thread(self.close, ())

    def _close(self) -> None:
        try:
            self._save_finished()
        except BaseException:
            try:
                self._save_finished()
            except BaseException as error:
                self.note_loss(error)
                raise
            raise
        finally:
            try:
                self._release()
            except BaseException:
                self._release()
                raise

    def _save_finished(self) -> None:
        """Save every finished tile. One array's failure, such as a full disk, does not stop the others."""
        failures, lost = [], []
        for step in self._steps:
            for array in step.arrays if step.finished else ():
                try:
                    array.save(step.start, step.stop)
                except Exception as error:
                    reraise_if_signalled(error)
                    failures.append(error)
                    lost.append(step)
        try:
            self._lost = (lost[0].start, lost[-1].stop) if lost else None
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # their frames lead back to here
        while self._steps and self._steps[0].finished:
            self._retire_oldest()

    def note_loss(self, error: BaseException) -> None:
        """Add to an exception a note of the rows that could not be saved, if there are any."""
        if self._lost is not None:
            note = "Rows {} to {} were not all written back. Earlier rows are complete.".format(*self._lost)
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _release(self) -> None:
        arrays = [array for step in self._steps for array in step.arrays]
        for array in arrays:
            array.cancel()
        guards.thaw(self)
        self._shared.clear()
        for array in arrays:
            array.free()
        self._steps.clear()
        _open_loops.pop(self, None)
        if self._bar is not None:
            self._bar.close()


@atexit.register
def _close_open_loops() -> None:
    """Close the loops whose iterators are still alive at exit, before the copies' threads are stopped."""
    for loop in list(_open_loops):
        loop.close()


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError as error:
        reraise_if_signalled(error)
        raise TypeError(f"{name} is a number of rows, so it must be an int, not {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}.")
    return count


class Tiles:
    """What `cudrv.tiles` returns.

    Each `for` makes a pass of its own, whose iterator nothing else refers to. So `break` ends the pass at once.
    """

    def __init__(self, arrays: tuple[object, ...], halo: int, rows: int | None, progress: bool) -> None:
        self._halo, self._rows = _count("halo", halo, 0), None if rows is None else _count("rows", rows, 1)
        self._arrays, self._progress = arrays, progress
        if progress and find_spec("tqdm") is None:
            raise ModuleNotFoundError("progress=True needs tqdm. Run: pip install tqdm", name="tqdm")
        stores_of(arrays)  # so that a mistake is reported by the call that has it

    def __iter__(self) -> Generator[Tile, None, None]:
        refuse_if_capturing("cudrv.tiles")
        stores, runtime = stores_of(self._arrays), get_runtime()
        if not stores[0].shape[0]:
            return
        sizes = runtime.memory.lock.run(sizing.choose, runtime.memory, stores, self._halo, self._rows)
        loop = _Loop(runtime, stores, self._halo, sizes)
        try:
            loop.open(self._progress)
            while (tile := loop.advance()) is not None:
                yield tile
            loop.close()
        except GeneratorExit:
            try:
                loop.close()
            except BaseException:
                loop.close()
                raise
            raise
        except BaseException as error:
            end_block(loop.close, error)
            loop.note_loss(error)
            raise
