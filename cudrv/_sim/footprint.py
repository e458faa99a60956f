"""What a kernel needs of a multiprocessor: from its PTX and, where there is one, its cubin."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from cudrv._compile import nv_info
from cudrv._sim import devices, elf

if TYPE_CHECKING:  # a cache hit imports this module, and has no use for the reader
    from cudrv._compile import ptx

_FRAME_SIZE, _REGISTERS = 0x11, 0x2F
_USUAL_REGISTERS = 32


class Footprint(NamedTuple):
    shared_bytes: int
    local_bytes: int
    registers: int
    max_threads: int
    cluster: list[int] | None


def _records(cubin: elf.File, name: str) -> Iterator[tuple[int, list[int]]]:
    return nv_info.records(cubin.sections[name].data if name in cubin.sections else b"")


def measure(kernels: Sequence[tuple["ptx.Function", int]], cubin: elf.File) -> Iterator[Footprint]:
    """Each kernel comes with the bytes of its shared variables, of which the assembler may have dropped some."""
    general = {
        (cubin.symbols[words[0]], attribute): words[1]
        for attribute, words in _records(cubin, ".nv.info")
        if attribute in (_FRAME_SIZE, _REGISTERS)
    }
    for kernel, shared_bytes in kernels:
        if cubin.sections:
            section = cubin.sections.get(f".nv.shared.{kernel.name}")
            shared_bytes = max(section.size - devices.RESERVED_SHARED, 0) if section else 0
        registers = general.get((kernel.name, _REGISTERS), _USUAL_REGISTERS)
        bound = prod(kernel.directives.get("maxntid", [devices.MAX_THREADS]))
        cluster = kernel.directives.get("reqnctapercluster")
        yield Footprint(
            shared_bytes,
            general.get((kernel.name, _FRAME_SIZE), 0),
            registers,
            min(bound, devices.MAX_THREADS, devices.threads_for_registers(registers)),
            [*cluster, 1, 1][:3] if cluster else None,
        )
