"""The records in a cubin's .nv.info sections, which describe its kernels to the driver."""

import struct
from collections.abc import Iterator

_RECORD = struct.Struct("<BBH")  # a format, an attribute, and a value or the length of the data that follows
_FORMAT_WITH_DATA = 4


def records(section: bytes) -> Iterator[tuple[int, list[int]]]:
    """The attribute and the 32-bit words of each record that has data."""
    offset = 0
    while offset < len(section):
        form, attribute, length = _RECORD.unpack_from(section, offset)
        offset += _RECORD.size
        if form == _FORMAT_WITH_DATA:
            yield attribute, list(struct.unpack_from(f"<{length // 4}I", section, offset))
            offset += length
