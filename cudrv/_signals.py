"""Telling a signal handler's exception from one that the interrupted code raised itself.

Python can run a handler after almost any call, and the handler may raise any type. So an `except` clause that
does not raise the same exception again must call `reraise_if_signalled` first.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import its enums, and convert to them in each call


def signalled(error: BaseException) -> bool:
    """Did a signal handler that is written in Python raise `error`?"""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        caller, trace = trace.tb_frame, trace.tb_next
        callee = trace.tb_frame
        # Only a handler is given the frame that it interrupts. It may be wrapped, or may have deleted its arguments.
        arguments = [
            item for value in callee.f_locals.values() for item in (value if type(value) is tuple else [value])
        ]
        handlers = (getattr(_signal.getsignal(number), "__code__", None) for number in range(1, _signal.NSIG))
        if any(argument is caller for argument in arguments) or callee.f_code in handlers:
            return True
    return False


def reraise_if_signalled(error: BaseException) -> None:
    if signalled(error):
        raise error


class tolerating:
    """`contextlib.suppress`, except that a signal handler's exception passes."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        reraise_if_signalled(error)
        return True
