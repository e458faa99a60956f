"""GPU architectures, and which code runs on which."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# The GPUs that are part of a system on a chip: Jetson's (Thor is 10.1 in CUDA 12, and 11.0 later) and DGX Spark's.
# NVIDIA promises that a cubin runs on later GPUs of its major architecture only among desktop GPUs.
_INTEGRATED = {53, 62, 72, 87, 101, 110, 121}
_THOR = 101  # it is outside the family of sm_100f, whereas DGX Spark is in that of sm_120f


class Arch(NamedTuple):
    number: int  # 90 for compute capability 9.0
    suffix: str = ""  # "a": this exact device; "f": its family
    virtual: bool = False  # PTX, for the driver to finish

    def __str__(self) -> str:
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    def runs_on(self, device: "Arch") -> bool:
        """Can code that was built for this architecture run on a GPU of the architecture `device`?"""
        if self.suffix == "a":
            return self.number == device.number
        if self.virtual and not self.suffix:
            return self.number <= device.number
        if {self.number, device.number} & ({_THOR} if self.suffix else _INTEGRATED):
            return self.number == device.number
        return self.number // 10 == device.number // 10 and self.number <= device.number

    def loads_on(self, driver_version: int, compiler: tuple[int, ...]) -> bool:
        """Can the driver load this code? A cubin needs one of its major version, and PTX one as new as its compiler."""
        major, minor = compiler
        return 1000 * major + 10 * minor * self.virtual <= driver_version


def best(usable: Iterable[Arch]) -> Arch:
    """Choose among code that can all run on one device: a cubin before PTX, then the newest and most specific."""
    return max(usable, key=lambda each: (not each.virtual, each.number, each.suffix))


def show_driver(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def newest_ptx(driver_version: int) -> tuple[int, int]:
    """Return the newest version of PTX that a driver takes.

    CUDA 12.4 brought PTX 8.4, and so on. But 12.6 brought none, so the later releases of 12 are one behind.
    """
    major, minor = driver_version // 1000, driver_version % 1000 // 10
    return major - 4, minor - (major == 12 and minor >= 6)


def parse(text: str) -> Arch:
    match = isinstance(text, str) and re.fullmatch(r"(sm|compute)_([1-9][0-9]{1,2})([af]?)", text)
    if not match:
        raise ValueError(f"{text!r} is not a GPU architecture. Give one such as 'sm_90', 'sm_90a' or 'compute_90'.")
    return Arch(int(match[2]), match[3], match[1] == "compute")
