"""Measures what a kernel needs of a multiprocessor, from its PTX and, where there is one, its cubin."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from cudrv._compile import code_files, nv_info, ptx
from cudrv._sim import devices
from cudrv._sim.image import Footprint

_FRAME_SIZE, _REGISTERS = 0x11, 0x2F  # attributes in .nv.info
_USUAL_REGISTERS = 32


def _resource_counts(sections: dict[str, Any]) -> dict[tuple[str, int], int]:
    """Return each function's frame size and number of registers, by its symbol and the attribute."""
    if ".nv.info" not in sections:
        return {}
    return {
        (sections[".symtab"].get_symbol(words[0]).name, attribute): words[1]
        for attribute, words in nv_info.records(sections[".nv.info"].data())
        if attribute in (_FRAME_SIZE, _REGISTERS)
    }


def measure(kernels: Sequence[tuple[ptx.Function, int]], image: bytes) -> Iterator[Footprint]:
    """Give a footprint for each kernel in `image`, which is a cubin or PTX.

    Each kernel comes with the bytes of its shared variables. A cubin's own figure replaces that, since the assembler
    may have dropped some of them.
    """
    is_cubin = image.startswith(code_files.ELF)
    sections = {each.name: each for each in code_files.whole_elf(image).iter_sections()} if is_cubin else {}
    counts = _resource_counts(sections)
    for kernel, shared_bytes in kernels:
        if is_cubin:
            section = sections.get(f".nv.shared.{kernel.name}")
            shared_bytes = 0 if section is None else max(section["sh_size"] - devices.RESERVED_SHARED, 0)
        registers = counts.get((kernel.name, _REGISTERS), _USUAL_REGISTERS)
        bound = prod(kernel.directives.get("maxntid", [devices.MAX_THREADS]))
        cluster = kernel.directives.get("reqnctapercluster")
        yield Footprint(
            shared_bytes,
            counts.get((kernel.name, _FRAME_SIZE), 0),
            registers,
            min(bound, devices.MAX_THREADS, devices.threads_for_registers(registers)),
            [*cluster, 1, 1][:3] if cluster else None,
        )
