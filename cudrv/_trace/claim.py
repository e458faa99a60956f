"""Which file a process writes its trace to, when several were given the same name.

A writer holds an exclusive `flock` for as long as it writes. Whoever cannot have the name puts its process id
before the suffix. Nothing is emptied until its lock is held.
"""

import fcntl
import itertools
import os
import stat
import time
from pathlib import Path

from cudrv import _process
from cudrv._signals import reraise_if_signalled

_IMPORTED_BY = os.getpid()
_claimed: set[str] = set()


def is_worker() -> bool:
    """Is this process a fork, or a pool's worker?"""
    return os.getpid() != _IMPORTED_BY or _process.in_worker() or _process.becoming_worker()


def _job_start() -> float:
    """When the oldest ancestor began that was started with our CUDRV_TRACE; or else when this process did."""
    setting = os.fsencode(f"CUDRV_TRACE={os.environ.get('CUDRV_TRACE')}")
    process, age = "self", 0.0
    try:
        while True:
            status = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(status[19]) / os.sysconf("SC_CLK_TCK")
            process = status[1].decode()
            if setting not in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
                break
    except OSError as error:  # the top of the tree, or another user's process
        reraise_if_signalled(error)
    return time.time() - age


def _written_by_this_job(path: str, status: os.stat_result) -> bool:
    """Was the file written by another process of this job, which has ended since?"""
    shared = os.path.abspath(os.path.expanduser(os.environ.get("CUDRV_TRACE", ""))) == path
    return shared and path not in _claimed and status.st_size > 0 and status.st_mtime > _job_start() + 0.02


def _take(path: str) -> int | None:
    """Open, lock and empty a file, or return None if it is another writer's."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):  # a pipe or a device
            return descriptor
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = _written_by_this_job(path, os.fstat(descriptor))
        except BlockingIOError as error:
            reraise_if_signalled(error)
            taken = True
        except OSError as error:  # a file system with no locks
            reraise_if_signalled(error)
            taken = _written_by_this_job(path, os.fstat(descriptor))
        if not taken:
            os.ftruncate(descriptor, 0)
            _claimed.add(path)
            return descriptor
    except BaseException:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


def claim(path: str) -> tuple[int, str]:
    """Open an empty file that is this writer's alone, and return its descriptor and name."""
    stem, suffix = os.path.splitext(path)
    tags = itertools.chain([str(os.getpid())], (f"{os.getpid()}-{number}" for number in itertools.count(2)))
    name = f"{stem}.{next(tags)}{suffix}" if is_worker() else path
    while (descriptor := _take(name)) is None:
        name = f"{stem}.{next(tags)}{suffix}"
    return descriptor, name
