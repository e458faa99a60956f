import numpy as np
import pytest

import cudrv
from cudrv import _demo
from cudrv._cli import main

SMALL = ("demo", "--size", "96", "--steps", "45")


def test_it_checks_its_result_and_saves_a_picture(command, tmp_path, pytestconfig):
    image = pytest.importorskip("PIL.Image")
    result = command(*SMALL)
    assert result.returncode == 0, result.stderr
    assert ("runs on the simulator" if pytestconfig.no_gpu else cudrv.device().name) in result.stdout
    assert "matches NumPy's" in result.stdout
    assert "45 launches needed 3 uploads" in result.stdout
    assert "45/45" in result.stderr
    with image.open(tmp_path / "heat.png") as picture:
        assert (picture.format, picture.size) == ("PNG", (96, 96))
        assert len(picture.getcolors(96 * 96)) > 100


def test_it_needs_no_gpu_and_no_extras(command, tmp_path, no_driver):
    prelude = f"{no_driver}\nsys.modules['tqdm'] = sys.modules['PIL'] = None"
    result = command(*SMALL, prelude=prelude, CUDRV_DEVICE=None)
    assert result.returncode == 0, result.stderr
    assert "There is no GPU, so this runs on the simulator" in result.stdout
    assert "pip install pillow" in result.stdout
    assert "45/45 steps" in result.stderr
    header, _, pixels = (tmp_path / "heat.ppm").read_bytes().partition(b"\n")
    assert (header, len(pixels)) == (b"P6 96 96 255", 96 * 96 * 3)


def test_a_gpu_that_was_asked_for_is_not_replaced(command, no_driver):
    result = command(*SMALL, prelude=no_driver, CUDRV_DEVICE="0")
    assert result.returncode == 1
    assert result.stderr.startswith("cudrv: No usable GPU")


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_a_wrong_result_fails(monkeypatch, tmp_path, capsys, error):
    right = _demo.Heat.on_device
    monkeypatch.setattr(_demo.Heat, "on_device", lambda *arguments: right(*arguments) + np.float32(error))
    assert main([*SMALL, "-o", str(tmp_path / "heat.png")]) == 1
    assert "differs from NumPy's" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_plate_too_large_for_the_host_is_an_error(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(_demo, "Heat", lambda size: np.empty(1 << 60, np.uint8))
    assert main([*SMALL, "-o", str(tmp_path / "heat.png")]) == 1
    assert capsys.readouterr().err.startswith("cudrv: Unable to allocate")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "0"], "Give at least 16"),
        (["--steps", "-1"], "Give at least 1"),
        (["-o", "heat.txt"], "ends in .png"),
        (["-o", "absent/heat.png"], "there is no directory absent"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(capsys, arguments, message):
    assert main(["demo", *arguments]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
