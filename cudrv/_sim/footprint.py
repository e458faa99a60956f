"""What a kernel needs of a multiprocessor: exact where there is a cubin, else estimated from host code."""

import re
import struct
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from cudrv._compile import declarations
from cudrv._sim import devices, elf

# A record of a cubin's .nv.info sections is a format, an attribute, and a value or a length with data.
_RECORD = struct.Struct("<BBH")
_FORMAT_WITH_DATA = 4
_MAX_THREADS, _FRAME_SIZE, _REGISTERS, _CLUSTER = 0x05, 0x11, 0x2F, 0x3D


class Footprint(NamedTuple):
    shared_bytes: int
    local_bytes: int = 0
    registers: int = 32
    max_threads: int = devices.MAX_THREADS
    cluster: list[int] | None = None


def _records(cubin: elf.File, name: str) -> Iterator[tuple[int, list[int]]]:
    data = cubin.sections[name].data if name in cubin.sections else b""
    offset = 0
    while offset < len(data):
        form, attribute, length = _RECORD.unpack_from(data, offset)
        offset += _RECORD.size
        if form == _FORMAT_WITH_DATA:
            yield attribute, list(struct.unpack_from(f"<{length // 4}I", data, offset))
            offset += length


def from_cubin(cubin: elf.File, symbol: str) -> Footprint:
    own = dict(_records(cubin, f".nv.info.{symbol}"))
    general = {
        attribute: words[1]
        for attribute, words in _records(cubin, ".nv.info")
        if attribute in (_FRAME_SIZE, _REGISTERS) and cubin.symbols[words[0]].name == symbol
    }
    shared = cubin.sections.get(f".nv.shared.{symbol}")
    registers = general.get(_REGISTERS, 32)
    bound = prod(own.get(_MAX_THREADS, [devices.MAX_THREADS]))
    return Footprint(
        max(shared.size - devices.RESERVED_SHARED, 0) if shared else 0,
        general.get(_FRAME_SIZE, 0),
        registers,
        min(bound, devices.MAX_THREADS, devices.threads_for_registers(registers)),
        own.get(_CLUSTER),
    )


def constant_bytes(cubin: elf.File) -> int:
    bank = cubin.sections.get(".nv.constant3")
    return bank.size if bank else 0


def from_host_code(code: elf.File, name: str) -> Footprint:
    """Counts the `__shared__` variables in the kernel's own body, of its largest instance."""
    base = declarations.base_name(name)
    by_instance: dict[str, int] = {}
    for symbol in code.symbols:
        if symbol.kind == elf.THREAD_LOCAL and symbol.name.startswith("_ZZ") and f"{len(base)}{base}" in symbol.name:
            instance = re.sub(r"(.*)E\d.*", r"\1", symbol.name)  # less the variable's own name
            by_instance[instance] = by_instance.get(instance, 0) + symbol.size
    return Footprint(min(max(by_instance.values(), default=0), devices.DEFAULT_SHARED))
