"""Tells cudrv's own source files from the user's, so that an event can name the user's calling line."""

import contextlib
import os

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _OurFiles(dict[str, bool]):
    """This is asked about every frame of every event, and a subscript costs less than a call."""

    def __missing__(self, file: str) -> bool:
        ours = file.startswith(PACKAGE) or file == contextlib.contextmanager.__code__.co_filename
        if not file.startswith("<"):  # generated names are endless
            self[file] = ours
        return ours


our_files = _OurFiles()
