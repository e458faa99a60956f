"""Just enough of ELF64 to read our own object files and CUDA's cubins."""

import struct
from typing import NamedTuple

_TABLE_PLACE = struct.Struct("<40xQ10xHHH")
_SECTION = struct.Struct("<IIQ8xQQI")
_SYMBOL = struct.Struct("<IBxHQQ")
_SYMBOL_TABLE, _NO_BITS = 2, 8
_WRITEABLE = 1

OBJECT, THREAD_LOCAL = 1, 6


class Section(NamedTuple):
    name: str
    size: int
    data: bytes
    writeable: bool


class Symbol(NamedTuple):
    name: str
    kind: int
    section: Section | None  # None where it is undefined
    value: int
    size: int


class File(NamedTuple):
    sections: dict[str, Section]
    symbols: list[Symbol]  # by index


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode(errors="replace")


def parse(data: bytes) -> File:
    table, stride, count, names_index = _TABLE_PLACE.unpack_from(data)
    headers = [_SECTION.unpack_from(data, table + index * stride) for index in range(count)]
    contents = [b"" if kind == _NO_BITS else data[start : start + size] for _, kind, _, start, size, _ in headers]
    sections = [
        Section(_string(contents[names_index], name), size, content, bool(flags & _WRITEABLE))
        for (name, _, flags, _, size, _), content in zip(headers, contents, strict=True)
    ]
    symbols = [
        Symbol(
            _string(contents[link], name),
            info & 15,
            sections[place] if 0 < place < count else None,
            value,
            size,
        )
        for (_, kind, _, _, _, link), content in zip(headers, contents, strict=True)
        if kind == _SYMBOL_TABLE
        for name, info, place, value, size in _SYMBOL.iter_unpack(content)
    ]
    return File({section.name: section for section in sections}, symbols)
