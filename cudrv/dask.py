"""Gives each Dask worker its device, and its share of that device's memory limit.

Workers come and go at any time, so the one record of who uses which GPU is kept on the scheduler. Changes
reach a worker over the connection that carries its tasks, and so before any task that is submitted later.
A running call holds its state's lock, so changes are made in order on one thread, and never on the event loop.
"""

import asyncio
import functools
import itertools
import logging
import os
import pickle
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, NamedTuple

from cudrv._signals import reraise_if_signalled

try:
    from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin
except ImportError as error:
    reraise_if_signalled(error)
    raise ImportError("cudrv.dask needs Dask's distributed scheduler. Run: pip install 'dask[distributed]'") from error

from cudrv import _config, _device, _lifecycle, _runtime, state
from cudrv._api.runtime import configure
from cudrv._config import DeviceChoice, Limit
from cudrv._driver.api import Api
from cudrv._errors import Error

__all__ = ["DevicePlugin"]

_DEFAULT_LIMIT = Limit(90, percent=True)  # every worker's context needs memory too
_SHARE_MESSAGE = "cudrv-share"
_WAIT_SECONDS = 0.2  # seconds for which the event loop waits for a change

_own_settings: dict[str, _config.Settings] = {}  # this process's before the plugin came, for each of its workers


@functools.cache
def _settings_thread() -> futures.Executor:
    return futures.ThreadPoolExecutor(1, "cudrv-settings")


os.register_at_fork(after_in_child=_settings_thread.cache_clear)  # the child lacks its thread


@functools.cache
def _process_token(pid: int) -> str:
    """Tells processes apart, which their pids do not: each container has its own, and often the same."""
    return os.urandom(16).hex()


class _Assignment(NamedTuple):
    """A process's use of a GPU. The workers of one process share one state, and so one assignment."""

    gpu: str  # its UUID, since ordinals and CUDA_VISIBLE_DEVICES mean different GPUs in different jobs
    process: str


class _Assigner(SchedulerPlugin):
    """The record of which worker uses which GPU. It runs in the scheduler's event loop, so no claims interleave."""

    name = "cudrv-assigner"

    def __init__(self) -> None:
        self._assignments: dict[str, _Assignment] = {}  # by the worker's address
        self._serials = itertools.count()

    def claim(self, scheduler: Scheduler, worker_id: str, process: str, gpus: list[str]) -> tuple[str, int, int]:
        """Assigns a worker to the least used of `gpus`. Returns that GPU, a serial and the number of its users."""
        # The scheduler resolves host names, so it may know a worker by another address than the worker's own.
        worker = {known.server_id: address for address, known in scheduler.workers.items()}[worker_id]
        self.remove_worker(scheduler, worker)
        taken = set(self._assignments.values())
        options = (_Assignment(gpu, process) for gpu in gpus)
        assignment = self._assignments[worker] = min(
            options, key=lambda option: (option not in taken, len(self._users(option)))
        )
        return assignment.gpu, *self._announce(scheduler, assignment)

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        if assignment := self._assignments.pop(worker, None):
            self._announce(scheduler, assignment)

    def _users(self, assignment: _Assignment) -> set[_Assignment]:
        return {other for other in self._assignments.values() if other.gpu == assignment.gpu}

    def _announce(self, scheduler: Scheduler, changed: _Assignment) -> tuple[int, int]:
        """Tell a GPU's workers how many processes now use it. Return the message's serial and that number."""
        serial, users = next(self._serials), self._users(changed)
        for worker, assignment in self._assignments.items():
            if assignment in users and worker in scheduler.stream_comms:
                scheduler.worker_send(worker, {"op": _SHARE_MESSAGE, "serial": serial, "users": len(users)})
        return serial, len(users)


def _claim(worker_id: str, process: str, gpus: list[str], dask_scheduler: Scheduler) -> tuple[str, int, int]:
    assigner = dask_scheduler.plugins.get(_Assigner.name)
    if not isinstance(assigner, _Assigner):
        dask_scheduler.add_plugin(assigner := _Assigner())
    return assigner.claim(dask_scheduler, worker_id, process, gpus)


def _change_limit(change: Callable[[], None]) -> None:
    """Make a change on the settings thread, and wait only briefly for it, since this runs on the event loop."""

    def attempt() -> None:
        try:
            change()
        except Error as error:  # raising would cut the worker off from the scheduler
            reraise_if_signalled(error)
            logging.getLogger(__name__).warning("This worker keeps its earlier memory limit: %s", error)

    try:
        futures.wait([_settings_thread().submit(attempt)], _WAIT_SECONDS)
    except RuntimeError as error:  # the interpreter is exiting
        reraise_if_signalled(error)
        attempt()


def _restore(own: _config.Settings) -> None:
    now = _config.settings()
    device = own.device if state.started() is None else now.device  # a started one cannot change
    _lifecycle.configure(now._replace(device=device, memory_limit=own.memory_limit))


class DevicePlugin(WorkerPlugin):
    """Deals each host's GPUs out to its Dask workers, present and future.

        client.register_plugin(DevicePlugin(memory_limit="80%"))

    Args:
        devices: The ordinals to use on every host. The default is the one that CUDRV_DEVICE names, or else all.
        memory_limit: The limit for each device, which its workers split evenly. The default is CUDRV_MEMORY_LIMIT, or
            else 90%.

    Its `name`, for `client.unregister_worker_plugin`, is "cudrv".
    """

    name = "cudrv"

    def __init__(self, *, devices: Iterable[int | str] | None = None, memory_limit: int | str | None = None) -> None:
        if isinstance(devices, int | str):
            raise TypeError(f"devices is a list of devices. Pass devices=[{devices!r}].")
        self._devices = None if devices is None else [_config.parse_device(device) for device in devices]
        if self._devices == []:
            raise ValueError("devices is empty. Name at least one, or leave it out to use them all.")
        self._limit = _config.parse_limit(memory_limit)
        self._serial = -1

    async def setup(self, worker: Worker) -> None:
        """Give `worker` its device and its share. Dask calls this. The first task that needs a context makes it."""
        if not _own_settings:  # an earlier plugin's limit may not have gone yet
            await asyncio.wrap_future(_settings_thread().submit(lambda: None))
        settings = _own_settings[worker.id] = next(iter(_own_settings.values()), _config.settings())
        candidates = self._candidates(settings.device)
        worker.stream_handlers[_SHARE_MESSAGE] = self._take_share
        self._whole = self._limit or settings.memory_limit or _DEFAULT_LIMIT
        arguments = (worker.id, _process_token(os.getpid()), list(candidates))
        reply = await worker.scheduler.run_function(function=pickle.dumps(_claim), args=pickle.dumps(arguments))
        gpu, serial, users = reply["result"]
        await asyncio.wrap_future(_settings_thread().submit(configure, device=str(candidates[gpu])))
        self._take_share(serial, users)

    def teardown(self, worker: Worker) -> None:
        """Give `worker` its own limit back. Dask calls this when the plugin is removed or replaced."""
        worker.stream_handlers[_SHARE_MESSAGE] = lambda serial, users: None
        if (own := _own_settings.pop(worker.id, None)) and not _own_settings:
            _change_limit(functools.partial(_restore, own))

    def _candidates(self, configured: DeviceChoice) -> dict[str, DeviceChoice]:
        """The devices that this worker may take, by UUID."""
        wanted = self._devices or [configured]
        simulated = configured.simulated or any(device.simulated for device in wanted)
        api = Api(_runtime.load_library(simulated))
        named = [_device.candidates(api, device.ordinal)[0].ordinal for device in wanted]  # raises for a missing one
        ordinals = list(range(api.device_count())) if any(device.ordinal is None for device in wanted) else named
        candidates = [DeviceChoice(simulated, ordinal) for ordinal in ordinals]
        if (started := state.started()) is not None:
            if (in_use := DeviceChoice(started.simulated, started.device.ordinal)) not in candidates:
                raise Error(
                    f"This worker has used device {in_use} already, and cannot change to another. Add it to "
                    "`devices`, or call client.restart() before registering the plugin."
                )
            candidates = [in_use]
        return {api.uuid(api.device(device.ordinal or 0)).hex(): device for device in candidates}

    def _take_share(self, serial: int, users: int) -> None:
        if serial <= self._serial:  # the reply to a claim can be overtaken
            return
        self._serial, share = serial, self._whole.amount / users
        limit = f"{share:f}%" if self._whole.percent else max(int(share), 1)
        _change_limit(functools.partial(configure, memory_limit=limit))
