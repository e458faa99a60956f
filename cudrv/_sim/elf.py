"""Just enough of ELF64 to read CUDA's cubins."""

import struct
from typing import NamedTuple

_TABLE_PLACE = struct.Struct("<40xQ10xHHH")
_SECTION = struct.Struct("<II16xQQI")
_SYMBOL = struct.Struct("<I20x")
_SYMBOL_TABLE, _NO_BITS = 2, 8


class Section(NamedTuple):
    size: int
    data: bytes


class File(NamedTuple):
    sections: dict[str, Section]
    symbols: list[str]  # by index


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode(errors="replace")


def parse(data: bytes) -> File:
    """Anything but ELF, such as PTX, gives an empty file."""
    if not data.startswith(b"\x7fELF"):
        return File({}, [])
    table, stride, count, names_index = _TABLE_PLACE.unpack_from(data)
    headers = [_SECTION.unpack_from(data, table + index * stride) for index in range(count)]
    contents = [b"" if kind == _NO_BITS else data[start : start + size] for _, kind, start, size, _ in headers]
    file = File({}, [])
    for (name, kind, _, size, link), content in zip(headers, contents, strict=True):
        file.sections[_string(contents[names_index], name)] = Section(size, content)
        if kind == _SYMBOL_TABLE:
            file.symbols.extend(_string(contents[link], offset) for (offset,) in _SYMBOL.iter_unpack(content))
    return file
