"""Builds in progress: each runs once, on a daemon thread, through the disk cache.

The table and the queue hold builds weakly, so a build that nobody holds is forgotten, and never starts if it
has not yet. As many run at once as there are cores; one that somebody waits for jumps the queue.
`_lock` guards the table, the queue, the running set and the counters. It is a leaf, and never held for long.
"""

import _thread
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator

from cudrv import _config, _timers, _trace
from cudrv._compile import process, snapshot, toolkit
from cudrv._compile.model import Binary, Target
from cudrv._compile.request import AUTOMATIC, Request
from cudrv._errors import CompileError, CompileWarning
from cudrv._locks import helpers
from cudrv._signals import reraise_if_signalled

_Job = tuple[Request, Target, tuple[str, ...], int]  # what equal builds have in common; see `start`

_lock = threading.RLock()  # re-entrant, since a collection inside it may run code that builds a kernel
_table: "weakref.WeakValueDictionary[_Job, Build]" = weakref.WeakValueDictionary()
_queue: "deque[weakref.ref[Build]]" = deque()
_running: "set[Build]" = set()
_compiles = 0
_cache_hits = 0
_unwritable: set[str] = set()


class Build:
    """A binary that may not exist yet."""

    def __init__(self, job: _Job | None) -> None:
        self._job = job
        self._cache_dir = _config.cache_dir()
        self._outcome: Binary | tuple[str, str] | None = None  # a failure is its message and log
        self._warnings: list[Warning] = []
        self._finished = threading.Event()

    @classmethod
    def of(cls, outcome: Binary | CompileError) -> "Build":
        """Make a build that has finished already, with this outcome."""
        build = cls(None)
        build._outcome = (str(outcome), outcome.log) if isinstance(outcome, CompileError) else outcome
        return build

    def done(self) -> bool:
        if self._outcome is None and _queue:
            _dispatch()  # in a forked child, nothing else restarts the queue
        return self._outcome is not None

    def wait(self) -> Binary:
        """Return the binary, or raise a new CompileError. Ctrl-C ends the wait, and leaves the build running."""
        if self._outcome is None:
            with _timers.paused():
                while self._outcome is None:
                    self._jump_the_queue()
                    # A signal that lands on another thread does not wake this one, hence the timeout.
                    self._finished.wait(0.1)
        with _lock:
            pending, self._warnings = self._warnings, []
        for warning in pending:
            _trace.warn_user(warning)
        if isinstance(self._outcome, Binary):
            return self._outcome
        raise CompileError(*self._outcome)

    def _jump_the_queue(self) -> None:
        """Start this build now, since somebody is waiting for it, unless far too many are running."""
        with _lock:
            if not self.waiting() or len(_running) >= 2 * _cores() + 2 or _spawn(self):
                return
            _running.add(self)
        # No thread is to be had, as in an exit hook.
        _run_in_thread([self])

    def waiting(self) -> bool:
        return self._outcome is None and self not in _running

    def requeue(self) -> None:
        """Queue an unfinished build again in a forked child, which has none of the threads that were building."""
        if self._outcome is None:
            self._finished = threading.Event()
            _queue.append(weakref.ref(self))

    def run(self) -> None:
        """Do the build in this thread, and record its outcome. A failure is kept for `wait` to raise."""
        assert self._job is not None
        request, target, _, _ = self._job
        began = time.perf_counter()
        outcome: Binary | tuple[str, str]
        cached = False
        try:
            outcome, cached = self._load_or_compile(request, target)
            if "warning" in outcome.log:
                self._collect_warnings(request, outcome.log)
        except CompileError as error:
            reraise_if_signalled(error)
            outcome = (str(error), error.log)
        except Exception as error:
            reraise_if_signalled(error)
            outcome = (f"{request.label} could not be built: {type(error).__name__}: {error}", "")
        if not isinstance(outcome, Binary):
            outcome = (_without_controls(outcome[0]), _without_controls(outcome[1]))
        try:
            if _trace.on:
                _trace.emit(
                    "build",
                    names=list(request.names),
                    arch=target.arch,
                    compiler=(isinstance(outcome, Binary) and outcome.compiler) or request.compiler,
                    cached=cached,
                    failed=not isinstance(outcome, Binary),
                    seconds=time.perf_counter() - began,
                )
        finally:
            with _lock:
                # The cause may be outside the request, such as a missing compiler: let a new one try again.
                if not isinstance(outcome, Binary):
                    _table.pop(self._job, None)
                self._outcome = outcome
            self._finished.set()

    def _load_or_compile(self, request: Request, target: Target) -> tuple[Binary, bool]:
        """Return the binary, and whether it came from the disk cache. A new one is stored there if it may be."""
        global _compiles, _cache_hits
        from cudrv._compile import cache  # here, off the main thread and out of `import cudrv`

        disk = cache.Cache(self._cache_dir)
        tried: dict[str, str] = {}
        for compiler, identity in _cache_identities(request, target):
            tried[compiler] = identity
            if binary := disk.load(cache.key(request, identity)):
                with _lock:
                    _cache_hits += 1
                return binary, True
        if not tried and _trace.on:
            _trace.emit("cache/bypass", names=list(request.names))
        with _lock:
            _compiles += 1
        binary = target.build(request)
        compiler = request.for_nvcc().compiler if binary.compiler == "nvcc" else request.compiler
        try:
            # A compiler that was replaced during the build leaves it unclear which one ran.
            if compiler in tried and (compiler, tried[compiler]) in _cache_identities(request, target):
                disk.store(cache.key(request, tried[compiler]), binary)
        except OSError as error:
            reraise_if_signalled(error)
            self._warn_once(self._cache_dir, error)
        return binary, False

    def _collect_warnings(self, request: Request, log: str) -> None:
        with process.undisturbed():
            from cudrv._compile import diagnostics

        self._warnings += [
            CompileWarning(_without_controls(message)) for message in diagnostics.likely_bugs(request, log)
        ]

    def _warn_once(self, directory: str, error: OSError) -> None:
        with _lock:
            if directory not in _unwritable:
                _unwritable.add(directory)
                message = (
                    f"Kernels cannot be cached in {directory} ({error.strerror}), so every run compiles them "
                    "again. Set CUDRV_CACHE_DIR to a writable directory with free space."
                )
                self._warnings.append(RuntimeWarning(message))


def _without_controls(text: str) -> str:
    """Replace each control character with "?". Errors quote the source, and a terminal would obey them."""
    controls = [*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
    return text.translate(dict.fromkeys(controls, "?"))


def _environment(request: Request, target: Target) -> tuple[str, ...]:
    """Return NAME=value for each variable of the environment that reaches this build's compilers."""
    names = [*getattr(target, "environment", ()), *(process.NVCC_VARIABLES if request.compiler == "nvcc" else ())]
    return tuple(f"{name}={value}" for name in names if (value := os.environ.get(name)))


def repeatable(request: Request, target: Target) -> bool:
    """Whether the request holds every file of the user's that its build will read."""
    certain = all(each.certain for each in request.sources)
    return certain and not any(map(snapshot.reads_files, _environment(request, target)))


def _identity(request: Request, target: Target) -> str:
    return " ".join([target.identity(request), *_environment(request, target)])


def _cache_identities(request: Request, target: Target) -> Iterator[tuple[str, str]]:
    """Each `compiler` whose build of the request may be cached, with all else that decides that build.

    An automatic request has two places in the cache. nvcc is looked for only if NVRTC's is empty.
    """
    # In this order, a change of the environment meanwhile cannot let an unrepeatable build be stored.
    identity = _identity(request, target) if request.certain else ""
    if not repeatable(request, target):
        return
    yield request.compiler, identity
    if request.compiler == AUTOMATIC and toolkit.find_nvcc():
        try:
            identity += _identity(request.for_nvcc(), target)
        except OSError as error:  # an nvcc that cannot be read must not stop NVRTC
            reraise_if_signalled(error)
            return
        if repeatable(request.for_nvcc(), target):
            yield "nvcc", identity


def start(request: Request, target: Target) -> Build:
    """Return the build of `request` for `target`, and queue it unless somebody already holds an equal one."""
    # Where a build reads more than the request holds, an equal request that was made later needs its own.
    shared = bool(request.nonce) or repeatable(request.for_nvcc(), target)
    job = (request, target, _environment(request.for_nvcc(), target), 0 if shared else id(request))
    with _lock:
        build = _table.get(job)
        if build is None:
            build = _table[job] = Build(job)
            _queue.append(weakref.ref(build))
        _dispatch()
    return build


def counters() -> tuple[int, int]:
    """Compiles and cache hits, since the process began."""
    return _compiles, _cache_hits


def _next_waiting() -> Build | None:
    while _queue:
        build = _queue.popleft()()
        if build is not None and build.waiting():
            return build
    return None


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _dispatch() -> None:
    """Start queued builds until as many run as there are cores."""
    with _lock:
        while len(_running) < _cores() and (build := _next_waiting()):
            if not _spawn(build):
                _queue.appendleft(weakref.ref(build))
                return


def _spawn(build: Build) -> bool:
    """Start a thread for `build`, or return False if none can be had. The caller holds `_lock`.

    A bare thread is a daemon, and starting one waits for nothing.
    """
    if process.exiting:
        return False
    try:
        _thread.start_new_thread(_run_in_thread, ([build],))
    except RuntimeError as error:
        reraise_if_signalled(error)
        return False
    # In this order, a Ctrl-C between the two can repeat a build but never lose it.
    _running.add(build)
    return True


def _run_in_thread(holder: list[Build]) -> None:
    """Run a build. It comes in a list, so that the thread's arguments do not keep it alive once it is done."""
    build = holder.pop()
    try:
        helpers.add(threading.get_ident())
        build.run()
    finally:
        helpers.discard(threading.get_ident())
        with _lock:
            _running.discard(build)
            del build
            _dispatch()


def _after_fork() -> None:
    """The child has none of the threads, so whatever was running goes back in the queue."""
    global _lock
    _lock = threading.RLock()
    _queue.clear()
    for build in list(_table.values()):
        build.requeue()
    _running.clear()


os.register_at_fork(after_in_child=_after_fork)
