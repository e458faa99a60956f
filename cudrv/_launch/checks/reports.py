"""The errors for what a checked launch found."""

from collections.abc import Sequence
from typing import Any

from cudrv._compile.model import Checks, Site
from cudrv._errors import BoundsError, RaceError
from cudrv._launch.checks.regions import Region

_NULL_PAGE = 1 << 24  # an address below this is an offset from a null pointer
_NOUNS = {"read": "read", "wrote": "write", "updated": "atomic update"}


def _thread(record: Any) -> str:
    return f"block {tuple(record['block'].tolist())}, thread {tuple(record['thread'].tolist())}"


def _line(site: Site) -> str:
    if not site.line:
        return "at an unknown line (embed the module with -lineinfo to see it)"
    return f"at {site.line}:\n    {site.text}" if site.text else f"at {site.line}"


def _element(region: Region, address: int, size: int) -> str:
    """The first element of the access that is outside the array, if any is."""
    index, length = (address - region.start) // region.itemsize, region.nbytes // region.itemsize
    if index < length and address + size > region.start + region.nbytes:
        index = length
    parameter = region.parameter
    name = "an array in uses" if parameter is None else f"parameter {parameter.position} ({parameter.declared})"
    return f"index {index} of {name}, whose length is {length}"


def _place(site: Site, fault: Any, checks: Checks, extents: Sequence[Region | None], parameters: Sequence[Any]) -> str:
    address, offset, extent = int(fault["address"]), int(fault["offset"]), int(fault["extent"])

    def distance(region: Region) -> int:
        return max(region.start - address, address - region.start - region.nbytes)

    nearest = min(filter(None, (extents[index] for index in site.words)), key=distance, default=None)
    if site.variable and (nearest is None or abs(offset) < distance(nearest)):
        if extent % site.size or offset % site.size or site.space == "local":
            return f"byte {offset} of {site.variable}, whose size is {extent} bytes"
        unit = f"in units of {site.size} bytes"  # PTX does not say what the elements are
        return f"index {offset // site.size} of {site.variable}, whose length is {extent // site.size} ({unit})"
    if nearest is not None:
        return _element(nearest, address, site.size)
    if site.space == "shared":
        return f"address {address:#x} of shared memory, which is past its end"
    if address >= _NULL_PAGE:
        return f"address {address:#x}, which is in no argument, variable or allocation"
    if len(site.words) == 1 and (parameter := parameters[checks.words[site.words[0]][0]]).pointer:
        index = address // parameter.element.size
        return f"index {index} of parameter {parameter.position} ({parameter.declared}), which is None or has length 0"
    return f"address {address:#x}, through a null pointer"


def bounds_error(
    kernel: str, header: Any, checks: Checks, extents: Sequence[Region | None], parameters: Sequence[Any]
) -> BoundsError:
    fault, others = header["fault"], int(header["faults"]) - 1
    site = checks.sites[fault["site"]]
    place = _place(site, fault, checks, extents, parameters)
    if fault["address"] % site.size:
        place = f"{site.size} bytes at an address that is no multiple of {site.size}: {place}"
    return BoundsError(
        f"{kernel} {site.verb} {place}, in {_thread(fault)}, {_line(site)}\n"
        f"That access{f' and {others} more were' if others else ' was'} suppressed, so the results may be wrong, but "
        "the device is still usable."
    )


def race_error(kernel: str, race: Any, checks: Checks, given: Sequence[Region]) -> RaceError:
    address, sites = int(race["address"]), [checks.sites[side["site"]] for side in race["sides"]]
    region = next((each for each in given if each.start <= address < each.start + each.nbytes), None)
    place = sites[1].variable or sites[0].variable or ("shared memory" if race["shared"] else f"address {address:#x}")
    sides = [
        f"  the {_NOUNS[site.verb]} by {_thread(side)}, {_line(site)}"
        for site, side in zip(sites, race["sides"], strict=True)
    ]
    if (race["sides"]["block"][0] == race["sides"]["block"][1]).all():
        advice = "Put __syncthreads() between them (or __syncwarp(), within a warp), or make both atomic."
    else:
        advice = (
            "Blocks run in any order. Make both atomic, write to another array, split the kernel into two launches, "
            "or signal with __threadfence() and then an atomic."
        )
    heading = f"{kernel} has a race on {_element(region, address, 1) if region else place}. Nothing orders"
    return RaceError("\n".join([heading, sides[0], f"  and {sides[1].lstrip()}", advice]))
