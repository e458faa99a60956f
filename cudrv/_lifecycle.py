"""What happens to all states together: new settings, new kernel definitions, and the end of the process."""

from cudrv import _config, _current, _exit, _locks, _runtime, _trace_files, state
from cudrv._errors import Error
from cudrv._residency.lock import reentered
from cudrv._residency.residency import open_states
from cudrv._trace import sinks


def configure(settings: _config.Settings) -> None:
    """Put new settings in force in every state. If any part is refused, nothing changes."""
    if not _locks.may_wait():
        raise reentered()
    with state.global_lock:
        before = _config.settings()
        if _current.default is not None and settings.device != before.device:
            default, wanted = state.runtime_of(_current.default), settings.device
            if wanted.simulated != default.simulated or wanted.ordinal not in (None, default.device.ordinal):
                raise Error(
                    f"The device cannot change once it has started ({default!r}). Configure it before first use, "
                    "or use `with cudrv.state.State(device=...)`."
                )
        runtimes = [runtime for runtime in list(_runtime.runtimes) if runtime.driver.fault is None]
        try:
            for runtime in runtimes:
                runtime.apply(settings)
            _trace_files.apply_to_sinks(settings)
        except BaseException:
            for runtime in runtimes:
                runtime.apply(before)
            raise
        _config.install(settings)


def notice_definitions() -> None:
    """Start the builds of the kernels that have been defined, if there is a state to build them for."""
    _trace_files.apply_to_sinks(_config.settings())
    if (runtime := state.started()) is not None and runtime.driver.fault is None:
        runtime.kernels.start_waiting()


def at_exit() -> None:
    try:
        _exit.finish_all()
    finally:
        sinks.finish([memory.counters() for memory in open_states])
