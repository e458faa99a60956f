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
_mprotect = _bind("mprotect", c_int, c_void_p, c_size_t, c_int)
_msync = _bind("msync", c_int, c_void_p, c_size_t, c_int)
_memfd_create = _bind("memfd_create", c_int, c_char_p, c_int)  # conda's Python has no os.memfd_create
_dlclose = ctypes.CFUNCTYPE(c_int, c_void_p)(("dlclose", _libc))
_dlsym = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)(("dlsym", _libc))
_loads = itertools.count(1)


def map_pages(size: int) -> int | None:
    address: int = _mmap(None, size, _READ_WRITE, _PRIVATE, -1, 0)
    return None if address == _FAILED else address


def forbid_pages(address: int, size: int) -> None:
    """Give the memory back but keep the addresses, so that touching them faults."""
    _mmap(address, size, 0, _PRIVATE | _MAP_FIXED, -1, 0)


def unmap_pages(address: int, size: int) -> None:
    _munmap(address, size)


def allow_writes(address: int, size: int) -> bool:
    """Make a loaded library's constants writeable. They may share a page with its code."""
    return not _mprotect(address - address % PAGE, size + address % PAGE, _READ_WRITE | mmap.PROT_EXEC)


def is_mapped(address: int, size: int) -> bool:
    return not _msync(address - address % PAGE, size + address % PAGE, _MS_ASYNC)


def open_library(code: bytes) -> ctypes.CDLL:
    """Load a private copy of a shared object, without touching the disk. Raises OSError."""
    if (descriptor := _memfd_create(b"cudrv-sim", _MFD_CLOEXEC)) < 0:
        raise OSError("No file could be made in memory. Are too many open?")
    with open(descriptor, "wb") as file:
        file.write(code)
        file.flush()
        # The loader recognises a library by its path and descriptors recur, so spell each path differently.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")


def find_symbol(library: ctypes.CDLL, name: str) -> int:
    return int(_dlsym(library._handle, name.encode()))


def close_library(library: ctypes.CDLL) -> None:
    _dlclose(library._handle)


# ctypes.string_at stops at 2 GiB.
read: Callable[[int, int], bytes] = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
