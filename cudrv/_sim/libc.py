"""The C library's page and loader calls, which Python's own wrappers tie to an object's life."""

import ctypes
import itertools
import mmap
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

PAGE = mmap.PAGESIZE
_MAP_FIXED = 0x10
_MS_ASYNC = _MFD_CLOEXEC = 1
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = c_void_p(-1).value

_libc = ctypes.CDLL(None)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _libc))  # too brief to be worth dropping the GIL


_mmap = _bind("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_munmap = _bind("munmap", c_int, c_void_p, c_size_t)
_msync = _bind("msync", c_int, c_void_p, c_size_t, c_int)
_memfd_create = _bind("memfd_create", c_int, c_char_p, c_int)  # conda's Python has no os.memfd_create
_dlclose = ctypes.CFUNCTYPE(c_int, c_void_p)(("dlclose", _libc))
_loads = itertools.count(1)


def map_pages(size: int) -> int | None:
    address: int = _mmap(None, size, _READ_WRITE, _PRIVATE, -1, 0)
    return None if address == _FAILED else address


def forbid_pages(address: int, size: int) -> None:
    """Give the memory back but keep the addresses, so that touching them faults."""
    _mmap(address, size, 0, _PRIVATE | _MAP_FIXED, -1, 0)


def unmap_pages(address: int, size: int) -> None:
    _munmap(address, size)


def is_mapped(address: int, size: int) -> bool:
    return not _msync(address - address % PAGE, size + address % PAGE, _MS_ASYNC)


class Library(ctypes.CDLL):
    def close(self) -> None:
        _dlclose(self._handle)


def open_library(code: bytes) -> Library:
    """Load a private copy of a shared object, without touching the disk. Raises OSError."""
    if (descriptor := _memfd_create(b"cudrv-sim", _MFD_CLOEXEC)) < 0:
        raise OSError("No file could be made in memory. Are too many open?")
    with open(descriptor, "wb") as file:
        file.write(code)
        file.flush()
        # The loader recognises a library by its path and descriptors recur, so spell each path differently.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return Library(f"/proc/self/fd/{detour}{file.fileno()}")


def referent(reference: Any) -> Any:
    """What `ctypes.byref` was given. A cast would lose an array's length, and make every launch slower."""
    return reference._obj  # noqa: SLF001 (ctypes has no public way)


# ctypes.string_at stops at 2 GiB.
read: Callable[[int, int], bytes] = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
