"""`cudrv demo`: runs the heat diffusion job, checks it against NumPy and saves a picture."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cudrv import _config, _demo
from cudrv._api import runtime
from cudrv._errors import Error, NoDeviceError

_TOLERANCE = 1e-4  # a GPU fuses multiply-adds, so its last bits differ from NumPy's
_SMALLEST = 16


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "demo",
        help="run a heat diffusion job, check it against NumPy and save a picture",
        description="Spread heat through a plate, on the GPU or, if there is none, on the simulator.",
    )
    add = parser.add_argument
    add("--size", type=int, metavar="N", help="cells along a side (default: 768, or 384 on the simulator)")
    add("--steps", type=int, metavar="N", help="time steps (default: enough for the heat to spread)")
    add("-o", "--output", type=Path, default="heat.png", metavar="FILE", help="the picture (default: heat.png)")
    parser.set_defaults(func=_run_demo)


def _run_demo(args: argparse.Namespace) -> int:
    _check(args)
    simulated = _start_device()
    size = args.size or (384 if simulated else 768)
    steps = args.steps or max(size * size // 200, 1)
    print(f"Heat diffusion: {size} x {size} cells, {steps} steps.", flush=True)
    heat = _demo.Heat(size)
    heat.compile()
    before = runtime.stats()
    plate, seconds = _timed("cudrv", heat.on_device, steps)
    after = runtime.stats()
    expected, numpy_seconds = _timed("NumPy", heat.with_numpy, steps)

    difference = float(np.abs(plate - expected).max())
    if not difference <= _TOLERANCE:
        raise Error(f"The result differs from NumPy's by {difference:.1e}. Report this, with `cudrv info`'s output.")
    print(f"The result matches NumPy's (largest difference {difference:.1e}).")
    print(
        f"{after.launches - before.launches} launches needed {after.uploads - before.uploads} uploads "
        f"and {after.downloads - before.downloads} downloads."
    )
    if not simulated:
        print(f"The GPU took {seconds:.3f} s and NumPy {numpy_seconds:.3f} s.")
    print(f"Saved {_save(_demo.colours(plate), args.output)}")
    return 0


def _check(args: argparse.Namespace) -> None:
    if args.size is not None and args.size < _SMALLEST:
        raise ValueError(f"--size is {args.size}. Give at least {_SMALLEST}.")
    if args.steps is not None and args.steps < 1:
        raise ValueError(f"--steps is {args.steps}. Give at least 1.")
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".ppm"):
        raise ValueError(f"Cannot save a picture as {args.output}. Give a name that ends in .png, .jpg or .ppm.")
    if not args.output.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {args.output}: there is no directory {args.output.parent}.")


def _start_device() -> bool:
    """Says which device runs the job, and returns whether it is simulated."""
    choice = _config.settings().device
    try:
        device = runtime.device()
    except NoDeviceError as error:
        if choice.ordinal is not None:  # the user asked for this one
            raise
        print(f"{str(error).partition('. ')[0]}.")
        print("There is no GPU, so this runs on the simulator, which says nothing about speed.")
        runtime.configure(device="sim")
        return True
    if choice.simulated:
        print(f"CUDRV_DEVICE={choice}, so this runs on the simulator, which says nothing about speed.")
    else:
        print(f"Running on GPU {device.ordinal}: {device.name}.")
    return choice.simulated


def _timed(
    label: str, job: Callable[[int, Callable[[int], object]], _demo.Plate], steps: int
) -> tuple[_demo.Plate, float]:
    with _progress(label, steps) as report:
        start = time.perf_counter()
        return job(steps, report), time.perf_counter() - start


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    try:
        from tqdm import tqdm
    except ImportError:
        pass
    else:
        with tqdm(desc=label, total=total, unit="step") as bar:
            yield bar.update
        return

    done = 0

    def report(steps: int) -> None:
        nonlocal done
        before, done = done, done + steps
        if 10 * before // total < 10 * done // total:
            print(f"\r{label}: {done}/{total} steps", end="\n" if done == total else "", file=sys.stderr, flush=True)

    yield report


def _save(pixels: NDArray[np.uint8], path: Path) -> Path:
    try:
        from PIL import Image
    except ImportError:
        if path.suffix.lower() != ".ppm":
            print(f"Saving {path.name} needs Pillow (pip install pillow), so the picture is a PPM file.")
            path = path.with_suffix(".ppm")
        path.write_bytes(b"P6 %d %d 255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes())
    else:
        Image.fromarray(pixels).save(path)
    return path
