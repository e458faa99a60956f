"""The driver's head start gives back what it takes, however slow the driver is and however the block ends."""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import pytest

from cudrv._driver import early


class Library:
    def __init__(self, devices):
        self.devices = devices
        self.may_answer = threading.Event()
        self.calls = []

    def cuInit(self, _flags):
        self.may_answer.wait(30)
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = self.devices
        return 0

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return ordinal >= self.devices

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1
        self.calls.append(("retain", device.value))

    def cuDevicePrimaryCtxRelease_v2(self, device):
        self.calls.append(("release", device.value))


@pytest.mark.parametrize("ending", ["returns", "raises"])
@pytest.mark.parametrize("driver", ["quick", "slow"])
@pytest.mark.parametrize(("devices", "ordinal", "used"), [(1, None, 0), (2, 1, 1), (2, None, None), (1, 5, None)])
def test_it_retains_only_the_device_to_be_used_and_releases_it(monkeypatch, devices, ordinal, used, driver, ending):
    library = Library(devices)
    monkeypatch.setattr(early, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _name: library}))
    if driver == "quick":
        library.may_answer.set()
    with contextlib.suppress(KeyboardInterrupt), early.head_start(ordinal):
        threading.Timer(0.01, library.may_answer.set).start()
        if ending == "raises":
            raise KeyboardInterrupt
    assert library.calls == ([] if used is None else [("retain", used), ("release", used)])
