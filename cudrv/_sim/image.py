"""The simulator's counterpart of a cubin: host code, and what the driver must know about it.

Every image carries the executor that it was built against. So one found in the disk cache, or in an
embedded module, loads without a compiler.
"""

import json
import struct
import zlib
from typing import NamedTuple

from cudrv._sim.footprint import Footprint

_MAGIC = b"cudrvsim"
_HEADER = struct.Struct("<8sIIII")  # magic, checksum of the rest, and the lengths of its three parts


class KernelInfo(NamedTuple):
    name: str
    symbol: str
    parameter_sizes: list[int]
    pointers: list[int]  # positions of the parameters that are pointers
    footprint: Footprint


class SharedLayout(NamedTuple):
    """Offsets in the module's thread-local storage, which is where `__shared__` variables live."""

    anchor: int  # of the built-in variables, whose address the module can tell
    static_end: int  # where dynamic shared memory starts, if `dynamic`
    dynamic: bool


class Image(NamedTuple):
    kernels: list[KernelInfo]  # in the order of the module's entry table
    variables: list[str]  # symbols, in the order of its variable table
    constant_bytes: int
    layout: SharedLayout
    code: bytes
    executor: bytes

    def encode(self) -> bytes:
        description = json.dumps(self[:4]).encode()
        body = description + self.code + self.executor
        return _HEADER.pack(_MAGIC, zlib.crc32(body), len(description), len(self.code), len(self.executor)) + body


def decode(data: bytes) -> Image | None:
    """None for anything but an intact image."""
    if len(data) < _HEADER.size:
        return None
    magic, checksum, described, code_size, executor_size = _HEADER.unpack_from(data)
    body = data[_HEADER.size :][: described + code_size + executor_size]
    if magic != _MAGIC or zlib.crc32(body) != checksum:
        return None
    kernels, variables, constant_bytes, layout = json.loads(body[:described])
    return Image(
        [
            KernelInfo(name, symbol, sizes, pointers, Footprint(*needs))
            for name, symbol, sizes, pointers, needs in kernels
        ],
        variables,
        constant_bytes,
        SharedLayout(*layout),
        body[described : described + code_size],
        body[described + code_size :],
    )
