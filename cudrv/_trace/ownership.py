"""Tells cudrv's own source files from the user's, so that an event can name the user's calling line."""

import contextlib
import os
import sys
import warnings

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _OurFiles(dict[str, bool]):
    """This is asked about every frame of every event, and a subscript costs less than a call."""

    def __missing__(self, file: str) -> bool:
        ours = file.startswith(PACKAGE) or file == contextlib.contextmanager.__code__.co_filename
        if not file.startswith("<"):  # generated names are endless
            self[file] = ours
        return ours


our_files = _OurFiles()


def warn_user(warning: Warning) -> None:
    """Warns at the user's own line, however deep in cudrv the caller is."""
    level, frame = 1, sys._getframe()  # noqa: SLF001 (it is documented)
    while frame.f_back is not None and our_files[frame.f_code.co_filename]:
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)
