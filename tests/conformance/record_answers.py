"""Prints the checksum of each case's outputs. After a change to the cases or the inputs, run this on an H100 or H200:

python tests/conformance/record_answers.py > tests/conformance/gpu_answers.txt
"""

import sys
import zlib

from instruction_cases import EXACT
from instruction_runner import run
from texture_cases import TEXTURES

import cudrv

FAMILIES = [*EXACT, "textures"]


def checksums(family):
    cases = EXACT.get(family, TEXTURES)
    outputs = [case() for case in cases.values()] if family == "textures" else run(list(cases.values()))
    return {name: f"{zlib.crc32(rows):08x}" for name, rows in zip(cases, outputs, strict=True)}


if __name__ == "__main__":
    device = cudrv.device()
    if device.name == "cudrv simulator" or device.compute_capability != (9, 0):
        sys.exit(f"The answers must come from a GPU of compute capability 9.0, and the device is {device.name}.")
    print(f"# Recorded on an {device.name} by record_answers.py.")
    for family in FAMILIES:
        for name, checksum in checksums(family).items():
            print(checksum, name)
