import re

import pytest

import cudrv
from cudrv._cli import main
from cudrv._driver import libcuda
from cudrv._sim import DeviceSpec, Simulator


def rows(output):
    """The text beside each label; the last, where a label repeats."""
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", output, re.MULTILINE))


def test_it_shows_versions_compilers_and_settings(interpreter):
    result = interpreter("-m", "cudrv", "info", CUDRV_MEMORY_LIMIT="1024mib", CUDRV_FLAGS=None, CXX=None)
    assert result.returncode == 0, result.stderr
    shown = rows(result.stdout)
    assert shown["cudrv"].startswith(cudrv.__version__)
    assert re.fullmatch(r"1[23]\.\d+, /.*libnvrtc.*", shown["NVRTC"])
    assert "include" in result.stdout.partition("  headers")[2]
    assert re.fullmatch(r"/.*\+\+ \(for the simulator\)", shown["C++"])
    assert (shown["CUDRV_MEMORY_LIMIT"], shown["CUDRV_FLAGS"]) == ("1 GiB", "none (default)")


@pytest.mark.gpu
def test_it_shows_the_real_gpu(command):
    device, shown = cudrv.device(), rows(command("info").stdout)
    assert shown[f"GPU {device.ordinal}"].startswith("{}, sm_{}{}, ".format(device.name, *device.compute_capability))
    assert shown["in use"] == f"GPU {device.ordinal}"


@pytest.mark.parametrize(
    ("choice", "label", "expected"),
    [(None, "in use", "GPU 1"), (0, "in use", "GPU 0"), (5, "GPU", "no device 5"), ("sim", "in use", "the simulator")],
)
def test_it_lists_every_device_and_the_one_in_use(monkeypatch, capsys, choice, label, expected):
    library = Simulator(2**30, [DeviceSpec((8, 6)), DeviceSpec((9, 0))])
    monkeypatch.setattr(libcuda, "load", lambda: library)
    settings = cudrv._config.changed({"device": choice})
    monkeypatch.setattr(cudrv._config, "settings", lambda: settings)
    assert main(["info"]) == 0
    monkeypatch.undo()
    shown = rows(capsys.readouterr().out)
    assert shown["driver"] == "supports CUDA 13.0"
    assert shown["GPU 0"] == "cudrv simulator, sm_86, 1 GiB, 4 multiprocessors"
    assert "sm_90" in shown["GPU 1"]
    assert expected in shown[label]
    assert library.calls["cuDevicePrimaryCtxRetain"] == 0


def test_it_says_how_to_get_what_is_missing(command, no_driver, no_nvrtc):
    result = command("info", prelude=f"{no_driver}\n{no_nvrtc}", CXX="absent++", CUDRV_DEVICE=None)
    assert result.returncode == 0, result.stderr
    shown = rows(result.stdout)
    assert re.search("Install the driver.*CUDRV_DEVICE=sim", shown["GPU"])
    assert re.search(r"not found.*pip install .*cuda-toolkit", shown["NVRTC"])
    assert "apt install g++" in shown["C++"]


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [("CUDRV_MEMORY_LIMIT", "lots", "such as '8GiB'"), ("CUDRV_DEVISE", "sim", "Did you mean CUDRV_DEVICE?")],
)
def test_a_bad_setting_is_explained_beside_all_the_rest(command, variable, value, advice):
    result = command("info", **{variable: value})
    assert (result.returncode, result.stderr) == (1, "")
    shown = rows(result.stdout)
    assert shown[variable] == value
    assert advice in shown["error"]
    assert "libnvrtc" in shown["NVRTC"]


def test_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"^    (\w+)  ", capsys.readouterr().out, re.MULTILINE)
    assert listed == ["info", "demo", "embed", "cache", "trace"]
