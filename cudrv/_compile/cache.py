"""The disk cache: one file for each build, named by its key, with no index and no lock.

A file is a checksum, a line of JSON and the image. It appears by an atomic rename, and the checksum covers
the key too, so a reader gets the right entry whole or nothing. Its modification time is its last use.
"""

import functools
import hashlib
import json
import os
import re
import time
from typing import NamedTuple

from cudrv import _trace
from cudrv._compile import codec
from cudrv._compile.model import Binary
from cudrv._compile.request import Request
from cudrv._signals import reraise_if_signalled, tolerating
from cudrv._version import __version__

LIMIT = 512 << 20
# Tiny entries count as this much, which bounds the number of files and so the time that pruning takes.
LEAST_CHARGE = 64 << 10

_OUR_FILE = r"[0-9a-f]{64}\.(kernel|[0-9a-f]{16}\.partial)"
_ABANDONED_SECONDS = 3600
_written: dict[str, int] = {}  # by directory, since this process last pruned it


class File(NamedTuple):
    used: float
    size: int
    path: str


@functools.cache
def _package_digest() -> str:
    """Hash every module in this folder, since they shape the entries and change between versions in a checkout."""
    digest = hashlib.sha256(__version__.encode())
    for folder, subfolders, names in os.walk(os.path.dirname(__file__)):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".h")) and not name.startswith("."):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(file.read())
    return digest.hexdigest()


def key(request: Request, identity: str) -> str:
    """Name a build. `identity` covers all that decides its output apart from the request and cudrv itself."""
    return hashlib.sha256(json.dumps([_package_digest(), identity, request]).encode()).hexdigest()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


class Cache:
    def __init__(self, root: str, limit: int | None = None) -> None:
        self.directory = os.path.join(root, "kernels")
        self.limit = LIMIT if limit is None else limit

    def _path(self, key: str) -> str:
        return os.path.join(self.directory, f"{key}.kernel")

    def load(self, key: str) -> Binary | None:
        """Return the entry, or None if it is missing, damaged or not to be trusted."""
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                # An entry is code that will run, so one that somebody else could have written is not used.
                if status.st_uid != os.geteuid() or status.st_mode & 0o002:
                    return None
                checksum, body = file.read(32), file.read()
        except OSError as error:
            reraise_if_signalled(error)
            return None
        if checksum != _checksum(key, body):
            if _trace.on:
                _trace.emit("cache/damaged", path=path)
            return None
        with tolerating(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)
        description, _, image = body.partition(b"\n")
        return codec.restore(image, json.loads(description))

    def store(self, key: str, binary: Binary) -> None:
        """Write an entry, and sometimes prune. Raises OSError where the directory is unwritable or full."""
        body = json.dumps(codec.describe(binary)).encode() + b"\n" + binary.image
        for directory in (os.path.dirname(self.directory), self.directory):
            os.makedirs(directory, 0o700, exist_ok=True)
        partial = os.path.join(self.directory, f"{key}.{os.urandom(8).hex()}.partial")
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_checksum(key, body) + body)
            # A FileNotFoundError here means that somebody has just cleared the cache.
            with tolerating(FileNotFoundError):
                os.utime(partial, ns=(time.time_ns(),) * 2)
                os.replace(partial, self._path(key))
        finally:
            _remove(partial)
        # Pruning lists the directory, so it runs on a process's first store and then only now and again.
        written = _written.get(self.directory, self.limit) + max(len(body), LEAST_CHARGE)
        _written[self.directory] = 0 if written > self.limit // 32 else written
        if not _written[self.directory]:
            self.prune()

    def files(self) -> list[File]:
        """Our own files, least recently used first."""
        found = []
        with tolerating(FileNotFoundError, NotADirectoryError), os.scandir(self.directory) as listing:
            for entry in listing:
                if re.fullmatch(_OUR_FILE, entry.name) and entry.is_file(follow_symlinks=False):
                    with tolerating(FileNotFoundError):
                        found.append(File(entry.stat().st_mtime, entry.stat().st_size, entry.path))
        return sorted(found)

    def prune(self) -> None:
        """Removes the least recently used entries, leaving room for what is stored before the next time."""
        room = self.limit - self.limit // 32
        removed = []
        for file in reversed(self.files()):
            if file.path.endswith(".partial"):
                doomed = file.used < time.time() - _ABANDONED_SECONDS
            else:
                room -= max(file.size, LEAST_CHARGE)
                doomed = room < 0
            if doomed and _remove(file.path):
                removed.append(file.size)
        if removed and _trace.on:
            _trace.emit("cache/prune", entries=len(removed), nbytes=sum(removed))

    def clear(self) -> list[File]:
        """Remove our own files and nothing else, and return those that there were."""
        files = self.files()
        for file in files:
            with tolerating(FileNotFoundError):
                os.unlink(file.path)
        return files


def _remove(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError as error:
        reraise_if_signalled(error)
        return False
    return True
