"""The simulator's counterpart of a cubin: host code, and what the driver must know about it.

Every image carries the executor that it was built against. So one found in the disk cache loads without a
compiler.
"""

import json
import struct
import zlib
from typing import NamedTuple

_MAGIC = b"cudrvsim"
_HEADER = struct.Struct("<8sIIII")  # magic, checksum of the rest, and the lengths of its three parts


class Footprint(NamedTuple):
    """What a kernel needs of a multiprocessor."""

    shared_bytes: int
    local_bytes: int
    registers: int
    max_threads: int
    cluster: list[int] | None


class KernelInfo(NamedTuple):
    name: str
    symbol: str
    parameter_sizes: list[int]
    parameter_format: str  # for `struct`, which packs their bytes with the padding between them
    pointers: list[int]  # positions of the parameters that are pointers
    dynamic_start: int  # the address of its dynamic shared memory
    uses_heap: bool
    refusal: str  # why the simulator cannot run it, or ""
    footprint: Footprint


class Image(NamedTuple):
    kernels: list[KernelInfo]  # in the order of the module's table
    variables: dict[str, int]  # sizes by symbol, in the order in which they follow there
    constant_bytes: int
    code: bytes
    executor: bytes

    def encode(self) -> bytes:
        description = json.dumps(self[:3]).encode()
        body = description + self.code + self.executor
        return _HEADER.pack(_MAGIC, zlib.crc32(body), len(description), len(self.code), len(self.executor)) + body


def decode(data: bytes) -> Image | None:
    """Read an image. Return None if the data is anything else, or is damaged."""
    if len(data) < _HEADER.size:
        return None
    magic, checksum, described, code_size, executor_size = _HEADER.unpack_from(data)
    body = data[_HEADER.size :][: described + code_size + executor_size]
    if magic != _MAGIC or zlib.crc32(body) != checksum:
        return None
    kernels, variables, constant_bytes = json.loads(body[:described])
    return Image(
        [KernelInfo._make([*fields, Footprint(*needs)]) for *fields, needs in kernels],
        variables,
        constant_bytes,
        body[described : described + code_size],
        body[described + code_size :],
    )
