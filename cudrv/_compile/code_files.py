"""Reads files of compiled code: PTX, cubins and fatbins.

The driver takes an image with no length, and trusts the offsets in it. So every offset is checked here first, and
of a fatbin the driver gets only the one member that was checked.
"""

import ctypes
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from cudrv._compile import arch as arches
from cudrv._compile import nv_info, ptx
from cudrv._compile.arch import Arch
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

ELF, FATBIN = b"\x7fELF", b"\x50\xed\x55\xba"
CUDA_MACHINE = ("EM_CUDA", 190)  # an ELF header's e_machine, which not every pyelftools knows by name

_FATBIN_HEADER = struct.Struct("<6xHQ")  # its own size, and that of the members
# Its kind, the sizes of its header and its contents, their compressed size, architecture, flags and expanded size.
_MEMBER_HEADER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX_MEMBER, _CUBIN_MEMBER = 1, 2
_LZ4, _ZSTANDARD, _ONE_DEVICE, _ONE_FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_MOST_EXPANDED = 1 << 30
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45  # attributes in .nv.info
_IS_KERNEL = 0x10  # in a symbol's st_other


class Storage(NamedTuple):
    """A variable, as far as code with no types describes it."""

    size: int
    constant: bool


class Contents(NamedTuple):
    """What a cubin or PTX holds."""

    image: bytes  # for the driver
    arch: Arch
    kernels: dict[str, list[int]]  # by symbol, the size of each parameter
    variables: dict[str, Storage]
    prints: bool
    module: ptx.Module | None  # None for a cubin
    relocatable: bool = False


def is_ptx(data: bytes) -> bool:
    return not data.startswith((ELF, FATBIN, b"!<")) and bool(re.search(rb"^[ \t]*\.version\s", data, re.MULTILINE))


@contextmanager
def refusing_damage(label: str) -> Iterator[None]:
    """Turns whatever the readers make of a damaged file into an error that names it."""
    try:
        yield
    except (ELFError, ptx.PtxError, struct.error, ValueError, LookupError, OverflowError, AssertionError) as error:
        reraise_if_signalled(error)
        raise CompileError(f"{label} is truncated or damaged, so build or copy it again. {error}") from None


def _within(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise ValueError(f"It ends after {len(data)} bytes, but describes at least {start + size}.")
    return data[start : start + size]


def whole_elf(data: bytes) -> Any:
    """Open an ELF file with pyelftools. Raises ValueError if any of its parts lies beyond its end."""
    file: Any = ELFFile(io.BytesIO(data))
    _within(data, file["e_shoff"], file["e_shnum"] * file["e_shentsize"])
    _within(data, file["e_phoff"], file["e_phnum"] * file["e_phentsize"])
    for section in file.iter_sections():
        # In a relocatable cubin, memory that needs no contents has section types of NVIDIA's own.
        if section["sh_type"] != "SHT_NOBITS" and not re.fullmatch(
            r"\.nv[._].*(global|shared|local)(?!\.init).*", section.name
        ):
            _within(data, section["sh_offset"], section["sh_size"])
    return file


def read_cubin(data: bytes, label: str) -> Contents:
    file = whole_elf(data)
    if file["e_machine"] not in CUDA_MACHINE:
        raise CompileError(f"{label} holds code for the host, and is no cubin. Make one with `nvcc -cubin`.")
    sections = list(file.iter_sections())
    by_name = {section.name: section for section in sections}
    table = by_name[".symtab"]
    kernels, variables, prints = {}, {}, False
    for index, symbol in enumerate(table.iter_symbols()):
        prints |= symbol.name in ptx.PRINTING_FUNCTIONS
        if not isinstance(symbol["st_shndx"], int):
            continue
        home = sections[symbol["st_shndx"]].name
        other = data[table["sh_offset"] + index * table["sh_entsize"] + 5]  # pyelftools drops NVIDIA's bits of it
        if symbol["st_info"]["type"] == "STT_FUNC" and other & _IS_KERNEL:
            kernels[symbol.name] = _parameter_sizes(by_name[f".nv.info.{symbol.name}"].data())
        elif symbol["st_size"] and home in (".nv.global", ".nv.global.init", ".nv.constant3"):
            variables[symbol.name] = Storage(symbol["st_size"], home == ".nv.constant3")
    # Version 8 of the format moved the architecture to the second byte of the flags.
    number = file["e_flags"] >> 8 * (file["e_ident"]["EI_ABIVERSION"] >= 8) & 0xFF
    return Contents(data, Arch(number), kernels, variables, prints, None, file["e_type"] == "ET_REL")


def _parameter_sizes(section: bytes) -> list[int]:
    sizes = {
        words[1] & 0xFFFF: words[2] >> 18 if attribute == _PARAMETER else words[2] & 0xFFFF
        for attribute, words in nv_info.records(section)
        if attribute in (_PARAMETER, _LARGE_PARAMETER)
    }
    return [sizes[position] for position in range(len(sizes))]


def read_ptx(data: bytes) -> Contents:
    text = data.rstrip(b"\0").decode(errors="replace")
    if "\0" in text:
        raise ValueError("It holds NUL characters.")
    module = ptx.read(text)
    if not module.target:
        raise ValueError("It has no .target line.")
    variables = {
        name: Storage(each.size, each.space == "const") for name, each in module.variables.items() if each.has_storage
    }
    return Contents(
        text.encode() + b"\0",
        arches.parse(module.target[0])._replace(virtual=True),
        {name: [each.size for each in kernel.parameters] for name, kernel in module.kernels.items()},
        variables,
        module.prints,
        module,
    )


class Member(NamedTuple):
    """One architecture's code in a fatbin."""

    arch: Arch
    stored: bytes
    flags: int
    size: int  # once it is expanded

    def expanded(self) -> bytes:
        if not self.flags & (_LZ4 | _ZSTANDARD):
            return self.stored
        if self.size > _MOST_EXPANDED:
            raise ValueError(f"A part of it claims to have {self.size} bytes.")
        name = "liblz4.so.1" if self.flags & _LZ4 else "libzstd.so.1"
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            reraise_if_signalled(error)
            raise CompileError(
                f"The fatbin is compressed, and {name} was not found. Install it, or build with `nvcc --no-compress`."
            ) from None
        result = ctypes.create_string_buffer(self.size)
        if self.flags & _LZ4:
            size = library.LZ4_decompress_safe(self.stored, result, len(self.stored), self.size)
        else:
            size = library.ZSTD_decompress(
                result, ctypes.c_size_t(self.size), self.stored, ctypes.c_size_t(len(self.stored))
            )
        if size != self.size:
            raise ValueError(f"Its code for {self.arch} cannot be expanded.")
        return result.raw


def members(fatbin: bytes) -> list[Member]:
    offset, size = _FATBIN_HEADER.unpack_from(fatbin)
    end, found = offset + len(_within(fatbin, offset, size)), []
    while offset < end:
        kind, header, size, compressed, number, flags, expanded = _MEMBER_HEADER.unpack_from(fatbin, offset)
        if header < _MEMBER_HEADER.size:
            raise ValueError(f"The header at byte {offset} is too short.")
        stored = _within(fatbin, offset + header, size)
        if kind in (_PTX_MEMBER, _CUBIN_MEMBER):
            suffix = "a" if flags & _ONE_DEVICE else "f" if flags & _ONE_FAMILY else ""
            found.append(
                Member(Arch(number, suffix, kind == _PTX_MEMBER), stored[: compressed or size], flags, expanded)
            )
        offset += header + size
    return found


def read(data: bytes, label: str, device: Arch) -> Contents:
    """Read the code in a file that suits `device`. A virtual device, such as the simulator, takes only PTX."""

    def choose(offered: list[Arch]) -> int:
        usable = [each for each in offered if each.runs_on(device) and each.virtual >= device.virtual]
        if usable:
            return offered.index(arches.best(usable))
        has = f"only code for {', '.join(map(str, offered))}" if offered else "no cubin and no PTX"
        if device.virtual:
            raise CompileError(
                f"{label} has {has}, but the simulator and the checks need PTX. "
                f"Build it with `nvcc -ptx -arch={device}`, and load that file."
            )
        raise CompileError(f"{label} has {has}, which cannot run on {device}. Build it with `nvcc -arch={device}`.")

    with refusing_damage(label):
        if data.startswith(FATBIN):
            found = members(data)
            data = found[choose([each.arch for each in found])].expanded()
        if not (data.startswith(ELF) or is_ptx(data)):
            raise CompileError(f"{label} is not a cubin, a fatbin or PTX. Make one with `nvcc -cubin` or `nvcc -ptx`.")
        contents = read_cubin(data, label) if data.startswith(ELF) else read_ptx(data)
    choose([contents.arch])
    return contents
