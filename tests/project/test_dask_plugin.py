"""Real worker processes, on loopback."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter

import numpy as np
import pytest

import cudrv

distributed = pytest.importorskip("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402

from cudrv._driver import libcuda  # noqa: E402
from cudrv._driver.api import Api  # noqa: E402
from cudrv.dask import DevicePlugin  # noqa: E402

MIB = 2**20
AFFINE = """
__global__ void affine(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i] + 1;
}"""


@contextlib.contextmanager
def cluster_of(workers, **options):
    with (
        # By default the cluster closes a worker that takes 15 s to restart, as one does on a busy machine.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=2,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status server would take port 8787
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def on_each(client, function):
    """As tasks, which are ordered after the plugin's messages. The results are by the worker's address."""
    tasks = {
        worker: client.submit(function, workers=[worker], pure=False, allow_other_workers=False)
        for worker in client.nthreads()
    }
    return client.gather(tasks)


def await_changes():
    cudrv.dask._settings_thread().submit(int).result()


def seats(client):
    def seat():
        cudrv.dask._settings_thread().submit(int).result()
        settings = cudrv._config.settings()
        return str(settings.device), str(settings.memory_limit)

    return Counter(on_each(client, seat).values())


def await_seated(client):
    """Dask counts a worker before its plugins are set up, but gives it tasks only after."""
    on_each(client, int)


def test_workers_split_one_device_and_map_a_kernel_over_blocks():
    affine = cudrv.kernel(AFFINE, "affine")

    def apply(block):
        result = np.empty_like(block)
        affine.over(block.size)(block, cudrv.writeonly(result), block.size)
        return result

    def peak_under_pressure():
        arrays = [cudrv.zeros(MIB, np.uint8) for _ in range(8)]
        return cudrv.device().name, len(arrays), cudrv.stats().peak_bytes

    with cluster_of(2) as client:
        client.register_plugin(DevicePlugin(devices=[0], memory_limit="8MiB"))
        x = np.arange(40_000, dtype=np.float32)
        mapped = da.from_array(x, chunks=2500).map_blocks(apply, meta=x[:0])
        np.testing.assert_array_equal(mapped.compute(), 2 * x + 1)
        assert sum(on_each(client, lambda: cudrv.stats().launches).values()) >= 16
        for name, _, peak in on_each(client, peak_under_pressure).values():
            assert name == cudrv.device().name
            assert 3 * MIB <= peak <= 4 * MIB

        client.restart()
        await_seated(client)
        assert [limit for _, limit in seats(client).elements()] == ["4 MiB"] * 2
        np.testing.assert_array_equal(mapped.compute(), 2 * x + 1)


def test_a_worker_that_is_slow_to_take_its_seat_runs_no_task_before_it_has():
    class SlowPlugin(DevicePlugin):
        async def setup(self, worker):
            if worker.name == 1:
                await asyncio.sleep(1)
            await super().setup(worker)

    with cluster_of(2) as client:
        client.register_plugin(SlowPlugin(devices=[0], memory_limit="8MiB"))
        client.restart()
        # The quick worker may have the whole limit while the slow one is on its way.
        assert {limit for _, limit in seats(client)} in ({"4 MiB"}, {"4 MiB", "8 MiB"})
        assert [limit for _, limit in seats(client).elements()] == ["4 MiB"] * 2


@pytest.mark.sim
def test_devices_are_dealt_out_as_workers_come_and_go():
    with cluster_of(3, env={"CUDRV_DEVICE": "sim", "CUDRV_MEMORY_LIMIT": "60MiB"}) as client:
        client.register_plugin(DevicePlugin())
        assert seats(client) == {(f"sim:{ordinal}", "60 MiB"): 1 for ordinal in range(3)}

        client.register_plugin(DevicePlugin(devices=[0, 3], memory_limit="50%"))
        dealt = seats(client)
        assert sorted((limit, count) for (_, limit), count in dealt.items()) == [("25%", 2), ("50%", 1)]
        ordinals = on_each(client, lambda: cudrv.device().ordinal)
        assert set(ordinals.values()) == {0, 3}

        # The worker that has a device to itself is replaced by one that takes the same device.
        alone = min(ordinals, key=lambda worker: list(ordinals.values()).count(ordinals[worker]))
        client.restart_workers([alone])
        await_seated(client)
        assert seats(client) == dealt

        client.retire_workers([next(worker for worker in ordinals if worker != alone)], close_workers=True)
        assert seats(client) == {("sim:0", "50%"): 1, ("sim:3", "50%"): 1}

        # As in a container, this worker has an address of its own and the same GPUs as the others.
        contained = client.sync(_start_worker, client.scheduler.address, host="127.0.0.2")
        try:
            await_seated(client)
            assert seats(client) == {("sim:0", "25%"): 2, ("sim:3", "50%"): 1}
        finally:
            client.sync(contained.close)

        # The restarted worker has not used its device yet, so it gets its own choice back too.
        client.unregister_worker_plugin("cudrv")
        assert seats(client) == {("sim", "60 MiB"): 1, (f"sim:{3 - ordinals[alone]}", "60 MiB"): 1}
        on_each(client, cudrv.device)
        with pytest.raises(cudrv.Error, match=r"has used device sim:\d already.*client.restart"):
            client.register_plugin(DevicePlugin(devices=[1]))
        with pytest.raises(cudrv.NoDeviceError, match=r"no device 7.*from 0 to 3"):
            client.register_plugin(DevicePlugin(devices=[7]))


async def _start_worker(scheduler, **options):
    return await distributed.Nanny(scheduler, nthreads=1, dashboard=False, env={"CUDRV_DEVICE": "sim"}, **options)


@pytest.mark.sim
def test_workers_that_each_call_another_gpu_number_0_share_nothing():
    """Slurm gives each job CUDA_VISIBLE_DEVICES=0."""

    def take_a_gpu_of_its_own():
        cudrv._driver.api.Api.uuid = lambda self, device: os.getpid().to_bytes(16)

    with cluster_of(2, env={"CUDRV_DEVICE": "sim", "CUDA_VISIBLE_DEVICES": "0"}) as client:
        client.register_plugin(DevicePlugin(devices=[0], memory_limit="8MiB"))
        assert seats(client) == {("sim:0", "4 MiB"): 2}
        client.run(take_a_gpu_of_its_own)
        client.register_plugin(DevicePlugin(devices=[0], memory_limit="8MiB"))
        assert seats(client) == {("sim:0", "8 MiB"): 2}


@pytest.mark.sim
def test_a_worker_that_is_known_by_a_host_name_gets_its_share():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with cluster_of(1, env={"CUDRV_DEVICE": "sim"}) as client:
        client.register_plugin(DevicePlugin(devices=[0], memory_limit="8MiB"))
        address = {"host": "127.0.0.1", "worker_port": port, "contact_address": f"tcp://localhost:{port}"}
        named = client.sync(_start_worker, client.scheduler.address, **address)
        try:
            await_seated(client)
            assert seats(client) == {("sim:0", "4 MiB"): 2}
        finally:
            client.sync(named.close)


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("nvidia-smi") is None, reason="needs nvidia-smi")
def test_the_uuid_is_the_one_that_nvidia_smi_shows():
    api = Api(libcuda.load())
    shown = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    assert api.uuid(api.device(0)).hex() in shown.replace("-", "")


def test_workers_in_one_process_share_its_device_and_the_whole_limit():
    started, own_limit = cudrv.device(), cudrv._config.settings().memory_limit
    with cluster_of(2, processes=False) as client:
        client.register_plugin(DevicePlugin(memory_limit="64MiB"))
        assert set(on_each(client, lambda: (os.getpid(), cudrv.device())).values()) == {(os.getpid(), started)}
        assert [limit for _, limit in seats(client)] == ["64 MiB"]
    await_changes()
    assert cudrv._config.settings().memory_limit == own_limit


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": 0}, TypeError, r"devices=\[0\]"),
        ({"devices": []}, ValueError, "Name at least one"),
        ({"devices": ["gpu"]}, ValueError, "'gpu' is not a device"),
        ({"memory_limit": "half"}, ValueError, "'half' is not a memory limit"),
    ],
)
def test_bad_options_are_refused_on_the_client(options, error, message):
    with pytest.raises(error, match=message):
        DevicePlugin(**options)


def test_a_new_share_never_holds_up_the_event_loop_behind_a_call(state):
    plugin, memory = DevicePlugin(), state._runtime.memory
    plugin._whole = cudrv._config.Limit(8 * MIB)
    with memory.lock.raw:  # as a call holds it while its kernel runs
        loop = threading.Thread(target=lambda: [plugin._take_share(serial, users=serial) for serial in (1, 2)])
        loop.start()
        loop.join(60)
        assert not loop.is_alive()
    await_changes()
    assert memory.table.limit == 4 * MIB


def test_a_plugin_that_is_replaced_during_a_call_still_restores_the_workers_own_limit(state):
    own_limit, call_begun = cudrv._config.settings().memory_limit, threading.Event()

    def long_call():
        with state._runtime.memory.lock.raw:
            call_begun.set()
            time.sleep(1)

    with cluster_of(2, processes=False) as client:
        client.register_plugin(DevicePlugin(memory_limit="64MiB"))
        threading.Thread(target=long_call).start()
        call_begun.wait()
        client.register_plugin(DevicePlugin())
        assert [limit for _, limit in seats(client)] == [str(own_limit or "90%")]
    await_changes()
    assert cudrv._config.settings().memory_limit == own_limit


def test_a_forked_worker_can_change_its_settings(python):
    result = python(
        """
        import os, cudrv.dask
        cudrv.dask._settings_thread().submit(int).result()
        if not os.fork():
            os._exit(cudrv.dask._settings_thread().submit(int, 7).result(30))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    )
    assert result.stdout == "7\n", result.stderr
